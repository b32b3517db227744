"""Decode's instances for Hopper; see decode.hpp."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from ...cost_hints import CostHints
from ...device import Device
from ...instance import Trait
from ...kernel import Kernel, trait
from ...launch import Step, round_up
from ...targets import Target
from .feeds import SMALL_BYTES, FedKernel, line_bytes
from .hopper import SPLITS
from .problem import Attention

_MOST_STAGES = 6  # whose barriers fit beside the queue of tiles
_INBOX_ROOM = 18 << 10
_CLUSTERS = (2, 4, 8)


@dataclass(frozen=True, kw_only=True)
class DecodeAttention(FedKernel):
    family: ClassVar[str] = "decode"

    clustered: bool = trait("cluster", default=False)  # the blocks of a split join inside a cluster

    @classmethod
    def space(cls, spec: Attention, target: Target) -> Iterator[Kernel]:
        """Over a cache, with as many stages as fit. Without one the tiled family starts as soon, and is as fast."""
        if spec.kv_cache == "none":
            return
        for warps, resident in ((4, 2), (4, 1), (8, 1)):
            empty = cls(target=target, spec=spec, block_m=16, block_k=16 * warps, warps=warps, stages=0, q_stages=2)
            room = target.shared_bytes // 2 - 1024 if resident == 2 else target.shared_bytes - _INBOX_ROOM
            stages = min((room - empty.shared_bytes) // empty._step_bytes, _MOST_STAGES)
            if stages >= 2 and (kernel := replace(empty, stages=stages)).resident == resident:
                yield from (replace(kernel, persistent=resident == 1), replace(kernel, schedule="even"))
                yield from (replace(kernel, split_k=split_k) for split_k in SPLITS[1:])
                if resident == 1:
                    yield from (replace(kernel, split_k=split_k, clustered=True) for split_k in _CLUSTERS)

    @property
    def resident(self) -> int:
        return 2 if self.warps == 4 and not self.clustered and 2 * self.shared_bytes < self.target.shared_bytes else 1

    @property
    def registers(self) -> int:
        return 216 if self.resident == 2 else 0

    def tile_width(self, name: str) -> int:
        return round_up(self.spec.width(name), 32 if self.spec.scaled else 16)

    @property
    def cluster_blocks(self) -> int:
        return self.split_k if self.clustered else 1

    @property
    def _step_bytes(self) -> int:
        return self.block_k * (line_bytes(self.spec, "k") + line_bytes(self.spec, "v"))

    @property
    def _inbox_bytes(self) -> int:
        return 16 + self.block_m * (4 * self.spec.width("v") + 16 * self.split_k) if self.clustered else 0

    @property
    def shared_bytes(self) -> int:
        joined = self.warps * self.block_m * (self.tile_width("v") + 2) * 4
        return self.query_bytes + self.stages * self._step_bytes + self._inbox_bytes + joined + SMALL_BYTES

    @property
    def cost_hints(self) -> CostHints:
        even = self.schedule == "even"
        return CostHints(atom_speed=0.6, split_in_cluster=self.clustered, stream_k=even, extra_launches=even)

    def headers(self) -> Sequence[str]:
        return ["ops/attention/decode.hpp"]

    def members(self) -> Mapping[str, Trait]:
        sink = "ClusterSink<Traits>" if self.clustered else "BlockSink<Traits>"
        return {**super().members(), "Sink": sink, "inbox_bytes": self._inbox_bytes}

    def main_step(self, problem: Attention, device: Device) -> Step:
        return self.fed_step("attention_decode", problem, device)
