"""Which jobs a layer's misses become, so that endless traffic makes a bounded number of them.

The first few sizes are tuned exactly. After those the layer's range is, and is widened when a size falls outside it.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from ..dispatcher.records import read_job_key
from ..kernels.folding import fold, widened
from ..kernels.instance import content_id
from ..kernels.problem import Problem
from ..kernels.ranges import MAX_TIMED, ProblemRange, Tunable, largest, layer_key
from ..tuning_db.queue import Sibling


class Route(NamedTuple):
    job: Tunable | None  # that the miss counts towards
    may_earn: bool  # nothing is on its way for it, so it gets a job of its own once that would repay itself


def layer_of(tunable: Tunable) -> str:
    problem = largest(tunable)
    return content_id(layer_key(problem)) if problem.ranging else ""


def routes(missed: Collection[Problem], siblings: Collection[Sibling], several: int) -> Mapping[Problem, Route]:
    """For misses that have the same `layer_of`, given the jobs that have it too."""
    jobs = {tunable: job for job in siblings if (tunable := read_job_key(job.key))}
    ranges = [each for each in jobs if isinstance(each, ProblemRange)]
    outside = []
    for problem in sorted(missed, key=lambda problem: -problem.flops):
        if problem not in jobs and _holder(ranges, problem) is None:
            if wider := next(filter(None, (widened(each, problem) for each in reversed(ranges))), None):
                ranges.append(wider)
            else:
                outside.append(problem)
    exact = [each for each, job in jobs.items() if isinstance(each, Problem) and not job.requested]
    if outside:
        ranges += fold([*outside, *(each for each in exact if _holder(ranges, each) is None)], several)
    # Some layers differ in a field that cannot range. They get as many jobs as a range has sizes.
    room, found = MAX_TIMED - len(exact), {}
    for problem in missed:
        if problem in jobs:
            found[problem] = Route(problem, may_earn=False)
        elif holder := _holder(ranges, problem):
            found[problem] = Route(holder, may_earn=holder in jobs and jobs[holder].state in ("done", "parked"))
        else:
            room -= 1
            found[problem] = Route(problem, may_earn=False) if room >= 0 else Route(None, may_earn=True)
    return found


def _holder(ranges: list[ProblemRange], problem: Problem) -> ProblemRange | None:
    return next((each for each in reversed(ranges) if problem in each), None)
