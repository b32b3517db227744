"""Attention's instances for Hopper; see hopper.hpp."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, ClassVar

from ...arithmetic import gcd, minimum
from ...device import Device
from ...families.wgmma import wgmma_source
from ...instance import Trait
from ...kernel import Kernel, trait
from ...launch import Argument, Pointer, Step, TensorMap
from ...targets import Target
from .problem import Attention
from .tile import ELEMENT_BYTES, AttentionKernel

_PANEL = 64  # elements of a line that one box holds
_STRIP_BYTES = 16 * _PANEL * ELEMENT_BYTES
_SMALL_BYTES = 1024  # barriers and the tiles' descriptions

# By head size of Q: block_m, block_k, stages of K and V, stages of Q.
_PREFILL = {
    64: ((192, 128, 3, 2), (128, 128, 3, 2)),
    128: ((128, 128, 2, 2), (192, 80, 3, 1), (128, 96, 3, 2), (128, 176, 2, 1), (192, 64, 3, 2)),
    192: ((128, 128, 2, 1),),
    256: ((128, 64, 2, 1),),
}
# One warpgroup, for short sequences and for decode with many rows.
_SMALL = {
    64: ((64, 128, 2, 2),),
    128: ((64, 64, 6, 1), (64, 64, 2, 1)),
    192: ((64, 64, 4, 1),),
    256: ((64, 64, 2, 1),),
}


@lru_cache(maxsize=64)
def _suits_tma(problem: Attention) -> bool:
    return all(0 < stride < 1 << 39 for name in "qkv" for stride in problem.strides(name))


@dataclass(frozen=True, kw_only=True)
class HopperAttention(AttentionKernel):
    """`warps` counts the consumers' warps."""

    family: ClassVar[str] = "hopper"

    q_stages: int = trait("q{}")
    # One block a multiprocessor, dealt its tiles in advance. Otherwise the hardware deals, which suits uneven lengths.
    persistent: bool = trait("persistent", compiled=False)

    @classmethod
    def space(cls, spec: Attention, target: Target) -> Iterator[Kernel]:
        for block_m, block_k, stages, q_stages in _PREFILL[spec.head_dim] + _SMALL[spec.head_dim]:
            shape: dict[str, Any] = {"block_m": block_m, "block_k": block_k, "stages": stages, "q_stages": q_stages}
            kernel = partial(cls, target=target, spec=spec, warps=block_m // 16, **shape)
            for cache_parts in (2,) if block_m == 64 else (2, 32):
                yield kernel(persistent=True, cache_parts=cache_parts)
            for split_k in (1, 2, 3, 4, 6, 8, 16, 32, 64) if block_m == 64 else (1,):
                yield kernel(persistent=False, split_k=split_k)

    @property
    def resident(self) -> int:
        """Blocks on a multiprocessor."""
        return 2 if self.warps == 4 and 2 * self.shared_bytes < self.target.shared_bytes else 1

    @property
    def registers(self) -> int:
        """What consumers raise their registers to, taking the producers'; 0 where they have enough as launched."""
        return {4: 216 if self.resident == 2 else 0, 8: 232, 12: 160}[self.warps]

    @property
    def shared_bytes(self) -> int:
        tiles = self.q_stages * self.query_bytes + self.stages * self.block_k * self.key_bytes
        return tiles + (self.warps * _STRIP_BYTES if self.split_k == 1 else 0) + _SMALL_BYTES

    def box_keys(self, problem: Attention) -> int:
        """Keys of one copy: a whole step, or a power of two that no page's edge cuts."""
        if problem.page_size is None:
            return self.block_k
        common = gcd(problem.page_size, self.block_k)
        return common & -common

    def headers(self) -> Sequence[str]:
        return ["ops/attention/hopper.hpp"]

    def preamble(self) -> str:
        return "\n".join(wgmma_source(self.spec.dtype, n) for n in sorted({self.block_k, self.spec.width("v")}))

    def members(self) -> Mapping[str, Trait]:
        sizes = {"registers": self.registers, "shared_bytes": self.shared_bytes, "small_bytes": _SMALL_BYTES}
        return {**super().members(), **sizes}

    def limit(self, problem: Attention) -> str | None:
        if self.box_keys(problem) < 8:
            return "it needs pages of a multiple of 8 keys"
        if not _suits_tma(problem):
            return "TMA takes strides above zero and under 1 TiB"
        return super().limit(problem)

    def _map(self, problem: Attention, name: str, box: Mapping[str, int]) -> TensorMap:
        """`box` names the outer axes, innermost first."""
        sizes, strides = problem.sizes(name)._asdict(), problem.strides(name)._asdict()
        if name != "q" and problem.page_size:
            sizes["batch"] = (1 << 31) - 1  # the caller's pool may be of any size
        shape = (problem.width(name), *(sizes[axis] for axis in box))
        strides_bytes = tuple(strides[axis] * ELEMENT_BYTES for axis in box)
        return TensorMap(Pointer(name), ELEMENT_BYTES, shape, strides_bytes, (_PANEL, *box.values()), 128)

    def main_step(self, problem: Attention, device: Device) -> Step:
        tiles, pack, box_keys = self.tiles(problem), self.pack(problem), self.box_keys(problem)
        workers = minimum(tiles, device.units * self.resident) if self.persistent else tiles
        key_box = {"token": box_keys, "head": 1, "batch": 1}
        arguments: dict[str, Argument] = {
            **self.arguments(problem, ()),
            "q_map": self._map(problem, "q", {"head": pack, "token": self.block_m // pack, "batch": 1}),
            "k_map": self._map(problem, "k", key_box),
            "v_map": self._map(problem, "v", key_box),
            "box_keys": box_keys,
            "key_alignment": box_keys if problem.page_size else 1,
            "read_once": int(tiles == problem.batch * problem.key_heads * self.split_k),
            "zigzag": int(self.persistent),
            "tiles": tiles,
            "workers": workers,
        }
        threads, grid = 32 * self.warps + 128, (workers, 1, 1)
        return Step("attention_hopper", grid, threads, arguments, self.shared_bytes, resident=self.resident)
