"""Convolution on Hopper, where TMA's im2col mode gathers the windows and reads the padding as zeros."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from math import gcd
from operator import mul
from typing import Any, ClassVar

from ..device import Device
from ..kernel import trait
from ..launch import Argument, Pointer, Step, TensorMap, round_up
from ..ops.conv import Conv
from ..targets import Target
from .conv import ConvContraction
from .conv_geometry import CHUNK, MAX_COUNT, Geometry, Sweep
from .hopper import Hopper, matrix_map

_MAX_STRIDE = 8
_CORNER_BITS = {2: 8, 3: 5}


def _corners(sweep: Sweep) -> tuple[int, int]:
    """How far the first and the last pixel's windows start from the two ends of the source."""
    lower = sweep.reach[0]
    return lower, lower + (sweep.pixels - 1) * sweep.stride + 1 - sweep.size


@dataclass(frozen=True, kw_only=True)
class HopperConv(ConvContraction, Hopper):
    entry: ClassVar[str] = "conv_hopper"

    split_k: int = trait("k{}", default=1)

    @property
    def k_major(self) -> tuple[bool, bool]:
        return self.spec.direction != "backward_weight", self.spec.direction == "forward"

    @property
    def granule(self) -> int:
        return self.block_k if self.k_major[0] else self.panel(1)

    @property
    def tile_rows(self) -> int:
        return self.block_m * self.cluster_m

    def stem_layout(self, problem: Conv) -> tuple[int, int]:
        # Each window has to start at a multiple of 16 bytes.
        return round_up(problem.c, CHUNK // gcd(CHUNK, problem.stride_w)), self.granule

    def limit(self, problem: Conv) -> str | None:
        geometry, k = self.geometry(problem), problem.k // problem.groups
        if geometry.c % CHUNK or (k % CHUNK and (problem.direction != "forward" or self.store == "async")):
            return f"TMA needs a group's channels to be a multiple of {CHUNK}"
        summed = {"forward": geometry.c, "backward_data": k}.get(problem.direction, 0)
        if problem.groups > 1 and summed % self.block_k:
            return f"a step of {self.block_k} channels would reach into the next group"
        if geometry.phases > 1 and self.store == "async":
            ragged = geometry.c % self.block_n or any(axis.size % axis.stride for axis in problem.axes)
            if ragged or problem.d * problem.h * problem.w * problem.c > MAX_COUNT:
                return "to store with a stride, TMA needs whole strides, whole tiles of channels and a 31-bit image"
        span = 1 << _CORNER_BITS[problem.dims]
        for sweep in geometry.sweeps:
            lowest, highest = sweep.reach
            corners_fit = all(-span <= 2 * corner < span for corner in _corners(sweep))
            if not corners_fit or highest - lowest >= span or sweep.stride > _MAX_STRIDE:
                return f"TMA takes strides up to {_MAX_STRIDE}, and filters and padding that reach under {span // 2}"
        return super().limit(problem)

    def _window_map(self, geometry: Geometry, pointer: Pointer, channels: int, pitch: int) -> TensorMap:
        sizes = [sweep.size for sweep in geometry.sweeps]
        lower, upper = zip(*map(_corners, geometry.sweeps), strict=True)
        box = (self.panel(0), self.block_m) if self.k_major[0] else (self.panel(1), self.block_k)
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
        if problem.direction == "backward_data":
            arguments["window_map"] = self._window_map(geometry, pointers["y"], problem.k, problem.k)
        else:
            arguments["window_map"] = self._window_map(geometry, pointers["x"], geometry.x_channels, geometry.x_pitch)
        if problem.direction == "backward_weight":
            arguments["matrix_map"] = self.operand_map(0, pointers["y"], (problem.k, geometry.pixels, 1), problem.k, 0)
        else:
            shape = (geometry.c, problem.k, geometry.taps)
            arguments["matrix_map"] = self.operand_map(1, pointers["w"], shape, geometry.taps * geometry.c, geometry.c)
        if self.store == "async" and geometry.phases > 1:
            arguments["out_map"] = self._phase_map(problem, geometry)
        elif self.store == "async":
            output = problem.tensors()[-1]
            columns = output.shape[-1] // problem.groups
            shape, box = (columns, geometry.pixels, problem.groups), (self.strip, 16)
            arguments["out_map"] = matrix_map(Pointer(output.name), self.dtype, shape, output.shape[-1], columns, box)
        return arguments

    def steps(self, problem: Conv, device: Device) -> Sequence[Step]:
        blocks = self.tiles(problem) * self.cluster
        if self.scheduler == "streamk" and device.units % blocks <= device.units // 6:
            # With as many workers on every tile, they all read the same pixels at a time, which L2 then holds.
            device = replace(device, units=device.units - device.units % blocks)
        return super().steps(problem, device)


_ASYNC = {"scheduler": "persistent", "store": "async"}
_WARP = {"scheduler": "persistent", "store": "warp"}
_PINGPONG = {"scheduler": "pingpong", "store": "async"}
_SCATTER = {"scheduler": "pingpong", "store": "warp"}
_STREAM = {"scheduler": "streamk", "store": "warp"}

# block_m, block_n, bytes a step, warpgroups, KiB of stages; then the other traits.
Row = tuple[tuple[int, int, int, int, int], dict[str, Any]]

_PIXEL_ROWS: list[Row] = [
    *(((64, 32, 128, 1, 100), {"split_k": split_k}) for split_k in (1, 2, 4, 8)),
    *(((64, 64, 128, 1, 100), {"split_k": split_k}) for split_k in (1, 2, 4, 8)),
    *(((64, 128, 128, 1, 100), {"split_k": split_k}) for split_k in (1, 2)),
    *(((128, 128, 128, 2, 200), {"split_k": split_k}) for split_k in (1, 2)),
    ((128, 64, 128, 2, 100), {}),
    ((256, 16, 64, 2, 160), _PINGPONG),
    ((256, 32, 32, 2, 120), _PINGPONG),
    ((256, 32, 64, 2, 160), _PINGPONG),
    ((256, 32, 128, 2, 190), _PINGPONG),
    ((128, 32, 128, 2, 200), _PINGPONG),
    ((128, 64, 64, 2, 160), _PINGPONG),
    ((128, 64, 128, 2, 192), _PINGPONG),
    ((256, 64, 128, 2, 200), _PINGPONG),
    ((128, 96, 128, 2, 170), _PINGPONG),
    ((128, 160, 64, 2, 120), _PINGPONG),
    ((64, 192, 64, 2, 160), _PINGPONG),
    ((128, 192, 128, 2, 170), _ASYNC),
    ((64, 128, 128, 2, 192), _PINGPONG),
    ((128, 128, 128, 2, 160), _PINGPONG),
    ((128, 128, 128, 2, 192), _ASYNC),
    ((128, 128, 128, 2, 192), _ASYNC | {"cluster_m": 2}),
    ((192, 128, 128, 3, 200), _ASYNC),
    ((256, 128, 128, 2, 192), _ASYNC),
    ((128, 256, 128, 2, 192), _ASYNC),
    ((128, 256, 128, 2, 192), _ASYNC | {"cluster_m": 2}),
]
_FORWARD_ROWS: list[Row] = [
    ((128, 64, 64, 2, 90), {"stem": True}),
    ((256, 64, 64, 2, 180), _PINGPONG | {"stem": True}),
]
_DATA_ROWS: list[Row] = [
    ((128, 64, 128, 2, 192), _SCATTER),
    ((64, 128, 128, 2, 192), _SCATTER),
    ((128, 128, 128, 2, 192), _SCATTER),
    ((128, 256, 128, 2, 192), _WARP),
]
_WEIGHT_ROWS: list[Row] = [
    *(((64, 64, 128, 1, 100), {"split_k": split_k}) for split_k in (1, 2, 4, 8)),
    *(((128, 128, 128, 2, 200), {"split_k": split_k}) for split_k in (1, 2, 4, 8)),
    *(((128, 192, 128, 2, 200), {"split_k": split_k}) for split_k in (1, 2, 4)),
    *(((128, 256, 128, 2, 200), {"split_k": split_k}) for split_k in (1, 2)),
    *(((m, n, 128, m // 64, 192), _STREAM) for m in (64, 128) for n in (32, 64, 128, 192, 256)),
    ((256, 64, 128, 2, 200), _STREAM),
    ((256, 128, 128, 2, 200), _STREAM),
    ((64, 96, 128, 1, 192), _STREAM | {"stem": True}),
    ((64, 224, 128, 1, 192), _STREAM | {"stem": True}),
]
_ROWS = {
    "forward": _PIXEL_ROWS + _FORWARD_ROWS,
    "backward_data": _PIXEL_ROWS + _DATA_ROWS,
    "backward_weight": _WEIGHT_ROWS,
}


def hopper_convs(spec: Conv, target: Target) -> Iterator[HopperConv]:
    if "wgmma" in target.features:
        kernels = (HopperConv.configure(spec, target, *shape, **traits) for shape, traits in _ROWS[spec.direction])
        yield from filter(HopperConv.legal, kernels)
