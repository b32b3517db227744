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

    @classmethod
    def has_transposed_operand(cls, spec: Gemm) -> bool:
        return spec.layout != "rcr"

    def rules(self) -> Mapping[str, bool]:
        return {
            "it can transpose an operand that does not run along K": self.spec.layout == "rcr"
            or self.transposes_operands,
            **(self.block_scale_rules(self.spec.scale_b, self.spec.k_major.count(False)) if self.by_block else {}),
            **super().rules(),
        }

    def limit(self, problem: Gemm) -> str | None:
        reason = self.misaligned(problem) if self.aligned else None
        if self.phased:
            a, b, _ = problem.matrices
            scales = problem.m * (problem.k // 32 + 4) if self.spec.scale_a_transposed else 0
            lines_a, lines_b = (
                side if k_major else self.block_k
                for side, k_major in zip((self.block_m, self.block_n), problem.k_major, strict=True)
            )
            elements = maximum(lines_a * a.ld + problem.k, lines_b * b.ld + problem.k, scales)
            reason = reason or self.buffer_limit(elements, problem.columns, problem.k, self.by_block)
        return reason or super().limit(problem)
