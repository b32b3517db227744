"""The tiled GEMM on CDNA with persistent and stream-K schedules; see persistent.hpp."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from ...arithmetic import maximum, minimum
from ...cost_hints import CostHints
from ...device import Device
from ...families.tiled import CHIPLETS
from ...families.tiling import Atom, Tiling
from ...instance import Trait
from ...kernel import trait
from ...launch import WORKSPACE, Pointer, Step, ceil_div
from ...targets import Target
from .problem import Gemm
from .tiled import TiledGemm

SCHEDULERS = {"persistent": "Persistent", "streamk": "StreamK"}
# Workspace is sized before the device is known. No CDNA part has more compute units.
MAX_UNITS = 304

# The tiles that get these schedules. Those of `interleaved` are for the layouts that `phased` cannot read.
_TILES = {
    "phased": ((128, 128), (256, 128), (192, 256), (256, 256)),
    "interleaved": ((128, 128), (256, 128)),
}


@dataclass(frozen=True, kw_only=True)
class PersistentGemm(TiledGemm):
    entry: ClassVar[str] = "gemm_persistent"

    scheduler: str = trait("{}")

    @classmethod
    def tilings(cls, atom: Atom) -> Sequence[Tiling]:
        every = super().tilings(atom) if atom.name.startswith("mfma16") else ()
        return [
            each._replace(splits=(1,))
            for each in every
            if (each.block_m, each.block_n) in _TILES.get(each.pipeline, ()) and each.depth_bytes <= 128
        ]

    @classmethod
    def space(cls, spec: Any, target: Target, **traits: Any) -> Iterator[Self]:
        for kernel in super().space(spec, target, scheduler="persistent", **traits):
            in_chiplet_order = kernel.chiplets == CHIPLETS or "chiplets" not in target.features
            stands_in = cls.has_transposed_operand(spec) and not kernel.atom_type.transposing_reads
            if in_chiplet_order and (kernel.phased or stands_in):
                yield from (replace(kernel, scheduler=scheduler) for scheduler in SCHEDULERS)

    def rules(self) -> Mapping[str, bool]:
        results = self.block_m * self.block_n // self.threads
        roomy = results < 256 and (self.phased or not self.by_block)
        return {"registers are left for the loop over tiles": roomy, **super().rules()}

    @property
    def stream_k(self) -> bool:
        return self.scheduler == "streamk"

    @property
    def resident(self) -> int:
        """Blocks that are launched for each unit. The registers hold two only of the smallest tile."""
        small = self.block_m * self.block_n <= 128 * 128
        return 2 if small and 2 * self.shared_bytes <= self.target.unit.shared_bytes else 1

    @property
    def cost_hints(self) -> CostHints:
        return super().cost_hints._replace(stream_k=self.stream_k)

    def headers(self) -> Sequence[str]:
        return ["arch/fresh_thread_id.hpp", *super().headers(), "ops/gemm/persistent.hpp"]

    def members(self) -> Mapping[str, Trait]:
        return {**super().members(), "Scheduler": SCHEDULERS[self.scheduler], "cluster": 1}

    def workspace(self, problem: Gemm) -> int:
        """A slot for each block that has steps to share, and one more for each tile that they share."""
        if not self.stream_k:
            return 0
        most, tiles = MAX_UNITS * self.resident, self.tiles(problem)
        slots = minimum(most, tiles * ceil_div(problem.k, self.block_k)) + minimum(most, tiles)
        return slots * self.block_m * self.block_n * 4

    def limit(self, problem: Gemm) -> str | None:
        if self.stream_k and MAX_UNITS * self.resident * ceil_div(problem.k, self.block_k) >= 1 << 32:
            return "stream-K counts its steps in 32 bits"
        return super().limit(problem)

    def steps(self, problem: Gemm, device: Device) -> Sequence[Step]:
        (single,) = super().steps(problem, device)
        tiles, room = self.tiles(problem), min(device.units, MAX_UNITS) * self.resident
        workers = room if self.stream_k else minimum(room, tiles)
        arguments = {**single.arguments, "tiles": tiles, "workers": workers}
        if self.stream_k:
            arguments["workspace"] = Pointer(WORKSPACE)
        steps = [replace(single, grid=(workers, 1, 1), arguments=arguments)]
        if self.stream_k:
            grid = (maximum(1, tiles % workers), self.block_m // self.reduce_rows(self.threads), 1)
            steps.append(Step(f"{self.entry}_reduce", grid, self.threads, arguments))
        return steps
