"""GEMM on the tiled main loop, for any target; see tiled.hpp."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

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
        return (self.misaligned(problem) if self.aligned else None) or super().limit(problem)
