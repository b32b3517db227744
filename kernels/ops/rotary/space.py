"""The rotary embedding's instances."""

from collections.abc import Iterable

from ...kernel import Kernel
from ...targets import Target
from .pairwise import Pairwise
from .problem import Rotary


def space(spec: Rotary, target: Target) -> Iterable[Kernel]:
    return [Pairwise(target=target, spec=spec, warps=warps, width=width) for warps in (1, 4) for width in (1, 4, 8)]
