"""GEMM's instances and its reference."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, get_args

from ..device import Device
from ..dtypes import DTYPES
from ..instance import Trait
from ..launch import Argument, Pointer, Step, ceil_div
from ..ops.gemm import SCALE_BLOCK, Gemm, Scaling
from .reference import Reference, patches
from .tiled import Contraction, Tiled


def _members(spec: Gemm) -> dict[str, Trait]:
    return {
        "a_k_major": spec.k_major[0],
        "b_k_major": spec.k_major[1],
        "scale_a": get_args(Scaling).index(spec.scale_a),
        "scale_b": get_args(Scaling).index(spec.scale_b),
    }


def _sizes(problem: Gemm) -> dict[str, Argument]:
    return {"m": problem.m, "n": problem.n, "k": problem.k, **problem.strides}


@dataclass(frozen=True, kw_only=True)
class GemmContraction(Contraction):
    """The arguments of gemm_tile.hpp."""

    @property
    def out_dtype(self) -> str:
        return str(self.spec.dtypes[2])

    @property
    def by_block(self) -> bool:
        return "block128" in (self.spec.scale_a, self.spec.scale_b)

    def members(self) -> Mapping[str, Trait]:
        return {**super().members(), **_members(self.spec)}

    def misaligned(self, problem: Gemm) -> str | None:
        """Why A and B cannot be read in whole, aligned chunks of 16 bytes, if they cannot."""
        a, b, _ = problem.matrices
        along_b = problem.k if problem.k_major[1] else problem.columns
        counts = a.length | along_b | a.ld | b.ld | a.stride | b.stride
        if (counts * DTYPES[self.dtype].bytes | problem.align) % 16:
            return "it needs the pointers, strides and contiguous sizes of A and B to be multiples of 16 bytes"
        return None

    def tiles(self, problem: Gemm) -> int:
        return problem.batch * ceil_div(problem.m, self.block_m) * ceil_div(problem.columns, self.columns)

    def arguments(self, problem: Gemm) -> Mapping[str, Argument]:
        scales = [name for name in ("scale_a", "scale_b") if getattr(self.spec, name) != "none"]
        return {
            **{name: Pointer(name) for name in ("a", "b", "c", *scales)},
            **_sizes(problem),
            "tiles_m": ceil_div(problem.m, self.block_m),
            "tiles_n": ceil_div(problem.columns, self.columns),
            "align": problem.align,
        }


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


@dataclass(frozen=True, kw_only=True)
class GemmReference(Reference):
    def headers(self) -> Sequence[str]:
        return ["gemm_reference.hpp"]

    def preamble(self) -> str:
        return str(self.spec.fused.source(exact=True))

    def members(self) -> Mapping[str, Trait]:
        a, _, c = (str(DTYPES[dtype].cpp) for dtype in self.spec.dtypes)
        return {**super().members(), **_members(self.spec), "T": a, "C": c, "Fused": "tile::Fused"}

    def steps(self, problem: Gemm, device: Device) -> Sequence[Step]:
        each = patches(problem.m, problem.columns)
        sizes = {**_sizes(problem), "batch": problem.batch, "patches": each}
        return [self.step("gemm_reference", problem, problem.batch * each, sizes)]
