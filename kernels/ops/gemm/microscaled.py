"""GEMM of two MXFP4 operands on the tiled main loop; see microscaled.hpp."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from ...arithmetic import maximum
from ...families.amd import MICROSCALED
from ...families.tiled import Tiled
from ...families.tiling import Atom
from ...families.weights import weights_limit
from ...instance import Trait
from ...scalings import SCALE_BLOCK, scaling_members
from ...targets import Target
from .problem import Gemm
from .tile import GemmContraction

_SCALE_BYTES = 2048  # of each operand's tile; see memory/microscaled.hpp


@dataclass(frozen=True, kw_only=True)
class MicroscaledGemm(GemmContraction, Tiled):
    entry: ClassVar[str] = "gemm_microscaled"

    @classmethod
    def atoms(cls, target: Target, dtype: str) -> Mapping[str, Atom]:
        return {MICROSCALED.name: MICROSCALED} if "cdna4" in target.features else {}

    @property
    def stage_bytes(self) -> int:
        return super().stage_bytes + 2 * _SCALE_BYTES

    def headers(self) -> Sequence[str]:
        return [*super().headers(), "ops/gemm/microscaled.hpp"]

    def members(self) -> Mapping[str, Trait]:
        # The matrix cores apply the scales, and leave none to the epilogue.
        return {**super().members(), **scaling_members("none", "none")}

    def limit(self, problem: Gemm) -> str | None:
        a, b, _ = problem.matrices
        if problem.k % SCALE_BLOCK:
            return f"it needs K to be a multiple of {SCALE_BLOCK}"
        if problem.align % 16 or (a.ld | a.stride) % 32:
            return "it needs the pointers, and the strides of A, to be multiples of 16 bytes"
        span = (maximum(self.block_m * a.ld, self.block_n * b.ld) + problem.k) // 2
        reason = weights_limit(problem.quantisations[1], problem.n, problem.k, b.ld | b.stride)
        return reason or self.buffer_limit(span, problem.columns, problem.k) or super().limit(problem)
