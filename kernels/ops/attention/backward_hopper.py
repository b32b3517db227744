"""The backward pass's instances for Hopper; see backward_hopper.hpp."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from ...arithmetic import minimum
from ...cost_hints import CostHints
from ...device import Device
from ...families.wgmma import wgmma_source
from ...instance import Trait
from ...kernel import Kernel, trait
from ...launch import Argument, Step, round_up
from ...targets import Target
from .backward import BackwardKernel, Pass
from .feeds import SMALL_BYTES, STRIP_BYTES, line_bytes, panel_map, tma_limit
from .problem import Attention

_TRAITS = ("block_m", "block_k", "stages", "block_q", "transposed_stages", "q_stages", "apart")
# By the larger head size, padded.
_SHAPES = {
    64: ((128, 128, 3, 96, 4, 2, False), (128, 128, 3, 64, 4, 2, False)),
    128: ((128, 128, 2, 64, 4, 1, False), (128, 64, 2, 64, 2, 2, False)),
    192: ((128, 48, 2, 48, 2, 1, True),),
    256: ((64, 64, 2, 64, 2, 1, True),),
}


@dataclass(frozen=True, kw_only=True)
class HopperBackward(BackwardKernel):
    """`warps` counts the consumers' warps."""

    family: ClassVar[str] = "hopper"

    block_q: int = trait("t{}")
    transposed_stages: int = trait("s{}")
    q_stages: int = trait("q{}")  # of the tiles that stay
    persistent: bool = trait("persistent", compiled=False, default=False)

    @classmethod
    def space(cls, spec: Attention, target: Target) -> Iterator[Kernel]:
        for shape in _SHAPES[round_up(max(spec.head_dim, spec.width("v")), 64)]:
            traits: dict[str, Any] = dict(zip(_TRAITS, shape, strict=True))
            kernel = cls(target=target, spec=spec, warps=traits["block_m"] // 16, **traits)
            yield kernel
            yield from (replace(kernel, persistent=True, cache_parts=parts) for parts in (2, 16))

    def tile_width(self, name: str) -> int:
        return round_up(self.spec.width(name), 16)

    @property
    def step_queries(self) -> int:
        return self.block_q

    @property
    def shared_bytes(self) -> int:
        passing = max(self.stages * self.block_k, self.transposed_stages * self.block_q)
        tiles = (self.q_stages * self.block_m + passing) * (line_bytes(self.spec, "q") + line_bytes(self.spec, "v"))
        return tiles + self.warps * STRIP_BYTES + 8 * passing + SMALL_BYTES

    @property
    def cost_hints(self) -> CostHints:
        return CostHints(extra_launches=2 + self.apart)

    def headers(self) -> Sequence[str]:
        return ["ops/attention/backward_hopper.hpp"]

    def preamble(self) -> str:
        widths = {self.block_k, self.block_q, self.tile_width("q"), self.tile_width("v")}
        return "\n".join(wgmma_source(self.spec.dtype, n) for n in sorted(widths))

    def members(self) -> Mapping[str, Trait]:
        registers = {4: 0, 8: 232}[self.warps]
        return {**super().members(), "registers": registers, "small_bytes": SMALL_BYTES, "whole_pages": False}

    def limit(self, problem: Attention) -> str | None:
        return tma_limit(problem) or super().limit(problem)

    def pass_step(self, problem: Attention, device: Device, which: Pass) -> Step:
        tiles, passing = self.pass_tiles(problem, which), self.block_q if which.transposed else self.block_k
        workers = minimum(tiles, device.units) if self.persistent else tiles
        staying_box = {"head": 1, "token": self.block_m, "batch": 1}
        passing_box = {"token": passing, "head": 1, "batch": 1}
        arguments: dict[str, Argument] = self.arguments(problem, which)
        for part, name in which.operands.items():
            arguments[f"{part}_map"] = panel_map(problem, name, passing_box if part in ("k", "v") else staying_box)
        arguments |= {"k_head": 0, "v_head": 0, "box_keys": passing, "read_once": 0}
        arguments |= {"zigzag": int(self.persistent), "tiles": tiles, "workers": workers}
        return Step(which.entry, (workers, 1, 1), 32 * self.warps + 128, arguments, self.shared_bytes, overlap=True)
