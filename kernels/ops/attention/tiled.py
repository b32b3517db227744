"""Attention for any target; see tiled.hpp."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import ClassVar, NamedTuple

from ...cost_hints import CostHints
from ...device import Device
from ...families.atoms import find_atoms
from ...families.tiled import PIPELINES
from ...families.tiling import Atom
from ...instance import Trait
from ...kernel import Kernel, trait
from ...launch import Step
from ...targets import Target
from .problem import Attention
from .tile import ELEMENT_BYTES, AttentionKernel


class Shape(NamedTuple):
    block_m: int
    block_k: int
    warps: int
    warps_m: int
    pipeline: str
    stages: int
    splits: tuple[int, ...] = (1,)


_SPLITS = (1, 2, 3, 4, 6, 8, 16, 32, 64)
_CLUSTERS = (2, 4, 8)

# What a thread can hold without spills: registers of tiles, and chunks of K and V a step, which each keep an address.
_BUDGETS = {"simd": (inf, inf), "fma": (192, 16), "mma": (152, 32), "mfma16": (192, 32), "wmma16": (192, 16)}

# By atom, decode first. Each head size gets those that fit.
_SHAPES = {
    "simd": (Shape(8, 64, 1, 1, "direct", 1, (1, 4, 16)), Shape(64, 64, 1, 1, "direct", 1)),
    "fma": (Shape(16, 16, 2, 2, "prefetch", 1, (1, 4, 16, 64)), Shape(32, 32, 4, 4, "prefetch", 1)),
    "mma": (
        Shape(16, 32, 2, 1, "async", 3, _SPLITS),
        Shape(16, 64, 4, 1, "async", 2, _SPLITS),
        Shape(16, 64, 4, 1, "async", 3, _SPLITS),
        Shape(16, 128, 8, 1, "async", 3, _SPLITS),
        Shape(64, 32, 4, 4, "async", 2, (1, 4)),
        Shape(64, 64, 4, 4, "async", 2, (1, 4)),
        Shape(128, 64, 4, 4, "async", 2),
        Shape(128, 64, 8, 8, "async", 2),
    ),
    "mfma16": (
        Shape(16, 64, 2, 1, "prefetch", 1, _SPLITS),
        Shape(16, 128, 4, 1, "prefetch", 1, _SPLITS),
        Shape(32, 32, 2, 2, "prefetch", 1, _SPLITS),
        Shape(64, 32, 4, 4, "prefetch", 1, (1, 4)),
        Shape(64, 64, 4, 4, "prefetch", 1, (1, 4)),
        Shape(128, 32, 4, 4, "prefetch", 2),
        Shape(128, 64, 4, 4, "prefetch", 1),
        Shape(256, 64, 8, 8, "prefetch", 2),
    ),
    "wmma16": (
        Shape(16, 64, 4, 1, "prefetch", 1, _SPLITS),
        Shape(64, 16, 4, 4, "prefetch", 1, _SPLITS),
        Shape(64, 32, 4, 4, "prefetch", 1, (1, 4)),
        Shape(128, 32, 8, 8, "prefetch", 1),
        Shape(128, 64, 8, 8, "prefetch", 1),
    ),
}


@dataclass(frozen=True, kw_only=True)
class TiledAttention(AttentionKernel):
    family: ClassVar[str] = "tiled"

    warps_m: int = trait("m{}")  # all of the warps, or 1: then they share out the keys
    atom: str = trait("{}")
    pipeline: str = trait("{}")
    clustered: bool = trait("cluster", default=False)  # the blocks of a split join inside a cluster

    @classmethod
    def space(cls, spec: Attention, target: Target) -> Iterator[Kernel]:
        """On the target's best atom only: nothing else could win."""
        atom = next(name for name in find_atoms(target, spec.dtype) if name in _SHAPES)
        for shape in _SHAPES[atom]:
            traits = shape._asdict()
            for split_k in traits.pop("splits"):
                kernel = cls(target=target, spec=spec, atom=atom, split_k=split_k, **traits)
                clusters = "wgmma" in target.features and shape.warps_m < shape.warps and split_k in _CLUSTERS
                yield from (kernel, replace(kernel, clustered=True)) if clusters else (kernel,)

    @property
    def cluster_blocks(self) -> int:
        return self.split_k if self.clustered else 1

    @property
    def atom_type(self) -> Atom:
        return find_atoms(self.target, self.spec.dtype)[self.atom]

    @property
    def threads(self) -> int:
        return self.warps * self.target.wave_size

    @property
    def chained(self) -> bool:
        """Whether the weights can stay in the lanes that have the scores. RDNA3 wants a whole row in each lane."""
        return self.atom not in ("simd", "fma") and "rdna3" not in self.target.features

    @property
    def ring_bytes(self) -> int:
        return self.stages * self.block_k * self.key_bytes

    @property
    def shared_bytes(self) -> int:
        v_dim: int = self.spec.width("v")
        weights = 0 if self.chained else self.block_m * self.block_k * ELEMENT_BYTES
        inbox = 16 + self.block_m * (4 * v_dim + 16 * self.split_k) if self.clustered else 0
        # At the end the waves' sums and normalisers take the place of the keys and queries.
        joined = self.warps * self.block_m * (v_dim + 2) * 4 if self.warps_m < self.warps else 0
        return max(self.ring_bytes + self.query_bytes + weights + inbox, joined)

    @property
    def _tile_registers(self) -> int:
        """What a thread holds of the sums, the scores and the next step's keys and values."""
        words = self.block_m * (self.spec.width("v") * self.warps // self.warps_m + self.block_k)
        if self.pipeline == "prefetch":
            words += self.block_k * self.key_bytes // 4
        return int(words // self.threads)

    def rules(self) -> Mapping[str, bool]:
        most_registers, most_chunks = _BUDGETS[self.atom]
        chunks = self.block_k * self.key_bytes // 16 // self.threads
        return {
            "the tiles fit in the registers": self._tile_registers <= most_registers,
            "the addresses of a step's chunks fit in the registers": chunks <= most_chunks,
            "the stages fit in shared memory": self.shared_bytes <= self.target.shared_bytes,
        }

    @property
    def cost_hints(self) -> CostHints:
        return CostHints(atom_speed=self.atom_type.speed, split_in_cluster=self.clustered)

    def headers(self) -> Sequence[str]:
        headers = [self.atom_type.header, PIPELINES[self.pipeline][0], "ops/attention/tiled.hpp"]
        return [*headers, "ops/attention/cluster.hpp"] if self.clustered else headers

    def members(self) -> Mapping[str, Trait]:
        return {
            **super().members(),
            "Atom": self.atom_type.cpp,
            "Pipeline": PIPELINES[self.pipeline][1],
            "Sink": "ClusterSink<Traits>" if self.clustered else "BlockSink<Traits>",
            "asynchronous": self.pipeline == "async",
            "threads": self.threads,
            "chained": self.chained,
            "frugal": self.atom == "wmma16" and self._tile_registers > 112,
            "ring_bytes": self.ring_bytes,
            "shared_bytes": self.shared_bytes,
        }

    def main_step(self, problem: Attention, device: Device) -> Step:
        grid, arguments = (self.tiles(problem), 1, 1), self.arguments(problem, ("q", "k", "v"))
        return Step("attention", grid, self.threads, arguments, self.shared_bytes, self.cluster_blocks)
