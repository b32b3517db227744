"""Groups of a few channels, run several at a time as one; see merged.hpp."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, ClassVar

from ...arithmetic import maximum
from ...families.hopper import PINGPONG, Row
from ...kernel import Kernel, trait
from ...launch import WORKSPACE, Pointer, Step, ceil_div, reciprocal
from ...targets import Target
from .geometry import Geometry, divisor, is_depthwise
from .halo import ROWS, HaloConv
from .hopper import HopperConv
from .hopper_space import INTERLEAVED, SCATTER
from .prepass import REPACK_CHUNKS, ConvPrepass, chained, copy_step
from .problem import Conv
from .tiled import TiledConv, one_of_each_shape

_MAX_FILTER_BYTES = 1 << 26
_PIXEL_ROWS: list[Row] = [
    ((64, 32, 64, 1, 54), {"merged": 32}),
    ((64, 64, 128, 1, 64), {"merged": 64}),
    ((128, 32, 64, 2, 160), PINGPONG | {"merged": 32}),
    ((256, 32, 64, 2, 160), PINGPONG | {"merged": 32}),
    ((128, 64, 128, 2, 192), PINGPONG | {"merged": 64}),
    ((256, 64, 128, 2, 200), PINGPONG | {"merged": 64}),
]
_HOPPER_ROWS: dict[str, list[Row]] = {
    "forward": _PIXEL_ROWS,
    "backward_data": [*_PIXEL_ROWS, *(((256, n, 2 * n, 2, 200), SCATTER | {"merged": n}) for n in (32, 64))],
    "backward_weight": [
        *(((64, 64, 128, 1, 100), {"split_k": split_k, "merged": 64}) for split_k in (1, 2)),
        ((64, 192, 128, 1, 224), INTERLEAVED | {"merged": 64}),
    ],
}


@lru_cache(maxsize=256)
def _count(problem: Conv, channels: int) -> int:
    """The most groups that divide them all and together have at most that many channels."""
    most = channels * problem.groups // maximum(problem.c, problem.k)
    return next((count for count in range(most, 1, -1) if problem.groups % count == 0), 1)


@dataclass(frozen=True, kw_only=True)
class Merged(ConvPrepass):
    adds_zeros: ClassVar[bool] = True

    merged: int = trait("merged{}")  # channels of the groups together, at most

    def geometry(self, kernel: Any, problem: Conv) -> Geometry:
        given, count = super().geometry(kernel, problem), _count(problem, self.merged)
        return replace(given, groups=given.groups // count, c=given.c * count, k=given.k * count)

    def _filter_elements(self, kernel: Any, problem: Conv) -> int:
        return problem.k * problem.taps * (problem.c // problem.groups) * _count(problem, self.merged)

    def pointers(self, kernel: Any, problem: Conv) -> dict[str, Pointer]:
        return super().pointers(kernel, problem) | {"w": Pointer(WORKSPACE, kernel.workspace(problem))}

    def workspace(self, kernel: Any, problem: Conv) -> int:
        return super().workspace(kernel, problem) + 2 * self._filter_elements(kernel, problem)

    def limit(self, kernel: Any, problem: Conv) -> str | None:
        if _count(problem, self.merged) == 1 or is_depthwise(problem):
            return f"it is for groups of which several fit {self.merged} channels, and not for depthwise layers"
        if 2 * self._filter_elements(kernel, problem) > _MAX_FILTER_BYTES:
            return "the merged filter would take over 64 MiB"
        return None

    def headers(self) -> Sequence[str]:
        return ["ops/conv/merged.hpp"]

    def steps(self, kernel: Any, problem: Conv, own: Sequence[Step]) -> Sequence[Step]:
        elements = self._filter_elements(kernel, problem)
        arguments = {
            "w": Pointer("w"),
            "filter": self.pointers(kernel, problem)["w"],
            "elements": elements,
            "by_group_lines": reciprocal(problem.k // problem.groups * problem.taps),
            **divisor("c", problem.c // problem.groups),
            **divisor("merged", _count(problem, self.merged)),
        }
        blocks = ceil_div(elements, REPACK_CHUNKS)
        if kernel.direction == "backward_weight":
            return chained(kernel.target, *own, copy_step(kernel.target, "conv_unmerge", blocks, arguments))
        return chained(kernel.target, copy_step(kernel.target, "conv_merge", blocks, arguments), *own)


def merged_convs(spec: Conv, target: Target) -> Iterator[Kernel]:
    weight = spec.direction == "backward_weight"
    if "wgmma" in target.features:
        for shape, row in _HOPPER_ROWS[spec.direction]:
            traits = dict(row)
            yield Merged(merged=traits.pop("merged")).wrap(HopperConv.configure(spec, target, *shape, **traits))
        if weight:
            yield Merged(merged=64).wrap(HaloConv.of(spec, target, *ROWS[0]))
    for kernel in one_of_each_shape(TiledConv.space(spec, target), widths=(64,)):
        if kernel.block_m == 64:
            for split_k in (4, 16, 64) if weight else (1,):
                yield Merged(merged=64).wrap(replace(kernel, split_k=split_k))
