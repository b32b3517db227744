"""GEMM's Hopper instances."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from ...cached import cached
from ...device import Device
from ...dtypes import DTYPES
from ...families.hopper import Hopper, matrix_map
from ...families.tiled import MAX_WORKSPACE_BYTES
from ...instance import Trait
from ...kernel import trait
from ...launch import WORKSPACE, Argument, Pointer, Step, TensorMap, ceil_div, round_up
from .problem import Gemm, Matrix
from .tile import GemmContraction


class _Copy(NamedTuple):
    ld: int
    offset_bytes: int
    size_bytes: int


def _batches(problem: Gemm, matrix: Matrix) -> int:
    return problem.batch if matrix.stride else 1


@dataclass(frozen=True, kw_only=True)
class HopperGemm(GemmContraction, Hopper):
    entry: ClassVar[str] = "gemm_hopper"

    split_k: int = trait("k{}", default=1)
    stream: bool = trait("stream", compiled=False, default=False)  # B is read once, so L2 drops it first
    deep: bool = trait("deep", default=False)  # one TMA box holds all panels of a step; needs K in whole panels
    realign: bool = trait("realign", default=False)  # first copies an unaligned A or B into the workspace

    @cached
    def k_major(self) -> tuple[bool, bool]:
        spec: Gemm = self.spec
        return spec.k_major

    @cached
    def _element_bytes(self) -> int:
        return DTYPES[self.dtype].bytes

    @cached
    def _deep(self) -> tuple[bool, ...]:
        """Whether A's box, and B's, holds all panels of a step."""
        return tuple(
            self.deep and self.k_major[index] and self.box_lines(index) == lines and self.block_k > self.panel(index)
            for index, lines in enumerate((self.block_m, self.block_n))
        )

    @cached
    def _trims(self) -> bool:
        return self.k_major[0] and self.cluster_n == 1 and not self._deep[0]

    def members(self) -> Mapping[str, Trait]:
        return {**super().members(), "a_deep": self._deep[0], "b_deep": self._deep[1], "a_trims": self._trims}

    def legal(self) -> bool:
        return super().legal() and not (self.realign and (self.scheduler == "streamk" or self.deep))

    def _copies(self, problem: Gemm) -> list[_Copy]:
        """Where the aligned copies of A and B go in the workspace. An operand that TMA can read takes no room."""
        copies, offset_bytes = [], 0
        for matrix, addressable in zip(problem.matrices, problem.addressable, strict=False):
            ld = round_up(matrix.length, 128 // self._element_bytes)
            size_bytes = 0 if addressable else _batches(problem, matrix) * matrix.lines * ld * self._element_bytes
            copies.append(_Copy(ld, offset_bytes, size_bytes))
            offset_bytes += size_bytes
        return copies

    def _groups(self, problem: Gemm) -> tuple[int, int]:
        down = ceil_div(problem.m, self.block_m * self.cluster_m)
        return down, ceil_div(problem.columns, self.columns * self.cluster_n)

    def tiles(self, problem: Gemm) -> int:
        down, across = self._groups(problem)
        return problem.batch * down * across

    def workspace(self, problem: Gemm) -> int:
        if self.realign:
            return sum(copy.size_bytes for copy in self._copies(problem))
        return super().workspace(problem)

    def limit(self, problem: Gemm) -> str | None:
        addressable = all(problem.addressable)
        if not addressable and not self.realign:
            return "TMA needs the pointers and strides of A and B to be multiples of 16 bytes"
        if addressable and self.realign:
            return "A and B are aligned already"
        if self.workspace(problem) > MAX_WORKSPACE_BYTES:
            return "the aligned copies would take over 1 GiB of workspace"
        if self.fused.gated and not self.k_major[1] and problem.columns * self._element_bytes % 16:
            return "TMA needs the second half of B to start at a multiple of 16 bytes"
        if any(self._deep) and problem.k * self._element_bytes % 128:
            return "its deep steps need K to be a multiple of 128 bytes"
        if self.scheduler == "single" and max(self._groups(problem)[1], problem.batch) > 65535:
            return "the grid would be too large"
        if self.store == "async":
            c = problem.matrices[2]
            if ((c.length | c.ld | c.stride) * DTYPES[self.out_dtype].bytes | problem.align) % 16:
                return "TMA needs the pointer, width and strides of C to be multiples of 16 bytes"
        return super().limit(problem)

    def arguments(self, problem: Gemm) -> Mapping[str, Argument]:
        a, b, c = problem.matrices
        skipped = -problem.m % self.block_m
        # What the first load needs comes first, in one line of the constant cache.
        arguments: dict[str, Argument] = {
            "m": problem.m,
            "n": problem.n,
            "k": problem.k,
            "a_batched": int(_batches(problem, a) > 1),
            "b_batched": int(_batches(problem, b) > 1),
            "stream": int(self.stream),
            "a_skipped_bytes": skipped * self.block_k * self._element_bytes,
            "tiles": self.tiles(problem),
            **self.order(*self._groups(problem)),
            **super().arguments(problem),
        }
        arguments["a_map"] = a_map = self._map(problem, 0)
        if self._trims:
            arguments["a_last_map"] = replace(a_map, box=(a_map.box[0], self.block_m - skipped, 1))
        arguments["b_map"] = self._map(problem, 1)
        if self.store == "async":
            shape = (c.length, c.lines, problem.batch)
            arguments["c_map"] = matrix_map(Pointer("c"), self.out_dtype, shape, c.ld, c.stride, (self.strip, 16))
        return arguments

    def _map(self, problem: Gemm, operand: int) -> TensorMap:
        matrix = problem.matrices[operand]
        pointer, ld, stride = Pointer(matrix.name), matrix.ld, matrix.stride
        if self.realign and not problem.addressable[operand]:
            copy = self._copies(problem)[operand]
            pointer, ld, stride = Pointer(WORKSPACE, copy.offset_bytes), copy.ld, matrix.lines * copy.ld
        flat = self.operand_map(operand, pointer, (matrix.length, matrix.lines, _batches(problem, matrix)), ld, stride)
        return _deepen(flat, self.block_k) if self._deep[operand] else flat

    def steps(self, problem: Gemm, device: Device) -> Sequence[Step]:
        steps = list(super().steps(problem, device))
        if self.scheduler == "single":
            down, across = self._groups(problem)
            steps[0] = replace(steps[0], grid=(down * self.cluster, across, problem.batch))
        return [self._realign_step(problem), replace(steps[0], overlap=True)] if self.realign else steps

    def _realign_step(self, problem: Gemm) -> Step:
        arguments: dict[str, Argument] = {"workspace": Pointer(WORKSPACE), **problem.strides}
        for matrix, copy in zip(problem.matrices, self._copies(problem), strict=False):
            arguments |= {
                matrix.name: Pointer(matrix.name),
                f"{matrix.name}_length": matrix.length,
                f"{matrix.name}_lines": matrix.lines,
                f"{matrix.name}_per_line": copy.ld * self._element_bytes // 16,
                f"{matrix.name}_chunks": copy.size_bytes // 16,
            }
        grid = (max(1, ceil_div(self.workspace(problem) // 16, 256)), 1, 1)
        return Step("gemm_realign", grid, 256, arguments, overlap=self.overlap)


def _deepen(flat: TensorMap, block_k: int) -> TensorMap:
    length, lines, batches = flat.shape
    line_bytes, batch_bytes = flat.strides_bytes
    width, box_lines, _ = flat.box
    shape, box = (width, lines, length // width, batches), (width, box_lines, block_k // width, 1)
    strides_bytes = line_bytes, flat.swizzle_bytes, batch_bytes
    return TensorMap(flat.pointer, flat.element_bytes, shape, strides_bytes, box, flat.swizzle_bytes)
