"""What the families for any target share, forward and backward; see views.hpp."""

from dataclasses import dataclass
from math import inf
from typing import ClassVar

from ...dtypes import DTYPES
from ...families.atoms import find_atoms
from ...families.tiled import PIPELINES
from ...families.tiling import Atom
from ...instance import Trait
from ...kernel import trait
from ...launch import round_up
from ...targets import Target
from .operands import HALF_TYPES
from .problem import Attention
from .tile import TileKernel

ELEMENT_BYTES = 2

# What a thread can hold without spills: registers of tiles, and chunks of K and V a step, which each keep an address.
BUDGETS = {"simd": (inf, inf), "fma": (192, 16), "mma": (152, 32), "mfma16": (192, 32), "wmma16": (192, 16)}


def multiplied_type(spec: Attention) -> str:
    """8-bit operands are widened to it on their way into shared memory."""
    return spec.dtype if spec.dtype in HALF_TYPES else "fp16"


def best_atom(spec: Attention, target: Target) -> str:
    """No other could win."""
    return next(name for name in find_atoms(target, multiplied_type(spec)) if name in BUDGETS)


@dataclass(frozen=True, kw_only=True)
class PortableKernel(TileKernel):
    family: ClassVar[str] = "tiled"

    atom: str = trait("{}")
    pipeline: str = trait("{}")

    def tile_width(self, name: str) -> int:
        return round_up(self.spec.width(name), 64 if self.atom == "simd" else 32)

    @property
    def atom_type(self) -> Atom:
        return find_atoms(self.target, multiplied_type(self.spec))[self.atom]

    @property
    def threads(self) -> int:
        return self.warps * self.target.wave_size

    @property
    def chained(self) -> bool:
        """Whether the weights can stay in the lanes that have the scores. RDNA3 wants a whole row in each lane."""
        return self.atom not in ("simd", "fma") and "rdna3" not in self.target.features

    @property
    def step_bytes(self) -> int:
        """Of a step's keys and values."""
        return self.block_k * (self.tile_width("q") + (0 if self.spec.latent else self.tile_width("v"))) * ELEMENT_BYTES

    @property
    def ring_bytes(self) -> int:
        return self.stages * self.step_bytes

    @property
    def weight_bytes(self) -> int:
        """Of a step's weights, where they change lanes through shared memory."""
        return 0 if self.chained else self.block_m * self.block_k * ELEMENT_BYTES

    def tile_registers(self, results: int) -> int:
        """What a thread holds of that many sums and scores, and of the next step's keys and values."""
        fetched = self.step_bytes // (8 if self.spec.scaled else 4) if self.pipeline == "prefetch" else 0
        return (results + fetched) // self.threads

    def register_rules(self, results: int) -> dict[str, bool]:
        most_registers, most_chunks = BUDGETS[self.atom]
        return {
            "the tiles fit in the registers": self.tile_registers(results) <= most_registers,
            "the addresses of a step's chunks fit in the registers": self.step_bytes // 16 // self.threads
            <= most_chunks,
        }

    def portable_headers(self) -> list[str]:
        return [self.atom_type.header, PIPELINES[self.pipeline][0]]

    def portable_members(self, results: int) -> dict[str, Trait]:
        usual = self.spec.direction == "forward" and self.spec.plain and not self.spec.latent
        return {
            "T": str(DTYPES[multiplied_type(self.spec)].cpp),
            "Atom": self.atom_type.cpp,
            "Pipeline": PIPELINES[self.pipeline][1],
            "asynchronous": self.pipeline == "async",
            "threads": self.threads,
            "chained": self.chained,
            "frugal": self.atom == "wmma16" and self.tile_registers(results) > 112,
            "thrifty": self.atom == "wmma16" and not usual,
            "ring_bytes": self.ring_bytes,
        }
