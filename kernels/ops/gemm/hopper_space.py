"""The Hopper configurations that GEMM is tuned over.

Tile widths come in steps fine enough that some tile fills nearly all multiprocessors, whatever N is. Clusters of 2, 3,
4, 5, 6 and 8 blocks reach 132, 117, 120, 110, 102 and 120 of an H100's 132; more fit at half the shared memory.
"""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any

from ...families.wgmma import WGMMA_DTYPES
from ...kernel import Kernel
from ...scalings import SCALE_BLOCK
from ...targets import Target
from .hopper import HopperGemm
from .problem import Gemm
from .realign import Realign

# KiB of shared memory for the stages: enough for two blocks on a multiprocessor, or all that there is.
_HALF, _ALL = 100, 220

Row = dict[str, Any]


def _rows(m: int, widths: Iterable[int], depth: int, splits: Iterable[int] = (1,), **traits: Any) -> Iterator[Row]:
    """Tiles m high with `depth` bytes a step. Whole tiles go out by TMA unless they are swapped, short or split."""
    for n, split_k in product(widths, splits):
        swap = traits.get("swap", False)
        store = "async" if split_k == 1 and not swap and m % 64 == 0 else "block"
        groups = 2 if (n if swap else m) > 64 or traits.get("scheduler") == "pingpong" else 1
        defaults = {"groups": groups, "kib": _ALL, "store": store}
        yield defaults | {"m": m, "n": n, "depth": depth, "split_k": split_k} | traits


def _few_rows() -> Iterator[Row]:
    """Bound by reading B once: long bursts, and nothing between the launch and the first load."""
    once: Row = {"stream": True, "deep": True}
    for m in (8, 16, 32):
        swapped: Row = {**once, "swap": True}
        yield from _rows(m, (32, 48, 64), 512, eager=True, **swapped)
        yield from _rows(m, (32, 64), 512, (2,), eager=True, **swapped)
        yield from _rows(m, (64,), 256, (1, 2, 3, 5), kib=_HALF, **swapped)
        yield from _rows(m, (48,), 256, (4,), kib=_HALF, **swapped)
        yield from _rows(m, (32,), 256, (4, 8), kib=_HALF, **swapped)
        yield from _rows(m, (56,), 512, scheduler="persistent", eager=True, **swapped)
    yield from _rows(16, (128,), 256, (1, 2, 4), groups=1, swap=True, **once)
    yield from _rows(16, (32, 64), 256, (1, 2), **once)
    yield from _rows(16, (64,), 256, (1, 2), kib=_HALF, swap=True, overlap=True, **once)
    yield from _rows(64, (32, 48, 64, 80, 96, 128), 256, **once)
    yield from _rows(64, (32, 64), 256, (2, 3, 4), **once)
    yield from _rows(64, (32,), 256, (8,), kib=_HALF, **once)
    yield from _rows(64, (112,), 256, scheduler="persistent", eager=True, **once)
    # For any K and any C.
    for m in (16, 48):
        yield from _rows(m, (64,), 256, (1, 2, 4, 8), kib=_HALF, swap=True, stream=True)
        yield from _rows(m, (80,), 256, swap=True, stream=True)
    # For few columns and a long K.
    yield from _rows(64, (8, 32), 512, scheduler="streamk", store="warp", eager=True)
    yield from _rows(64, (128, 256), 128, scheduler="streamk", store="warp", eager=True, stream=True)
    yield from _rows(128, (8,), 256, scheduler="streamk", store="warp")


