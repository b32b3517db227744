"""What the forward pass's families share: the schedules, and the kernels that run before and after the main one."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

from ...arithmetic import gcd, maximum, minimum
from ...device import Device
from ...instance import Trait
from ...kernel import trait
from ...launch import WORKSPACE, Argument, Pointer, Step, ceil_div, reciprocal, round_up
from .operands import size_arguments, small_tensors, strided
from .problem import Attention
from .tile import LOG2_E, TileKernel, stored_key_bytes

SCHEDULES = {"grid": "GridSchedule", "even": "EvenSchedule", "planned": "PlannedSchedule"}

# The workspace cannot depend on the device, so schedules that balance the work use at most this many blocks.
MAX_WORKERS = 320
_TEAM = 4  # divides the units of most GPUs
_RECORD_BYTES = 96  # holds an AttentionTile
_STRETCH_BYTES = 16
_PLAN_ENTRY_BYTES = 16


class Scratch(NamedTuple):
    """The workspace: the addresses of its parts, and its size."""

    pointers: dict[str, Argument]
    size_bytes: int


@dataclass(frozen=True, kw_only=True)
class ForwardKernel(TileKernel):
    split_k: int = trait("k{}", compiled=False, default=1)
    # Short sequences want narrow bands of heads, since their queries and results pass through the cache between two
    # uses of a key.
    cache_parts: int = trait("c{}", compiled=False, default=2)
    # grid: every tile that the sizes allow. The other two read the lengths, and split what is too long for one block.
    # even: equal shares of the keys, for decode. planned: longest first, for prompts beside single tokens.
    schedule: str = trait("{}", default="grid")

    @abstractmethod
    def main_step(self, problem: Attention, device: Device) -> Step: ...

    @property
    def cluster_blocks(self) -> int:
        return 1

    @property
    def resident(self) -> int:
        """Blocks on a compute unit."""
        return 1

    @property
    def balanced(self) -> bool:
        return self.schedule != "grid"

    @property
    def merged(self) -> bool:
        """Whether a second kernel joins the parts of the keys."""
        return self.balanced or self.split_k > self.cluster_blocks

    def rules(self) -> Mapping[str, bool]:
        return {
            "the stages fit in shared memory": self.shared_bytes <= self.target.shared_bytes,
            "only the grid schedule reads a mask tensor": not self.balanced or self.spec.mask == "none",
            "a plan is for packed sequences": self.schedule != "planned" or self.spec.varlen,
            "a cluster's blocks finish whole runs of results": self.spec.width("v") % (4 * self.cluster_blocks) == 0,
        }

    def pack(self, problem: Attention) -> int:
        """Query heads in a tile: the divisor of the group that takes the fewest tiles, and of those the largest."""
        if self.block_m % problem.group == 0:
            return problem.group
        divisors = [d for d in range(minimum(problem.group, self.block_m), 0, -1) if problem.group % d == 0]
        return min(divisors, key=lambda d: ceil_div(problem.seq_q, self.block_m // d) * (problem.group // d))

    def _sequence_tiles(self, problem: Attention) -> int:
        pack = self.pack(problem)
        return problem.heads // pack * ceil_div(problem.seq_q, self.block_m // pack)

    def tiles(self, problem: Attention) -> int:
        if self.schedule != "planned":
            return problem.batch * self._sequence_tiles(problem) * self.split_k
        pack = self.pack(problem)
        whole = problem.sizes("q").token // (self.block_m // pack) + problem.batch
        return problem.heads // pack * whole + 4 * MAX_WORKERS

    def workers(self, problem: Attention, device: Device) -> int:
        """Blocks that run at once under a schedule that balances. Under `even` they are whole teams."""
        team = self._team(problem) if self.schedule == "even" else 1
        return int(maximum(min(device.units * self.resident, MAX_WORKERS) // team, 1) * team)

    def _team(self, problem: Attention) -> int:
        return int(gcd(self._sequence_tiles(problem), _TEAM))

    def _slots(self, problem: Attention, workers: int) -> int:
        """Places in the workspace for the results of a part of a tile; see schedules.hpp and plan.hpp."""
        return {"even": 2 * workers, "planned": 4 * workers}[self.schedule] if self.balanced else self.tiles(problem)

    def _slot_rows(self, problem: Attention) -> int:
        pack = self.pack(problem)
        return int(minimum(problem.seq_q, self.block_m // pack) * pack)

    def _scratch(self, problem: Attention) -> Scratch:
        sizes: dict[str, int] = {}
        if self.merged:
            slots = self._slots(problem, MAX_WORKERS)
            rows = slots * self._slot_rows(problem)
            sizes |= {"partial_sums": rows * problem.width("v") * 4, "normalisers": round_up(rows * 8, 16)}
            if self.balanced:
                sizes["records"] = slots * _RECORD_BYTES
        if self.schedule == "planned":
            sizes["plan"] = (2 + problem.batch) * _PLAN_ENTRY_BYTES
        if problem.mask != "none":
            sizes["stretches"] = prod(problem.mask_shape[:3]) * _STRETCH_BYTES
        pointers: dict[str, Argument] = {}
        end = 0
        for name, size_bytes in sizes.items():
            pointers[name] = Pointer(WORKSPACE, end)
            end = end + size_bytes
        return Scratch(pointers, end)

    def workspace(self, problem: Attention) -> int:
        return self._scratch(problem).size_bytes

    def limit(self, problem: Attention) -> str | None:
        if self.balanced and self.tiles(problem) * (ceil_div(problem.seq_kv, self.block_k) + 1) >= 1 << 31:
            return "it counts the steps of all tiles in 31 bits"
        return super().limit(problem)

    def members(self) -> Mapping[str, Trait]:
        return {
            **super().members(),
            "Schedule": f"{SCHEDULES[self.schedule]}<Traits>",
            "merged": self.merged,
            "balanced": self.balanced,
            "cluster": self.cluster_blocks,
        }

    def arguments(self, problem: Attention, device: Device) -> dict[str, Argument]:
        """What every step reads. The main one also needs Q, K and V."""
        pack, softcap = self.pack(problem), self.spec.softcap
        arguments = small_tensors(problem) | size_arguments(problem) | strided(problem, ["out"])
        arguments |= self.placement(problem.heads, problem.group, problem.seq_q, pack)
        arguments["log2_scale"] = (softcap or problem.softmax_scale) * LOG2_E
        if softcap:
            arguments["tanh_scale"] = problem.softmax_scale / softcap
        arguments |= self._scratch(problem).pointers | self._schedule_arguments(problem, device)
        if self.merged:
            slots, rows = self._slots(problem, self.workers(problem, device)), self._slot_rows(problem)
            arguments |= {"slots": slots, "slot_rows": rows, "merge_blocks": self._merge_blocks(problem)}
        return arguments

    def _schedule_arguments(self, problem: Attention, device: Device) -> dict[str, Argument]:
        pack, workers = self.pack(problem), self.workers(problem, device)
        if self.schedule == "even":
            team = self._team(problem)
            return {"team": team, "teams": workers // team, "passes": self._sequence_tiles(problem) // team}
        if self.schedule == "planned":
            key_bytes = self.cache_parts * problem.key_heads * stored_key_bytes(self.spec)
            band_keys = self.target.cache_bytes // key_bytes
            return {"shares": 2 * workers, "by_tile_tokens": reciprocal(self.block_m // pack), "band_keys": band_keys}
        lines = problem.batch * (problem.heads // pack) * self.split_k // self.cluster_blocks
        query_tiles = ceil_div(problem.seq_q, self.block_m // pack)
        return self.grid_order(problem, lines, query_tiles, self.split_k, self.cache_parts)

    def _merge_blocks(self, problem: Attention) -> int:
        """For each slot: as many as give a thread about eight runs of four sums to read."""
        if self.helper_threads == 1:
            return 1
        return ceil_div(self._slot_rows(problem) * problem.width("v"), 4 * 8 * self.helper_threads)

    def steps(self, problem: Attention, device: Device) -> Sequence[Step]:
        main, wave = self.main_step(problem, device), self.target.wave_size
        steps = [main]
        if not self.merged and problem.mask == "none":
            return steps
        arguments = self.arguments(problem, device)
        if problem.mask != "none":
            steps.insert(0, self.helper_step("attention_scan_mask", prod(problem.mask_shape[:3]) * wave, arguments))
        if self.schedule == "planned":
            steps.insert(0, self.helper_step("attention_plan", problem.batch * wave, arguments))
        if len(steps) > 1:
            steps[-1] = replace(main, overlap=self.overlaps)
        if self.merged:
            blocks = self._slots(problem, self.workers(problem, device)) * self._merge_blocks(problem)
            steps.append(self.helper_step("attention_merge", blocks * self.helper_threads, arguments, self.overlaps))
        return steps
