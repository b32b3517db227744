"""What attention's families share, forward and backward; see tile.hpp."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

from ...arithmetic import minimum
from ...dtypes import DTYPES
from ...families.order import fast_grouped_order
from ...families.tiled import MAX_WORKSPACE_BYTES
from ...instance import Trait
from ...kernel import Kernel, trait
from ...launch import Argument, Step, ceil_div, reciprocal
from .operands import operand_members, unreachable
from .problem import Attention

LOG2_E = 1.4426950408889634


@dataclass(frozen=True, kw_only=True)
class TileKernel(Kernel):
    """A tile is block_m rows of queries, which meet block_k keys a step."""

    block_m: int = trait("{}")
    block_k: int = trait("x{}")
    stages: int = trait("s{}")
    warps: int = trait("w{}")

    @abstractmethod
    def tile_width(self, name: str) -> int:
        """The head size of q or v, padded with zeros to what the kernel multiplies."""

    @property
    @abstractmethod
    def shared_bytes(self) -> int: ...

    @abstractmethod
    def tiles(self, problem: Attention) -> int:
        """The most that one launch has."""

    @property
    def helper_threads(self) -> int:
        """In a block of the small kernels that run before or after the main one."""
        return 1 if self.target.platform == "host" else 128

    @property
    def overlaps(self) -> bool:
        """Whether a step may start while the one before it runs."""
        return "wgmma" in self.target.features

    def members(self) -> Mapping[str, Trait]:
        return {
            **operand_members(self.spec),
            "head_tile": self.tile_width("q"),
            "v_tile": self.tile_width("v"),
            "lanes": self.target.wave_size,
            "helper_threads": self.helper_threads,
            "shared_bytes": self.shared_bytes,
        }

    def limit(self, problem: Attention) -> str | None:
        if reason := unreachable(problem):
            return reason
        # HIP counts a grid's threads in 32 bits.
        if self.tiles(problem) * self.warps * 64 >= 1 << 32:
            return "the grid would be too large"
        if self.workspace(problem) > MAX_WORKSPACE_BYTES:
            return "it would take over 1 GiB of workspace"
        return None

    def helper_step(self, entry: str, threads: int, arguments: Mapping[str, Argument], overlap: bool = False) -> Step:
        grid = (ceil_div(threads, self.helper_threads), 1, 1)
        return Step(entry, grid, self.helper_threads, arguments, overlap=overlap)

    def placement(self, heads: int, group: int, tokens: int, pack: int) -> dict[str, Argument]:
        """How tiles of `pack` heads cover a sequence."""
        return {
            "by_group": reciprocal(group),
            "pack": pack,
            "pack_reciprocal": ceil_div(1 << 16, pack),
            "packs": heads // pack,
            "by_packs": reciprocal(heads // pack),
            "tile_tokens": self.block_m // pack,
            "query_tiles": ceil_div(tokens, self.block_m // pack),
            "key_alignment": 1,
        }

    def grid_order(
        self, problem: Attention, lines: int, query_tiles: int, split_k: int, cache_parts: int
    ) -> dict[str, Argument]:
        """For GridSchedule. Heads go in equal bands, whose keys take at most one part in `cache_parts` of the cache."""
        heads = problem.batch * problem.key_heads
        bands = ceil_div(cache_parts * heads * problem.seq_kv * stored_key_bytes(self.spec), self.target.cache_bytes)
        order = fast_grouped_order(lines, query_tiles, ceil_div(lines, minimum(bands, heads)))
        return {**order, "split_k": split_k, "by_parts": reciprocal(split_k), "zigzag": 0, "reversed": 0}


def stored_key_bytes(spec: Attention) -> int:
    """Of one key and its value."""
    return (spec.head_dim + (0 if spec.latent else spec.width("v"))) * DTYPES[spec.type_of("k")].bytes
