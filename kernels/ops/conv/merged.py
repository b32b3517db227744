"""Groups of a few channels, run several at a time as one; see merged.hpp."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from ...device import Device
from ...families.hopper import PINGPONG, Row
from ...kernel import Kernel, trait
from ...launch import WORKSPACE, Pointer, Step, ceil_div, reciprocal
from ...targets import Target
from .geometry import Geometry, divisor, is_depthwise
from .halo import ROWS, HaloConv
from .hopper import HopperConv
from .hopper_space import INTERLEAVED, SCATTER
from .problem import Conv
from .tile import REPACK_CHUNKS, CopyingConv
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
    most = channels * problem.groups // max(problem.c, problem.k)
    return next((count for count in range(most, 1, -1) if problem.groups % count == 0), 1)


@dataclass(frozen=True, kw_only=True)
class MergedConv(CopyingConv):
    merged: int = trait("merged{}")  # channels of the groups together, at most

    def geometry(self, problem: Conv) -> Geometry:
        given, count = super().geometry(problem), _count(problem, self.merged)
        return replace(given, groups=given.groups // count, c=given.c * count, k=given.k * count)

    def _filter_elements(self, problem: Conv) -> int:
        return problem.k * problem.taps * (problem.c // problem.groups) * _count(problem, self.merged)

    def pointers(self, problem: Conv) -> dict[str, Pointer]:
        return super().pointers(problem) | {"w": Pointer(WORKSPACE, super().workspace(problem))}

    def workspace(self, problem: Conv) -> int:
        return super().workspace(problem) + 2 * self._filter_elements(problem)

    def limit(self, problem: Conv) -> str | None:
        if _count(problem, self.merged) == 1 or is_depthwise(problem):
            return f"it is for groups of which several fit {self.merged} channels, and not for depthwise layers"
        if 2 * self._filter_elements(problem) > _MAX_FILTER_BYTES:
            return "the merged filter would take over 64 MiB"
        return super().limit(problem)

    def headers(self) -> Sequence[str]:
        return [*super().headers(), "ops/conv/merged.hpp"]  # type: ignore[safe-super]

    def steps(self, problem: Conv, device: Device) -> Sequence[Step]:
        elements, steps = self._filter_elements(problem), super().steps(problem, device)
        arguments = {
            "w": Pointer("w"),
            "filter": self.pointers(problem)["w"],
            "elements": elements,
            "by_group_lines": reciprocal(problem.k // problem.groups * problem.taps),
            **divisor("c", problem.c // problem.groups),
            **divisor("merged", _count(problem, self.merged)),
        }
        blocks = ceil_div(elements, REPACK_CHUNKS)
        if self.direction == "backward_weight":
            return self.chained(*steps, self.copy("conv_unmerge", blocks, arguments))
        return self.chained(self.copy("conv_merge", blocks, arguments), *steps)


@dataclass(frozen=True, kw_only=True)
class TiledMergedConv(MergedConv, TiledConv):
    pass


@dataclass(frozen=True, kw_only=True)
class HopperMergedConv(MergedConv, HopperConv):
    split_k: int = trait("k{}", default=1)


@dataclass(frozen=True, kw_only=True)
class HaloMergedConv(MergedConv, HaloConv):
    split_k: int = trait("k{}", default=1)


def merged_convs(spec: Conv, target: Target) -> Iterator[Kernel]:
    kernels: list[MergedConv] = []
    if "wgmma" in target.features:
        rows = _HOPPER_ROWS[spec.direction]
        kernels += [HopperMergedConv.configure(spec, target, *shape, **traits) for shape, traits in rows]
        if spec.direction == "backward_weight":
            kernels.append(HaloMergedConv.of(spec, target, *ROWS[0], merged=64))
    tiled = one_of_each_shape(TiledMergedConv.space(spec, target, merged=64), widths=(64,))
    splits = (4, 16, 64) if spec.direction == "backward_weight" else (1,)
    kernels += [replace(kernel, split_k=split_k) for kernel in tiled if kernel.block_m == 64 for split_k in splits]
    return (kernel for kernel in kernels if kernel.legal())
