"""Grouped GEMM on Hopper; see hopper.hpp."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from ...cached import cached
from ...dtypes import DTYPES
from ...families.hopper import Hopper, matrix_map
from ...families.packed_weights import PackedWeights
from ...kernel import trait
from ...launch import Argument, Pointer, TensorMap
from .problem import GroupedGemm
from .tile import GroupedContraction

_STRIP_ROWS = 16


@dataclass(frozen=True, kw_only=True)
class HopperGrouped(GroupedContraction, Hopper):
    entry: ClassVar[str] = "grouped_gemm_hopper"

    split_k: int = trait("k{}", default=1)

    @property
    def k_major(self) -> tuple[bool, bool]:
        return True, self.spec.layout == "rcr"

    @cached
    def packed(self) -> PackedWeights | None:
        return PackedWeights(self.spec.quantisations[1], self.columns, self.block_k) if self.spec.weight_only else None

    def limit(self, problem: GroupedGemm) -> str | None:
        if self.store == "async" and problem.columns % 8:
            return "TMA needs the rows of C to be multiples of 16 bytes"
        if reason := self.quantised_limit(problem.columns):
            return reason
        if problem.m >= (1 << 31) - 1024:
            return "TMA takes sizes under 2^31"
        return self.operand_limit(problem) or super().limit(problem)

    def arguments(self, problem: GroupedGemm) -> Mapping[str, Argument]:
        groups, m, n, k, columns = problem.groups, problem.m, problem.n, problem.k, problem.columns
        length, lines = (k, n) if self.k_major[1] else (n, k)
        arguments = {
            **super().arguments(problem),
            "band": self.band,
            "a_map": self.operand_map(0, Pointer("a"), (k, m, 1), k, 0),
        }
        if self.packed:
            arguments |= self.packed.maps("b", "scale_b", "zero_b", n, k, groups)
        else:
            arguments["b_map"] = self.operand_map(1, Pointer("b"), (length, lines, groups), length, n * k)
        if self.store == "async":
            arguments["c_map"] = ragged_store_map(Pointer("c"), self.out_dtype, m, columns, self.strip)
        return arguments


def ragged_store_map(c: Pointer, dtype: str, rows: int, columns: int, strip: int) -> TensorMap:
    """What `store_box` in hopper.hpp expects."""
    before = Pointer(c.tensor, c.offset_bytes - _STRIP_ROWS * columns * DTYPES[dtype].bytes)
    return matrix_map(before, dtype, (columns, _STRIP_ROWS, rows + 1), columns, columns, (strip, _STRIP_ROWS))
