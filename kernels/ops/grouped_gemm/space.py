"""Grouped GEMM's instances."""

from collections.abc import Iterator

from ...families.hopper import ASYNC, PINGPONG, Row
from ...families.wgmma import WGMMA_DTYPES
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
_BLOCK_SCALED_ROWS: list[Row] = [((128, 128, 128, 2, 200), ASYNC), ((192, 128, 128, 3, 200), ASYNC)]
_TRANSPOSED = {"swap": True, "scheduler": "persistent", "store": "transposed"}
_PACKED_ROWS: list[Row] = [
    *(((m, 128, 256, 1, 70), {"swap": True}) for m in (8, 16, 32)),
    ((16, 64, 512, 1, 70), _TRANSPOSED),
    ((64, 128, 256, 2, 100), _TRANSPOSED),
    ((128, 256, 128, 2, 200), _TRANSPOSED),
    ((256, 128, 128, 2, 200), _TRANSPOSED),
]


def _hopper_rows(spec: GroupedGemm) -> list[Row]:
    if spec.weight_only:
        return _PACKED_ROWS if spec.b_format == "fragments" else []
    if spec.dtype not in WGMMA_DTYPES:
        return []
    return _HOPPER_ROWS + _BLOCK_SCALED_ROWS * ("block128" in (spec.scale_a, spec.scale_b))


def space(spec: GroupedGemm, target: Target) -> Iterator[Kernel]:
    if not spec.has_kernels:
        return
    if "wgmma" in target.features:
        yield from (HopperGrouped.configure(spec, target, *shape, **traits) for shape, traits in _hopper_rows(spec))
    if spec.b_format == "plain":
        yield from TiledGrouped.space(spec, target)
