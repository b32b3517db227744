"""GEMM on the tiled main loop, for any target; see tiled.hpp."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from ...families.tiled import Tiled
from ...scalings import SCALE_BLOCK
from .problem import Gemm
from .tile import GemmContraction


@dataclass(frozen=True, kw_only=True)
class TiledGemm(GemmContraction, Tiled):
    entry: ClassVar[str] = "gemm"

    def rules(self) -> Mapping[str, bool]:
        results = self.block_m * self.block_n // self.threads
        # Under a gate each result has a scale of its own, which takes as many registers as transposing does.
        most = (self.fused.gated and self.atom_type.transposed_results) or 64
        return {
            "it can transpose an operand that does not run along K": self.spec.layout == "rcr"
            or self.transposes_operands,
            "a step lies inside one block of scales": not self.by_block or SCALE_BLOCK % self.block_k == 0,
            "registers are left for the scaled sums": not self.by_block or self.threads == 1 or results <= most,
            **super().rules(),
        }

    def limit(self, problem: Gemm) -> str | None:
        return (self.misaligned(problem) if self.aligned else None) or super().limit(problem)
