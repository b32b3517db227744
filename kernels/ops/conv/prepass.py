"""What convolution's pre-passes have in common. Each shows the wrapped kernel another geometry and other operands."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from ...launch import Argument, Pointer, Step
from ...prepass import Prepass
from ...targets import Target
from .geometry import Geometry
from .problem import Conv, Direction

REPACK_CHUNKS = 256  # that one block of a copying kernel takes


def repack_threads(target: Target) -> int:
    return 1 if target.platform == "host" else REPACK_CHUNKS


def copy_step(target: Target, entry: str, blocks: int, arguments: Mapping[str, Argument]) -> Step:
    return Step(entry, (blocks, 1, 1), repack_threads(target), arguments)


def chained(target: Target, first: Step, *rest: Step) -> Sequence[Step]:
    """On Hopper each kernel sets up while the one before it ends."""
    return [first, *(replace(step, overlap="wgmma" in target.features) for step in rest)]


@dataclass(frozen=True, kw_only=True)
class ConvPrepass(Prepass):
    """By itself it changes nothing, and stands for a kernel with no pre-pass."""

    adds_zeros: ClassVar[bool] = False  # to the filter; see padded_filter.hpp

    def direction(self, spec: Conv) -> Direction:
        return spec.direction

    def geometry(self, kernel: Any, problem: Conv) -> Geometry:
        return Geometry.of(problem)

    def pointers(self, kernel: Any, problem: Conv) -> dict[str, Pointer]:
        """What the kernel takes for x, w and y."""
        return {name: Pointer(name) for name in "xwy"}

    def arguments(self, kernel: Any, problem: Conv) -> Mapping[str, Argument]:
        """More arguments for the kernel."""
        return {}

    def pitch(self, channels: int) -> int:
        """How many elements a pixel of y, or a tap of w, takes where the kernel reads it."""
        return channels

    def rules(self, kernel: Any) -> Mapping[str, bool]:
        copied_back = kernel.direction == "backward_weight"
        return {"a gradient that is copied into place takes no epilogue": not (copied_back and kernel.fused.stages)}
