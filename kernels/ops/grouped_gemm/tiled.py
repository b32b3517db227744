"""Grouped GEMM on the tiled main loop, for any target; see tiled.hpp."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from ...arithmetic import maximum
from ...families.tiled import Tiled
from ...families.weights import weights_limit
from ...quantisation import Quantisation
from .problem import GroupedGemm
from .tile import GroupedContraction


@dataclass(frozen=True, kw_only=True)
class TiledGrouped(GroupedContraction, Tiled):
    entry: ClassVar[str] = "grouped_gemm"

    @classmethod
    def has_transposed_operand(cls, spec: GroupedGemm) -> bool:
        return spec.layout != "rcr"

    @property
    def dequantised(self) -> Quantisation | None:
        return self.spec.quantisations[1] if self.spec.weight_only else None

    def rules(self) -> Mapping[str, bool]:
        return {
            "the groups give enough blocks without splitting K": self.split_k == 1,
            "it can transpose a B that does not run along K": self.spec.layout == "rcr" or self.transposes_operands,
            **(self.block_scale_rules(self.spec.scale_b) if self.by_block else {}),
            **super().rules(),
        }

    def limit(self, problem: GroupedGemm) -> str | None:
        reason = self.dequantised and weights_limit(self.dequantised, problem.n, problem.k)
        elements = max(self.block_m, self.block_n) * problem.k
        if self.has_transposed_operand(problem):
            elements = maximum(elements, self.block_k * problem.n)
        reason = reason or self.buffer_limit(elements, problem.columns, problem.k, self.by_block)
        return reason or (self.operand_limit(problem) if self.aligned else None) or super().limit(problem)
