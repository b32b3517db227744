"""Attention's instances."""

from collections.abc import Iterator

from ...kernel import Kernel
from ...targets import Target
from .backward_hopper import HopperBackward
from .backward_tiled import TiledBackward
from .cdna import GENERATIONS, CdnaAttention, CdnaDecode
from .decode import DecodeAttention
from .hopper import HopperAttention
from .latent import LatentAttention
from .operands import has_known_types
from .problem import Attention
from .tiled import TiledAttention

MAX_HEAD = 256
LATENT_VALUES, MAX_ROTARY = (256, 512), 64


def why_no_kernels(spec: Attention) -> str | None:
    keys, values = spec.head_dim, spec.width("v")
    if not has_known_types(spec):
        return f"we have no attention of {spec.dtype} over {spec.type_of('k')} into {spec.out_type}"
    if spec.direction == "backward" and not spec.plain:
        return "we have no backward pass with a cap, sinks, a bias, a mask tensor or 8-bit operands"
    fits = values in LATENT_VALUES and 0 < keys - values <= MAX_ROTARY if spec.latent else max(keys, values) <= MAX_HEAD
    if keys % 8 or values % 8 or not fits:
        return f"we have no attention with heads of {keys} and {values}"
    return None


def space(spec: Attention, target: Target) -> Iterator[Kernel]:
    if why_no_kernels(spec):
        return
    hopper = "wgmma" in target.features and spec.type_of("k") != "fp8_fnuz"
    if spec.direction == "backward":
        yield from HopperBackward.space(spec, target) if hopper else ()
        yield from TiledBackward.space(spec, target)
        return
    if hopper and spec.latent:
        yield from LatentAttention.space(spec, target)
    elif hopper:
        yield from HopperAttention.space(spec, target)
        yield from DecodeAttention.space(spec, target)
    yield from TiledAttention.space(spec, target)
    if target.features & GENERATIONS:
        yield from CdnaAttention.space(spec, target)
        yield from CdnaDecode.space(spec, target)