def _one_round() -> Iterator[Row]:
    """About one tile a multiprocessor, where the traffic from L2 matters as much as the arithmetic."""
    yield from _rows(64, (48, 64, 80, 96), 256)
    yield from _rows(64, (96, 128), 256, stream=True)
    yield from _rows(64, (48, 64, 80), 128)
    yield from _rows(64, (64, 128, 192, 224), 128, scheduler="pingpong", stream=True)
    yield from _rows(64, (128,), 128, scheduler="pingpong")
    yield from _rows(64, (112,), 256, scheduler="pingpong", stream=True)
    yield from _rows(64, (64,), 256, (5, 7))
    # For few columns, where only splitting K gives each multiprocessor a tile.
    yield from _rows(64, (48, 64), 256, (2, 4), deep=True)
    yield from _rows(64, (32,), 256, (2,), cluster_m=2)
    yield from _rows(64, (32, 64), 128, (8,), kib=_HALF)
    yield from _rows(64, (64,), 256, (4,), cluster_n=2)
    yield from _rows(64, (96, 128), 128, (2, 3), cluster_m=2)
    yield from _rows(128, (48, 64, 96, 112, 128, 160, 192), 128)
    yield from _rows(128, (96, 128), 128, stream=True)
    yield from _rows(128, (80,), 256)
    yield from _rows(128, (32,), 128, (2,), stream=True)
    yield from _rows(128, (64,), 128, (2, 3, 4, 6), stream=True)
    yield from _rows(128, (96, 128), 128, (2, 3, 6))
    yield from _rows(128, (48, 96), 128, (2, 4), cluster_n=2)
    yield from _rows(128, (128, 160), 128, (2, 4), cluster_m=2)
    yield from _rows(128, (64,), 128, cluster_n=2)
    yield from _rows(256, (64,), 128)
    for m in (80, 96, 112, 160):
        yield from _rows(m, (128,), 128, swap=True)
    yield from _rows(96, (128,), 128, swap=True, cluster_m=2)
    yield from _rows(104, (64, 96), 128, swap=True)
    yield from _rows(104, (128,), 128, (3, 4), swap=True, cluster_m=2, eager=True)
    yield from _rows(208, (64,), 128, (2, 3, 5), swap=True, stream=True)


def _many_rounds() -> Iterator[Row]:
    for cluster_m in (1, 2):
        yield from _rows(128, (112, 128, 144, 160, 176, 192), 128, scheduler="pingpong", cluster_m=cluster_m)
        yield from _rows(128, (128, 160, 176, 192, 224, 256), 128, scheduler="persistent", cluster_m=cluster_m)
        yield from _rows(256, (128,), 128, scheduler="persistent", cluster_m=cluster_m)
        yield from _rows(128, (128, 256), 128, scheduler="streamk", cluster_m=cluster_m)
    yield from _rows(128, (112,), 128, scheduler="pingpong", cluster_m=2, stream=True)
    yield from _rows(128, (224,), 128, scheduler="persistent", eager=True, stream=True)
    yield from _rows(128, (128, 160), 128, scheduler="pingpong", cluster_m=2, band=16)
    yield from _rows(128, (128,), 128, scheduler="pingpong", overlap=True)
    yield from _rows(64, (256,), 128, scheduler="pingpong", cluster_m=2)
    yield from _rows(256, (128,), 128, scheduler="persistent", cluster_n=2)
    yield from _rows(192, (128, 192), 128, scheduler="persistent", groups=3)


def _for_joined() -> Iterator[Row]:
    """Each weight starts a tile of its own, which makes 192 a wasteful width. These have its area."""
    for cluster_n in (1, 2):
        yield from _rows(256, (96,), 128, scheduler="persistent", cluster_n=cluster_n)
    yield from _rows(256, (48, 96), 128)
    yield from _rows(128, (208,), 128, scheduler="persistent", cluster_m=2)


def _unaligned() -> Iterator[Row]:
    for realign in (False, True):
        ragged: Row = {"store": "warp", "realign": realign}
        yield from _rows(64, (64, 128), 128, **ragged)
        yield from _rows(128, (64, 128), 128, **ragged)
        yield from _rows(128, (128,), 128, scheduler="pingpong", cluster_m=2, **ragged)
        yield from _rows(128, (128, 256), 128, scheduler="persistent", cluster_m=2, **ragged)
    yield from _rows(64, (64,), 128, (2, 4, 8), kib=_HALF, realign=True)
    yield from _rows(128, (160,), 128, scheduler="pingpong", cluster_m=2, store="warp")
    yield from _rows(128, (128,), 128, scheduler="pingpong", store="warp")


