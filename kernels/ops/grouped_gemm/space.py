"""Grouped GEMM's instances."""

from collections.abc import Iterator

from ...families.hopper import ASYNC, PINGPONG, Row
from ...kernel import Kernel
from ...targets import Target
from .hopper import HopperGrouped
from .problem import GroupedGemm
from .tiled import TiledGrouped

_HOPPER_ROWS: list[Row] = [
    ((16, 64, 256, 1, 64), {"swap": True}),
    ((16, 128, 256, 1, 110), {"swap": True}),
    ((32, 128, 128, 1, 100), {"swap": True}),
    ((64, 64, 256, 1, 200), ASYNC),
    ((64, 128, 128, 1, 200), ASYNC),
    ((64, 128, 256, 1, 200), ASYNC),
    ((64, 256, 128, 2, 200), PINGPONG),
    ((128, 128, 128, 2, 200), PINGPONG),
    ((128, 128, 128, 2, 200), PINGPONG | {"cluster_n": 2}),
    ((128, 256, 128, 2, 200), {"scheduler": "persistent", "store": "warp"}),
    ((128, 256, 128, 2, 200), ASYNC),
    ((128, 256, 128, 2, 200), ASYNC | {"cluster_m": 2}),
    ((128, 256, 128, 2, 200), ASYNC | {"cluster_n": 2}),
    ((256, 128, 128, 2, 200), ASYNC | {"cluster_n": 2}),
]


def space(spec: GroupedGemm, target: Target) -> Iterator[Kernel]:
    if not spec.has_kernels:
        return
    if "wgmma" in target.features:
        yield from (HopperGrouped.configure(spec, target, *shape, **traits) for shape, traits in _HOPPER_ROWS)
    yield from TiledGrouped.space(spec, target)
