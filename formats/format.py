"""What a format's module declares, and the pieces that its reader yields."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial

from ..kernels.instance import Instance
from ..kernels.measurement import Measurement, Outcome, Stage
from ..kernels.problem import Problem
from ..kernels.ranges import Tunable
from .report import RowError
from .source import Source

MAX_CALLS = 1 << 48
MIN_TIME_US, MAX_TIME_US = 1e-6, 1e12

Call = tuple[Tunable, int]


@dataclass(frozen=True, slots=True)
class Format:
    title: str
    recognise: Callable[[Source], object]
    results: Callable[[Source], Iterable[Measurement]] | None = None
    workload: Callable[[Source], Iterable[Call]] | None = None


@dataclass(frozen=True, slots=True)
class LogLine:
    """One kind of line in a log. One log may hold several kinds, among any other text."""

    title: str
    pattern: re.Pattern[str]
    read: Callable[[Source, re.Match[str]], Iterable[Call]]


def call(problem: Tunable, count: int) -> Call:
    if not 1 <= count <= MAX_CALLS:
        raise RowError(f"the call count must be from 1 to {MAX_CALLS:,}")
    return problem, count


def measured(
    stage: Stage,
    device: str,
    problem: Problem,
    instance: Instance,
    protocol: str,
    time_us: float,
    *,
    wrong: str = "",
    toolchain: str = "",
    workspace_bytes: int | None = None,
    cells: Mapping[str, str] | None = None,
) -> Measurement:
    """Another tool's result. One that it found `wrong`, or did not time, is a failure and carries no time.

    `cells` are what its tool wrote that is part of neither the problem nor the instance, but must be in an export.
    """
    outcome: Outcome = "ok"
    detail = wrong or (json.dumps(cells) if cells else "")
    if not MIN_TIME_US <= time_us <= MAX_TIME_US:
        outcome, detail = "unsupported", f"its tool recorded a time of {time_us:g} us"
    elif wrong:
        outcome = "wrong"
    return Measurement(
        device,
        problem,
        instance,
        outcome,
        stage,
        protocol,
        round(time_us, 6) if outcome == "ok" else None,  # without the dust of a change of unit
        workspace_bytes=workspace_bytes,
        toolchain=toolchain,
        detail=detail,
    )


imported = partial(measured, "import")


def cells_of(measurement: Measurement) -> dict[str, str]:
    try:
        cells = json.loads(measurement.detail[measurement.detail.find("{") :])
    except ValueError:
        return {}
    return {name: str(cell) for name, cell in cells.items()} if isinstance(cells, dict) else {}
