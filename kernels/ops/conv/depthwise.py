"""Depthwise convolution's own instances; see depthwise.hpp."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from ...arithmetic import maximum
from ...device import Device
from ...dtypes import DTYPES
from ...instance import Trait
from ...kernel import Kernel, trait
from ...launch import WORKSPACE, Argument, Pointer, Step, ceil_div, round_up
from ...targets import Target
from .geometry import CHUNK, DEPTHWISE_TAPS, MAX_COUNT, Geometry, divisor, is_depthwise, range_limit
from .problem import DEPTHWISE_FILTERS, Conv
from .tile import direction_member

_REDUCE_ELEMENTS = 8


def _filters(spec: Conv) -> list[tuple[int, int]]:
    """The sides and strides to compile for. With a stride, backward-data's phases have windows of different sizes."""
    phased = spec.direction == "backward_data"
    return [(side, stride) for side, stride in DEPTHWISE_FILTERS if spec.dims == 2 and not (phased and stride > 1)]


def _compiled_filter(problem: Conv) -> tuple[int, int] | None:
    own = problem.filter_w, problem.stride_w
    square = own == (problem.filter_h, problem.stride_h) and problem.dilation_h == problem.dilation_w == 1
    return own if square and own in _filters(problem) else None


@dataclass(frozen=True, kw_only=True)
class Depthwise(Kernel):
    family: ClassVar[str] = "depthwise"

    block_m: int = trait("{}")  # pixels
    block_n: int = trait("x{}")  # channels
    strip: int = trait("p{}")  # pixels a thread
    vector: int = trait("v{}")  # channels a thread
    filter: int = trait("f{}", default=0)  # the side of the square filter that it is compiled for, or 0 for any
    stride: int = trait("u{}", default=0)  # likewise
    blocks: int = trait("b{}", compiled=False)  # that share the work, at most

    @property
    def _weight(self) -> bool:
        return bool(self.spec.direction == "backward_weight")

    @property
    def _lanes(self) -> int:
        return self.block_m // self.strip

    @property
    def threads(self) -> int:
        return 1 if self.target.platform == "host" else self._lanes * self.block_n // self.vector

    @property
    def _runs(self) -> int:
        """Filter rows that one thread has the registers for."""
        return 3 if self.filter == 3 else 1

    @property
    def _block_taps(self) -> int:
        return self._runs * max(self.filter, 1)

    def headers(self) -> Sequence[str]:
        return ["ops/conv/depthwise.hpp"]

    def preamble(self) -> str:
        return str(self.spec.fused.source())

    def members(self) -> Mapping[str, Trait]:
        cpp = str(DTYPES[self.spec.dtype].cpp)
        sizes = {"threads": self.threads, "runs": self._runs, "reduce_elements": _REDUCE_ELEMENTS}
        direction = direction_member(self.spec.direction, self.spec.dims)
        return {"T": cpp, "C": cpp, "Fused": "tile::Fused", **direction, **sizes}

    def limit(self, problem: Conv) -> str | None:
        if not is_depthwise(problem):
            return f"it needs one channel of x and of y a group, and at most {DEPTHWISE_TAPS} taps"
        if problem.c % self.vector:
            return f"it needs the channels to be a multiple of {self.vector}"
        compiled = _compiled_filter(problem)
        if self.filter and compiled != (self.filter, self.stride):
            return f"it is compiled for a {self.filter}x{self.filter} filter with stride {self.stride} and no dilation"
        # Keeping the slow fallbacks out spares the tuner, and the choice that is made before any tuning.
        if not self.filter and ((compiled and problem.c % 2 == 0) or (self.vector == 1 and problem.c % CHUNK == 0)):
            return "another depthwise instance suits this filter and these channels better"
        if maximum(self._blocks(problem) * self.threads, problem.taps * problem.c) > MAX_COUNT:
            return "the grid would be too large"
        return range_limit(problem)

    def _strips(self, geometry: Geometry) -> tuple[int, int]:
        """In a row, and in all."""
        width = geometry.sweeps[0].pixels
        return ceil_div(width, self.strip), ceil_div(width, self.strip) * (geometry.pixels // width)

    def _bands(self, problem: Conv) -> int:
        """Blocks that take the same pixels and channels, each with its own taps."""
        return ceil_div(problem.taps, self._block_taps) if self._weight else Geometry.of(problem).phases

    def _part_strips(self, problem: Conv) -> int:
        """Of one block."""
        parts = maximum(self.blocks // (ceil_div(problem.c, self.block_n) * self._bands(problem)), 1)
        return round_up(ceil_div(self._strips(Geometry.of(problem))[1], parts), self._lanes)

    def _parts(self, problem: Conv) -> int:
        return ceil_div(self._strips(Geometry.of(problem))[1], self._part_strips(problem))

    def _blocks(self, problem: Conv) -> int:
        return ceil_div(problem.c, self.block_n) * self._bands(problem) * self._parts(problem)

    def workspace(self, problem: Conv) -> int:
        return 4 * self._parts(problem) * problem.taps * problem.c if self._weight else 0

    def steps(self, problem: Conv, device: Device) -> Sequence[Step]:
        geometry = Geometry.of(problem)
        row_strips, strips = self._strips(geometry)
        arguments: dict[str, Argument] = {
            **{name: Pointer(name) for name in (*"xwy", *self.spec.fused.operands)},
            **geometry.arguments(),
            **divisor("slabs", ceil_div(problem.c, self.block_n)),
            **divisor("row_strips", row_strips),
            "strips": strips,
            "part_strips": self._part_strips(problem),
            "c": problem.c,
            "taps": problem.taps,
        }

        def step(entry: str, blocks: int, floats: int) -> Step:
            overlap = entry.endswith("reduce") and "wgmma" in self.target.features
            return Step(entry, (blocks, 1, 1), self.threads, arguments, 4 * floats, overlap=overlap)

        if not self._weight:
            return [step("depthwise", self._blocks(problem), (self.filter**2 or DEPTHWISE_TAPS) * self.block_n)]
        arguments |= {"workspace": Pointer(WORKSPACE), "parts": self._parts(problem)}
        arguments |= divisor("bands", self._bands(problem))
        reducers = ceil_div(problem.taps * problem.c, _REDUCE_ELEMENTS)
        return [
            step("depthwise_weight", self._blocks(problem), self._lanes * self._block_taps * self.block_n),
            step("depthwise_weight_reduce", reducers, max(self.threads, _REDUCE_ELEMENTS)),
        ]


# block_m, block_n, strip, vector.
_ANY_FILTER = ((128, 32, 4, 8), (128, 64, 4, 8), (32, 32, 4, 1))
_KNOWN_FILTER = ((128, 32, 4, 8), (64, 64, 4, 8), (56, 32, 7, 2))
_MANY_TAPS = ((56, 32, 7, 2), (28, 64, 7, 2), (64, 32, 4, 4))


def depthwise_convs(spec: Conv, target: Target) -> Iterator[Depthwise]:
    weight = spec.direction == "backward_weight"
    rows = [(shape, 0, 0) for shape in _ANY_FILTER]
    for side, stride in _filters(spec):
        rows += [(shape, side, stride) for shape in (_MANY_TAPS if weight or side > 3 else _KNOWN_FILTER)]
    for (block_m, block_n, strip, vector), side, stride in rows:
        if vector == 8 and stride == 2 and "rdna3" in target.features:  # it would spill
            continue
        for blocks in (512, 1024) if weight else (512, 2048):
            yield Depthwise(
                target=target,
                spec=spec,
                block_m=block_m,
                block_n=block_n,
                strip=strip,
                vector=vector,
                filter=side,
                stride=stride,
                blocks=blocks,
            )
