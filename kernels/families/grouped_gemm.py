"""Grouped GEMM's instances and its reference."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from ..device import Device
from ..dtypes import DTYPES
from ..instance import Trait
from ..kernel import Kernel, trait
from ..launch import Argument, Pointer, Step, ceil_div
from ..ops.grouped_gemm import GroupedGemm
from ..targets import Target
from .hopper import ASYNC, PINGPONG, Hopper, Row, matrix_map
from .reference import PATCH_SIDE, Reference, patches
from .tiled import Contraction, Tiled

_STRIP_ROWS = 16


def _sizes(problem: GroupedGemm) -> dict[str, Argument]:
    return {"groups": problem.groups, "m": problem.m, "n": problem.n, "k": problem.k}


@dataclass(frozen=True, kw_only=True)
class GroupedContraction(Contraction):
    """The arguments of grouped_gemm_tile.hpp."""

    def members(self) -> Mapping[str, Trait]:
        return {**super().members(), "b_k_major": self.spec.layout == "rcr"}

    def tiles(self, problem: GroupedGemm) -> int:
        return (problem.m // self.block_m + problem.groups) * ceil_div(problem.columns, self.columns)

    def arguments(self, problem: GroupedGemm) -> Mapping[str, Argument]:
        pointers = {name: Pointer(name) for name in ("a", "b", "offsets", "c")}
        return {**pointers, **_sizes(problem), "tiles_n": ceil_div(problem.columns, self.columns)}

    def operand_limit(self, problem: GroupedGemm) -> str | None:
        """Why A and B cannot be read in aligned chunks of 16 bytes, if so."""
        if problem.k % 8 or (problem.layout == "rrr" and problem.columns % 8):
            return "it needs the rows of A and B to be multiples of 16 bytes"
        return None

    def limit(self, problem: GroupedGemm) -> str | None:
        return "it takes an n under 2^31" if problem.n >= 1 << 31 else super().limit(problem)


@dataclass(frozen=True, kw_only=True)
class TiledGrouped(GroupedContraction, Tiled):
    entry: ClassVar[str] = "grouped_gemm"

    def legal(self) -> bool:
        # Splitting K takes a second launch, and the groups give enough blocks without it.
        return self.split_k == 1 and (self.spec.layout == "rcr" or self.turns_operands) and super().legal()

    def limit(self, problem: GroupedGemm) -> str | None:
        return (self.operand_limit(problem) if self.aligned else None) or super().limit(problem)


@dataclass(frozen=True, kw_only=True)
class HopperGrouped(GroupedContraction, Hopper):
    entry: ClassVar[str] = "grouped_gemm_hopper"

    split_k: int = trait("k{}", default=1)

    @property
    def k_major(self) -> tuple[bool, bool]:
        return True, self.spec.layout == "rcr"

    def limit(self, problem: GroupedGemm) -> str | None:
        if self.store == "async" and problem.columns % 8:
            return "TMA needs the rows of C to be multiples of 16 bytes"
        if problem.m >= (1 << 31) - 1024:
            return "TMA takes sizes under 2^31"
        return self.operand_limit(problem) or super().limit(problem)

    def arguments(self, problem: GroupedGemm) -> Mapping[str, Argument]:
        groups, m, n, k, columns = problem.groups, problem.m, problem.n, problem.k, problem.columns
        length, lines = (k, n) if self.k_major[1] else (n, k)
        arguments = {
            **super().arguments(problem),
            "band": self.band,
            "a_map": self.operand_map(0, Pointer("a"), (k, m, 1), k, 0),
            "b_map": self.operand_map(1, Pointer("b"), (length, lines, groups), length, n * k),
        }
        if self.store == "async":
            before = Pointer("c", -_STRIP_ROWS * columns * DTYPES[self.dtype].bytes)
            shape, box = (columns, _STRIP_ROWS, m + 1), (self.strip, _STRIP_ROWS)
            arguments["c_map"] = matrix_map(before, self.dtype, shape, columns, columns, box)
        return arguments


_HOPPER_ROWS: list[Row] = [
    ((16, 64, 256, 1, 64), {"swap": True}),
    ((16, 128, 256, 1, 110), {"swap": True}),
    ((32, 128, 128, 1, 100), {"swap": True}),
    ((64, 64, 256, 1, 200), ASYNC),
    ((64, 128, 128, 1, 200), ASYNC),
    ((64, 128, 256, 1, 200), ASYNC),
    ((64, 256, 128, 2, 200), PINGPONG),
    ((128, 128, 128, 2, 200), PINGPONG),
    ((128, 128, 128, 2, 200), PINGPONG | {"cluster_n": 2}),
    ((128, 256, 128, 2, 200), {"scheduler": "persistent", "store": "warp"}),
    ((128, 256, 128, 2, 200), ASYNC),
    ((128, 256, 128, 2, 200), ASYNC | {"cluster_m": 2}),
    ((128, 256, 128, 2, 200), ASYNC | {"cluster_n": 2}),
    ((256, 128, 128, 2, 200), ASYNC | {"cluster_n": 2}),
]


def grouped_space(spec: GroupedGemm, target: Target) -> Iterator[Kernel]:
    if "wgmma" in target.features:
        kernels = (HopperGrouped.configure(spec, target, *shape, **traits) for shape, traits in _HOPPER_ROWS)
        yield from filter(HopperGrouped.legal, kernels)
    yield from TiledGrouped.space(spec, target)


@dataclass(frozen=True, kw_only=True)
class GroupedReference(Reference):
    def headers(self) -> Sequence[str]:
        return ["grouped_gemm_reference.hpp"]

    def preamble(self) -> str:
        return str(self.spec.fused.source(exact=True))

    def members(self) -> Mapping[str, Trait]:
        types = {"T": str(DTYPES[self.spec.dtype].cpp), "Fused": "tile::Fused"}
        return {**super().members(), **types, "b_k_major": self.spec.layout == "rcr"}

    def steps(self, problem: GroupedGemm, device: Device) -> Sequence[Step]:
        most = patches(problem.m + problem.groups * PATCH_SIDE, problem.columns)
        return [self.step("grouped_gemm_reference", problem, most, _sizes(problem))]
