"""The rotary embedding's kernel; see pairwise.hpp."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from ...arithmetic import maximum
from ...device import Device
from ...families.rowwise import MAX_RUNS, Rowwise
from ...launch import Argument, Pointer, Step, reciprocal
from .problem import Rotary


def _axes(problem: Rotary) -> dict[str, Argument]:
    """Of the output, from the outermost in memory: their sizes, and the strides of x and of the tables along them."""
    x, table, *_ = problem.tensors()
    arguments: dict[str, Argument] = {"half": problem.head_dim // 2}
    for name, axis in zip(
        ("outer", "middle", "inner"), (0, 2, 1) if problem.layout == "bshd" else (0, 1, 2), strict=True
    ):
        arguments |= {name: x.shape[axis], f"by_{name}": reciprocal(x.shape[axis]), f"x_{name}": x.strides[axis]}
        arguments[f"table_{name}"] = table.strides[axis] if table.shape[axis] > 1 else 0
    return arguments


@dataclass(frozen=True, kw_only=True)
class Pairwise(Rowwise):
    """A thread takes `width` elements of each half of a head."""

    family: ClassVar[str] = "pairwise"

    def headers(self) -> Sequence[str]:
        return ["ops/rotary/pairwise.hpp"]

    def limit(self, problem: Rotary) -> str | None:
        half = problem.head_dim // 2
        if any(size % self.width for size in (half, *problem.tensors()[0].strides[:3])):
            return f"it needs half a head and the strides of x to be multiples of {self.width}"
        if maximum(problem.rows * (half // self.width), half) > MAX_RUNS:
            return "it counts its threads, and the places in half a head, in 31 bits"
        return None

    def steps(self, problem: Rotary, device: Device) -> Sequence[Step]:
        arguments = _axes(problem) | {tensor.name: Pointer(tensor.name) for tensor in problem.tensors()}
        return [self.elementwise_step("rotary", problem.rows, problem.head_dim // 2, arguments)]
