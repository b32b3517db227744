"""Backward-data into a few channels, as a forward convolution onto cells of pixels; see cells.hpp."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod

from ...device import Device
from ...kernel import Kernel, trait
from ...launch import WORKSPACE, Argument, Pointer, Step, ceil_div, round_up
from ...targets import Target
from .geometry import Geometry, Sweep, divisor
from .hopper import HopperConv
from .problem import Axis, Conv, Direction
from .stem import STEM_CHANNELS
from .tile import REPACK_CHUNKS, CopyingConv
from .tiled import TiledConv, one_of_each_shape

_MAX_STRIDES = 4  # along a side of a cell
_MAX_FILTER_BYTES = 1 << 24
_WIDTHS = (48, 64)
_HOPPER_DEPTHS = (64, 128)  # bytes a step


@lru_cache(maxsize=256)
def _geometry(problem: Conv, columns: int) -> Geometry:
    """With the squarest cells that fit a tile's columns. A sweep's stride is its cell's side, in strides."""
    sweeps = Geometry.of(problem).sweeps
    strides = [1] * len(sweeps)

    def width() -> int:
        return problem.c * prod(count * sweep.axis.stride for count, sweep in zip(strides, sweeps, strict=True))

    for count in range(2, _MAX_STRIDES + 1):
        for at, sweep in enumerate(sweeps):
            if strides[at] == count - 1 < sweep.pixels and width() // (count - 1) * count <= columns:
                strides[at] = count
    forward = []
    for count, sweep in zip(strides, sweeps, strict=True):
        lowest, highest = sweep.reach
        window = Axis(sweep.out, highest - lowest + count, count, -lowest, 1)
        forward.append(Sweep(sweep.name, window, ceil_div(sweep.pixels, count), False))
    return Geometry(tuple(forward), problem.n, 1, problem.k, width(), problem.k, problem.k)


@dataclass(frozen=True, kw_only=True)
class CellConv(CopyingConv):
    cells: bool = trait("cells")

    @property
    def direction(self) -> Direction:
        return "forward"

    def geometry(self, problem: Conv) -> Geometry:
        return _geometry(problem, self.block_n)

    def pointers(self, problem: Conv) -> dict[str, Pointer]:
        return {"x": Pointer("y"), "w": Pointer(WORKSPACE), "y": Pointer("x")}

    def _filter_elements(self, problem: Conv) -> int:
        geometry = self.geometry(problem)
        return geometry.k * geometry.taps * geometry.c

    def workspace(self, problem: Conv) -> int:
        return round_up(2 * self._filter_elements(problem), 256)

    def limit(self, problem: Conv) -> str | None:
        if problem.c > STEM_CHANNELS or problem.groups > 1:
            return f"it is for at most {STEM_CHANNELS} channels and one group"
        if self.workspace(problem) > _MAX_FILTER_BYTES:
            return "the filter of a cell would take over 16 MiB"
        return super().limit(problem)

    def headers(self) -> Sequence[str]:
        return [*super().headers(), "ops/conv/cells.hpp"]  # type: ignore[safe-super]

    def _cell(self, problem: Conv) -> dict[str, Argument]:
        arguments = divisor("channels", problem.c)
        for own, cells in zip(Geometry.of(problem).sweeps, self.geometry(problem).sweeps, strict=True):
            arguments |= divisor(f"side_{own.name}", cells.stride * own.axis.stride)
            arguments[f"x_size_{own.name}"] = own.axis.size
        return arguments

    def arguments(self, problem: Conv) -> Mapping[str, Argument]:
        return {**super().arguments(problem), **self._cell(problem)}

    def steps(self, problem: Conv, device: Device) -> Sequence[Step]:
        geometry, elements = self.geometry(problem), self._filter_elements(problem)
        arguments = self._cell(problem) | {"w": Pointer("w"), "filter": Pointer(WORKSPACE)}
        arguments |= {"elements": elements, "k": problem.k, "taps": geometry.taps}
        for own, cells in zip(Geometry.of(problem).sweeps, geometry.sweeps, strict=True):
            values = {**own.axis._asdict(), "window": cells.taps, "lowest": own.reach[0]}
            arguments |= {f"{name}_{own.name}": value for name, value in values.items()}
        pack = self.copy("conv_cell_filter", ceil_div(elements, REPACK_CHUNKS), arguments)
        return self.chained(pack, *super().steps(problem, device))


@dataclass(frozen=True, kw_only=True)
class TiledCellConv(CellConv, TiledConv):
    pass


@dataclass(frozen=True, kw_only=True)
class HopperCellConv(CellConv, HopperConv):
    split_k: int = trait("k{}", default=1)


def cell_convs(spec: Conv, target: Target) -> Iterator[Kernel]:
    if spec.direction != "backward_data":
        return
    if "wgmma" in target.features:
        traits = {"scheduler": "pingpong", "store": "warp", "cells": True}
        yield from (
            HopperCellConv.configure(spec, target, 128, 48, depth, 2, 180, **traits) for depth in _HOPPER_DEPTHS
        )
    yield from one_of_each_shape(TiledCellConv.space(spec, target, cells=True), _WIDTHS)
