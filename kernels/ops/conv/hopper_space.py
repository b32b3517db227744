"""Which of Hopper's convolution instances are worth timing."""

from collections.abc import Iterator

from ...families.hopper import ASYNC, PINGPONG, Row
from ...kernel import Kernel
from ...targets import Target
from .hopper import HopperConv
from .problem import Conv
from .stem import Stem

_WHOLE_ROWS = {"scheduler": "pingpong", "store": "rows"}
SCATTER = {"scheduler": "pingpong", "store": "scatter"}
_STREAM = {"scheduler": "streamk", "store": "warp"}
INTERLEAVED = {"scheduler": "interleaved", "store": "parts"}

_PIXEL_ROWS: list[Row] = [
    *(((64, 32, 128, 1, 100), {"split_k": split_k}) for split_k in (1, 2, 4, 8)),
    *(((64, 64, 128, 1, 100), {"split_k": split_k}) for split_k in (1, 2, 4, 8)),
    *(((64, 128, 128, 1, 100), {"split_k": split_k}) for split_k in (1, 2)),
    *(((128, 128, 128, 2, 200), {"split_k": split_k}) for split_k in (1, 2)),
    ((128, 64, 128, 2, 100), {}),
    ((256, 16, 64, 2, 160), PINGPONG),
    ((256, 32, 32, 2, 120), PINGPONG),
    ((256, 32, 64, 2, 160), PINGPONG),
    ((256, 32, 128, 2, 190), PINGPONG),
    ((128, 32, 128, 2, 200), PINGPONG),
    ((128, 64, 64, 2, 160), PINGPONG),
    ((128, 64, 128, 2, 192), PINGPONG),
    ((256, 64, 128, 2, 200), PINGPONG),
    ((128, 96, 128, 2, 170), PINGPONG),
    ((128, 160, 64, 2, 120), PINGPONG),
    ((64, 192, 64, 2, 48), PINGPONG),
    ((128, 96, 64, 2, 56), PINGPONG),
    ((128, 32, 128, 2, 120), _WHOLE_ROWS),
    ((256, 32, 128, 2, 150), _WHOLE_ROWS),
    ((128, 96, 32, 2, 42), _WHOLE_ROWS),
    ((64, 144, 64, 2, 40), _WHOLE_ROWS),
    ((128, 192, 128, 2, 170), ASYNC),
    ((64, 128, 128, 2, 192), PINGPONG),
    ((128, 128, 128, 2, 160), PINGPONG),
    ((128, 128, 128, 2, 192), ASYNC),
    ((128, 128, 128, 2, 192), ASYNC | {"cluster_m": 2}),
    ((192, 128, 128, 3, 200), ASYNC),
    ((256, 128, 128, 2, 192), ASYNC),
    ((256, 128, 64, 2, 192), ASYNC),
    ((128, 256, 64, 2, 192), ASYNC),
    ((128, 256, 128, 2, 192), ASYNC),
    ((128, 256, 128, 2, 192), ASYNC | {"cluster_m": 2}),
]
_FORWARD_ROWS: list[Row] = [
    ((128, 64, 64, 2, 90), {"stem": True}),
    ((256, 64, 64, 2, 180), PINGPONG | {"stem": True}),
]
_DATA_ROWS: list[Row] = [
    *(((m, n, 128, 2, 200), SCATTER) for m, n in ((128, 64), (64, 128), (128, 128), (64, 256))),
    ((128, 128, 128, 2, 200), SCATTER | {"cluster_m": 2}),
    ((128, 96, 64, 2, 84), SCATTER),
]
_WEIGHT_ROWS: list[Row] = [
    *(((64, 64, 128, 1, 100), {"split_k": split_k}) for split_k in (1, 2, 4, 8)),
    ((64, 128, 128, 1, 192), {}),
    *(((128, 128, 128, 2, 200), {"split_k": split_k}) for split_k in (1, 2, 3, 4, 8)),
    *(((128, 192, 128, 2, 200), {"split_k": split_k}) for split_k in (1, 2, 4)),
    *(((128, 256, 128, 2, 200), {"split_k": split_k}) for split_k in (1, 2)),
    *(((128, n, 128, 2, 192), _STREAM) for n in (64, 128, 256)),
    *(((64, n, 256, 1, 224), INTERLEAVED) for n in (32, 64, 128)),
    *(((64, n, 128, 1, 224), INTERLEAVED) for n in (96, 160, 256)),
    *(((128, n, 256, 2, 224), INTERLEAVED) for n in (32, 64)),
    *(((m, n, 128, 2, 224), INTERLEAVED) for m, n in ((128, 128), (128, 192), (128, 256), (256, 64), (256, 128))),
    ((192, 32, 128, 3, 224), INTERLEAVED),
    *(((64, n, 128, 1, 224), INTERLEAVED | {"stem": True}) for n in (96, 224)),
]
_ROWS = {
    "forward": _PIXEL_ROWS + _FORWARD_ROWS,
    "backward_data": _PIXEL_ROWS + _DATA_ROWS,
    "backward_weight": _WEIGHT_ROWS,
}


def hopper_convs(spec: Conv, target: Target) -> Iterator[Kernel]:
    if "wgmma" not in target.features:
        return
    for shape, traits in _ROWS[spec.direction]:
        kernel = HopperConv.configure(spec, target, *shape, **traits)
        yield Stem().wrap(kernel) if kernel.stem else kernel
