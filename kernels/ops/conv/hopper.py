"""Convolution on Hopper, where TMA's im2col mode gathers the windows and reads the padding as zeros."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from operator import mul
from typing import ClassVar

from ...arithmetic import gcd, maximum, minimum
from ...device import Device
from ...families.hopper import MAX_UNITS, Hopper, matrix_map
from ...instance import Trait
from ...kernel import trait
from ...launch import WORKSPACE, Argument, Pointer, Step, TensorMap, ceil_div, round_up
from .geometry import CHUNK, MAX_COUNT, Geometry, Sweep, divisor
from .problem import Conv
from .tile import ConvContraction

_MAX_STRIDE = 8
_REDUCE_THREADS = 256
_CORNER_BITS = {2: 8, 3: 5}


def _corners(sweep: Sweep) -> tuple[int, int]:
    """How far the first and the last pixel's windows start from the two ends of the source."""
    lower = sweep.reach[0]
    return lower, lower + (sweep.pixels - 1) * sweep.stride + 1 - sweep.size


@dataclass(frozen=True, kw_only=True)
class HopperConv(ConvContraction, Hopper):
    entry: ClassVar[str] = "conv_hopper"
    schedulers: ClassVar[Mapping[str, str]] = {**Hopper.schedulers, "interleaved": "Interleaved"}
    stores: ClassVar[Mapping[str, str]] = {
        **Hopper.stores,
        "rows": "RowStore",
        "scatter": "ScatterStore",
        "parts": "NoStore",
    }

    split_k: int = trait("k{}", default=1)

    @property
    def k_major(self) -> tuple[bool, bool]:
        return self.direction != "backward_weight", self.direction == "forward"

    @property
    def granule(self) -> int:
        return self.block_k if self.k_major[0] else self.panel(1)

    @property
    def tile_rows(self) -> int:
        return self.block_m * self.cluster_m

    @property
    def many_parts(self) -> bool:
        return self.scheduler == "interleaved"

    @property
    def stores_partials(self) -> bool:
        return self.many_parts or super().stores_partials

    @property
    def buffer_bytes(self) -> int:
        slab_bytes = 16 * 2 * self.block_n
        if self.store == "rows":
            return (2 if self.block_n <= 96 else 1) * slab_bytes + 128
        return 0 if self.many_parts else slab_bytes if self.store == "scatter" else super().buffer_bytes

    def members(self) -> Mapping[str, Trait]:
        # ConvTile::recompute reads through the tiled family's views.
        views = {"aligned": True} if self.prepass.adds_zeros else {}
        return {**super().members(), "reduce_threads": _REDUCE_THREADS, **views}

    def limit(self, problem: Conv) -> str | None:
        geometry = self.geometry(problem)
        if geometry.c % CHUNK or (geometry.k % CHUNK and (self.direction != "forward" or self.store == "async")):
            return f"TMA needs a group's channels to be a multiple of {CHUNK}"
        summed = {"forward": geometry.c, "backward_data": geometry.k}.get(self.direction, 0)
        if geometry.groups > 1 and summed % self.block_k:
            return f"a step of {self.block_k} channels would reach into the next group"
        if geometry.phases > 1 and self.store == "async":
            ragged = geometry.c % self.block_n or any(axis.size % axis.stride for axis in problem.axes)
            if ragged or problem.d * problem.h * problem.w * problem.c > MAX_COUNT:
                return "to store with a stride, TMA needs whole strides, whole tiles of channels and a 31-bit image"
        if self.store == "rows":
            columns = geometry.k if self.direction == "forward" else geometry.c
            if geometry.groups > 1 or geometry.phases > 1 or columns > self.block_n or columns % CHUNK:
                return f"it stores whole, adjacent pixels of up to {self.block_n} channels, in multiples of {CHUNK}"
        if self.many_parts and self.tiles(problem) > MAX_UNITS:
            return f"it splits at most {MAX_UNITS} tiles"
        span = 1 << _CORNER_BITS[problem.dims]
        for sweep in geometry.sweeps:
            lowest, highest = sweep.reach
            corners_fit = all(-span <= 2 * corner < span for corner in _corners(sweep))
            if not corners_fit or highest - lowest >= span or sweep.stride > _MAX_STRIDE:
                return f"TMA takes strides up to {_MAX_STRIDE}, and filters and padding that reach under {span // 2}"
        return super().limit(problem)

    def stem_layout(self, problem: Conv) -> tuple[int, int]:
        # Each window has to start at a multiple of 16 bytes.
        return round_up(problem.c, CHUNK // gcd(CHUNK, problem.stride_w)), self.granule

    def _window_box(self) -> tuple[int, int]:
        """The channels and pixels of one copy."""
        return (self.panel(0), self.block_m) if self.k_major[0] else (self.panel(1), self.block_k)

    def window_map(
        self, geometry: Geometry, pointer: Pointer, channels: int, pitch: int, box: tuple[int, int]
    ) -> TensorMap:
        sizes = [sweep.size for sweep in geometry.sweeps]
        lower, upper = zip(*map(_corners, geometry.sweeps), strict=True)
        if geometry.pointwise:
            return matrix_map(pointer, self.dtype, (channels, geometry.pixels, 1), pitch, 0, box)
        return TensorMap(
            pointer,
            element_bytes=2,
            shape=(channels, *sizes, geometry.images),
            strides_bytes=tuple(accumulate(sizes, mul, initial=2 * pitch)),
            box=box,
            swizzle_bytes=2 * box[0],
            lower_corner=lower,
            upper_corner=upper,
            element_strides=(1, *(sweep.stride for sweep in geometry.sweeps), 1),
        )

    def _phase_map(self, problem: Conv, geometry: Geometry) -> TensorMap:
        """The pixels of x in phase 0, with channels that run on through the other phases."""
        axes = [sweep.axis for sweep in geometry.sweeps]
        *pitches, image = accumulate((axis.size for axis in axes), mul, initial=problem.c)
        steps = [pitch * axis.stride for pitch, axis in zip(pitches, axes, strict=True)]
        return TensorMap(
            Pointer("x"),
            element_bytes=2,
            shape=(sum(steps) - sum(pitches) + problem.c, *(sweep.pixels for sweep in geometry.sweeps), problem.n),
            strides_bytes=tuple(2 * step for step in (*steps, image)),
            box=(self.strip, 16),
            swizzle_bytes=2 * self.strip,
            lower_corner=(0,) * problem.dims,
            upper_corner=(0,) * problem.dims,
        )

    def arguments(self, problem: Conv) -> Mapping[str, Argument]:
        geometry, pointers = self.geometry(problem), self.pointers(problem)
        arguments = {**super().arguments(problem), "pointwise": int(geometry.pointwise)}
        arguments |= {f"lower_{sweep.name}": sweep.reach[0] for sweep in geometry.sweeps}
        c, k = self.prepass.pitch(geometry.c), self.prepass.pitch(problem.k)
        source = (pointers["x"], geometry.x_channels, geometry.x_pitch)
        if self.direction == "backward_data":
            source = (pointers["y"], k, k)
        arguments["window_map"] = self.window_map(geometry, *source, self._window_box())
        if self.direction == "backward_weight":
            arguments["matrix_map"] = self.operand_map(0, pointers["y"], (k, geometry.pixels, 1), k, 0)
        else:
            shape = (c, geometry.k * geometry.groups, geometry.taps)
            arguments["matrix_map"] = self.operand_map(1, pointers["w"], shape, geometry.taps * c, c)
        if self.store == "async" and geometry.phases > 1:
            arguments["out_map"] = self._phase_map(problem, geometry)
        elif self.store == "async":
            output = problem.tensors()[-1]
            columns = output.shape[-1] // geometry.groups
            shape, box = (columns, geometry.pixels, geometry.groups), (self.strip, 16)
            arguments["out_map"] = matrix_map(Pointer(output.name), self.dtype, shape, output.shape[-1], columns, box)
        return {**arguments, **self.prepass.arguments(self, problem)}

    def steps(self, problem: Conv, device: Device) -> Sequence[Step]:
        if self.many_parts:
            return self._interleaved_steps(problem, device)
        steps = super().steps(problem, device)
        if self.direction == "backward_weight":
            return steps
        (step,) = steps
        kept_from = minimum(self._filter_laps(problem) * step.grid[0] // self.cluster, MAX_COUNT)
        return [replace(step, arguments={**step.arguments, "filter_kept_from": kept_from})]

    def _filter_laps(self, problem: Conv) -> int:
        """For how many tiles a worker loads the filter. One that all share stays, if its steps divide the ring."""
        geometry = self.geometry(problem)
        steps = geometry.taps * self._padded(geometry) // self.block_k
        one_filter = geometry.groups == geometry.phases == self._grid(geometry)[1] == 1
        return self.stages // steps if one_filter and self.stages % steps == 0 else MAX_COUNT

    def _interleaved_steps(self, problem: Conv, device: Device) -> list[Step]:
        tiles, steps = self.tiles(problem), ceil_div(self.geometry(problem).pixels, self.block_k)
        parts = maximum(minimum(min(device.units, MAX_UNITS) // tiles, steps), 1)
        arguments = {**self.arguments(problem), **self.epilogue_arguments(), "workspace": Pointer(WORKSPACE)}
        arguments |= {**divisor("tiles", tiles), **divisor("parts", parts), "workers": tiles * parts}
        grid = (tiles, self.block_m // self.reduce_rows(_REDUCE_THREADS), 1)
        shared_bytes = self.reduce_bytes(_REDUCE_THREADS)
        return [
            Step(self.entry, (tiles * parts, 1, 1), self.threads, arguments, self.shared_bytes),
            Step(f"{self.entry}_reduce", grid, _REDUCE_THREADS, arguments, shared_bytes, overlap=True),
        ]
