"""How well a workload is covered by results, and where tuning would save the most."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from ..kernels.device import Device
from ..kernels.problem import Problem
from .predictor import cost_model
from .ranking import SOURCES, Source
from .selection import EXPECTED_GAIN, NoInstance, select
from .snapshot import Snapshot


class Standing(NamedTuple):
    problem: Problem
    calls: int
    source: Source | Literal["none"]  # none: no known instance can run it
    time_us: float  # of one call; an estimate unless the source is a result
    stake_us: float  # what tuning is expected to save over all the calls
    is_miss: bool


def standings(snapshot: Snapshot, device: Device, calls: Mapping[Problem, int]) -> list[Standing]:
    """Every problem, with the most GPU time at stake first."""
    found = []
    for problem, count in calls.items():
        try:
            answer = select(snapshot, device, problem, top=1)
            found.append(
                Standing(problem, count, answer.source, answer.time_us, count * answer.stake_us, answer.is_miss)
            )
        except NoInstance:
            time_us = cost_model.floor_us(problem, device)
            found.append(Standing(problem, count, "none", time_us, count * time_us * EXPECTED_GAIN["default"], True))
    return sorted(found, key=lambda standing: -standing.stake_us)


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
