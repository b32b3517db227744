"""The warp-specialised contraction of pipelines/hopper_mainloop.hpp: TMA, wgmma, clusters and persistent blocks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import gcd
from typing import Any, ClassVar, Self

from ..arithmetic import maximum, minimum
from ..cost_hints import CostHints
from ..device import Device
from ..dtypes import DTYPES
from ..instance import Trait
from ..kernel import trait
from ..launch import WORKSPACE, Argument, Pointer, Step, TensorMap, ceil_div, round_up
from ..scalings import SCALE_BLOCK
from ..targets import KIB, Target
from .order import fast_grouped_order
from .packed_weights import PackedWeights
from .tiled import Contraction
from .wgmma import wgmma_source, wgmma_widths

# Workspace is sized before the device is known. No Hopper part has more multiprocessors.
MAX_UNITS = 144

# The arguments of `Hopper.configure`: block_m, block_n, bytes a step, warpgroups, KiB of stages; then the other traits.
Row = tuple[tuple[int, int, int, int, int], dict[str, Any]]
ASYNC = {"scheduler": "persistent", "store": "async"}
PINGPONG = {"scheduler": "pingpong", "store": "async"}


@dataclass(frozen=True, kw_only=True)
class Hopper(Contraction):
    """`warps` counts the consumers' warps. `split_k` blocks share a tile's K inside a cluster."""

    family: ClassVar[str] = "hopper"
    # The C++ type for each value of `scheduler` and `store`. An operation may add its own.
    schedulers: ClassVar[Mapping[str, str]] = {
        "single": "SingleTile",
        "persistent": "Persistent",
        "pingpong": "Persistent",
        "streamk": "StreamK",
    }
    stores: ClassVar[Mapping[str, str]] = {
        "block": "BlockStore",
        "warp": "WarpStore",
        "async": "AsyncStore",
        "transposed": "TransposedStore",
        "quantising": "QuantisingStore",
    }

    # Compiled in here, unlike in the tiled family: the exchange among the cluster's blocks is unrolled.
    split_k: int = trait("k{}", default=1)
    scheduler: str = trait("{}")
    store: str = trait("{}")
    swap: bool = trait("swap", default=False)  # computes the transpose, so that M may be any multiple of 8
    cluster_m: int = trait("cm{}", default=1)  # blocks down M that share each load of B
    cluster_n: int = trait("cn{}", default=1)  # blocks along N that share each load of A
    band: int = trait("band{}", compiled=False, default=8)
    eager: bool = trait("eager", default=False)  # frees a stage before the next multiply, so more loads are in flight
    overlap: bool = trait("overlap", compiled=False, default=False)  # sets up while the previous kernel ends

    @classmethod
    def configure(
        cls, spec: Any, target: Target, m: int, n: int, depth: int, groups: int, kib: int, **traits: Any
    ) -> Self:
        """An instance with `depth` bytes a step and as many stages as fit in `kib` of shared memory."""
        kernel = cls(
            target=target,
            spec=spec,
            block_m=m,
            block_n=n,
            block_k=depth,
            stages=1,
            warps=4 * groups,
            **{"scheduler": "single", "store": "block", **traits},
        )
        kernel = replace(kernel, block_k=depth // DTYPES[kernel.dtype].bytes)
        kernel = replace(kernel, stages=min(kib * KIB // kernel.stage_bytes, 24))
        while kernel.stages > 2 and kernel.shared_bytes > target.shared_bytes:
            kernel = replace(kernel, stages=kernel.stages - 1)
        return kernel

    @property
    def k_major(self) -> tuple[bool, bool]:
        """Whether the lines of A and of B run along K."""
        return True, True

    @property
    def by_block(self) -> bool:
        return False

    @property
    def packed(self) -> PackedWeights | None:
        """B, if it is 4-bit weights."""
        return None

    @property
    def stage_bytes(self) -> int:
        if self.packed is None:
            return super().stage_bytes
        halves, a_bytes = self.block_n // self.columns, self.block_m * self.block_k * DTYPES[self.dtype].bytes
        return round_up(a_bytes + halves * self.packed.step_bytes, KIB)

    @property
    def consumers(self) -> int:
        return self.warps // 4

    @property
    def cluster(self) -> int:
        return self.split_k * self.cluster_m * self.cluster_n

    @property
    def promote(self) -> bool:
        return self.dtype == "fp8"

    @property
    def _sides(self) -> tuple[int, int]:
        """Rows of wgmma's left and right operands in shared memory."""
        return (self.block_n, self.block_m) if self.swap else (self.block_m, self.block_n)

    @property
    def _team(self) -> int:
        """Warpgroups that share a tile."""
        return 1 if self.scheduler == "pingpong" else self.consumers

    @property
    def _left_rows(self) -> int:
        return round_up(self._sides[0], 64 * self._team)

    @property
    def atom_n(self) -> int:
        right = self._sides[1]
        # A promoted run needs registers of its own.
        return right // 2 if self.promote and right > 192 else right

    @property
    def sum_registers(self) -> int:
        return self._left_rows * self._sides[1] // (128 * self._team) + (self.atom_n // 2 if self.promote else 0)

    @property
    def registers(self) -> int:
        """What consumers raise their registers to, taking the producer's; 0 where they have enough as launched."""
        if self.consumers == 1 or self.sum_registers <= (112 if self.consumers == 2 else 64):
            return 0
        return 232 if self.consumers == 2 else 160

    @property
    def threads(self) -> int:
        # Only a whole warpgroup can give up its registers.
        return 128 * self.consumers + (128 if self.registers else max(self.copiers, 32))

    @property
    def copiers(self) -> int:
        """Producer threads that copy what TMA cannot."""
        return 32 if self.by_block else 0

    @property
    def _span(self) -> int:
        """Columns that are sure to share a block's scale."""
        return gcd(self.columns, SCALE_BLOCK)

    @property
    def strip(self) -> int:
        """Output columns that a warp stores at a time, or for the transposed store the rows that a team does."""
        if self.store == "transposed":
            return gcd(self.block_m, 32 if self.block_n <= 128 else 16)
        if self.store == "async":
            return gcd(self.columns, 128 // DTYPES[self.out_dtype].bytes)
        return gcd(self.columns, 32 if self.fused.gated else 64)

    @property
    def _pipeline_bytes(self) -> int:
        return self.stages * self.stage_bytes

    @property
    def buffer_bytes(self) -> int:
        """Each consumer warp's room for regrouping. Asynchronous stores take what is left, up to all their strips."""
        if self.store == "block":
            halves = 2 if self.fused.gated else 1
            pieces = self._left_rows // (64 * self._team) * self._sides[1] // 8 // halves
            return max(ceil_div(pieces, self.split_k) * halves * (self.split_k - 1), 1) * 512
        if self.store == "transposed":
            return round_up(ceil_div(self.strip * (self.block_n + 4) * 4, 4 * self._team), 16)
        if self.store == "quantising":
            return 16 * SCALE_BLOCK
        if self.store == "warp":
            return 16 * self.strip * (8 if self.fused.gated else 4)
        strip_bytes = 16 * self.strip * DTYPES[self.out_dtype].bytes
        room = (self.target.shared_bytes - self._pipeline_bytes - self._barrier_bytes) // self.warps
        return strip_bytes * (self._strips if self.staged else max(1, min(self._strips, room // strip_bytes)))

    @property
    def _strips(self) -> int:
        return self.columns // self.strip * self._left_rows // (64 * self._team)

    @property
    def staged(self) -> bool:
        """Whether a residual is copied into the store's buffers during the multiplies, at the cost of stages."""
        matrices = sum(stage.operand == "matrix" for stage in self.fused.stages)
        room = self.target.shared_bytes - 3 * self.stage_bytes - KIB
        fits = self.block_m * self.columns * DTYPES[self.out_dtype].bytes * self.consumers // self._team <= room
        return self.store == "async" and self.scheduler != "streamk" and matrices == 1 and fits

    @property
    def _barriers_offset(self) -> int:
        # wgmma reads a short left tile as if it were whole, which must stay inside the allocation.
        past_end = (self._left_rows - self._sides[0]) * 128 - (0 if self.swap else self.block_n * 128)
        return self._pipeline_bytes + max(self.warps * self.buffer_bytes, past_end)

    @property
    def shared_bytes(self) -> int:
        return self._barriers_offset + self._barrier_bytes

    @property
    def _barrier_bytes(self) -> int:
        """With the block scales, which follow them."""
        run_bytes = 4 * (self.block_m + round_up(self.block_n // self._span, 4)) if self.by_block else 0
        return 8 * (2 * self.stages + self.warps) + self.stages * (self.block_k // SCALE_BLOCK) * run_bytes

    def order(self, groups_m: int, groups_n: int) -> dict[str, Argument]:
        """The arguments of `fast_grouped_order`, for a grid of tiles or of their groups."""
        return fast_grouped_order(groups_m, groups_n, self.band)

    def panel(self, operand: int) -> int:
        """Elements along a line of A (0) or B (1) that one TMA box holds."""
        length = self.block_k if self.k_major[operand] else (self.block_m, self.block_n)[operand]
        return gcd(length, 128 // DTYPES[self.dtype].bytes)

    def box_lines(self, operand: int) -> int:
        sharers = (self.cluster_n, self.cluster_m)[operand]
        if not self.k_major[operand]:
            return self.block_k // sharers
        halves = 2 if operand == 1 and self.fused.gated else 1
        return (self.block_m, self.block_n)[operand] // max(sharers, halves)

    def rules(self) -> Mapping[str, bool]:
        size, gated, stream_k = DTYPES[self.dtype].bytes, self.fused.gated, self.scheduler == "streamk"
        left, right = self._sides
        whole_left, sums = left == self._left_rows, self.sum_registers
        gate_box = self.box_lines(1) if self.k_major[1] else self.panel(1)
        return {
            "wgmma has an instruction of this width": self.atom_n in wgmma_widths(self.dtype)
            and right % self.atom_n == 0,
            "wgmma transposes only 16-bit operands": all(self.k_major) or size == 2,
            "a tile short of 64 rows a warpgroup needs lines along K and the block store": whole_left
            or (self.k_major[self.swap] and self.store == "block"),
            "a TMA box is 32 bytes wide or more": all(self.panel(i) * size >= 32 for i in (0, 1)),
            "a TMA box has a multiple of 8 lines, up to 256": all(
                self.box_lines(i) % 8 == 0 and self.box_lines(i) <= 256 for i in (0, 1)
            ),
            "shared tiles are whole periods of the swizzle": all(
                rows * self.block_k * size % 1024 == 0 for rows in self._sides
            ),
            "each half of a gated tile is whole TMA boxes": not gated or self.columns % gate_box == 0,
            "only a block with one tile splits K": self.split_k == 1 or self.scheduler == "single",
            "stream-K takes whole tiles that are not swapped": not stream_k or (whole_left and not self.swap),
            "a thread holds both operands of a gate": not (self.swap and gated and self.store == "block")
            or left % (128 * self._team) == 0,
            "only the block store sums parts": self.store == "block" or self.split_k == 1,
            "the store suits the side that A is on": self.store == "block" or self.swap == (self.store == "transposed"),
            "the store's strips are wide enough": self.store == "block"
            or self.strip >= (16 if self.store == "async" else 8),
            "the quantising store has one block of columns, and 64 rows a warpgroup": self.store != "quantising"
            or (self.columns, self.block_m) == (SCALE_BLOCK, 64 * self._team),
            "a cluster has at most 8 blocks, along one side": self.cluster <= 8
            and 1 in (self.cluster_m, self.cluster_n),
            "ping-pong has two consumers": self.scheduler != "pingpong" or self.consumers == 2,
            "fp8 sums move to fp32 in runs of 128": not self.promote or self.block_k % 128 == 0,
            **self._block_scale_rules(),
            **self._packed_rules(),
            "the accumulators fit in the registers": sums <= 200
            and (self.consumers < 3 or (sums <= 128 and self.atom_n <= 192)),
            "registers are left for the epilogue's operands": sums <= 160 or self.promote or not self.fused.operands,
            "two stages fit in shared memory": self.stages >= 2 and self.shared_bytes <= self.target.shared_bytes,
        }

    def _block_scale_rules(self) -> Mapping[str, bool]:
        if not self.by_block:
            return {}
        return {
            "block scales need fp8": self.promote,
            "a lane copies the scale of each span of columns": self.block_n // self._span <= 32,
            "a swapped warp's columns lie in one block of scales": not self.swap or self.columns % 16 == 0,
        }

    def _packed_rules(self) -> Mapping[str, bool]:
        if self.packed is None:
            return {}
        return {
            "packed weights are wgmma's left operand, and are not multicast": self.swap
            and self.cluster == self.split_k,
            "a step is whole tiles of packed weights": self.block_k % 64 == 0
            and self.columns % self.packed.granule == 0,
        }

    @property
    def cost_hints(self) -> CostHints:
        return CostHints(
            transposed=self.swap,
            cluster_m=self.cluster_m,
            cluster_n=self.cluster_n,
            split_in_cluster=True,
            stream_k=self.scheduler == "streamk",
            store_cost=1.5 if self.store == "warp" else 1,
        )

    def headers(self) -> Sequence[str]:
        extras = {
            "pipelines/packed_weights.hpp": self.packed is not None,
            "pipelines/block_scaled.hpp": self.by_block,
            "epilogues/transposed_store.hpp": self.store == "transposed",
            "epilogues/quantising_store.hpp": self.store == "quantising",
        }
        return [f"ops/{self.spec.op}/{self.family}.hpp", *(header for header, wanted in extras.items() if wanted)]

    def preamble(self) -> str:
        return f"{wgmma_source(self.dtype, self.atom_n)}\n{self.fused.source()}"

    def members(self) -> Mapping[str, Trait]:
        return {
            **super().members(),
            "Atom": f"Wgmma<{DTYPES[self.dtype].cpp}, {self.atom_n}>",
            "Scheduler": self.schedulers[self.scheduler],
            "Store": f"{self.stores[self.store]}<Traits>",
            "a_k_major": self.k_major[0],
            "b_k_major": self.k_major[1],
            "consumers": self.consumers,
            "pingpong": self.scheduler == "pingpong",
            "promote": self.promote,
            "registers": self.registers,
            "cluster": self.cluster,
            "strip": self.strip,
            "staged": self.staged,
            "buffer_bytes": self.buffer_bytes,
            "buffers_offset": self._pipeline_bytes,
            "barriers_offset": self._barriers_offset,
            "reduce_rows": self.reduce_rows(128),
            **({"copiers": self.copiers} if self.copiers else {}),
            **(self._block_scale_members() if self.by_block else {}),
            **({**self.packed.members(), "stage_bytes": self.stage_bytes} if self.packed else {}),
        }

    def _block_scale_members(self) -> dict[str, Trait]:
        offset = self._barriers_offset + 8 * (2 * self.stages + self.warps)
        return {"Pipeline": "BlockScaledPipeline<Traits>", "span": self._span, "scales_offset": offset}

    def operand_map(
        self, operand: int, pointer: Pointer, shape: tuple[int, int, int], ld: int, stride: int
    ) -> TensorMap:
        """The map that TmaView expects, of `shape` (length of a line, lines, batches)."""
        return matrix_map(pointer, self.dtype, shape, ld, stride, (self.panel(operand), self.box_lines(operand)))

    @property
    def stores_partials(self) -> bool:
        """Whether workers leave unfinished sums for a second kernel."""
        return self.scheduler == "streamk"

    def workspace(self, problem: Any) -> int:
        return 2 * MAX_UNITS * self.block_m * self.block_n * 4 if self.stores_partials else 0

    def quantised_limit(self, columns: int) -> str | None:
        """Why B's format rules out an output of so many columns, if it does."""
        if self.packed and columns % self.packed.granule:
            return f"TMA needs the columns to be a multiple of {self.packed.granule}"
        if self.by_block and self.fused.gated and columns % SCALE_BLOCK:
            return "it needs the second half of B to start a block of scales"
        return None

    def limit(self, problem: Any) -> str | None:
        _, m, n, k = problem.extents
        if maximum(m, n, k) >= (1 << 31) - 1024 or self.tiles(problem) * self.cluster >= 1 << 31:
            return "TMA takes sizes under 2^31"
        if self.scheduler == "streamk" and MAX_UNITS * ceil_div(k, self.block_k) >= 1 << 32:
            return "stream-K counts its steps in 32 bits"
        return None

    def steps(self, problem: Any, device: Device) -> Sequence[Step]:
        """`tiles` counts groups of cluster_m x cluster_n tiles."""
        tiles = self.tiles(problem)
        room = max(1, min(device.units, MAX_UNITS) // self.cluster)
        workers = tiles if self.scheduler == "single" else room if self.scheduler == "streamk" else minimum(room, tiles)
        arguments: dict[str, Argument] = {**self.arguments(problem), **self.epilogue_arguments(), "workers": workers}
        if self.scheduler == "streamk":
            arguments["workspace"] = Pointer(WORKSPACE)
        grid = (workers * self.cluster, 1, 1)
        steps = [Step(self.entry, grid, self.threads, arguments, self.shared_bytes, self.cluster, self.overlap)]
        if self.scheduler == "streamk":
            grid = (maximum(1, tiles % workers) * self.cluster, self.block_m // self.reduce_rows(128), 1)
            steps.append(Step(f"{self.entry}_reduce", grid, 128, arguments, overlap=True))
        return steps


def matrix_map(
    pointer: Pointer, dtype: str, shape: tuple[int, int, int], ld: int, stride: int, box: tuple[int, int]
) -> TensorMap:
    """Batches of lines, in boxes laid out as a SharedTile's panel."""
    size = DTYPES[dtype].bytes
    # The stride of an axis with one entry is never used, but must be a multiple of 16 all the same.
    strides = (round_up(ld * size, 16), round_up(maximum(stride, 1) * size, 16))
    return TensorMap(pointer, size, shape, strides, (*box, 1), box[0] * size)
