"""Latent attention's instances for Hopper; see latent.hpp."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from ...cost_hints import CostHints
from ...device import Device
from ...families.wgmma import wgmma_source
from ...kernel import Kernel
from ...launch import Step
from ...targets import Target
from .feeds import SMALL_BYTES, STRIP_BYTES, FedKernel, line_bytes
from .hopper import SPLITS
from .problem import Attention

_HANDOVER_BYTES = 16  # of a row


@dataclass(frozen=True, kw_only=True)
class LatentAttention(FedKernel):
    family: ClassVar[str] = "latent"

    @classmethod
    def space(cls, spec: Attention, target: Target) -> Iterator[Kernel]:
        if (spec.head_dim, spec.width("v")) != (576, 512) or spec.scaled:
            return
        kernel = cls(target=target, spec=spec, block_m=64, block_k=64, warps=8, stages=2, q_stages=1)
        yield from (replace(kernel, persistent=True), replace(kernel, schedule="even"))
        yield from (replace(kernel, split_k=split_k) for split_k in SPLITS[1:])

    def tile_width(self, name: str) -> int:
        return int(self.spec.width(name))

    @property
    def registers(self) -> int:
        return 232

    @property
    def shared_bytes(self) -> int:
        stage = self.block_k * line_bytes(self.spec, "k") + self.block_m * _HANDOVER_BYTES
        return self.query_bytes + self.stages * stage + self.warps * STRIP_BYTES // 2 + SMALL_BYTES

    @property
    def cost_hints(self) -> CostHints:
        return CostHints(stream_k=self.balanced, extra_launches=self.balanced)

    def panels(self, name: str) -> int:
        """K's map brings a half of the values, and V's the rotary part."""
        return 4 if name == "k" else 1

    def headers(self) -> Sequence[str]:
        return ["ops/attention/latent.hpp"]

    def preamble(self) -> str:
        return "\n".join(wgmma_source(self.spec.dtype, n) for n in (self.block_k, self.spec.width("v") // 2))

    def main_step(self, problem: Attention, device: Device) -> Step:
        return self.fed_step("attention_latent", problem, device)
