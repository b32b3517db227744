"""GEMM's Hopper instances."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from ...arithmetic import maximum
from ...cached import cached
from ...cost_hints import CostHints
from ...device import Device
from ...dtypes import DTYPES
from ...families.hopper import Hopper, matrix_map
from ...families.packed_weights import PackedWeights
from ...instance import Trait
from ...kernel import trait
from ...launch import Argument, Pointer, Step, TensorMap, ceil_div
from .problem import Gemm
from .realign import Realign
from .requantise import output_scale_arguments
from .tile import GemmContraction

# A joined GEMM's first load also needs to know its weight, within the same line of the constant cache.
_FIRST_IF_JOINED = ("m", "k", "a_batched", "b_batched", "stream", "a_skipped_bytes", "first_tile2", "first_tile3")


@dataclass(frozen=True, kw_only=True)
class HopperGemm(GemmContraction, Hopper):
    entry: ClassVar[str] = "gemm_hopper"

    split_k: int = trait("k{}", default=1)
    stream: bool = trait("stream", compiled=False, default=False)  # B is read once, so L2 drops it first
    deep: bool = trait("deep", default=False)  # one TMA box holds all panels of a step; needs K in whole panels
    realign: bool = trait("realign", default=False)  # the pre-pass of that name sets it

    @cached
    def k_major(self) -> tuple[bool, bool]:
        spec: Gemm = self.spec
        return spec.k_major

    @cached
    def packed(self) -> PackedWeights | None:
        packed = self.spec.b_format == "fragments"
        return PackedWeights(self.spec.quantisations[1], self.columns, self.block_k) if packed else None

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

    @property
    def cost_hints(self) -> CostHints:
        # TMA fills the rows past the end of A more slowly than it reads rows.
        return super().cost_hints._replace(empty_cost=0 if self._trims else 0.5)

    def members(self) -> Mapping[str, Trait]:
        members = {**super().members(), "a_deep": self._deep[0], "b_deep": self._deep[1], "a_trims": self._trims}
        if self.store == "quantising":
            members["Quantised"] = str(DTYPES[self.spec.out_dtype].cpp)
        # The pipeline applies the scales of packed weights, and leaves none for the sums.
        return members | {"scale_b": 0} if self.packed else members

    def _groups(self, problem: Gemm) -> tuple[int, int]:
        down = ceil_div(problem.m, self.block_m * self.cluster_m)
        return down, ceil_div(self.tiles_n(problem), self.cluster_n)

    def tiles(self, problem: Gemm) -> int:
        down, across = self._groups(problem)
        return problem.batch * down * across

    def limit(self, problem: Gemm) -> str | None:
        if not isinstance(self.prepass, Realign) and not all(problem.addressable):
            return "TMA needs the pointers and strides of A and B to be multiples of 16 bytes"
        if self.fused.gated and not self.k_major[1] and problem.columns * self._element_bytes % 16:
            return "TMA needs the second half of B to start at a multiple of 16 bytes"
        if reason := self.quantised_limit(problem.columns):
            return reason
        if any(self._deep) and problem.k * self._element_bytes % 128:
            return "its deep steps need K to be a multiple of 128 bytes"
        if self.scheduler == "single" and maximum(self._groups(problem)[1], problem.batch) > 65535:
            return "the grid would be too large"
        if self.store in ("async", "quantising"):
            c = problem.matrices[2]
            if (
                (c.length | c.ld | c.stride | problem.n2 | problem.n3) * DTYPES[self.out_dtype].bytes | problem.align
            ) % 16:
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
            "a_batched": int(problem.batches(a) > 1),
            "b_batched": int(problem.batches(b) > 1),
            "stream": int(self.stream),
            "a_skipped_bytes": skipped * self.block_k * self._element_bytes,
            "tiles": self.tiles(problem),
            **self.order(*self._groups(problem)),
            **super().arguments(problem),
        }
        arguments["a_map"] = a_map = self._map(problem, 0)
        if self._trims:
            arguments["a_last_map"] = replace(a_map, box=(a_map.box[0], self.block_m - skipped, 1))
        if self.packed:
            arguments |= self.packed.maps("b", "scale_b", "zero_b", problem.n, problem.k)
        else:
            arguments["b_map"] = self._map(problem, 1)
        if self.store == "async":
            shape = (c.length, c.lines, problem.batch)
            arguments["c_map"] = matrix_map(Pointer("c"), self.out_dtype, shape, c.ld, c.stride, (self.strip, 16))
        if self.store == "quantising":
            arguments |= output_scale_arguments(problem)
        if problem.joined == 1:
            return arguments
        first = {name: arguments[name] for name in _FIRST_IF_JOINED if name in arguments}
        return first | arguments | self._joined_maps(problem)

    def _joined_maps(self, problem: Gemm) -> dict[str, Argument]:
        maps: dict[str, Argument] = {}
        for tensor in problem.tensors():
            name, n = tensor.name, tensor.shape[-1]
            if name in ("b2", "b3"):
                flat = self.operand_map(1, Pointer(name), (problem.k, n, 1), problem.k, 0)
                maps[f"{name}_map"] = _deepen(flat, self.block_k) if self._deep[1] else flat
            elif name in ("c2", "c3") and self.store == "async":
                box = (self.strip, 16)
                maps[f"{name}_map"] = matrix_map(Pointer(name), self.out_dtype, (n, problem.m, 1), n, 0, box)
        return maps

    def _map(self, problem: Gemm, operand: int) -> TensorMap:
        matrix = problem.matrices[operand]
        pointer = Pointer(matrix.name)
        if isinstance(self.prepass, Realign) and not problem.addressable[operand]:
            pointer, matrix = self.prepass.copy_of(problem, operand)
        shape = (matrix.length, matrix.lines, problem.batches(matrix))
        flat = self.operand_map(operand, pointer, shape, matrix.ld, matrix.stride)
        return _deepen(flat, self.block_k) if self._deep[operand] else flat

    def steps(self, problem: Gemm, device: Device) -> Sequence[Step]:
        steps = list(super().steps(problem, device))
        if self.scheduler == "single":
            down, across = self._groups(problem)
            steps[0] = replace(steps[0], grid=(down * self.cluster, across, problem.batch))
        return steps


def _deepen(flat: TensorMap, block_k: int) -> TensorMap:
    length, lines, batches = flat.shape
    line_bytes, batch_bytes = flat.strides_bytes
    width, box_lines, _ = flat.box
    shape, box = (width, lines, length // width, batches), (width, box_lines, block_k // width, 1)
    strides_bytes = line_bytes, flat.swizzle_bytes, batch_bytes
    return TensorMap(flat.pointer, flat.element_bytes, shape, strides_bytes, box, flat.swizzle_bytes)
