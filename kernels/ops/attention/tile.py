"""What attention's families share; see tile.hpp."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from ...arithmetic import maximum, minimum
from ...device import Device
from ...dtypes import DTYPES
from ...families.order import fast_grouped_order
from ...families.tiled import MAX_WORKSPACE_BYTES
from ...instance import Trait
from ...kernel import Kernel, trait
from ...launch import WORKSPACE, Argument, Pointer, Step, ceil_div, reciprocal
from .problem import Attention, Axes

ELEMENT_BYTES = 2
LOG2_E = 1.4426950408889634


def operand_members(spec: Attention) -> dict[str, Trait]:
    return {
        "T": str(DTYPES[spec.dtype].cpp),
        "head_dim": spec.head_dim,
        "v_dim": spec.width("v"),
        "varlen": spec.varlen,
        "cached": spec.kv_cache != "none",
        "paged": spec.kv_cache == "paged",
        "lse": spec.lse,
    }


def size_arguments(problem: Attention, operands: Sequence[str]) -> dict[str, Argument]:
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
    """A tile is block_m rows of queries, which meet block_k keys a step; see tile.hpp."""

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
        divisors = [d for d in range(minimum(problem.group, self.block_m), 0, -1) if problem.group % d == 0]
        return min(divisors, key=lambda d: ceil_div(problem.seq_q, self.block_m // d) * (problem.group // d))

    def tiles(self, problem: Attention) -> int:
        pack = self.pack(problem)
        return problem.batch * problem.heads // pack * ceil_div(problem.seq_q, self.block_m // pack) * self.split_k

    def members(self) -> Mapping[str, Trait]:
        threads, columns = self._merge
        split = {"merged": self.merged, "cluster": self.cluster_blocks}
        return {**operand_members(self.spec), **split, "merge_threads": threads, "merge_columns": columns}

    def arguments(self, problem: Attention, operands: Sequence[str]) -> dict[str, Argument]:
        """What tile.hpp reads, with the address and strides of the given ones among q, k and v."""
        pack = self.pack(problem)
        names = [t.name for t in problem.tensors() if t.name in operands or t.name not in ("q", "k", "v")]
        packs, query_tiles = problem.heads // pack, ceil_div(problem.seq_q, self.block_m // pack)
        lines = problem.batch * packs * self.split_k // self.cluster_blocks
        key_bytes = problem.batch * problem.key_heads * problem.seq_kv * self.key_bytes
        bands = minimum(
            ceil_div(self.cache_parts * key_bytes, self.target.cache_bytes), problem.batch * problem.key_heads
        )
        return {
            **{name: Pointer(name) for name in names},
            **size_arguments(problem, [*operands, "out"]),
            "log2_scale": problem.softmax_scale * LOG2_E,
            "pack": pack,
            "pack_reciprocal": ceil_div(1 << 16, pack),
            "tile_tokens": self.block_m // pack,
            "query_tiles": query_tiles,
            **fast_grouped_order(lines, query_tiles, ceil_div(lines, bands)),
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
    if maximum(problem.strides("k").token, problem.strides("v").token) >= 1 << 31:
        return "it needs fewer than 2^31 elements from one key to the next"
    if maximum(*problem.sizes("q"), problem.sizes("k").token, problem.seq_q, problem.seq_kv) >= 1 << 28:
        return "it counts in 32 bits, and takes fewer than 2^28 tokens"
    return None


def _rows(problem: Attention) -> int:
    batches, tokens, heads = problem.sizes("q")
    return batches * tokens * heads
