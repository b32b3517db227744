"""Attention on CDNA's matrix cores, for prompts and for decode; see cdna.hpp and cdna_decode.hpp."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from ...arithmetic import maximum
from ...cost_hints import CostHints
from ...device import Device
from ...dtypes import DTYPES
from ...instance import Trait
from ...kernel import trait
from ...launch import Argument, Step, round_up
from ...targets import Target
from .forward import ForwardKernel
from .operands import strided
from .portable import ELEMENT_BYTES, multiplied_type
from .problem import Attention

GENERATIONS = {"cdna2", "cdna3", "cdna4"}
_PADDING_BYTES, _TRANSPOSING_PADDING_BYTES = 16, 64


@dataclass(frozen=True, kw_only=True)
class CdnaKernel(ForwardKernel):
    side: ClassVar[int]  # of the atom
    group: ClassVar[int]  # adjacent keys that a wave loads through one buffer

    @property
    def atom(self) -> str:
        return f"mfma{self.side}"

    def tile_width(self, name: str) -> int:
        return round_up(self.spec.width(name), 64)

    def with_splits(self, splits: Sequence[int]) -> Iterator[Self]:
        yield from (replace(self, split_k=split_k) for split_k in splits)
        if self.spec.kv_cache != "none":
            yield replace(self, schedule="planned")

    @property
    def cost_hints(self) -> CostHints:
        return CostHints(extra_launches=2 * self.balanced)

    def headers(self) -> Sequence[str]:
        return [f"ops/attention/{self.family}.hpp"]

    def members(self) -> Mapping[str, Trait]:
        cpp = str(DTYPES[multiplied_type(self.spec)].cpp)
        return {**super().members(), "T": cpp, "Atom": f"MatrixCore<{cpp}, {self.side}>"}

    def limit(self, problem: Attention) -> str | None:
        if problem.kv_cache == "paged":
            apart = maximum(*(problem.strides(name).batch for name in "kv")) * ELEMENT_BYTES
            if problem.sizes("k").token % self.group or apart >= 1 << 32:
                return f"it needs pages of a multiple of {self.group} keys, less than 4 GiB apart"
        k, v = (problem.strides(name).token for name in "kv")
        if k < problem.head_dim or v < problem.width("v") or maximum(k, v) * self.group * ELEMENT_BYTES >= 1 << 31:
            return f"it needs keys that do not overlap, and {self.group} of them within 2 GiB"
        return super().limit(problem)

    def arguments(self, problem: Attention, device: Device) -> dict[str, Argument]:
        alignment = self.group if self.spec.kv_cache == "paged" else 1  # so that no group straddles two pages
        return super().arguments(problem, device) | {"key_alignment": alignment}

    def main_step(self, problem: Attention, device: Device) -> Step:
        arguments = self.arguments(problem, device) | strided(problem, "qkv")
        return Step("attention", (self.tiles(problem), 1, 1), 64 * self.warps, arguments, self.shared_bytes)


@dataclass(frozen=True, kw_only=True)
class CdnaAttention(CdnaKernel):
    family: ClassVar[str] = "cdna"
    side: ClassVar[int] = 32
    group: ClassVar[int] = 8

    transposing: bool = trait("tr", default=False)  # V lies in LDS as it is stored, and gfx950's reads transpose it

    @classmethod
    def space(cls, spec: Attention, target: Target) -> Iterator[Self]:
        for warps in (4, 8):
            kernel = cls(target=target, spec=spec, block_m=32 * warps, block_k=64, stages=1, warps=warps)
            yield from kernel.with_splits((1, 4) if warps == 4 else (1,))
            # With four waves it takes a few registers too many for a second block on the unit.
            if warps == 8 and "cdna4" in target.features:
                yield from replace(kernel, transposing=True).with_splits((1,))

    def rules(self) -> Mapping[str, bool]:
        fits = self.tile_width("q") <= 192 and self.tile_width("v") <= 128
        lean = self.spec.plain and self.spec.kv_cache != "paged" and not self.balanced
        return {
            "the queries and the sums fit in the registers": fits,
            "eight waves hold queries of 192 only with nothing else": self.warps == 4
            or self.tile_width("q") < 192
            or lean,
            **super().rules(),
        }

    @property
    def _bank_bytes(self) -> int:
        """Of all the banks of LDS together."""
        return 256 if "cdna4" in self.target.features else 128

    @property
    def shared_bytes(self) -> int:
        keys = self.block_k * (self.tile_width("q") * ELEMENT_BYTES + _PADDING_BYTES)
        if self.transposing:
            return keys + self.block_k * (self.tile_width("v") * ELEMENT_BYTES + _TRANSPOSING_PADDING_BYTES)
        return keys + self.tile_width("v") * (self.block_k * ELEMENT_BYTES + _PADDING_BYTES) + self._bank_bytes

    def members(self) -> Mapping[str, Trait]:
        return {**super().members(), "bank_bytes": self._bank_bytes}


@dataclass(frozen=True, kw_only=True)
class CdnaDecode(CdnaKernel):
    family: ClassVar[str] = "cdna_decode"
    side: ClassVar[int] = 16
    group: ClassVar[int] = 16

    @classmethod
    def space(cls, spec: Attention, target: Target) -> Iterator[Self]:
        for warps in (4,) if spec.latent else (4, 8) if spec.scaled else (2, 4):
            block_k = 32 if spec.latent else 32 * warps
            kernel = cls(target=target, spec=spec, block_m=16, block_k=block_k, stages=1, warps=warps)
            yield from kernel.with_splits((1, 2, 3, 4, 6, 8, 16, 32, 64))

    def tile_width(self, name: str) -> int:
        """The values' columns are 4 a lane, or some multiple of 8."""
        width = super().tile_width(name)
        return 256 if (name, width) == ("v", 192) else width

    def rules(self) -> Mapping[str, bool]:
        whole = self.spec.latent or self.spec.head_dim * DTYPES[self.spec.type_of("k")].bytes % 16 == 0
        return {"a key is whole chunks of 16 bytes": whole, **super().rules()}

    @property
    def shared_bytes(self) -> int:
        if self.spec.latent:  # a step's values, and twice the waves' parts of its scores
            return self.block_k * (self.tile_width("v") * ELEMENT_BYTES + 2 * self.warps * self.block_m * 4)
        return self.warps * self.block_m * (self.tile_width("v") + 2) * 4  # the waves' sums and normalisers
