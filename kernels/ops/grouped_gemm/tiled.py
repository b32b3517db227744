"""Grouped GEMM on the tiled main loop, for any target; see tiled.hpp."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from ...families.tiled import Tiled
from .problem import GroupedGemm
from .tile import GroupedContraction


@dataclass(frozen=True, kw_only=True)
class TiledGrouped(GroupedContraction, Tiled):
    entry: ClassVar[str] = "grouped_gemm"

    def rules(self) -> Mapping[str, bool]:
        return {
            "the groups give enough blocks without splitting K": self.split_k == 1,
            "it can transpose a B that does not run along K": self.spec.layout == "rcr" or self.transposes_operands,
            **super().rules(),
        }

    def limit(self, problem: GroupedGemm) -> str | None:
        reason = self.buffer_limit(max(self.block_m, self.block_n) * problem.k, problem.columns, problem.k)
        return reason or (self.operand_limit(problem) if self.aligned else None) or super().limit(problem)
