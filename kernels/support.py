"""The profiler's own kernels (tiles/verify.hpp), as steps."""

import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache
from importlib.util import find_spec
from math import prod
from typing import Any, NamedTuple

from .device import Device
from .dtypes import DTYPES
from .errors import TilepickError
from .function_reference import FunctionReference
from .instance import Trait
from .kernel import Kernel
from .launch import Argument, Pointer, Step, ceil_div, round_up
from .problem import Problem
from .quantisation import WHOLE
from .targets import Target
from .tensor import Tensor
from .toolchain.program import Program

# The types that can be filled with random values, in the order of verify.hpp. All but 4-bit ones can be checked too.
ELEMENTS = (
    "fp32", "fp16", "bf16", "fp8", "fp8_fnuz", "e8m0",
    "int64", "int32", "int8", "uint8", "bool",
    "int4", "uint4", "fp4",
)  # fmt: skip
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


class _Axis(NamedTuple):
    stride: int
    size: int
    group: int = WHOLE  # elements that share a scale
    scale_stride: int = 0


def painted_checksum(word: int, size_bytes: int) -> int:
    """What `checksum` gives for a small painted buffer, since the first n odd numbers add up to n squared."""
    return word * (size_bytes // 4) ** 2 % (1 << 64)


@dataclass(frozen=True, kw_only=True)
class Support(Kernel):
    """Each step works on the buffer `data`; some also name others, such as `expected` and `report`."""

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
            self.compare(replace(tensor, role="updated"), 0),
            self.excuse(tensor),
            self.flush(4 * LINE_BYTES),
            self.spacer(),
            self.occupy(1, 1),
            self.copy_late(LINE_BYTES),
        ]

    def fill(self, tensor: Tensor, draw: Draw, seed: int, density: float = 1.0, factor: float = 1.0) -> Step:
        """A share `density` of exact values is not zero. `factor` multiplies every value."""
        if DTYPES[tensor.dtype].bits == 4:  # by whole bytes, since two threads cannot each write half of one
            axes = [_Axis(1, tensor.span_bytes)]
        else:
            axes = sorted(_Axis(*axis) for axis in zip(tensor.strides, tensor.shape, strict=True) if axis[0])
        values = {"draw": int(draw), "seed": seed, "density": float(density), "factor": float(factor)}
        return self._over_elements("fill", tensor, axes, values)

    def compare(self, tensor: Tensor, poison: int, slack: float = 0.0, scale_dtype: str = "fp32") -> Step:
        """With `slack`, every tolerance grows by it, and elements that should stay untouched are not looked at.

        These addresses are 0 where they do not apply: `source`, an updated tensor's copy from before the run;
        `scales`, of a quantised one; and `scales_expected`, if the kernel writes those too.
        """
        quantisation, scales, rank = tensor.quantisation, tensor.scales, len(tensor.shape)
        groups = quantisation.group_shape(rank) if quantisation else (WHOLE,) * rank
        axes = map(_Axis, tensor.strides, tensor.shape, groups, scales.strides if scales else (0,) * rank)
        values: dict[str, Argument] = {
            **{name: Pointer(name) for name in ("expected", "report", "source", "scales", "scales_expected")},
            "poison": poison,
            "slack": float(slack),
            "quantised": int(quantisation is not None),
            "scale_element": ELEMENTS.index(scale_dtype),
        }
        entry = "compare_any" if quantisation or tensor.role == "updated" else "compare"
        return self._over_elements(entry, tensor, reversed(list(axes)), values)

    def excuse(self, tensor: Tensor) -> Step:
        """Let anything pass where the expected value in `data` is out of range, or is not the one in `source`."""
        largest = 2.0**127 if tensor.quantisation else min(DTYPES[tensor.dtype].largest, 2.0**127)
        values: dict[str, Argument] = {"source": Pointer("source"), "report": Pointer("report")}
        return self._over("excuse", tensor.elements, values | {"largest": float(largest)})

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

    def _over_elements(self, entry: str, tensor: Tensor, axes: Iterable[_Axis], values: Mapping[str, Argument]) -> Step:
        """`axes` come fastest first. Those that continue each other merge, which saves divisions."""
        merged: list[_Axis] = []
        for axis in (axis for axis in axes if axis.size != 1):
            last = merged[-1] if merged else None
            if last and axis.stride == last.stride * last.size and axis.group == last.group == WHOLE:
                merged[-1] = _Axis(last.stride, last.size * axis.size)
            else:
                merged.append(axis)
        if len(merged) > MAX_RANK:
            raise TilepickError(f"{tensor.name} has more than {MAX_RANK} separate axes, which cannot be verified")
        merged = merged or [_Axis(1, 1)]
        arguments = {**values, "element": ELEMENTS.index(tensor.dtype)}
        for at, axis in enumerate(merged + [_Axis(0, 1)] * (MAX_RANK - len(merged))):
            arguments |= {f"{name}{at}": value for name, value in axis._asdict().items()}
        return self._over(entry, prod(axis.size for axis in merged), arguments)


def find_reference(problem: Problem, target: Target) -> Kernel | FunctionReference | None:
    """None for a problem that cannot be verified here, such as one that is keyed only for other tools' results."""
    try:
        reference = problem.reference(target)
    except NotImplementedError:
        return None
    if isinstance(reference, FunctionReference) and find_spec(reference.library) is None:
        return None
    return reference if all(map(_checkable, problem.tensors())) else None


def _checkable(tensor: Tensor) -> bool:
    if tensor.written:
        return tensor.dtype in ELEMENTS and DTYPES[tensor.dtype].bits >= 8
    return tensor.dtype in ELEMENTS or tensor.contents is not None


def checking_programs(problem: Problem, target: Target) -> list[Program]:
    """What has to be compiled before candidates can be verified on the problem."""
    reference = problem.reference(target)
    return [support(target).program, *([reference.program] if isinstance(reference, Kernel) else [])]


@cache
def support(target: Target) -> Support:
    return Support(target=target, spec=None)
