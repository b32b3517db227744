"""Attention's wgmma instances for Hopper; see hopper.hpp."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from ...cost_hints import CostHints
from ...device import Device
from ...families.wgmma import wgmma_source
from ...kernel import Kernel, trait
from ...launch import Step, round_up
from ...targets import Target
from .feeds import PANEL_BYTES, SMALL_BYTES, STRIP_BYTES, FedKernel, line_bytes
from .problem import Attention

Shapes = Mapping[int, tuple[tuple[int, int, int, int], ...]]

# By the larger head size, padded: block_m, block_k, stages of K and V, stages of Q. The first that fits is planned too.
_PREFILL: Shapes = {
    64: ((128, 128, 3, 2), (192, 128, 3, 2)),
    128: ((128, 128, 2, 2), (192, 80, 3, 1), (128, 96, 3, 2), (128, 176, 2, 1), (192, 64, 3, 2)),
    192: ((128, 128, 2, 1), (128, 96, 2, 1)),
    256: ((128, 64, 2, 1),),
}
# One warpgroup, for short sequences and for decode with many rows.
_SMALL: Shapes = {
    64: ((64, 128, 2, 2),),
    128: ((64, 64, 6, 1), (64, 64, 2, 1)),
    192: ((64, 64, 4, 1),),
    256: ((64, 64, 2, 1),),
}
# Over an fp8 cache, whose widened tiles take shared memory and whose warpgroup takes registers.
_WIDENING: Shapes = {
    64: ((128, 128, 3, 2),),
    128: ((128, 128, 2, 2), (128, 96, 2, 2), (64, 64, 4, 1)),
    192: ((128, 64, 2, 1),),
    256: (),  # the widest wgmma needs more registers than a block of that many threads starts with
}
SPLITS = (1, 2, 3, 4, 6, 8, 16, 32, 64)


@dataclass(frozen=True, kw_only=True)
class HopperAttention(FedKernel):
    family: ClassVar[str] = "hopper"

    by_page: bool = trait("pages", default=False)  # one copy a page, and not one for each of its panels

    @classmethod
    def space(cls, spec: Attention, target: Target) -> Iterator[Kernel]:
        width = round_up(max(spec.head_dim, spec.width("v")), 64)
        kernels = []
        for block_m, block_k, stages, q_stages in _WIDENING[width] if spec.scaled else _PREFILL[width] + _SMALL[width]:
            shape: dict[str, Any] = {"block_m": block_m, "block_k": block_k, "stages": stages, "q_stages": q_stages}
            kernels.append(cls(target=target, spec=spec, warps=block_m // 16, **shape))
        kernels = [kernel for kernel in kernels if kernel.broken_rule is None]
        by_page = [replace(kernel, by_page=True) for kernel in kernels if kernel.pages_fit and kernel.block_m > 64]
        for kernel in kernels + by_page:
            small = kernel.block_m == 64
            yield from (replace(kernel, persistent=True, cache_parts=parts) for parts in ((2,) if small else (2, 32)))
            yield from (replace(kernel, split_k=split_k) for split_k in (SPLITS if small else (1,)))
        if spec.kv_cache != "none":
            yield from (replace(kernel, schedule="planned", by_page=kernel.pages_fit) for kernel in kernels[:1])

    def rules(self) -> Mapping[str, bool]:
        crowded = self.block_k > 128 or self.warps > 8
        return {**super().rules(), "ALiBi's terms fit in the registers": not (crowded and self.spec.alibi)}

    @property
    def whole_pages(self) -> bool:
        return self.by_page

    def tile_width(self, name: str) -> int:
        return round_up(self.spec.width(name), 16)

    @property
    def resident(self) -> int:
        return 2 if self.warps == 4 and not self.spec.scaled and 2 * self.shared_bytes < self.target.shared_bytes else 1

    @property
    def producer_threads(self) -> int:
        return 256 if self.spec.scaled else 128

    @property
    def registers(self) -> int:
        if self.spec.scaled:
            return {4: 0, 8: 208}[self.warps]
        return {4: 216 if self.resident == 2 else 0, 8: 232, 12: 160}[self.warps]

    @property
    def shared_bytes(self) -> int:
        lines = self.stages * (line_bytes(self.spec, "k") + line_bytes(self.spec, "v"))
        if self.spec.scaled:  # two stages of each operand that is widened
            lines += sum(2 * round_up(2 * self.spec.width(n), PANEL_BYTES) for n in "kv"[self.spec.dtype == "fp8" :])
        strips = self.warps * STRIP_BYTES if self.split_k == 1 else 0
        return self.query_bytes + self.block_k * lines + strips + SMALL_BYTES

    @property
    def cost_hints(self) -> CostHints:
        return CostHints(extra_launches=2 * self.balanced)

    def headers(self) -> Sequence[str]:
        return ["ops/attention/hopper.hpp"]

    def preamble(self) -> str:
        weights = "fp16" if self.spec.scaled else self.spec.dtype
        instructions = {(self.spec.dtype, self.block_k), (weights, self.tile_width("v"))}
        return "\n".join(wgmma_source(*instruction) for instruction in sorted(instructions))

    def main_step(self, problem: Attention, device: Device) -> Step:
        return self.fed_step("attention_hopper", problem, device)
