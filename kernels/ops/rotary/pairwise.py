"""The rotary embedding's kernel; see pairwise.hpp."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from ...device import Device
from ...dtypes import DTYPES
from ...instance import Trait
from ...kernel import Kernel, trait
from ...launch import Argument, Pointer, Step, ceil_div, reciprocal
from .problem import Rotary

_MAX_ITEMS = (1 << 31) - (1 << 16)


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
class Pairwise(Kernel):
    """A thread takes `width` elements of each half of a head."""

    family: ClassVar[str] = "pairwise"

    warps: int = trait("w{}")
    width: int = trait("v{}")

    @property
    def _threads(self) -> int:
        return self.warps * self.target.wave_size

    @property
    def _block_items(self) -> int:
        return 4096 if self.target.platform == "host" else self._threads

    def headers(self) -> Sequence[str]:
        return ["ops/rotary/pairwise.hpp"]

    def members(self) -> Mapping[str, Trait]:
        return {"T": str(DTYPES[self.spec.dtype].cpp), "threads": self._threads, "block_items": self._block_items}

    def _items(self, problem: Rotary) -> int:
        return problem.extents.m * (problem.head_dim // 2 // self.width)

    def limit(self, problem: Rotary) -> str | None:
        if any(size % self.width for size in (problem.head_dim // 2, *problem.tensors()[0].strides[:3])):
            return f"it needs half a head and the strides of x to be multiples of {self.width}"
        if max(self._items(problem), problem.head_dim // 2) > _MAX_ITEMS:
            return "it counts its threads, and the places in half a head, in 31 bits"
        return None

    def steps(self, problem: Rotary, device: Device) -> Sequence[Step]:
        items, runs = self._items(problem), problem.head_dim // 2 // self.width
        arguments = _axes(problem) | {"items": items, "runs": runs, "by_runs": reciprocal(runs)}
        arguments |= {tensor.name: Pointer(tensor.name) for tensor in problem.tensors()}
        return [Step("rotary", (ceil_div(items, self._block_items), 1, 1), self._threads, arguments)]
