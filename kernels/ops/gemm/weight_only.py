"""GEMM of 16-bit activations and plain 4-bit weights, on the tiled main loop; see weight_only.hpp."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from ...arithmetic import maximum
from ...dtypes import DTYPES
from ...families.tiled import Tiled
from ...families.weights import weights_limit
from ...instance import Trait
from ...launch import Argument, Pointer
from ...quantisation import Quantisation
from .problem import Gemm
from .tile import GemmContraction


@dataclass(frozen=True, kw_only=True)
class WeightOnlyGemm(GemmContraction, Tiled):
    entry: ClassVar[str] = "gemm_weight_only"

    @property
    def dequantised(self) -> Quantisation:
        weights: Quantisation = self.spec.quantisations[1]
        return weights

    def headers(self) -> Sequence[str]:
        return [*super().headers(), "ops/gemm/weight_only.hpp"]

    def members(self) -> Mapping[str, Trait]:
        # The loader applies the scales, and leaves none to the epilogue.
        return {**super().members(), "scale_b": 0}

    def arguments(self, problem: Gemm) -> Mapping[str, Argument]:
        return {**super().arguments(problem), **({"zero_b": Pointer("zero_b")} if self.spec.zero_b else {})}

    def limit(self, problem: Gemm) -> str | None:
        a, b, _ = problem.matrices
        if problem.align % 16 or (self.aligned and (a.ld | a.stride) * DTYPES[self.dtype].bytes % 16):
            return "it needs the pointers, and the strides of A, to be multiples of 16 bytes"
        elements = maximum(self.block_m * a.ld, self.block_n * b.ld) + problem.k
        reason = weights_limit(self.dequantised, problem.n, problem.k, b.ld | b.stride)
        return reason or self.buffer_limit(elements, problem.columns, problem.k) or super().limit(problem)
