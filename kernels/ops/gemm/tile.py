"""What GEMM's families share; see tile.hpp."""

from collections.abc import Mapping
from dataclasses import dataclass

from ...dtypes import DTYPES
from ...families.tiled import Contraction
from ...instance import Trait
from ...launch import Argument, Pointer, ceil_div
from ...prepass import Prepass
from ...scalings import scaling_members
from .problem import SUFFIXES, Gemm


def layout_members(spec: Gemm) -> dict[str, Trait]:
    return {
        "a_k_major": spec.k_major[0],
        "b_k_major": spec.k_major[1],
        **scaling_members(spec.scale_a, spec.scale_b),
        **({"scale_a_transposed": True} if spec.scale_a_transposed else {}),
        **({"b_strips": True} if spec.b_format == "strips" else {}),
    }


def size_arguments(problem: Gemm) -> dict[str, Argument]:
    return {"m": problem.m, "n": problem.n, "k": problem.k, **problem.strides}


@dataclass(frozen=True, kw_only=True)
class GemmContraction(Contraction):
    """The arguments of tile.hpp."""

    prepass: Prepass | None = None

    @property
    def out_dtype(self) -> str:
        return str(self.spec.result_dtype)

    @property
    def by_block(self) -> bool:
        return "block128" in (self.spec.scale_a, self.spec.scale_b)

    def members(self) -> Mapping[str, Trait]:
        return {**super().members(), **layout_members(self.spec)}

    def misaligned(self, problem: Gemm) -> str | None:
        """Why A and B cannot be read in whole, aligned chunks of 16 bytes, if they cannot."""
        a, b, _ = problem.matrices
        along_b = problem.k if problem.k_major[1] else problem.columns
        counts = a.length | along_b | a.ld | b.ld | a.stride | b.stride
        if (counts * DTYPES[self.dtype].bytes | problem.align) % 16:
            return "it needs the pointers, strides and contiguous sizes of A and B to be multiples of 16 bytes"
        return None

    def tiles_n(self, problem: Gemm) -> int:
        """Each weight of a joined GEMM starts a tile of its own."""
        if problem.joined == 1:
            return ceil_div(problem.columns, self.columns)
        return sum(ceil_div(width, self.columns) for width in problem.widths)

    def tiles(self, problem: Gemm) -> int:
        return problem.batch * ceil_div(problem.m, self.block_m) * self.tiles_n(problem)

    def arguments(self, problem: Gemm) -> Mapping[str, Argument]:
        scales = [name for name in ("scale_a", "scale_b") if getattr(self.spec, name) != "none"]
        return {
            **{name: Pointer(name) for name in ("a", "b", "c", *scales)},
            **size_arguments(problem),
            "tiles_m": ceil_div(problem.m, self.block_m),
            "tiles_n": self.tiles_n(problem),
            "align": problem.align,
            **(self._joined_arguments(problem) if problem.joined > 1 else {}),
        }

    def _joined_arguments(self, problem: Gemm) -> dict[str, Argument]:
        """Those of joined.hpp. The plain ones describe the first weight."""
        arguments: dict[str, Argument] = {t.name: Pointer(t.name) for t in problem.tensors() if t.name[-1] in "23"}
        if self.fused.gated:
            return arguments
        first_tile = 0
        for suffix, before, width in zip(SUFFIXES[1:], problem.widths, problem.widths[1:], strict=False):
            first_tile += ceil_div(before, self.columns)
            arguments |= {f"n{suffix}": width, f"first_tile{suffix}": first_tile}
        return arguments | {"n": problem.columns}
