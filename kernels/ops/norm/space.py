"""The norm's instances."""

from collections.abc import Iterator

from ...kernel import Kernel
from ...scalings import SCALE_BLOCK
from ...targets import Target
from .problem import Norm
from .rowwise import RowwiseNorm

# For each count of runs, the threads that hold a row. Few rows want few runs, and many rows few threads.
_HELD = {
    1: (16, 32, 128, 256, 512, 896, 1024),
    2: (32, 64, 128, 256, 320, 448, 512, 1024),
    4: (32, 64, 128, 192, 256, 512),
}


def space(spec: Norm, target: Target) -> Iterator[Kernel]:
    def kernel(sharers: int, width: int, runs: int, held: bool = False, overlap: bool = False) -> Kernel:
        warps = 4 if held and sharers <= target.wave_size else sharers // target.wave_size
        traits = {"warps": warps, "width": width, "sharers": sharers, "runs": runs}
        return RowwiseNorm(target=target, spec=spec, **traits, held=held, overlap=overlap)

    if target.platform == "host":
        yield from (kernel(1, width, 1) for width in ((SCALE_BLOCK,) if spec.scaling == "block128" else (1, 8, 32)))
        return
    for runs, teams in _HELD.items():
        for sharers in teams:
            yield kernel(sharers, 8, runs, held=True)
            if runs == 1 and "wgmma" in target.features:
                yield kernel(sharers, 8, runs, held=True, overlap=True)
    yield from (kernel(256, width, 4) for width in (1, 4, 8))
    yield kernel(1024, 8, 2)
