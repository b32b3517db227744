"""GEMM's Hopper instances."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import ClassVar, NamedTuple

from ..device import Device
from ..dtypes import DTYPES
from ..instance import Trait
from ..kernel import trait
from ..launch import WORKSPACE, Argument, Pointer, Step, TensorMap, ceil_div, round_up
from ..ops.gemm import Gemm
from .gemm import GemmContraction
from .hopper import Hopper, matrix_map
from .tiled import MAX_WORKSPACE_BYTES


class _Stored(NamedTuple):
    """A or B as it lies in memory."""

    name: str
    length: int
    lines: int
    batches: int
    ld: int
    stride: int
    addressable: bool  # by TMA
    copy_ld: int

    @property
    def copy_elements(self) -> int:
        return 0 if self.addressable else self.batches * self.lines * self.copy_ld


@dataclass(frozen=True, kw_only=True)
class HopperGemm(GemmContraction, Hopper):
    entry: ClassVar[str] = "gemm_hopper"

    split_k: int = trait("k{}", default=1)
    stream: bool = trait("stream", compiled=False, default=False)  # B is read once, so L2 drops it first
    deep: bool = trait("deep", default=False)  # one TMA box holds all panels of a step; needs K in whole panels
    realign: bool = trait("realign", default=False)  # first copies an unaligned A or B into the workspace

    @property
    def k_major(self) -> tuple[bool, bool]:
        spec: Gemm = self.spec
        return spec.k_major

    def _deep(self, operand: int) -> bool:
        whole = self.box_lines(operand) == (self.block_m, self.block_n)[operand]
        return self.deep and self.k_major[operand] and whole and self.block_k > self.panel(operand)

    @property
    def _trims(self) -> bool:
        return self.k_major[0] and self.cluster_n == 1 and not self._deep(0)

    def members(self) -> Mapping[str, Trait]:
        return {**super().members(), "a_deep": self._deep(0), "b_deep": self._deep(1), "a_trims": self._trims}

    def legal(self) -> bool:
        return super().legal() and not (self.realign and (self.scheduler == "streamk" or self.deep))

    def _stored(self, problem: Gemm) -> Iterator[_Stored]:
        size, strides = DTYPES[self.dtype].bytes, problem.strides
        for name, (lines, length) in zip("ab", problem.stored, strict=False):
            ld, stride = strides[f"ld{name}"], strides[f"stride_{name}"]
            batches = problem.batch if stride else 1
            offsets = (ld if lines > 1 else 0) | (stride if batches > 1 else 0)
            addressable = (offsets * size | problem.align) % 16 == 0
            yield _Stored(name, length, lines, batches, ld, stride, addressable, round_up(length, 128 // size))

    def _groups(self, problem: Gemm) -> tuple[int, int]:
        down = ceil_div(problem.m, self.block_m * self.cluster_m)
        return down, ceil_div(problem.columns, self.columns * self.cluster_n)

    def tiles(self, problem: Gemm) -> int:
        return problem.batch * prod(self._groups(problem))

    def workspace(self, problem: Gemm) -> int:
        if self.realign:
            return sum(operand.copy_elements for operand in self._stored(problem)) * DTYPES[self.dtype].bytes
        return super().workspace(problem)

    def limit(self, problem: Gemm) -> str | None:
        addressable = all(operand.addressable for operand in self._stored(problem))
        if not addressable and not self.realign:
            return "TMA needs the pointers and strides of A and B to be multiples of 16 bytes"
        if addressable and self.realign:
            return "A and B are aligned already"
        if self.workspace(problem) > MAX_WORKSPACE_BYTES:
            return "the aligned copies would take over 1 GiB of workspace"
        if self.fused.gated and not self.k_major[1] and problem.columns * DTYPES[self.dtype].bytes % 16:
            return "TMA needs the second half of B to start at a multiple of 16 bytes"
        if (self._deep(0) or self._deep(1)) and problem.k * DTYPES[self.dtype].bytes % 128:
            return "its deep steps need K to be a multiple of 128 bytes"
        if self.scheduler == "single" and max(self._groups(problem)[1], problem.batch) > 65535:
            return "the grid would be too large"
        if self.store == "async":
            counts = problem.columns | problem.strides["ldc"] | problem.strides["stride_c"]
            if (counts * DTYPES[self.out_dtype].bytes | problem.align) % 16:
                return "TMA needs the pointer, width and strides of C to be multiples of 16 bytes"
        return super().limit(problem)

    def arguments(self, problem: Gemm) -> Mapping[str, Argument]:
        # What the first load needs comes first, in one line of the constant cache.
        batched = {f"{operand.name}_batched": int(operand.batches > 1) for operand in self._stored(problem)}
        arguments: dict[str, Argument] = {"m": problem.m, "n": problem.n, "k": problem.k, **batched}
        skipped = -problem.m % self.block_m
        arguments |= {"stream": int(self.stream), "a_skipped_bytes": skipped * self.block_k * DTYPES[self.dtype].bytes}
        arguments |= {"tiles": self.tiles(problem), **self.order(*self._groups(problem)), **super().arguments(problem)}
        offset_bytes = 0
        for index, operand in enumerate(self._stored(problem)):
            pointer, ld, stride = Pointer(operand.name), operand.ld, operand.stride
            if self.realign and not operand.addressable:
                pointer, ld, stride = Pointer(WORKSPACE, offset_bytes), operand.copy_ld, operand.lines * operand.copy_ld
                offset_bytes += operand.copy_elements * DTYPES[self.dtype].bytes
            shape = (operand.length, operand.lines, operand.batches)
            flat = self.operand_map(index, pointer, shape, ld, stride)
            arguments[f"{operand.name}_map"] = _deepen(flat, self.block_k) if self._deep(index) else flat
            if index == 0 and self._trims:
                arguments["a_last_map"] = replace(flat, box=(flat.box[0], self.block_m - skipped, 1))
        if self.store == "async":
            ld, stride = problem.strides["ldc"], problem.strides["stride_c"]
            shape = (problem.columns, problem.m, problem.batch)
            arguments["c_map"] = matrix_map(Pointer("c"), self.out_dtype, shape, ld, stride, (self.strip, 16))
        return arguments

    def steps(self, problem: Gemm, device: Device) -> Sequence[Step]:
        steps = list(super().steps(problem, device))
        if self.scheduler == "single":
            down, across = self._groups(problem)
            steps[0] = replace(steps[0], grid=(down * self.cluster, across, problem.batch))
        return [self._realign_step(problem), replace(steps[0], overlap=True)] if self.realign else steps

    def _realign_step(self, problem: Gemm) -> Step:
        width = 16 // DTYPES[self.dtype].bytes
        arguments: dict[str, Argument] = {"workspace": Pointer(WORKSPACE), **problem.strides}
        for operand in self._stored(problem):
            arguments |= {
                operand.name: Pointer(operand.name),
                f"{operand.name}_length": operand.length,
                f"{operand.name}_lines": operand.lines,
                f"{operand.name}_per_line": operand.copy_ld // width,
                f"{operand.name}_chunks": operand.copy_elements // width,
            }
        grid = (max(1, ceil_div(self.workspace(problem) // 16, 256)), 1, 1)
        return Step("gemm_realign", grid, 256, arguments, overlap=self.overlap)


def _deepen(flat: TensorMap, block_k: int) -> TensorMap:
    length, lines, batches = flat.shape
    line_bytes, batch_bytes = flat.strides_bytes
    width, box_lines, _ = flat.box
    shape, box = (width, lines, length // width, batches), (width, box_lines, block_k // width, 1)
    return replace(flat, shape=shape, strides_bytes=(line_bytes, flat.swizzle_bytes, batch_bytes), box=box)
