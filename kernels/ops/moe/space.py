"""The instances of a mixture-of-experts layer."""

from collections.abc import Iterator

from ...kernel import Kernel
from ...targets import Target
from .hopper_space import hopper_space
from .problem import Moe
from .streaming import streaming_space
from .tiled import tiled_space


def space(spec: Moe, target: Target) -> Iterator[Kernel]:
    if spec.imported_only:
        return
    yield from streaming_space(spec, target)
    yield from hopper_space(spec, target)
    if spec.w_format == "plain":
        yield from tiled_space(spec, target)
