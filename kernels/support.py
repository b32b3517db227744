"""The profiler's own kernels (tiles/verify.hpp), as steps."""

import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from math import prod
from typing import Any, NamedTuple

from .device import Device
from .errors import TilepickError
from .instance import Trait
from .kernel import Kernel
from .launch import Argument, Pointer, Step, ceil_div, round_up
from .problem import Problem
from .targets import Target
from .tensor import Tensor

ELEMENTS = ("fp32", "fp16", "bf16", "fp8", "fp8_fnuz", "int32", "int8")
LINE_BYTES = 16
MAX_RANK = 6

REPORT = struct.Struct("<3Q5f4x")


class Report(NamedTuple):
    checksum: int
    wrong: int
    example: int
    got: float
    value: float
    tolerance: float
    worst: float
    peak: float


class Draw(IntEnum):
    UNIFORM = 0
    NEAR_ONE = 1
    SIGNS = 2
    POWERS_OF_TWO = 3


def painted_checksum(word: int, size_bytes: int) -> int:
    """What `checksum` gives for a small painted buffer, since the first n odd numbers add up to n squared."""
    return word * (size_bytes // 4) ** 2 % (1 << 64)


@dataclass(frozen=True, kw_only=True)
class Support(Kernel):
    """Each step works on the buffer `data`; some also name `expected`, `report` or `source`."""

    family = "support"

    @property
    def threads(self) -> int:
        return 1 if self.target.platform == "host" else 256

    def headers(self) -> Sequence[str]:
        return ["verify.hpp"]

    def members(self) -> Mapping[str, Trait]:
        return {"threads": self.threads}

    def steps(self, problem: Any, device: Device) -> Sequence[Step]:
        tensor = Tensor.packed("any", "fp32", (1,))
        return [
            self.fill(tensor, Draw.UNIFORM, 0),
            self.paint(LINE_BYTES, 0),
            self.checksum(LINE_BYTES),
            self.compare(tensor, 0),
            self.flush(4 * LINE_BYTES),
            self.spacer(),
            self.occupy(1, 1),
            self.copy_late(LINE_BYTES),
        ]

    def fill(self, tensor: Tensor, draw: Draw, seed: int, density: float = 1.0) -> Step:
        axes = sorted((stride, size) for size, stride in zip(tensor.shape, tensor.strides, strict=True) if stride)
        return self._over_elements("fill", tensor, axes, draw=int(draw), seed=seed, density=float(density))

    def compare(self, tensor: Tensor, poison: int, slack: float = 0.0) -> Step:
        """With `slack`, every tolerance grows by it, and elements that should stay untouched are not looked at."""
        axes = zip(reversed(tensor.strides), reversed(tensor.shape), strict=True)
        pointers = {"expected": Pointer("expected"), "report": Pointer("report")}
        return self._over_elements("compare", tensor, axes, poison=poison, slack=float(slack), **pointers)

    def paint(self, size_bytes: int, word: int) -> Step:
        return self._over("paint", size_bytes // LINE_BYTES, {"word": word})

    def checksum(self, size_bytes: int) -> Step:
        return self._over("checksum", size_bytes // LINE_BYTES, {"report": Pointer("report")}, 8 * self.threads)

    def flush(self, size_bytes: int) -> Step:
        return self._over("flush", size_bytes // (4 * LINE_BYTES), {})

    def copy_late(self, size_bytes: int) -> Step:
        return self._over("copy_late", size_bytes // LINE_BYTES, {"source": Pointer("source")})

    def spacer(self) -> Step:
        return Step("spacer", (1, 1, 1), self.target.wave_size, {"data": Pointer("data")})

    def occupy(self, units: int, rounds: int) -> Step:
        arguments: dict[str, Argument] = {"data": Pointer("data"), "rounds": rounds}
        return Step("occupy", (units, 1, 1), self.target.wave_size, arguments, self.target.shared_bytes)

    def _over(self, entry: str, count: int, more: Mapping[str, Argument], shared_bytes: int = 0) -> Step:
        chunk = round_up(max(ceil_div(count, 2048), 1024), self.threads)
        arguments: dict[str, Argument] = {"data": Pointer("data"), "count": count, "chunk": chunk, **more}
        return Step(entry, (max(ceil_div(count, chunk), 1), 1, 1), self.threads, arguments, shared_bytes)

    def _over_elements(self, entry: str, tensor: Tensor, axes: Iterable[tuple[int, int]], **more: Argument) -> Step:
        """`axes` are (stride, size), fastest first. Those that continue each other merge, which saves divisions."""
        merged: list[tuple[int, int]] = []
        for stride, size in axes:
            if merged and stride == merged[-1][0] * merged[-1][1]:
                merged[-1] = (merged[-1][0], merged[-1][1] * size)
            elif size != 1:
                merged.append((stride, size))
        if len(merged) > MAX_RANK:
            raise TilepickError(f"{tensor.name} has more than {MAX_RANK} separate axes, which cannot be verified")
        more["element"] = ELEMENTS.index(tensor.dtype)
        for axis, (stride, size) in enumerate(merged + [(0, 1)] * (MAX_RANK - len(merged))):
            more[f"size{axis}"], more[f"stride{axis}"] = size, stride
        return self._over(entry, prod(size for _, size in merged), more)


def find_reference(problem: Problem, target: Target) -> Kernel | None:
    """None for a problem that cannot be verified, being keyed only for other tools' results."""
    if any(tensor.dtype not in ELEMENTS for tensor in problem.tensors()):
        return None
    try:
        return problem.reference(target)
    except NotImplementedError:
        return None


@cache
def support(target: Target) -> Support:
    return Support(target=target, spec=None)
