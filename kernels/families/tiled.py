"""The tiled contraction of pipelines/tiled_mainloop.hpp, on every target. GEMM and what reduces to it subclass this."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import gcd
from typing import Any, ClassVar, Self

from ..cached import cached
from ..cost_hints import CostHints
from ..device import Device
from ..dtypes import DTYPES
from ..epilogue import Epilogue
from ..instance import Trait
from ..kernel import Kernel, trait
from ..launch import WORKSPACE, Argument, Pointer, Step
from ..quantisation import Quantisation
from ..scalings import SCALE_BLOCK
from ..targets import Target
from .atoms import find_atoms
from .tiling import Atom, Tiling
from .weights import format_type, streamable

PIPELINES = {
    "direct": ("pipelines/prefetch.hpp", "DirectPipeline"),
    "prefetch": ("pipelines/prefetch.hpp", "PrefetchPipeline"),
    "async": ("pipelines/async.hpp", "AsyncPipeline"),
    "interleaved": ("pipelines/interleaved.hpp", "InterleavedPipeline"),
    "phased": ("pipelines/phased.hpp", "PhasedPipeline"),
    "streamed": ("pipelines/streamed.hpp", "StreamedPipeline"),
}

MAX_WORKSPACE_BYTES = 1 << 30
CHIPLETS = 8
BUFFER_BYTES = 1 << 31  # that AMD's buffer loads reach from one address


def _schedules(tiling: Tiling, target: Target) -> list[tuple[int, int]]:
    """The values of split_k and chiplets to try. Large tiles may do as well from the cache that the chiplets share."""
    if "chiplets" not in target.features:
        return [(split_k, 1) for split_k in tiling.splits]
    return [(split_k, CHIPLETS) for split_k in tiling.splits] + ([(1, 1)] if tiling.block_m >= 128 else [])


@dataclass(frozen=True, kw_only=True)
class Contraction(Kernel):
    """What the tiled and the Hopper families have in common: tiles, types and a fused epilogue."""

    # The kernel's function template, which by default is in the header ops/OPERATION/FAMILY.hpp.
    entry: ClassVar[str]

    block_m: int = trait("{}")
    block_n: int = trait("x{}")
    block_k: int = trait("x{}")
    stages: int = trait("s{}")
    warps: int = trait("w{}")
    split_k: int = trait("k{}", compiled=False, default=1)

    @cached
    def dtype(self) -> str:
        return str(self.spec.dtype)

    @property
    def out_dtype(self) -> str:
        return self.dtype

    @cached
    def fused(self) -> Epilogue:
        epilogue: Epilogue = self.spec.fused
        return epilogue

    @cached
    def columns(self) -> int:
        """Output columns of one tile."""
        return self.block_n // 2 if self.fused.gated else self.block_n

    @property
    def stage_bytes(self) -> int:
        return (self.block_m + self.block_n) * self.block_k * DTYPES[self.dtype].bits // 8

    def reduce_rows(self, threads: int) -> int:
        """Rows of a tile that one block of a second kernel sums: about 16 bytes of output a thread."""
        return self.block_m if threads == 1 else gcd(self.block_m, 1 << (8 * threads // self.block_n).bit_length() - 1)

    @abstractmethod
    def tiles(self, problem: Any) -> int:
        """How many output tiles the problem has, at most."""

    @abstractmethod
    def arguments(self, problem: Any) -> Mapping[str, Argument]:
        """What the operation's Work reads. The epilogue's operands and the split's are added."""

    def epilogue_arguments(self) -> dict[str, Argument]:
        return {name: Pointer(name) for name in self.fused.operands}

    def members(self) -> Mapping[str, Trait]:
        types = {"T": str(DTYPES[self.dtype].cpp), "C": str(DTYPES[self.out_dtype].cpp), "Fused": "tile::Fused"}
        return {**types, "reduce_depth": 4}


