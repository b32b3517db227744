"""The instances of a mixture-of-experts layer."""

from collections.abc import Iterator

from ...kernel import Kernel
from ...targets import Target
from .problem import Moe
from .tiled import tiled_space


def space(spec: Moe, target: Target) -> Iterator[Kernel]:
    if spec.w_format == "plain":
        yield from tiled_space(spec, target)
