"""Backward-data into a few channels, as a forward convolution onto cells of pixels; see cells.hpp."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any, ClassVar

from ...kernel import Kernel, trait
from ...launch import WORKSPACE, Argument, Pointer, Step, ceil_div, round_up
from ...targets import Target
from .geometry import Geometry, Sweep, divisor
from .hopper import HopperConv
from .prepass import REPACK_CHUNKS, ConvPrepass, chained, copy_step
from .problem import Axis, Conv, Direction
from .stem import STEM_CHANNELS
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
class Cells(ConvPrepass):
    adds_zeros: ClassVar[bool] = True

    cells: bool = trait("cells", default=True)

    def direction(self, spec: Conv) -> Direction:
        return "forward"

    def geometry(self, kernel: Any, problem: Conv) -> Geometry:
        return _geometry(problem, kernel.block_n)

    def pointers(self, kernel: Any, problem: Conv) -> dict[str, Pointer]:
        return {"x": Pointer("y"), "w": Pointer(WORKSPACE), "y": Pointer("x")}

    def _filter_elements(self, kernel: Any, problem: Conv) -> int:
        geometry = self.geometry(kernel, problem)
        return geometry.k * geometry.taps * geometry.c

    def workspace(self, kernel: Any, problem: Conv) -> int:
        return round_up(2 * self._filter_elements(kernel, problem), 256)

    def limit(self, kernel: Any, problem: Conv) -> str | None:
        if problem.c > STEM_CHANNELS or problem.groups > 1:
            return f"it is for at most {STEM_CHANNELS} channels and one group"
        if self.workspace(kernel, problem) > _MAX_FILTER_BYTES:
            return "the filter of a cell would take over 16 MiB"
        return None

    def headers(self) -> Sequence[str]:
        return ["ops/conv/cells.hpp"]

    def arguments(self, kernel: Any, problem: Conv) -> dict[str, Argument]:
        arguments = divisor("channels", problem.c)
        for given, cells in zip(Geometry.of(problem).sweeps, self.geometry(kernel, problem).sweeps, strict=True):
            arguments |= divisor(f"side_{given.name}", cells.stride * given.axis.stride)
            arguments[f"x_size_{given.name}"] = given.axis.size
        return arguments

    def steps(self, kernel: Any, problem: Conv, own: Sequence[Step]) -> Sequence[Step]:
        geometry, elements = self.geometry(kernel, problem), self._filter_elements(kernel, problem)
        arguments = self.arguments(kernel, problem) | {"w": Pointer("w"), "filter": Pointer(WORKSPACE)}
        arguments |= {"elements": elements, "k": problem.k, "taps": geometry.taps}
        for given, cells in zip(Geometry.of(problem).sweeps, geometry.sweeps, strict=True):
            values = {**given.axis._asdict(), "window": cells.taps, "lowest": given.reach[0]}
            arguments |= {f"{name}_{given.name}": value for name, value in values.items()}
        pack = copy_step(kernel.target, "conv_cell_filter", ceil_div(elements, REPACK_CHUNKS), arguments)
        return chained(kernel.target, pack, *own)


def cell_convs(spec: Conv, target: Target) -> Iterator[Kernel]:
    if spec.direction != "backward_data":
        return
    if "wgmma" in target.features:
        for depth in _HOPPER_DEPTHS:
            yield Cells().wrap(
                HopperConv.configure(spec, target, 128, 48, depth, 2, 180, scheduler="pingpong", store="warp")
            )
    yield from one_of_each_shape(map(Cells().wrap, TiledConv.space(spec, target)), _WIDTHS)