@dataclass(frozen=True, kw_only=True)
class Tiled(Contraction):
    family: ClassVar[str] = "tiled"

    warps_m: int = trait("m{}")
    atom: str = trait("{}")
    pipeline: str = trait("{}")
    aligned: bool = trait("aligned")  # needs operands that can be read in whole, aligned chunks of 16 bytes
    band: int = trait("band{}", default=8)  # tile rows that are walked together
    chiplets: int = trait("chiplets{}", compiled=False, default=1)  # that each get a run of adjacent tiles

    @classmethod
    def atoms(cls, target: Target, dtype: str) -> Mapping[str, Atom]:
        return find_atoms(target, dtype)

    @classmethod
    def tilings(cls, atom: Atom) -> Sequence[Tiling]:
        return (*atom.tilings, *atom.buffer_tilings)

    @classmethod
    def has_transposed_operand(cls, spec: Any) -> bool:
        """Whether the lines of A or B run along M or N."""
        return False

    @classmethod
    def space(cls, spec: Any, target: Target, **traits: Any) -> Iterator[Self]:
        return cls.space_in(spec.dtype, spec, target, **traits)

    @classmethod
    def space_in(cls, dtype: str, spec: Any, target: Target, **traits: Any) -> Iterator[Self]:
        """Every tiling of every atom that the target has for that dtype."""
        bits = DTYPES[dtype].bits
        for atom in cls.atoms(target, dtype).values():
            if atom.transposing_reads and not cls.has_transposed_operand(spec):
                continue
            for tiling in cls.tilings(atom):
                for split_k, chiplets in _schedules(tiling, target):
                    kernel = cls(
                        target=target,
                        spec=spec,
                        block_m=tiling.block_m,
                        block_n=tiling.block_n,
                        block_k=8 * tiling.depth_bytes // bits,
                        stages=tiling.stages,
                        warps=tiling.warps_m * tiling.warps_n * atom.lanes // target.wave_size,
                        warps_m=tiling.warps_m,
                        split_k=split_k,
                        chiplets=chiplets,
                        atom=atom.name,
                        pipeline=tiling.pipeline,
                        aligned=tiling.aligned,
                        **traits,
                    )
                    # cp.async passes through no register, in which weights could be dequantised.
                    bypasses = kernel.pipeline == "async" and kernel.dequantised is not None
                    yield replace(kernel, pipeline="prefetch", stages=2) if bypasses else kernel

    @property
    def dequantised(self) -> Quantisation | None:
        """B's format, if its loader widens it to A's type; see memory/dequantise.hpp."""
        return None

    def rules(self) -> Mapping[str, bool]:
        return {
            "the stages fit in shared memory": self.shared_bytes <= self.target.shared_bytes,
            "the phased pipeline takes weights as they are stored": not (self.phased and self.dequantised),
            "the streamed pipeline takes MXFP4, or uint4 in groups of 128 or more": not self.streamed
            or streamable(self.dequantised),
        }

    @property
    def phased(self) -> bool:
        return self.pipeline == "phased"

    @property
    def streamed(self) -> bool:
        return self.pipeline == "streamed"

    def buffer_limit(self, elements: int, columns: int, depth: int, by_block: bool = False) -> str | None:
        """For a product of that many output columns and that depth, where a tile's operands span `elements` at most."""
        if self.streamed and depth % SCALE_BLOCK:
            return f"it needs K to be a multiple of {SCALE_BLOCK}"
        if (self.phased or self.streamed) and elements * DTYPES[self.dtype].bytes >= BUFFER_BYTES:
            return "its buffer loads reach 2 GiB from a tile's first row"
        if self.phased and by_block and self.fused.gated and columns % SCALE_BLOCK:
            return f"it needs a gate's halves to be whole blocks of {SCALE_BLOCK} columns"
        return None

    def block_scale_rules(self, scale_b: str, transposed: int = 0) -> Mapping[str, bool]:
        """For operands whose scales change along K, of which that many run along M or N."""
        results = self.block_m * self.block_n // self.threads
        # Under a gate each result has a scale of its own, which takes as many registers as transposing does.
        most = (self.fused.gated and self.atom_type.transposed_results) or 64
        if self.phased:  # which holds a whole step of fragments, and with one stage another on its way
            most = self.target.wave_size + 32 * (self.stages - 1)
        crowded = self._crowded(results, scale_b, transposed)
        wave_columns = self.block_n * self.warps_m // self.warps
        return {
            "a wave's columns share a scale": not self.phased or gcd(SCALE_BLOCK, self.columns) % wave_columns == 0,
            "a step lies inside one block of scales": SCALE_BLOCK % self.block_k == 0,
            "registers are left for the scaled sums": self.threads == 1 or results <= most,
            "registers are left to gate or transpose beside the scaled sums": not crowded,
        }

    def _crowded(self, results: int, scale_b: str, transposed: int) -> bool:
        """Whether an AMD wave's 256 registers would overflow with that many scaled sums a lane, as clang 22 shows."""
        gated, interleaved = self.fused.gated, self.pipeline == "interleaved"
        if self.atom.startswith("mfma") and self.warps >= 8 and results >= 64 and not self.phased:  # four have 512
            return (gated and (scale_b == "block128" or transposed > 0)) or transposed + interleaved >= 2
        if self.atom == "wmma16" and self.warps <= 8 and transposed and interleaved:
            if "rdna3" in self.target.features:  # whose fragments are twice as large
                return results * transposed >= 32 if gated else results >= 32 and self.block_k >= 128
            return gated and results >= 32
        return False

    @property
    def cost_hints(self) -> CostHints:
        return CostHints(atom_speed=self.atom_type.speed, load_cost=1 if self.aligned else 1.5)

    @property
    def atom_type(self) -> Atom:
        return self.atoms(self.target, self.dtype)[self.atom]

    @property
    def transposes_operands(self) -> bool:
        """Whether it can take operands whose lines run along M or N."""
        atom, results = self.atom_type, self.block_m * self.block_n // self.threads
        if self.phased:
            return atom.transposing_reads
        return atom.transposes and results <= (atom.transposed_results or results)

    @property
    def threads(self) -> int:
        return self.warps * self.target.wave_size

    @property
    def shared_bytes(self) -> int:
        slab_bytes = self.warps_m * self.atom_type.m * self.block_n * 4
        if self.streamed:  # which stages A alone, and may look MXFP4's values up by their scale
            table_bytes = 256 * 16 if self.dequantised and self.dequantised.dtype == "fp4" else 0
            return max(self.stages * self.block_m * self.block_k * 2 + table_bytes, slab_bytes)
        return max(self.stages * self.stage_bytes, slab_bytes)

    def headers(self) -> Sequence[str]:
        return [self.atom_type.header, PIPELINES[self.pipeline][0], f"ops/{self.spec.op}/{self.family}.hpp"]

    def preamble(self) -> str:
        return f"{self.atom_type.preamble}\n{self.fused.source()}"

    def members(self) -> Mapping[str, Trait]:
        return {
            **super().members(),
            "Atom": f"ByColumns<{self.atom_type.cpp}>" if self.streamed else self.atom_type.cpp,
            "Pipeline": PIPELINES[self.pipeline][1],
            "threads": self.threads,
            "shared_bytes": self.shared_bytes,
            "split": self.split_k > 1,
            "reduce_rows": self.reduce_rows(self.threads),
            **({"Weights": format_type(self.dequantised)} if self.dequantised else {}),
        }

    def workspace(self, problem: Any) -> int:
        return 0 if self.split_k == 1 else self.tiles(problem) * self.split_k * self.block_m * self.block_n * 4

    def limit(self, problem: Any) -> str | None:
        # HIP counts a grid's threads in 32 bits.
        if self.tiles(problem) * max(self.threads, 2) >= 1 << 32:
            return "the grid would be too large"
        if problem.extents.k >= self.block_k << 31:
            return "it counts its steps along K in 32 bits"
        if self.workspace(problem) > MAX_WORKSPACE_BYTES:
            return "splitting K would take over 1 GiB of workspace"
        return None

    def steps(self, problem: Any, device: Device) -> Sequence[Step]:
        arguments = {**self.arguments(problem), **self.epilogue_arguments()}
        if self.split_k > 1:
            arguments |= {"workspace": Pointer(WORKSPACE), "split_k": self.split_k}
        if "chiplets" in self.target.features:
            arguments["chiplets"] = self.chiplets
        tiles = self.tiles(problem)
        steps = [Step(self.entry, (tiles, self.split_k, 1), self.threads, arguments, self.shared_bytes)]
        if self.split_k > 1:
            grid = (tiles, self.block_m // self.reduce_rows(self.threads), 1)
            steps.append(
                Step(f"{self.entry}_reduce", grid, self.threads, arguments, overlap="wgmma" in self.target.features)
            )
        return steps