def _block_scaled() -> Iterator[Row]:
    """Sums are scaled between multiplies, so both warpgroups must be in the main loop to keep the tensor cores busy."""
    sharings: list[Row] = [{}, {"cluster_m": 2}, {"cluster_n": 2}]
    for shared in sharings:
        yield from _rows(128, (96, 112, 128, 144, 160, 192), 128, scheduler="persistent", **shared)
        yield from _rows(256, (96, 112, 128), 128, scheduler="persistent", **shared)
        yield from _rows(192, (96, 128), 128, scheduler="persistent", groups=3, **shared)
    yield from _rows(128, (128,), 256, scheduler="persistent", cluster_m=2)


def _packed() -> Iterator[Row]:
    """For 4-bit weights. Widening them takes several warpgroups a multiprocessor, hence the small tiles."""
    once: Row = {"swap": True, "stream": True, "deep": True}
    for m in (8, 16, 32):
        yield from _rows(m, (64,), 512, (1, 2, 3, 4, 6, 8), kib=52, **once)
        yield from _rows(m, (48, 64), 512, (2, 4), kib=_HALF, **once)
        yield from _rows(m, (112, 128), 512, (1, 2, 4, 8), kib=_HALF, **once)
        yield from _rows(m, (128,), 256, (1, 2, 4), kib=52, groups=1, **once)
    for m in (48, 64):
        yield from _rows(m, (64,), 256, (1, 2, 4), kib=_HALF, **once)
        yield from _rows(m, (112, 128), 256, (1, 2, 4, 6), kib=_HALF, **once)
        yield from _rows(m, (96, 128, 192, 224, 256), 256, (1, 2, 4), **once)
    whole: Row = {"swap": True, "deep": True, "store": "transposed"}
    for m in (64, 96, 128):
        yield from _rows(m, (128,), 256, (2, 3, 4), swap=True, deep=True)
        yield from _rows(m, (64, 128), 256, **whole)
    yield from _rows(128, (96,), 256, swap=True, deep=True)
    for m, n in ((128, 256), (160, 256), (192, 128), (256, 128)):
        for depth in (128, 256):
            yield from _rows(m, (n,), depth, scheduler="persistent", **whole)
    yield from _rows(128, (128,), 128, scheduler="pingpong", **whole)
    yield from _rows(256, (64,), 128, scheduler="pingpong", **whole)
    yield from _rows(192, (192,), 128, scheduler="persistent", groups=3, **whole)


def _quantising(width: int) -> Iterator[Row]:
    """Tiles that hold a whole block of C's scales, and so write fp8 themselves."""
    for scheduler, cluster_m in (("single", 1), ("persistent", 1), ("persistent", 2)):
        yield from _rows(128, (width,), 128, scheduler=scheduler, cluster_m=cluster_m, store="quantising")
    yield from _rows(64, (width,), 128, scheduler="pingpong", store="quantising")


def _configure(spec: Gemm, target: Target, realign: bool = False, **row: Any) -> Kernel:
    kernel = HopperGemm.configure(spec, target, **row)
    return Realign().wrap(kernel) if realign else kernel


def hopper_space(spec: Gemm, target: Target) -> Iterator[Kernel]:
    if "wgmma" not in target.features or spec.dtype not in WGMMA_DTYPES:
        return
    if spec.b_format == "fragments":
        rows = list(_packed())
    else:
        rows = [
            *_few_rows(),
            *_one_round(),
            *_many_rounds(),
            *_unaligned(),
            *(_for_joined() if spec.joined > 1 else ()),
        ]
    if "block128" in (spec.scale_a, spec.scale_b):
        rows += _block_scaled()
    if spec.scale_c != "none":
        rows += _quantising(2 * SCALE_BLOCK if spec.fused.gated else SCALE_BLOCK)
    yield from {kernel.configuration: kernel for kernel in (_configure(spec, target, **row) for row in rows)}.values()
