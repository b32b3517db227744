"""The launch of pipelines/quantise_rows.hpp, which other kernels put before or after their own."""

from collections.abc import Mapping

from ..dtypes import DTYPES
from ..instance import Trait
from ..launch import Argument, Pointer, Step, ceil_div, reciprocal
from ..scalings import SCALE_BLOCK
from ..targets import Target

HEADER = "pipelines/quantise_rows.hpp"


def row_threads(target: Target) -> int:
    return 1 if target.platform == "host" else 256


def _row_blocks(target: Target) -> int:
    return 512 if target.platform == "host" else 32


def quantise_members(target: Target, source: str, quantised: str) -> dict[str, Trait]:
    types = {"X": str(DTYPES[source].cpp), "Quantised": str(DTYPES[quantised].cpp)}
    return {**types, "lanes": target.wave_size, "row_threads": row_threads(target), "row_blocks": _row_blocks(target)}


def scale_arguments(scales: Pointer, rows: int, columns: int, transposed: bool = False) -> dict[str, Argument]:
    """For scales of [rows, blocks], or of [blocks, rows]."""
    row_stride, block_stride = (1, rows) if transposed else (ceil_div(columns, SCALE_BLOCK), 1)
    return {"scales": scales, "scale_row_stride": row_stride, "scale_block_stride": block_stride}


def quantise_step(
    target: Target, source: Pointer, rows: int, columns: int, values: Pointer, more: Mapping[str, Argument]
) -> Step:
    """`more` has the `scale_arguments`, or `places` and `copies`, or both."""
    blocks = ceil_div(columns, SCALE_BLOCK)
    sizes = {"rows": rows, "columns": columns, "blocks": blocks, "by_blocks": reciprocal(blocks)}
    arguments: dict[str, Argument] = {"source": source, "values": values, **sizes, **more}
    entry = "scatter_rows" if "places" in more else "quantise_rows"
    grid = (ceil_div(rows * blocks, _row_blocks(target)), 1, 1)
    return Step(entry, grid, row_threads(target), arguments, overlap="wgmma" in target.features)
