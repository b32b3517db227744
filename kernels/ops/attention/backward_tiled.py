"""The backward pass for any target; see backward_tiled.hpp."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ...cost_hints import CostHints
from ...device import Device
from ...instance import Trait
from ...kernel import Kernel
from ...launch import Step
from ...targets import Target
from .backward import BackwardKernel, Pass
from .operands import strided
from .portable import ELEMENT_BYTES, PortableKernel, best_atom
from .problem import Attention

# By atom: block_m, block_k, warps, pipeline and stages. Each head size gets those that fit.
_SHAPES = {
    "simd": ((64, 64, 1, "direct", 1),),
    "fma": ((16, 16, 2, "prefetch", 1), (32, 16, 4, "prefetch", 1)),
    "mma": ((32, 16, 2, "async", 2), (64, 32, 4, "async", 2), (128, 32, 8, "async", 2), (128, 64, 8, "async", 2)),
    "mfma16": ((32, 32, 2, "prefetch", 1), (64, 32, 4, "prefetch", 1), (128, 64, 8, "prefetch", 1)),
    "wmma16": ((32, 16, 2, "direct", 1), (64, 16, 4, "prefetch", 1), (128, 32, 8, "prefetch", 1)),
}


@dataclass(frozen=True, kw_only=True)
class TiledBackward(PortableKernel, BackwardKernel):
    @classmethod
    def space(cls, spec: Attention, target: Target) -> Iterator[Kernel]:
        atom = best_atom(spec, target)
        for block_m, block_k, warps, pipeline, stages in _SHAPES[atom]:
            sizes = {"block_m": block_m, "block_k": block_k, "warps": warps, "stages": stages}
            kernel = cls(target=target, spec=spec, atom=atom, pipeline=pipeline, apart=False, **sizes)
            yield replace(kernel, apart=True) if kernel.broken_rule else kernel

    @property
    def shared_bytes(self) -> int:
        staying = self.block_m * (self.tile_width("q") + self.tile_width("v")) * ELEMENT_BYTES
        return self.ring_bytes + staying + 2 * self.weight_bytes

    @property
    def _results(self) -> int:
        """The gradients, and the weights with theirs."""
        widths = self.tile_width("q"), self.tile_width("v")
        return self.block_m * ((max(widths) if self.apart else sum(widths)) + 2 * self.block_k)

    def rules(self) -> Mapping[str, bool]:
        return {**super().rules(), **self.register_rules(self._results)}

    @property
    def cost_hints(self) -> CostHints:
        return CostHints(atom_speed=self.atom_type.speed, extra_launches=2 + self.apart)

    def headers(self) -> Sequence[str]:
        return [*self.portable_headers(), "ops/attention/backward_tiled.hpp"]

    def members(self) -> Mapping[str, Trait]:
        return {**super().members(), **self.portable_members(self._results)}

    def pass_step(self, problem: Attention, device: Device, which: Pass) -> Step:
        arguments = self.arguments(problem, which) | strided(problem, (), **which.operands)
        return Step(which.entry, (self.pass_tiles(problem, which), 1, 1), self.threads, arguments, self.shared_bytes)
