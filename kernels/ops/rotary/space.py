"""The rotary embedding's instances."""

from collections.abc import Iterable

from ...kernel import Kernel
from ...targets import Target
from .pairwise import Pairwise
from .problem import Rotary


def space(spec: Rotary, target: Target) -> Iterable[Kernel]:
    warps = (1,) if target.platform == "host" else (1, 4)
    return [Pairwise(target=target, spec=spec, warps=count, width=width) for count in warps for width in (1, 4, 8)]
