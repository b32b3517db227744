"""Attention's instances."""

from collections.abc import Iterator

from ...kernel import Kernel
from ...targets import Target
from .hopper import HopperAttention
from .problem import Attention
from .tiled import TiledAttention

# Of Q and K, and of V.
HEAD_SIZES = ((64, 64), (128, 128), (192, 128), (256, 256))


def has_kernels(spec: Attention) -> bool:
    return spec.plain and spec.dtype in ("fp16", "bf16") and (spec.head_dim, spec.width("v")) in HEAD_SIZES


def space(spec: Attention, target: Target) -> Iterator[Kernel]:
    if has_kernels(spec):
        if "wgmma" in target.features:
            yield from HopperAttention.space(spec, target)
        yield from TiledAttention.space(spec, target)
