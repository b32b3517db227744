"""What attention's kernels have in common, the portable one, and the reference."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from math import inf
from typing import ClassVar, NamedTuple

from ..device import Device
from ..dtypes import DTYPES
from ..instance import Trait
from ..kernel import Kernel, trait
from ..launch import WORKSPACE, Argument, Pointer, Step, ceil_div, reciprocal
from ..ops.attention import Attention, Axes
from ..targets import Target
from .atoms import find_atoms
from .order import planned_order
from .reference import Reference
from .tiled import MAX_WORKSPACE_BYTES, PIPELINES
from .tiling import Atom

# Of Q and K, and of V.
HEAD_SIZES = ((64, 64), (128, 128), (192, 128), (256, 256))
ELEMENT_BYTES = 2
LOG2_E = 1.4426950408889634


def has_kernels(spec: Attention) -> bool:
    return spec.plain and spec.dtype in ("fp16", "bf16") and (spec.head_dim, spec.width("v")) in HEAD_SIZES


def _members(spec: Attention) -> dict[str, Trait]:
    return {
        "T": str(DTYPES[spec.dtype].cpp),
        "head_dim": spec.head_dim,
        "v_dim": spec.width("v"),
        "varlen": spec.varlen,
        "cached": spec.kv_cache != "none",
        "paged": spec.kv_cache == "paged",
        "lse": spec.lse,
    }


def _sizes(problem: Attention, operands: Sequence[str]) -> dict[str, Argument]:
    before, after = problem.reach
    sizes: dict[str, Argument] = {
        name: getattr(problem, name) for name in ("batch", "seq_q", "seq_kv", "heads", "group")
    }
    sizes |= {"tokens": problem.sizes("q").token, "before": before, "after": after}
    if problem.kv_cache == "paged":
        page_size = problem.sizes("k").token
        sizes |= {"page_size": page_size, "by_page": reciprocal(page_size), "pages": problem.pages}
    for name in operands:
        sizes |= {f"{name}_{axis}": stride for axis, stride in zip(Axes._fields, problem.strides(name), strict=True)}
    return sizes


@dataclass(frozen=True, kw_only=True)
class AttentionKernel(Kernel):
    """A tile is block_m rows of queries, which meet block_k keys a step; see attention_tile.hpp."""

    block_m: int = trait("{}")
    block_k: int = trait("x{}")
    stages: int = trait("s{}")
    warps: int = trait("w{}")
    split_k: int = trait("k{}", compiled=False, default=1)
    # Heads go in equal bands, whose keys and values take at most one part in this many of the cache. Short sequences
    # want narrow bands, since their queries and results pass through the cache between two uses of a key.
    cache_parts: int = trait("c{}", compiled=False, default=2)

    @abstractmethod
    def main_step(self, problem: Attention, device: Device) -> Step: ...

    @property
    def cluster_blocks(self) -> int:
        return 1

    @property
    def merged(self) -> bool:
        """Whether a second kernel joins the parts of the keys."""
        return self.split_k > self.cluster_blocks

    @property
    def key_bytes(self) -> int:
        """Of one key and its value."""
        return int(self.spec.head_dim + self.spec.width("v")) * ELEMENT_BYTES

    @property
    def query_bytes(self) -> int:
        return int(self.block_m * self.spec.head_dim * ELEMENT_BYTES)

    @property
    def _merge(self) -> tuple[int, int]:
        """Threads of a block that joins the parts of a split, and the columns of each."""
        return (1, self.spec.width("v")) if self.target.platform == "host" else (64, 4)

    def pack(self, problem: Attention) -> int:
        """Query heads in a tile: the divisor of the group that takes the fewest tiles, and of those the largest."""
        if self.block_m % problem.group == 0:
            return problem.group
        divisors = [d for d in range(min(problem.group, self.block_m), 0, -1) if problem.group % d == 0]
        return min(divisors, key=lambda d: ceil_div(problem.seq_q, self.block_m // d) * (problem.group // d))

    def tiles(self, problem: Attention) -> int:
        pack = self.pack(problem)
        return problem.batch * problem.heads // pack * ceil_div(problem.seq_q, self.block_m // pack) * self.split_k

    def members(self) -> Mapping[str, Trait]:
        threads, columns = self._merge
        split = {"merged": self.merged, "cluster": self.cluster_blocks}
        return {**_members(self.spec), **split, "merge_threads": threads, "merge_columns": columns}

    def arguments(self, problem: Attention, operands: Sequence[str]) -> dict[str, Argument]:
        """What attention_tile.hpp reads, with the address and strides of the given ones among q, k and v."""
        pack = self.pack(problem)
        names = [t.name for t in problem.tensors() if t.name in operands or t.name not in ("q", "k", "v")]
        packs, query_tiles = problem.heads // pack, ceil_div(problem.seq_q, self.block_m // pack)
        lines = problem.batch * packs * self.split_k // self.cluster_blocks
        key_bytes = problem.batch * problem.key_heads * problem.seq_kv * self.key_bytes
        bands = min(ceil_div(self.cache_parts * key_bytes, self.target.cache_bytes), problem.batch * problem.key_heads)
        return {
            **{name: Pointer(name) for name in names},
            **_sizes(problem, [*operands, "out"]),
            "log2_scale": problem.softmax_scale * LOG2_E,
            "pack": pack,
            "pack_reciprocal": ceil_div(1 << 16, pack),
            "tile_tokens": self.block_m // pack,
            "query_tiles": query_tiles,
            **planned_order(lines, query_tiles, ceil_div(lines, bands)),
            "zigzag": 0,
            "by_packs": reciprocal(packs),
            "by_parts": reciprocal(self.split_k),
            "by_group": reciprocal(problem.group),
            "key_alignment": 1,
            "rows": _rows(problem),
            "split_k": self.split_k,
            "partial_sums": Pointer(WORKSPACE),
            "normalisers": Pointer(WORKSPACE, _rows(problem) * self.split_k * problem.width("v") * 4),
        }

    def workspace(self, problem: Attention) -> int:
        return _rows(problem) * self.split_k * (problem.width("v") + 2) * 4 if self.merged else 0

    def limit(self, problem: Attention) -> str | None:
        if reason := _unreachable(problem):
            return reason
        # HIP counts a grid's threads in 32 bits.
        if self.tiles(problem) * self.warps * 64 >= 1 << 32:
            return "the grid would be too large"
        if self.workspace(problem) > MAX_WORKSPACE_BYTES:
            return "splitting the keys would take over 1 GiB of workspace"
        return None

    def steps(self, problem: Attention, device: Device) -> Sequence[Step]:
        main = self.main_step(problem, device)
        if not self.merged:
            arguments = {k: v for k, v in main.arguments.items() if k not in ("partial_sums", "normalisers")}
            return [replace(main, arguments=arguments)]
        threads, columns = self._merge
        grid = (ceil_div(_rows(problem) * problem.width("v"), threads * columns), 1, 1)
        overlap = "wgmma" in self.target.features
        return [main, Step("attention_merge", grid, threads, self.arguments(problem, ()), overlap=overlap)]


@lru_cache(maxsize=64)
def _unreachable(problem: Attention) -> str | None:
    """What rules out every instance. A selection asks for each of them."""
    if any(stride % 8 for name in "qkv" for stride in problem.strides(name)):
        return "it needs the strides of Q, K and V to be multiples of 16 bytes"
    if max(problem.strides("k").token, problem.strides("v").token) >= 1 << 31:
        return "it needs fewer than 2^31 elements from one key to the next"
    if max(*problem.sizes("q"), problem.sizes("k").token, problem.seq_q, problem.seq_kv) >= 1 << 28:
        return "it counts in 32 bits, and takes fewer than 2^28 tokens"
    return None


def _rows(problem: Attention) -> int:
    batches, tokens, heads = problem.sizes("q")
    return batches * tokens * heads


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
                for variant in (kernel, replace(kernel, clustered=True)) if clusters else (kernel,):
                    if variant.legal():
                        yield variant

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

    def legal(self) -> bool:
        most_registers, most_chunks = _BUDGETS[self.atom]
        chunks = self.block_k * self.key_bytes // 16 // self.threads
        fits = self._tile_registers <= most_registers and chunks <= most_chunks
        return fits and self.shared_bytes <= self.target.shared_bytes

    def headers(self) -> Sequence[str]:
        headers = [self.atom_type.header, PIPELINES[self.pipeline][0], "attention.hpp"]
        return [*headers, "attention_cluster.hpp"] if self.clustered else headers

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


@dataclass(frozen=True, kw_only=True)
class AttentionReference(Reference):
    CHUNK: ClassVar[int] = 64
    MAX_SHARED_BYTES: ClassVar[int] = 60_000

    @property
    def _row_bytes(self) -> int:
        return int(8 * (self.spec.head_dim + 2 * self.spec.width("v") + self.CHUNK + 4))

    @property
    def rows(self) -> int:
        """Of a block; none if a head is too large."""
        return min(8, self.MAX_SHARED_BYTES // self._row_bytes)

    @property
    def shared_bytes(self) -> int:
        return self.rows * self._row_bytes + 8 * self.CHUNK

    def headers(self) -> Sequence[str]:
        return ["attention_reference.hpp"]

    def members(self) -> Mapping[str, Trait]:
        shape = {"rows": self.rows, "chunk": self.CHUNK, "shared_bytes": self.shared_bytes}
        return {**super().members(), **_members(self.spec), **shape}

    def steps(self, problem: Attention, device: Device) -> Sequence[Step]:
        blocks = ceil_div(problem.seq_q * problem.group, self.rows)
        sizes = {**_sizes(problem, ("q", "k", "v")), "scale": problem.softmax_scale, "blocks": blocks}
        threads = problem.batch * problem.key_heads * blocks * self.threads
        return [replace(self.step("attention_reference", problem, threads, sizes), shared_bytes=self.shared_bytes)]
