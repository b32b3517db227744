"""The problem under which a caller's own Triton kernel is stored. Only that caller has the code, and tunes it."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field

from ..problem import Problem
from ..targets import Target
from ..tensor import Tensor


class TritonCall(Problem):
    op: ClassVar[str] = "triton"
    compiled: ClassVar[tuple[str, ...]] = ("kernel", "source")

    kernel: Annotated[str, Field(pattern=r"^\w{1,200}$")]
    source: Annotated[str, Field(pattern=r"^[0-9a-f]{1,64}$", description="Of its code, configurations and Triton")]
    arguments: Annotated[str, Field(pattern=r"^[\w.%~;=-]*$", max_length=1500, description="NAME=VALUE;...")] = ""

    @property
    def values(self) -> dict[str, int | str]:
        pairs = (pair.partition("=") for pair in self.arguments.split(";"))
        return {name: int(value) if value.isdecimal() else value for name, _, value in pairs}

    def tensors(self) -> Sequence[Tensor]:
        """Its operands are not known, so it has the least work that a problem can have."""
        return [Tensor.packed("result", "fp32", (1,), "output")]

    @classmethod
    def examples(cls) -> Sequence[Self]:
        return [cls(kernel="matmul", source="0")]

    def space(self, target: Target) -> Iterable[Any]:
        return ()

    def probes(self) -> Sequence[Self]:
        return ()
