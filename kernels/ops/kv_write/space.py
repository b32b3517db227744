"""The instances that write a KV cache."""

from collections.abc import Iterable

from ...kernel import Kernel
from ...targets import Target
from .problem import KvWrite
from .rowwise import RowwiseWrite


def space(spec: KvWrite, target: Target) -> Iterable[Kernel]:
    on_host = target.platform == "host"
    shapes = ((1, 1, 8), (1, 1, 2)) if on_host else ((4, 8, 8), (4, 16, 8), (4, 32, 8), (4, 32, 2))
    return [
        RowwiseWrite(target=target, spec=spec, warps=warps, sharers=team, width=width) for warps, team, width in shapes
    ]
