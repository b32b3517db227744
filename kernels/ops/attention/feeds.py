"""What the Hopper families share: the producers' tensor maps and arguments; see feeds.hpp."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from ...arithmetic import gcd, maximum, minimum
from ...device import Device
from ...dtypes import DTYPES
from ...instance import Trait
from ...kernel import trait
from ...launch import Argument, Pointer, Step, TensorMap, round_up
from .forward import ForwardKernel
from .operands import tensor_of
from .problem import Attention

PANEL_BYTES = 128  # of a line that one box holds
STRIP_BYTES = 16 * PANEL_BYTES  # through which a warp stores its results
SMALL_BYTES = 1024  # barriers and the tiles' descriptions
_ANY_POOL = (1 << 31) - 1  # pages: the caller's pool may be of any size


def element_bytes(spec: Attention, name: str) -> int:
    return DTYPES[spec.type_of(name)].bytes


def line_bytes(spec: Attention, name: str) -> int:
    """Of a head in shared memory, which is whole panels."""
    return round_up(spec.width(name) * element_bytes(spec, name), PANEL_BYTES)


@lru_cache(maxsize=64)
def tma_limit(problem: Attention) -> str | None:
    strides = [stride * element_bytes(problem, name) for name in "qkv" for stride in problem.strides(name)]
    if all(0 < stride < 1 << 36 and stride % 16 == 0 for stride in strides):
        return None
    return "TMA takes strides that are multiples of 16 bytes, above zero and under 64 GiB"


def panel_map(problem: Attention, name: str, box: Mapping[str, int]) -> TensorMap:
    """A box is one panel wide. `box` names the outer axes, innermost first."""
    sizes, strides, size = problem.sizes(name)._asdict(), problem.strides(name)._asdict(), element_bytes(problem, name)
    if name in ("k", "v") and problem.page_size:
        sizes["batch"] = _ANY_POOL
    shape = (problem.width(name), *(sizes[axis] for axis in box))
    strides_bytes = tuple(strides[axis] * size for axis in box)
    return TensorMap(Pointer(name), size, shape, strides_bytes, (PANEL_BYTES // size, *box.values()), PANEL_BYTES)


def _page_map(problem: Attention, name: str, keys: int, panels: int) -> TensorMap:
    """A box has several panels of its keys, laid out as a PageTile. The first axis runs over all heads."""
    (_, tokens, heads), (page, token, head) = problem.sizes(name), problem.strides(name)
    size = element_bytes(problem, name)
    shape = ((heads - 1) * head + problem.width(name), 8, panels, tokens // 8, _ANY_POOL)
    strides_bytes = (token * size, PANEL_BYTES, 8 * token * size, page * size)
    box = (PANEL_BYTES // size, 8, panels, keys // 8, 1)
    return TensorMap(Pointer(name), size, shape, strides_bytes, box, PANEL_BYTES)


@dataclass(frozen=True, kw_only=True)
class FedKernel(ForwardKernel):
    """`warps` counts the consumers' warps."""

    q_stages: int = trait("q{}")
    # One block a multiprocessor, dealt its tiles in advance. Otherwise the hardware deals, which suits uneven lengths.
    persistent: bool = trait("persistent", compiled=False, default=False)

    @property
    def registers(self) -> int:
        """What consumers raise their registers to, taking the producers'; 0 where they have enough as launched."""
        return 0

    @property
    def producer_threads(self) -> int:
        return 128

    @property
    def whole_pages(self) -> bool:
        return self.pages_fit

    @property
    def pages_fit(self) -> bool:
        """Whether one copy can bring all the panels of a page. It cannot pad a line with zeros."""
        widths = [self.spec.width(name) * element_bytes(self.spec, name) for name in "kv"]
        return self.spec.kv_cache == "paged" and max(widths) > PANEL_BYTES and not any(w % PANEL_BYTES for w in widths)

    @property
    def query_bytes(self) -> int:
        return self.q_stages * self.block_m * line_bytes(self.spec, "q")

    def box_keys(self, problem: Attention) -> int:
        """Keys of one copy: a whole step, or a power of two that no page's edge cuts."""
        if problem.page_size is None:
            return self.block_k
        common = gcd(problem.page_size, self.block_k)
        return int(common & -common)

    def members(self) -> Mapping[str, Trait]:
        sizes = {"registers": self.registers, "small_bytes": SMALL_BYTES, "whole_pages": self.whole_pages}
        return {**super().members(), **sizes}

    def limit(self, problem: Attention) -> str | None:
        if self.box_keys(problem) < 8:
            return "it needs pages of a multiple of 8 keys"
        if self.whole_pages and problem.key_heads * maximum(*(problem.strides(n).head for n in "kv")) >= 1 << 31:
            return "it needs the heads of a page within 2^31 elements"
        return tma_limit(problem) or super().limit(problem)

    def panels(self, name: str) -> int:
        """That a copy from a page brings through the map of k or v."""
        return line_bytes(self.spec, name) // PANEL_BYTES

    def _key_map(self, problem: Attention, name: str) -> TensorMap:
        keys, tensor = self.box_keys(problem), tensor_of(problem, name)
        if self.whole_pages:
            return _page_map(problem, tensor, keys, self.panels(name))
        return panel_map(problem, tensor, {"token": keys, "head": 1, "batch": 1})

    def fed_step(self, entry: str, problem: Attention, device: Device) -> Step:
        tiles, pack, box_keys = self.tiles(problem), self.pack(problem), self.box_keys(problem)
        workers = minimum(tiles, device.units * self.resident) if self.persistent else tiles
        workers = self.workers(problem, device) if self.balanced else workers
        arguments: dict[str, Argument] = {
            **self.arguments(problem, device),
            "q_map": panel_map(problem, "q", {"head": pack, "token": self.block_m // pack, "batch": 1}),
            **{f"{name}_map": self._key_map(problem, name) for name in "kv"},
            **{f"{name}_head": problem.strides(name).head for name in "kv"},
            "box_keys": box_keys,
            "key_alignment": box_keys if problem.page_size else 1,
            "read_once": int(problem.seq_q * problem.group <= self.block_m),
            "zigzag": int(self.persistent),
            "tiles": tiles,
            "workers": workers,
        }
        threads, grid = 32 * self.warps + self.producer_threads, (workers, 1, 1)
        return Step(entry, grid, threads, arguments, self.shared_bytes, self.cluster_blocks, resident=self.resident)
