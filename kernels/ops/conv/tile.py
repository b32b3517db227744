"""Convolution as an implicit GEMM: what its families and their variants have in common."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import get_args

from ...arithmetic import maximum
from ...device import Device
from ...families.tiled import Contraction
from ...instance import Trait
from ...kernel import trait
from ...launch import Argument, Pointer, Step, ceil_div, round_up
from .geometry import CHUNK, MAX_COUNT, Geometry, divisor, is_depthwise, range_limit
from .prepass import REPACK_CHUNKS, ConvPrepass, repack_threads
from .problem import Conv, Direction


def direction_member(direction: Direction, dims: int) -> dict[str, Trait]:
    return {"direction": get_args(Direction).index(direction), "dims": dims}


@dataclass(frozen=True, kw_only=True)
class ConvContraction(Contraction):
    """The arguments of tile.hpp."""

    stem: bool = trait("stem", default=False)  # the pre-pass of that name sets it
    prepass: ConvPrepass = field(default_factory=ConvPrepass)

    @property
    def direction(self) -> Direction:
        """Of the contraction, which need not be the problem's."""
        return self.prepass.direction(self.spec)

    @property
    def granule(self) -> int:
        """What each tap's channels are padded to a multiple of."""
        return CHUNK

    @property
    def tile_rows(self) -> int:
        return self.block_m

    def geometry(self, problem: Conv) -> Geometry:
        return self.prepass.geometry(self, problem)

    def stem_layout(self, problem: Conv) -> tuple[int, int]:
        """For the stem pre-pass: the channels of a pixel in the copy of x, and what a filter row is padded to."""
        return problem.c, 1

    def _padded(self, geometry: Geometry) -> int:
        if self.direction == "backward_weight":
            return geometry.c if geometry.c % self.granule == 0 else round_up(geometry.c, self.block_n)
        return round_up(geometry.c if self.direction == "forward" else geometry.k, self.granule)

    def _grid(self, geometry: Geometry) -> tuple[int, int]:
        if self.direction == "backward_weight":
            rows, columns = geometry.k, geometry.taps * self._padded(geometry)
        else:
            rows, columns = geometry.pixels, geometry.k if self.direction == "forward" else geometry.c
        return ceil_div(rows, self.tile_rows), ceil_div(columns, self.block_n)

    def tiles(self, problem: Conv) -> int:
        geometry = self.geometry(problem)
        down, across = self._grid(geometry)
        return geometry.groups * geometry.phases * down * across

    def pointers(self, problem: Conv) -> dict[str, Pointer]:
        return self.prepass.pointers(self, problem)

    def limit(self, problem: Conv) -> str | None:
        if problem.groups > 1 and is_depthwise(problem):
            return "a depthwise layer would use one column of its tile"
        geometry = self.geometry(problem)
        if maximum(geometry.taps * maximum(self._padded(geometry), geometry.c), self.tiles(problem)) > MAX_COUNT:
            return "it counts tiles and the elements of a filter in 31 bits"
        return range_limit(problem) or super().limit(problem)

    @property
    def many_parts(self) -> bool:
        """Whether its second kernel is that of reduce.hpp."""
        return self.direction == "backward_weight"

    def reduce_rows(self, threads: int) -> int:
        return max(self.block_m // 64, 1) if self.many_parts else super().reduce_rows(threads)

    def reduce_bytes(self, threads: int) -> int:
        return max(16 * threads, 4 * self.reduce_rows(threads) * self.block_n)

    def members(self) -> Mapping[str, Trait]:
        sizes = {"repack_threads": repack_threads(self.target), "repack_chunks": REPACK_CHUNKS}
        return {**super().members(), **direction_member(self.direction, self.spec.dims), **sizes}

    def arguments(self, problem: Conv) -> Mapping[str, Argument]:
        geometry = self.geometry(problem)
        down, across = self._grid(geometry)
        return {
            **self.pointers(problem),
            **geometry.arguments(),
            **divisor("padded", self._padded(geometry)),
            **divisor("tiles_m", down),
            **divisor("tiles_n", across),
            "tiles": self.tiles(problem),
            "c": geometry.c,
            "k": geometry.k,
            "x_pitch": geometry.x_pitch,
            "w_pitch": geometry.taps * geometry.c,
            "y_pitch": geometry.k * geometry.groups,
        }

    def steps(self, problem: Conv, device: Device) -> Sequence[Step]:
        main, *rest = super().steps(problem, device)  # type: ignore[safe-super]
        if self.many_parts:
            rest = [replace(step, shared_bytes=self.reduce_bytes(step.threads)) for step in rest]
        return [main, *rest]
