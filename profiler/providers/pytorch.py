"""PyTorch's own calls, and vLLM's where that is installed: the baselines that other kernels have to beat."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from runpy import run_path
from typing import Any

from ...dispatcher.selection import VENDOR_LIBRARY
from ...kernels import vllm_engine
from ...kernels.instance import foreign_instance
from ...kernels.ops.built_in import BuiltIn
from ...kernels.problem import Problem
from ...kernels.provider import Candidate, Provider, Site
from ...kernels.targets import Platform
from ...kernels.torch_candidate import INDUCTOR, TorchCandidate


class VendorCandidate(TorchCandidate):
    composite = True

    def __init__(self, op: str, toolchain: str, variant: str = "") -> None:
        self.suffix = variant and f"_{variant}"
        self.instance = foreign_instance(VENDOR_LIBRARY, op, f"pytorch_{op}{self.suffix}", multiples={})
        self.toolchain = toolchain

    def call(self, torch: Any, problem: Any, tensors: Mapping[str, Any]) -> Callable[[], Any] | None:
        work: Callable[[], Any] | None = getattr(problem, f"vendor{self.suffix}")(torch, tensors)
        return work


class InductorCandidate(VendorCandidate):
    """What torch.compile would run for PyTorch's call: the same library kernel, and one more for all around it."""

    def __init__(self, op: str, toolchain: str) -> None:
        super().__init__(op, toolchain, INDUCTOR)

    def call(self, torch: Any, problem: Any, tensors: Mapping[str, Any]) -> Callable[[], Any] | None:
        if problem.vendor(torch, tensors) is None:
            return None
        operands = [tensors[tensor.name] for tensor in problem.tensors()]
        if problem not in _COMPILED:
            _COMPILED.clear()
            _COMPILED[problem] = _compile(torch, problem, operands)
        return partial(_COMPILED[problem], *operands)


# In the profiler's child, which binds a candidate many times for one problem.
_COMPILED: dict[Problem, Callable[..., Any]] = {}


def _compile(torch: Any, problem: Problem, operands: Sequence[Any]) -> Callable[..., Any]:
    from torch._inductor import compile
    from torch.fx.experimental.proxy_tensor import make_fx

    def call(*given: Any) -> Any:
        work = problem.vendor(torch, {tensor.name: each for tensor, each in zip(problem.tensors(), given, strict=True)})
        return work and work()

    examples = [each.detach() for each in operands]
    graph = make_fx(call, tracing_mode="fake")(*examples)
    # No pool of compiling processes, which would disturb the timing.
    compiled: Callable[..., Any] = compile(graph, examples, {"compile_threads": 1})
    return compiled


class VllmCandidate(TorchCandidate):
    composite = True
    startup_s = 600  # it compiles some of its kernels at their first call

    def __init__(self, op: str, toolchain: str) -> None:
        self.instance = foreign_instance(VENDOR_LIBRARY, op, vllm_engine.baseline_name(op), multiples={})
        self.toolchain = toolchain

    def call(self, torch: Any, problem: Any, tensors: Mapping[str, Any]) -> Callable[[], Any] | None:
        with torch.no_grad():
            work: Callable[[], Any] | None = problem.part("vllm_baseline").call(problem, torch, tensors)
        return work


def _has_vllm(platform: Platform) -> bool:
    return platform != "host" and vllm_engine.is_tested()


class VendorProvider(Provider):
    library = VENDOR_LIBRARY

    def version(self, site: Site) -> str | None:
        platform = site.local.device.target.platform
        toolchain = torch_toolchain(platform)
        return f"{toolchain} {vllm_engine.installation()}" if toolchain and _has_vllm(platform) else toolchain

    def candidates(self, problem: Problem, site: Site) -> Sequence[Candidate]:
        toolchain = self.version(site)
        variants = ("", *problem.vendor_variants)
        if toolchain is None:
            return []
        candidates: list[Candidate] = [VendorCandidate(problem.op, toolchain, variant) for variant in variants]
        if problem.fusible:
            candidates.append(InductorCandidate(problem.op, toolchain))
        if (
            _has_vllm(site.local.device.target.platform)
            and isinstance(problem, BuiltIn)
            and problem.has("vllm_baseline")
        ):
            candidates.append(VllmCandidate(problem.op, toolchain))
        return candidates


@cache
def torch_toolchain(platform: Platform) -> str | None:
    """The installed PyTorch, if it is built for the platform. Read without importing it, which takes seconds."""
    package = find_spec("torch")
    if package is None or package.origin is None:
        return None
    build = run_path(str(Path(package.origin).with_name("version.py")))
    return f"torch-{build['__version__']}" if platform == "host" or build.get(platform) else None
