"""Copies an A or B that TMA cannot address into the workspace, with aligned lines; see realign.hpp."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

from ...arithmetic import maximum
from ...dtypes import DTYPES
from ...families.tiled import MAX_WORKSPACE_BYTES
from ...kernel import trait
from ...launch import WORKSPACE, Argument, Pointer, Step, ceil_div, round_up
from ...prepass import Prepass
from .problem import Gemm, Matrix

_THREADS = 256


class _Copy(NamedTuple):
    ld: int
    offset_bytes: int
    size_bytes: int


def _copies(problem: Gemm) -> list[_Copy]:
    """Where the copies of A and B go. An operand that TMA can read takes no room."""
    copies, offset_bytes, element_bytes = [], 0, DTYPES[problem.dtype].bytes
    for matrix, addressable in zip(problem.matrices, problem.addressable, strict=False):
        ld = round_up(matrix.length, 128 // element_bytes)
        size_bytes = 0 if addressable else problem.batches(matrix) * matrix.lines * ld * element_bytes
        copies.append(_Copy(ld, offset_bytes, size_bytes))
        offset_bytes += size_bytes
    return copies


@dataclass(frozen=True, kw_only=True)
class Realign(Prepass):
    extra_launches: ClassVar[int] = 1

    realign: bool = trait("realign", default=True)

    def headers(self) -> Sequence[str]:
        return ["ops/gemm/realign.hpp"]

    def rules(self, kernel: Any) -> Mapping[str, bool]:
        return {
            "the copies have the workspace to themselves": not kernel.stores_partials,
            "it copies one weight": kernel.spec.joined == 1,
        }

    def copy_of(self, problem: Gemm, operand: int) -> tuple[Pointer, Matrix]:
        matrix, copy = problem.matrices[operand], _copies(problem)[operand]
        stride = matrix.lines * copy.ld if matrix.stride else 0
        return Pointer(WORKSPACE, copy.offset_bytes), matrix._replace(ld=copy.ld, stride=stride)

    def limit(self, kernel: Any, problem: Gemm) -> str | None:
        if all(problem.addressable):
            return "A and B are aligned already"
        if self.workspace(kernel, problem) > MAX_WORKSPACE_BYTES:
            return "the aligned copies would take over 1 GiB of workspace"
        return None

    def workspace(self, kernel: Any, problem: Gemm) -> int:
        return sum(copy.size_bytes for copy in _copies(problem))

    def steps(self, kernel: Any, problem: Gemm, own: Sequence[Step]) -> Sequence[Step]:
        arguments: dict[str, Argument] = {"workspace": Pointer(WORKSPACE), **problem.strides}
        for matrix, copy in zip(problem.matrices, _copies(problem), strict=False):
            arguments |= {
                matrix.name: Pointer(matrix.name),
                f"{matrix.name}_length": matrix.length,
                f"{matrix.name}_lines": matrix.lines,
                f"{matrix.name}_per_line": copy.ld * DTYPES[problem.dtype].bytes // 16,
                f"{matrix.name}_chunks": copy.size_bytes // 16,
            }
        grid = (maximum(1, ceil_div(self.workspace(kernel, problem) // 16, _THREADS)), 1, 1)
        return [Step("gemm_realign", grid, _THREADS, arguments, overlap=kernel.overlap), replace(own[0], overlap=True)]
