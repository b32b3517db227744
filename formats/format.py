"""What a format's module declares, and the pieces that its reader yields."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ..kernels.instance import Instance
from ..kernels.measurement import Measurement, Outcome
from ..kernels.problem import Problem
from .report import RowError
from .source import Source

MAX_CALLS = 1 << 48

Call = tuple[Problem, int]


@dataclass(frozen=True, slots=True)
class Format:
    title: str
    recognise: Callable[[Source], object]
    results: Callable[[Source], Iterable[Measurement]] | None = None
    workload: Callable[[Source], Iterable[Call]] | None = None


def call(problem: Problem, count: int) -> Call:
    if not 1 <= count <= MAX_CALLS:
        raise RowError(f"the call count must be from 1 to {MAX_CALLS:,}")
    return problem, count


def imported(
    device: str,
    problem: Problem,
    instance: Instance,
    protocol: str,
    time_us: float,
    *,
    wrong: str = "",
    toolchain: str = "",
    workspace_bytes: int | None = None,
) -> Measurement:
    """Another tool's result. One that it found `wrong`, or did not time, is a failure and carries no time."""
    outcome: Outcome = "ok"
    detail = wrong
    if not (math.isfinite(time_us) and time_us > 0):
        outcome, detail = "unsupported", f"its tool recorded a time of {time_us:g} us"
    elif wrong:
        outcome = "wrong"
    return Measurement(
        device,
        problem,
        instance,
        outcome,
        "import",
        protocol,
        time_us if outcome == "ok" else None,
        workspace_bytes=workspace_bytes,
        toolchain=toolchain,
        detail=detail,
    )
