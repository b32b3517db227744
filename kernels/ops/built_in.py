"""How a built-in operation's folder is put together.

problem.py    the Problem subclass, which the folder's __init__.py exports
space.py      space(spec, target): its instances, from one {py,hpp} pair a family
reference.py  reference(spec, target): what they are checked against
baselines.py  default(problem, torch, tensors): PyTorch's call

vllm_baseline.py, if vLLM has the operation, has call(problem, torch, tensors): the kernel that it would run.

The last three import the problem, and are loaded only when asked for. So reading a key imports no instance space.
"""

from collections.abc import Callable, Iterable, Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from ..function_reference import FunctionReference
from ..kernel import Kernel
from ..problem import Problem
from ..targets import Target


class BuiltIn(Problem):
    def part(self, name: str) -> Any:
        """A module of this operation's folder."""
        return import_module(f"{__package__}.{self.op}.{name}")

    def has(self, part: str) -> bool:
        return find_spec(f"{__package__}.{self.op}.{part}") is not None

    def space(self, target: Target) -> Iterable[Kernel]:
        kernels: Iterable[Kernel] = self.part("space").space(self, target)
        return kernels

    def reference(self, target: Target) -> Kernel | FunctionReference:
        found: Kernel | FunctionReference = self.part("reference").reference(self.specialisation, target)
        return found

    def vendor(self, torch: Any, tensors: Mapping[str, Any]) -> Callable[[], Any] | None:
        call: Callable[[], Any] | None = self.part("baselines").default(self, torch, tensors)
        return call
