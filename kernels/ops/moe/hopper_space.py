"""The Hopper configurations that a mixture-of-experts layer is tuned over.

A tile's height should just hold an expert's rows: a second tile reads the weights again.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ...kernel import Kernel
from ...targets import Target
from .hopper import ExpertProduct, HopperMoe
from .problem import Moe


class Tile(NamedTuple):
    """Of one product."""

    n: int
    depth: int  # bytes of each row a step
    groups: int  # of warps
    kib: int  # of stages
    scheduler: str = "persistent"
    store: str = "block"


Row = tuple[int, Tile, Tile, dict[str, Any]]  # the height, the products with w1 and with w2, and the other traits


def _few_rows(spec: Moe) -> Iterator[Row]:
    """Bound by reading the weights. Several blocks a multiprocessor hide each other's waits."""
    if spec.w_format == "fragments":
        ups = [Tile(128, 256, 1, 70, "single"), Tile(64, 512, 1, 70, "single", "transposed")]
        downs = [Tile(128, 256, 1, 70), Tile(64, 256, 1, 42)]
    else:
        ups = [Tile(64, 256, 1, 70, "single", "transposed"), Tile(128, 256, 2, 106, store="transposed")]
        downs = [Tile(128, 128, 1, 70), Tile(64, 256, 1, 52, "single")]
    for m in (8, 16, 24, 32, 48):
        for up, down in [*zip(ups, downs, strict=True), (ups[0], Tile(256, 128, 2, 106))]:
            yield m, up, down, {"swap": True, "stream": True, "one_block_sort": m == 8}
    yield 8, ups[0], downs[0], {"swap": True, "stream": True}


def _swapped(spec: Moe) -> Iterator[Row]:
    """The tokens are wgmma's right side, which may be any multiple of 8."""
    for m in (64, 80, 96, 112, 128, 144, 160):
        # The block store holds all of a thread's results at once, which leaves no registers for a bias.
        up = Tile(256, 128, 2, 220, store="transposed" if spec.bias else "block")
        yield m, up, Tile(256, 128, 2, 220, store="transposed"), {"swap": True}
        yield m, up, Tile(128, 128, 2, 220, "pingpong", "transposed" if m == 160 else up.store), {"swap": True}
    for m in (64, 96):
        narrow = Tile(128, 256, 2, 220, store="transposed")
        yield m, narrow, narrow._replace(scheduler="pingpong"), {"swap": True}


def _unswapped(spec: Moe) -> Iterator[Row]:
    """Block scales cost less on this side. A warpgroup rests when an expert has no rows for it."""
    wide_store = "quantising" if spec.weight_dtype == "fp8" else "async"
    wide, narrow = Tile(256, 128, 2, 220, store=wide_store), Tile(128, 128, 2, 220, store="async")
    downs = [Tile(256, 128, 2, 200, store="async"), Tile(128, 128, 2, 160, "pingpong", "async")]
    for down in (*downs, Tile(128, 128, 2, 130, store="async")):
        yield 128, wide, down, {"swap": False}
    yield 128, narrow, downs[0], {"swap": False}
    yield 64, wide._replace(scheduler="pingpong"), downs[0]._replace(scheduler="pingpong"), {"swap": False}
    for n in (128, 192):
        yield 192, Tile(n, 128, 3, 220, store="async"), Tile(128, 128, 3, 170, store="async"), {"swap": False}


def configure(spec: Moe, target: Target, m: int, up: Tile, down: Tile, **traits: Any) -> HopperMoe:
    second = ExpertProduct.configure(spec, target, m, swap=traits["swap"], **down._asdict())
    traits |= {f"down_{name}": getattr(second, name) for name in ("stages", "warps", "scheduler", "store")}
    return HopperMoe.configure(spec, target, m, **up._asdict(), down_n=second.block_n, down_k=second.block_k, **traits)


def hopper_space(spec: Moe, target: Target) -> Iterator[Kernel]:
    if "wgmma" not in target.features or not (spec.w_dtype in (None, "fp8") or spec.w_format == "fragments"):
        return
    for m, up, down, traits in (*_few_rows(spec), *_swapped(spec), *_unswapped(spec)):
        yield configure(spec, target, m, up, down, **traits)
