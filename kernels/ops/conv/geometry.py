"""A convolution as the kernels see it: the arguments of geometry.hpp."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import prod
from typing import NamedTuple

from ...arithmetic import gcd, maximum
from ...launch import Argument, ceil_div, reciprocal, round_up
from .problem import Axis, Conv

# Pixels and taps are counted in 32 bits, with room for a last tile's overhang. Addresses have 64.
MAX_COUNT = (1 << 31) - (1 << 12)
MAX_COORDINATE = 1 << 29
DEPTHWISE_TAPS = 128
CHUNK = 8  # elements in 16 bytes


def divisor(name: str, value: int) -> dict[str, Argument]:
    """The two arguments of a Divisor."""
    return {name: value, f"by_{name}": reciprocal(value)}


class Sweep(NamedTuple):
    """How the grid of pixels moves over the source along one axis."""

    name: str
    axis: Axis
    out: int
    backward: bool

    @property
    def size(self) -> int:
        return self.out if self.backward else self.axis.size

    @property
    def pixels(self) -> int:
        return ceil_div(self.axis.size, self.axis.stride) if self.backward else self.out

    @property
    def stride(self) -> int:
        return 1 if self.backward else self.axis.stride

    @property
    def taps(self) -> int:
        """The most that one pixel has."""
        _, filter_, stride, _, dilation = self.axis
        return ceil_div(filter_, stride // gcd(stride, dilation)) if self.backward else filter_

    @property
    def reach(self) -> tuple[int, int]:
        """The lowest and highest coordinates in the source that the first pixel meets, in any phase."""
        _, _, stride, pad, _ = self.axis
        if self.backward:
            return ceil_div(pad - self.axis.reach + 1, stride), (pad + stride - 1) // stride
        return -pad, self.axis.reach - 1 - pad

    def arguments(self) -> dict[str, Argument]:
        values = {**self.axis._asdict(), "out": self.out, "by_fewer_taps": reciprocal(maximum(self.taps - 1, 1))}
        values |= divisor("pixels", self.pixels) | divisor("taps", self.taps)
        return {f"{name}_{self.name}": value for name, value in values.items()}


@dataclass(frozen=True)
class Geometry:
    sweeps: tuple[Sweep, ...]  # width first
    images: int
    groups: int
    c: int  # of a group, as the filter stores them
    k: int  # of a group
    x_channels: int  # that exist in a pixel of x, over all groups
    x_pitch: int

    @staticmethod
    @lru_cache(maxsize=64)  # every instance asks, when a problem is first selected for
    def of(problem: Conv) -> "Geometry":
        backward = problem.direction == "backward_data"
        named = zip("whd"[: problem.dims], reversed(problem.axes), strict=False)
        sweeps = tuple(Sweep(name, axis, axis.out, backward) for name, axis in named)
        c, k = problem.c // problem.groups, problem.k // problem.groups
        return Geometry(sweeps, problem.n, problem.groups, c, k, problem.c, problem.c)

    def folded(self, channels: int, granule: int) -> "Geometry":
        """Over a copy of x with stored padding and `channels` a pixel, in which a filter row is one wide tap."""
        _, axis, out, _ = self.sweeps[0]
        width = Sweep("w", Axis(out + (axis.filter - 1) // axis.stride, 1, 1, 0, 1), out, False)
        run = axis.filter * channels
        sweeps = (width, *self.sweeps[1:])
        return Geometry(sweeps, self.images, 1, round_up(run, granule), self.k, run, axis.stride * channels)

    @cached_property
    def pixels(self) -> int:
        return self.images * prod(sweep.pixels for sweep in self.sweeps)

    @cached_property
    def taps(self) -> int:
        return prod(sweep.axis.filter for sweep in self.sweeps)

    @cached_property
    def phases(self) -> int:
        return prod(sweep.axis.stride for sweep in self.sweeps if sweep.backward)

    @cached_property
    def pointwise(self) -> bool:
        """Whether each pixel meets just the source's pixel of the same number."""
        return all(
            (sweep.axis.filter, sweep.axis.pad, sweep.stride, sweep.pixels) == (1, 0, 1, sweep.size)
            for sweep in self.sweeps
        )

    def arguments(self) -> dict[str, Argument]:
        arguments: dict[str, Argument] = {"pixels": self.pixels, **divisor("phases", self.phases)}
        for sweep in self.sweeps:
            arguments |= sweep.arguments()
        return arguments


def is_depthwise(problem: Conv) -> bool:
    """Whether it is for the depthwise family, which keeps a block's taps in shared memory."""
    return problem.groups == problem.c == problem.k and problem.taps <= DEPTHWISE_TAPS


@lru_cache(maxsize=64)
def range_limit(problem: Conv) -> str | None:
    if maximum(problem.in_pixels, problem.out_pixels, problem.c, problem.k, problem.taps) > MAX_COUNT:
        return "it counts pixels, taps and channels in 31 bits"
    if any(axis.size + 2 * axis.pad + axis.stride * axis.dilation > MAX_COORDINATE for axis in problem.axes):
        return "it takes padded sizes under 2^29"
    return None
