"""Problems as the shim takes them: which of CK's operations, and its sizes in the order that shim.hpp gives."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar, NamedTuple

from ...device import Device
from ...dtypes import DTYPES
from ...kernel import Kernel
from ...launch import WORKSPACE, Argument, Pointer, Step
from ...ops.conv import Conv
from ...ops.gemm import Gemm
from ...ops.grouped_gemm import GroupedGemm
from ...problem import Problem

MAX_BYTES = (1 << 31) - 1  # of an operand, which CK addresses with 32 bits

_ELEMENTS = {"fp16": "ck::half_t", "bf16": "ck::bhalf_t", "fp32": "float"}
_MAJOR = {"r": "gemm::RowMajor", "c": "gemm::ColumnMajor"}
_CHANNELS_LAST = {2: ("NHWGC", "GKYXC", "NHWGK"), 3: ("NDHWGC", "GKZYXC", "NDHWGK")}


class Family(NamedTuple):
    """One of CK's device operations, for one type and layout. Each is a shim of its own."""

    kind: str
    element: str
    layouts: tuple[str, ...]
    dims: int = 0

    @property
    def library(self) -> str:
        return "device_conv_operations" if self.kind == "CONV" else "device_gemm_operations"

    @property
    def source(self) -> str:
        macros = {f"SHIM_{self.kind}": "", "ELEMENT": self.element, "DIMS": self.dims}
        macros |= {
            f"{name}_LAYOUT": f"ck::tensor_layout::{each}" for name, each in zip("ABC", self.layouts, strict=True)
        }
        return "".join(f"#define {name} {value}\n" for name, value in macros.items())


def family_of(problem: Problem) -> Family | None:
    """By the specialisation alone."""
    if not isinstance(problem, Gemm | GroupedGemm | Conv) or problem.dtype not in _ELEMENTS:
        return None
    element, compiled = _ELEMENTS[problem.dtype], problem.fields.keys() & set(problem.compiled)
    if isinstance(problem, Conv):
        layouts = tuple(f"convolution::{name}" for name in _CHANNELS_LAST[problem.dims])
        return Family("CONV", element, layouts, problem.dims) if compiled <= {"dtype", "dims"} else None
    if not compiled <= {"dtype", "layout"}:
        return None
    if isinstance(problem, GroupedGemm):
        kind = "GROUPED_GEMM"
    else:
        older = problem.dtype == "fp32" or (problem.dtype == "fp16" and problem.layout[0] == "c")
        kind = "GEMM" if older else "UNIVERSAL_GEMM"
    return Family(kind, element, tuple(_MAJOR[letter] for letter in problem.layout))


@lru_cache(maxsize=1024)
def sizes_of(problem: Problem) -> Sequence[int] | None:
    """Of a problem that has a family. None if no instance of it can run these."""
    if problem.alignment_bytes < 16 or any(tensor.span_bytes > MAX_BYTES for tensor in problem.tensors()):
        return None
    if isinstance(problem, Gemm):
        leading = [problem.strides[f"ld{name}"] for name in "abc"]
        # CK checks the sizes against its vector loads, but not the strides.
        widths = [problem.strides[name] for name in ("lda", "ldb", "ldc") if name in problem.fields]
        return (
            None if problem.batch > 1 or any(ld % 8 for ld in widths) else (problem.m, problem.n, problem.k, *leading)
        )
    if isinstance(problem, GroupedGemm):
        return problem.m, problem.n, problem.k, problem.k, _ldb(problem), problem.n, problem.groups
    assert isinstance(problem, Conv)
    sizes: list[int] = []
    for tensor in problem.tensors():
        (first, *spatial, channels), (first_stride, *spatial_strides, _) = tensor.shape, tensor.strides
        if tensor.name == "w":
            first //= problem.groups
        else:
            channels //= problem.groups
        group_stride = first * first_stride if tensor.name == "w" else channels
        sizes += [problem.groups, first, channels, *spatial, group_stride, first_stride, 1, *spatial_strides]
    axes = problem.axes[-problem.dims :]
    return *sizes, *(getattr(axis, name) for name in ("stride", "dilation", "pad") for axis in axes)


def _ldb(problem: GroupedGemm) -> int:
    return problem.k if problem.layout == "rcr" else problem.n


@dataclass(frozen=True, kw_only=True)
class GroupTable(Kernel):
    """Runs before CK's grouped kernel, so that no launch depends on the groups' rows."""

    family: ClassVar[str] = "ck_groups"

    def headers(self) -> Sequence[str]:
        return ["libraries/ck/groups.hpp"]

    def members(self) -> dict[str, int]:
        return {"threads": self.target.wave_size}

    def steps(self, problem: GroupedGemm, device: Device) -> Sequence[Step]:
        arguments: dict[str, Argument] = {name: Pointer(name) for name in ("a", "b", "c", "offsets")}
        arguments |= {"table": Pointer(WORKSPACE), "groups": problem.groups, "n": problem.n, "k": problem.k}
        arguments |= {"ldb": _ldb(problem), "element_bytes": DTYPES[problem.dtype].bytes}
        return [Step("ck_groups", (1, 1, 1), self.target.wave_size, arguments)]
