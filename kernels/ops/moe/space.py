"""The instances of a mixture-of-experts layer."""

from collections.abc import Iterator

from ...families.weights import tiled_reads
from ...kernel import Kernel
from ...targets import Target
from .hopper_space import hopper_space
from .problem import Moe
from .streaming import streaming_space
from .tiled import tiled_space


def space(spec: Moe, target: Target) -> Iterator[Kernel]:
    if spec.imported_only:
        return
    if spec.w_format != "strips":
        yield from streaming_space(spec, target)
        yield from hopper_space(spec, target)
    if tiled_reads(spec.w_format, target):
        yield from tiled_space(spec, target)
