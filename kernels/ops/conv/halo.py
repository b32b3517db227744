"""Backward-weight on Hopper for filters of width 3, whose taps share their pixels; see halo.hpp."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from ...kernel import trait
from ...launch import Argument, ceil_div
from ...targets import Target
from .geometry import MAX_COUNT, Geometry, Sweep
from .hopper import HopperConv
from .hopper_space import INTERLEAVED
from .problem import Axis, Conv

_TAPS, _CHANNELS = 3, 64
ROWS = ((64, 128, 6), (128, 64, 8))  # block_m, pixels a step, stages


@dataclass(frozen=True, kw_only=True)
class HaloConv(HopperConv):
    entry: ClassVar[str] = "conv_halo"

    halo: bool = trait("halo")

    @classmethod
    def of(cls, spec: Conv, target: Target, block_m: int, block_k: int, stages: int, **traits: Any) -> Self:
        traits |= {"block_m": block_m, "block_n": _TAPS * _CHANNELS, "block_k": block_k, **INTERLEAVED}
        return cls(target=target, spec=spec, stages=stages, warps=block_m // 16, halo=True, **traits)

    @property
    def stage_bytes(self) -> int:
        return 2 * (self.block_m * self.block_k + _CHANNELS * (self.block_k + 8))

    def headers(self) -> Sequence[str]:
        return ["ops/conv/halo.hpp"]

    def geometry(self, problem: Conv) -> Geometry:
        """Each row of the filter is one tap, and the grid is as much wider as that row reaches."""
        geometry = super().geometry(problem)
        width, *others = geometry.sweeps
        return replace(
            geometry, sweeps=(Sweep("w", width.axis._replace(filter=1), width.out + _TAPS - 1, False), *others)
        )

    def _grid(self, geometry: Geometry) -> tuple[int, int]:
        return ceil_div(geometry.k, self.block_m), geometry.taps * ceil_div(geometry.c, _CHANNELS)

    def _window_box(self) -> tuple[int, int]:
        return _CHANNELS, self.block_k + _TAPS - 1

    def limit(self, problem: Conv) -> str | None:
        if (problem.filter_w, problem.stride_w, problem.dilation_w) != (_TAPS, 1, 1):
            return f"it is for a filter of width {_TAPS}, with no stride or dilation along the width"
        geometry = self.geometry(problem)
        if geometry.c % _CHANNELS:
            return f"it needs a group's channels to be a multiple of {_CHANNELS}"
        if geometry.pixels > MAX_COUNT - 1024:
            return "it counts the pixels of lengthened rows in 31 bits"
        return super().limit(problem)

    def arguments(self, problem: Conv) -> Mapping[str, Argument]:
        geometry = self.geometry(problem)
        pairs = zip(Geometry.of(problem).sweeps, geometry.sweeps, strict=True)
        over_y = tuple(Sweep(own.name, Axis(own.out, 1, 1, 0, 1), grid.pixels, False) for own, grid in pairs)
        y, k = self.pointers(problem)["y"], self.prepass.pitch(problem.k)
        y_map = self.window_map(replace(geometry, sweeps=over_y), y, k, k, (64, self.block_k))
        return {**super().arguments(problem), "matrix_map": y_map, "y_pitch": k}


def halo_convs(spec: Conv, target: Target) -> Iterator[HaloConv]:
    if spec.direction == "backward_weight" and "wgmma" in target.features:
        yield from (HaloConv.of(spec, target, *row) for row in ROWS)
