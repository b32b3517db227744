"""GEMM's instances for few rows, which feed the matrix cores straight from global memory; see skinny.hpp."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from ...cost_hints import CostHints
from ...device import Device
from ...dtypes import DTYPES
from ...families.atoms import find_atoms
from ...instance import Trait
from ...kernel import trait
from ...launch import Step, ceil_div
from ...targets import Target
from .problem import Gemm
from .tile import GemmContraction

# Rows, columns, threads, and the bytes of each row that a wave loads at a time.
_SHAPES = (
    (16, 16, 128, 512),
    (16, 16, 256, 256),
    (16, 16, 512, 256),
    (16, 32, 256, 256),
    (32, 32, 256, 128),
)
_ATOMS = ("mma", "mfma16", "wmma16")


@dataclass(frozen=True, kw_only=True)
class SkinnyGemm(GemmContraction):
    """`block_k` is what all the waves together load at a time."""

    family: ClassVar[str] = "skinny"
    entry: ClassVar[str] = "gemm_skinny"

    atom: str = trait("{}")

    @property
    def shared_bytes(self) -> int:
        return self.warps * self.block_m * self.block_n * 4

    def rules(self) -> Mapping[str, bool]:
        return {
            "it takes no block scales": not self.by_block,
            "the waves' sums fit in shared memory": self.shared_bytes <= self.target.shared_bytes,
        }

    @property
    def cost_hints(self) -> CostHints:
        return CostHints(atom_speed=find_atoms(self.target, self.dtype)[self.atom].speed)

    def headers(self) -> Sequence[str]:
        return [find_atoms(self.target, self.dtype)[self.atom].header, "ops/gemm/skinny.hpp"]

    def preamble(self) -> str:
        return self.fused.source()

    def members(self) -> Mapping[str, Trait]:
        atom = find_atoms(self.target, self.dtype)[self.atom].cpp
        return {**super().members(), "Atom": f"ByChunks<{atom}>" if self.atom == "mma" else atom, "aligned": True}

    def _grid(self, problem: Gemm) -> tuple[int, int, int]:
        return ceil_div(problem.columns, self.columns), ceil_div(problem.m, self.block_m), problem.batch

    def limit(self, problem: Gemm) -> str | None:
        across, down, batch = self._grid(problem)
        if down > 8:
            return f"it reads B again for every {self.block_m} rows, and takes {8 * self.block_m} at most"
        if problem.k >= 1 << 20:
            return "it does not split K across blocks, and takes less than 2^20"
        if batch > 65535 or across >= 1 << 22:
            return "the grid would be too large"
        return self.misaligned(problem)

    def steps(self, problem: Gemm, device: Device) -> Sequence[Step]:
        arguments = {**self.arguments(problem), **self.epilogue_arguments()}
        return [Step(self.entry, self._grid(problem), self.warps * self.target.wave_size, arguments, self.shared_bytes)]


def skinny_space(spec: Gemm, target: Target) -> Iterator[SkinnyGemm]:
    atom = next((name for name in _ATOMS if name in find_atoms(target, spec.dtype)), None)
    size = DTYPES[spec.dtype].bytes
    if atom is None or size > 2 or spec.layout != "rcr":
        return
    for m, n, threads, depth_bytes in _SHAPES:
        warps = threads // target.wave_size
        yield SkinnyGemm(
            target=target,
            spec=spec,
            block_m=m,
            block_n=n,
            block_k=warps * depth_bytes // size,
            stages=1,
            warps=warps,
            atom=atom,
        )
