"""GEMM on the tiled main loop, for any target; see tiled.hpp."""

from dataclasses import dataclass
from typing import ClassVar

from ...families.tiled import Tiled
from .problem import SCALE_BLOCK, Gemm
from .tile import GemmContraction


@dataclass(frozen=True, kw_only=True)
class TiledGemm(GemmContraction, Tiled):
    entry: ClassVar[str] = "gemm"

    def legal(self) -> bool:
        results = self.block_m * self.block_n // self.threads
        if self.spec.layout != "rcr" and not self.turns_operands:
            return False
        # Block scales need a second set of sums, and a K step inside one block.
        # Under a gate each result has a scale of its own, which takes as many registers as turning does.
        most = (self.fused.gated and self.atom_type.turned_results) or 64
        if self.by_block and (SCALE_BLOCK % self.block_k or (self.threads > 1 and results > most)):
            return False
        return super().legal()

    def limit(self, problem: Gemm) -> str | None:
        return (self.misaligned(problem) if self.aligned else None) or super().limit(problem)
