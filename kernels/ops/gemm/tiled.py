"""GEMM on the tiled main loop, for any target; see tiled.hpp."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from ...arithmetic import maximum
from ...families.tiled import Tiled
from .problem import Gemm
from .tile import GemmContraction


@dataclass(frozen=True, kw_only=True)
class TiledGemm(GemmContraction, Tiled):
    entry: ClassVar[str] = "gemm"

    def rules(self) -> Mapping[str, bool]:
        return {
            "it can transpose an operand that does not run along K": self.spec.layout == "rcr"
            or self.transposes_operands,
            **(self.block_scale_rules() if self.by_block else {}),
            **super().rules(),
        }

    def limit(self, problem: Gemm) -> str | None:
        reason = self.misaligned(problem) if self.aligned else None
        if self.phased:
            a, b, _ = problem.matrices
            scales = problem.m * (problem.k // 32 + 4) if self.spec.scale_a_transposed else 0
            elements = maximum(self.block_m * a.ld + problem.k, self.block_n * b.ld + problem.k, scales)
            reason = reason or self.buffer_limit(elements, problem.columns, problem.k, self.by_block)
        return reason or super().limit(problem)
