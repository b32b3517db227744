"""What grouped GEMM's families share; see tile.hpp."""

from collections.abc import Mapping
from dataclasses import dataclass

from ...dtypes import DTYPES
from ...families.tiled import Contraction
from ...instance import Trait
from ...launch import Argument, Pointer, ceil_div
from ...scalings import scaling_members
from .problem import GroupedGemm


def size_arguments(problem: GroupedGemm) -> dict[str, Argument]:
    return {"groups": problem.groups, "m": problem.m, "n": problem.n, "k": problem.k}


@dataclass(frozen=True, kw_only=True)
class GroupedContraction(Contraction):
    """The arguments of tile.hpp."""

    @property
    def out_dtype(self) -> str:
        return str(self.spec.dtypes[2])

    @property
    def by_block(self) -> bool:
        return "block128" in (self.spec.scale_a, self.spec.scale_b)

    def members(self) -> Mapping[str, Trait]:
        # The scales of 4-bit weights are applied as those are widened, which leaves none for the sums.
        scalings = (self.spec.scale_a, self.spec.scale_b) if self.spec.eight_bits else ("none", "none")
        return {**super().members(), "b_k_major": self.spec.layout == "rcr", **scaling_members(*scalings)}

    def tiles(self, problem: GroupedGemm) -> int:
        return (problem.m // self.block_m + problem.groups) * ceil_div(problem.columns, self.columns)

    def arguments(self, problem: GroupedGemm) -> Mapping[str, Argument]:
        pointers = {name: Pointer(name) for name in ("a", "b", "offsets", "c")}
        pointers |= {t.name: Pointer(t.name) for t in problem.tensors() if t.name in ("scale_a", "scale_b", "zero_b")}
        return {**pointers, **size_arguments(problem), "tiles_n": ceil_div(problem.columns, self.columns)}

    def operand_limit(self, problem: GroupedGemm) -> str | None:
        """Why A and B cannot be read in aligned chunks of 16 bytes, if so."""
        if problem.k * DTYPES[self.dtype].bytes % 16 or (problem.layout == "rrr" and problem.columns % 8):
            return "it needs the rows of A and B to be multiples of 16 bytes"
        return None

    def limit(self, problem: GroupedGemm) -> str | None:
        return "it takes an n under 2^31" if problem.n >= 1 << 31 else super().limit(problem)
