"""How well a workload is covered by results, and where tuning would save the most."""

from collections.abc import Mapping, Sequence
from itertools import product
from statistics import fmean
from typing import Literal, NamedTuple

from ..kernels.device import Device
from ..kernels.problem import Problem
from ..kernels.ranges import ProblemRange, Tunable
from .predictor import cost_model
from .ranking import SOURCES, Source
from .selection import EXPECTED_GAIN, NoInstance, select
from .snapshot import Snapshot


class Standing(NamedTuple):
    problem: Tunable
    calls: int
    source: Source | Literal["none"]  # none: no known instance can run it
    time_us: float  # of one call; an estimate unless the source is a result
    stake_us: float  # what tuning is expected to save over all the calls
    is_miss: bool


def standings(
    snapshot: Snapshot, device: Device, calls: Mapping[Tunable, int] | Mapping[Problem, int]
) -> list[Standing]:
    """Every problem and range, with the most GPU time at stake first."""
    found = [
        _of_range(snapshot, device, each, count)
        if isinstance(each, ProblemRange)
        else _of(snapshot, device, each, count)
        for each, count in calls.items()
    ]
    return sorted(found, key=lambda standing: -standing.stake_us)


def _of(snapshot: Snapshot, device: Device, problem: Problem, calls: int) -> Standing:
    try:
        answer = select(snapshot, device, problem, top=1)
    except NoInstance:
        time_us = cost_model.floor_us(problem, device)
        return Standing(problem, calls, "none", time_us, calls * time_us * EXPECTED_GAIN["default"], True)
    return Standing(problem, calls, answer.source, answer.time_us, calls * answer.stake_us, answer.is_miss)


def sizes_of(wanted: ProblemRange) -> list[Problem]:
    """Those over which a range's calls are spread: its powers of two, and the sizes just below."""
    axes = [sorted({*axis, *(size - 1 for size in axis[1:])}) for axis in wanted.ladder.axes.values()]
    return [wanted.at(sizes) for sizes in product(*axes)]


def _of_range(snapshot: Snapshot, device: Device, wanted: ProblemRange, calls: int) -> Standing:
    """It has the worst of its sizes' sources."""
    parts = [_of(snapshot, device, problem, calls) for problem in sizes_of(wanted)]
    source = max((part.source for part in parts), key=(*SOURCES, "none").index)
    time_us, stake_us = fmean(part.time_us for part in parts), fmean(part.stake_us for part in parts)
    return Standing(wanted, calls, source, time_us, stake_us, any(part.is_miss for part in parts))


def shares(ranked: Sequence[Standing]) -> dict[str, dict[str, float]]:
    """The problems, calls and GPU time that each source answers for."""
    groups = {source: [each for each in ranked if each.source == source] for source in (*SOURCES, "none")}
    return {
        source: {
            "problems": len(group),
            "calls": sum(each.calls for each in group),
            "time_us": sum(each.calls * each.time_us for each in group),
        }
        for source, group in groups.items()
        if group
    }
