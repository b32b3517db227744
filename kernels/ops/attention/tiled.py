"""Attention for any target; see tiled.hpp."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import Field, dataclass, replace
from typing import Any, NamedTuple

from ...cost_hints import CostHints
from ...device import Device
from ...instance import Trait
from ...kernel import Kernel, trait
from ...launch import Step
from ...targets import Target
from .forward import ForwardKernel
from .operands import strided
from .portable import ELEMENT_BYTES, PortableKernel, best_atom
from .problem import Attention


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
# Over an 8-bit cache, by whether it is latent.
_WIDENING_MMA_SHAPES = {
    False: (
        Shape(16, 64, 4, 1, "prefetch", 1, _SPLITS),
        Shape(64, 16, 4, 4, "prefetch", 1, _SPLITS),
        Shape(64, 64, 4, 4, "prefetch", 1, (1, 4)),
        Shape(128, 64, 8, 8, "prefetch", 1),
    ),
    True: (Shape(16, 32, 4, 1, "prefetch", 1, _SPLITS),),
}
_LATENT_SHAPES = {
    "simd": (Shape(16, 64, 1, 1, "direct", 1, (1, 4, 16)),),
    "fma": (Shape(16, 16, 4, 1, "prefetch", 1, (1, 4, 16, 64)),),
    "mma": (Shape(16, 32, 4, 1, "async", 2, _SPLITS),),
    "mfma16": (Shape(16, 32, 4, 1, "prefetch", 1, _SPLITS),),
    "wmma16": (Shape(16, 16, 4, 1, "prefetch", 1, _SPLITS),),
}


@dataclass(frozen=True, kw_only=True)
class TiledAttention(PortableKernel, ForwardKernel):
    warps_m: int = trait("m{}")  # all of the warps, or 1: then they share out the keys, or the columns of latent values
    clustered: bool = trait("cluster", default=False)  # the blocks of a split join inside a cluster

    @classmethod
    def space(cls, spec: Attention, target: Target) -> Iterator[Kernel]:
        atom = best_atom(spec, target)
        shapes = (_LATENT_SHAPES if spec.latent else _SHAPES)[atom]
        if spec.scaled and atom == "mma":  # cp.async cannot widen what it copies
            shapes = _WIDENING_MMA_SHAPES[spec.latent]
        for shape in shapes:
            traits = shape._asdict()
            for split_k in traits.pop("splits"):
                kernel = cls(target=target, spec=spec, atom=atom, split_k=split_k, **traits)
                yield kernel
                if "wgmma" in target.features and kernel.shares_keys and split_k in _CLUSTERS:
                    yield replace(kernel, clustered=True)
                # Hopper's own families plan there.
                if split_k == 4 and spec.kv_cache != "none" and "wgmma" not in target.features:
                    yield replace(kernel, split_k=1, schedule="planned")

    def declared_traits(self) -> dict[str, tuple[Field[Any], Any]]:
        """Names are stored, and have warps_m ahead of the atom."""
        traits = super().declared_traits()
        last = {name: traits.pop(name) for name in ("atom", "pipeline", "clustered")}
        return traits | last

    @property
    def cluster_blocks(self) -> int:
        return self.split_k if self.clustered else 1

    @property
    def shares_keys(self) -> bool:
        return self.warps_m < self.warps and not self.spec.latent

    @property
    def _tile_bytes(self) -> int:
        return self.ring_bytes + self.block_m * self.tile_width("q") * ELEMENT_BYTES

    @property
    def _joined_bytes(self) -> int:
        """At the end the waves' sums and normalisers take the place of the keys and queries."""
        return self.warps * self.block_m * (self.tile_width("v") + 2) * 4 if self.shares_keys else 0

    @property
    def shared_bytes(self) -> int:
        inbox = 16 + self.block_m * (4 * self.spec.width("v") + 16 * self.split_k) if self.clustered else 0
        return max(self._tile_bytes + self.weight_bytes + inbox, self._joined_bytes)

    @property
    def _results(self) -> int:
        """Sums and scores, over all the waves."""
        across = self.warps // self.warps_m
        sums, scores = (1, across) if self.spec.latent else (across, 1)
        return self.block_m * (sums * self.tile_width("v") + scores * self.block_k)

    def rules(self) -> Mapping[str, bool]:
        inbox = {"the waves' sums leave the inbox alone": not self.clustered or self._joined_bytes <= self._tile_bytes}
        return {**super().rules(), **self.register_rules(self._results), **inbox}

    @property
    def cost_hints(self) -> CostHints:
        return CostHints(
            atom_speed=self.atom_type.speed, split_in_cluster=self.clustered, extra_launches=2 * self.balanced
        )

    def headers(self) -> Sequence[str]:
        headers = [*self.portable_headers(), "ops/attention/tiled.hpp"]
        return [*headers, "ops/attention/cluster.hpp"] if self.clustered else headers

    def members(self) -> Mapping[str, Trait]:
        sink = "ClusterSink<Traits>" if self.clustered else "BlockSink<Traits>"
        ahead = {"looks_ahead": True} if self.atom == "wmma16" and self.spec.kv_cache == "paged" else {}
        return {**super().members(), **self.portable_members(self._results), "Sink": sink, **ahead}

    def main_step(self, problem: Attention, device: Device) -> Step:
        grid, arguments = (self.tiles(problem), 1, 1), self.arguments(problem, device) | strided(problem, "qkv")
        return Step("attention", grid, self.threads, arguments, self.shared_bytes, self.cluster_blocks)
