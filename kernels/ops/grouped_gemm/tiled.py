"""Grouped GEMM on the tiled main loop, for any target; see tiled.hpp."""

from dataclasses import dataclass
from typing import ClassVar

from ...families.tiled import Tiled
from .problem import GroupedGemm
from .tile import GroupedContraction


@dataclass(frozen=True, kw_only=True)
class TiledGrouped(GroupedContraction, Tiled):
    entry: ClassVar[str] = "grouped_gemm"

    def legal(self) -> bool:
        # Splitting K takes a second launch, and the groups give enough blocks without it.
        return self.split_k == 1 and (self.spec.layout == "rcr" or self.turns_operands) and super().legal()

    def limit(self, problem: GroupedGemm) -> str | None:
        return (self.operand_limit(problem) if self.aligned else None) or super().limit(problem)
