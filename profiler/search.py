"""Which instances to time for a problem: the promising ones, guided by a model and by each time as it comes in."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import inf, isqrt
from typing import Protocol

import numpy as np

from ..dispatcher import standing
from ..dispatcher.ranking import Findings, findings
from ..dispatcher.selection import is_vendor
from ..dispatcher.snapshot import Snapshot
from ..kernels.device import Device
from ..kernels.instance import OWN_LIBRARY, Instance
from ..kernels.problem import Problem
from .surrogate import Prior, Surrogate

# A first sample this many times slower than the best is a clear loser, and needs no second.
CUTOFF = 1.3
# Finalists are those within this much of the best of the brief timings.
FINAL_MARGIN = 1.05
MAX_FINALISTS = 4
# A winner whose code has changed keeps its place with no search, unless it has become this much slower.
REGRESSION = 1.05
SEEDS = 2  # from each earlier ranking
# Instances to time, or about the square root of their number if that is more.
COLD_BUDGET, INFORMED_BUDGET = 24, 12
BRIEF_BUDGET = 4  # beyond those that it is given, where a neighbouring size has been searched
# With a good model, the last few are spared once none is expected to gain this share of the time.
NEGLIGIBLE_GAIN, MOST_SPARED = 0.0003, 5
BATCH, EXHAUSTIVE_BATCH = 2, 16
TILE = ("block_m", "block_n", "block_k")


class Runner(Protocol):
    """Verifies, times and records. Times are in microseconds; None is a failure, or an unsupported problem."""

    def screen(self, instances: Sequence[Instance], cutoff_us: float | None) -> Sequence[float | None]:
        """Time each briefly. One whose first sample is over the cutoff needs no more."""

    def final(self, instances: Sequence[Instance]) -> Sequence[float | None]:
        """Time them carefully, interleaved, and record them together in this order."""


@dataclass(frozen=True)
class SearchResult:
    winner: Instance | None  # the fastest; the one that is served may be an incumbent within noise of it
    times_us: dict[str, float]  # by id, the finals in place of the brief timings
    screened: int
    timed: Sequence[Instance] = ()


def search(
    problem: Problem,
    device: Device,
    candidates: Sequence[Instance],
    runner: Runner,
    snapshot: Snapshot | None = None,
    exhaustive: bool = False,
    *,
    toolchain: str | None = None,
    barred: Collection[str] | None = None,
    first: Collection[str] = (),
    baselines: Collection[str] = (),
    brief: bool = False,
    prior: Prior | None = None,
) -> SearchResult:
    """The toolchain, the barred ids and the prior default to the snapshot's.

    The ids in `first` are timed whatever is expected. A `brief` search tries only a few more.
    Those in `baselines` are finalists however slow, as the vendor's are.
    """
    snapshot = snapshot or Snapshot()
    toolchain = snapshot.toolchain(device.name) if toolchain is None else toolchain
    barred = standing.barred(snapshot, toolchain) if barred is None else barred
    candidates = [candidate for candidate in dict.fromkeys(candidates) if candidate.id not in barred]
    if not candidates:
        return SearchResult(None, {}, 0)
    earlier = findings(snapshot, device, problem, toolchain)
    incumbents, seeds = _earlier_winners(earlier, candidates)
    vendors = [index for index, candidate in enumerate(candidates) if is_vendor(candidate) or candidate.id in baselines]
    prior = prior or Prior(snapshot, device, problem.specialisation, candidates)
    screening = _Screening(candidates, runner, prior.surrogate(problem, candidates))
    required = [*vendors, *(index for index, candidate in enumerate(candidates) if candidate.id in first)]
    if exhaustive or not screening.confirms(_to_confirm(earlier, candidates), required):
        screening.run([*incumbents, *required, *seeds])
        if exhaustive:
            screening.everything()
        else:
            screening.guided(brief)
    times_us = screening.times_us
    finalists: list[int] = []
    # Should every finalist fail, the next best get their turn.
    while times_us and not finalists:
        finalists = screening.final(_finalists(candidates, times_us, incumbents, vendors))
    if finalists:
        # A final far slower than a rival's brief timing means that one of the two was disturbed.
        doubt_us = min(times_us[index] for index in finalists) / CUTOFF
        if rivals := sorted((index for index in times_us if times_us[index] < doubt_us), key=times_us.__getitem__):
            finalists = screening.final([*finalists, *rivals[:MAX_FINALISTS]])
    winner = min(finalists, key=times_us.__getitem__, default=None)
    by_id = {candidates[index].id: time_us for index, time_us in times_us.items()}
    timed = [candidates[index] for index in times_us]
    return SearchResult(None if winner is None else candidates[winner], by_id, int(screening.tried.sum()), timed)


class _Screening:
    def __init__(self, candidates: Sequence[Instance], runner: Runner, surrogate: Surrogate) -> None:
        self.candidates = candidates
        self.runner = runner
        self.surrogate = surrogate
        self.tried = np.zeros(len(candidates), bool)
        self.times_us: dict[int, float] = {}

    def run(self, indices: Sequence[int]) -> None:
        fresh = [index for index in dict.fromkeys(indices) if not self.tried[index]]
        if not fresh:
            return
        self.tried[fresh] = True
        cutoff_us = CUTOFF * min(self.times_us.values()) if self.times_us else None
        times_us = self.runner.screen([self.candidates[index] for index in fresh], cutoff_us)
        for index, time_us in zip(fresh, times_us, strict=True):
            if time_us is not None and time_us > 0:
                self.times_us[index] = time_us

    def final(self, indices: Sequence[int]) -> list[int]:
        """Time these against each other, and return those that pass."""
        times_us = self.runner.final([self.candidates[index] for index in indices])
        for index, time_us in zip(indices, times_us, strict=True):
            if time_us is None:
                del self.times_us[index]
            else:
                self.times_us[index] = time_us
        return [index for index in indices if index in self.times_us]

    def confirms(self, earlier_us: dict[int, float], others: Sequence[int]) -> bool:
        """Time these earlier leaders again, and say whether each is about as fast as it was."""
        if earlier_us:
            self.run([*earlier_us, *others])
        return bool(earlier_us) and all(self.times_us.get(at, inf) <= REGRESSION * us for at, us in earlier_us.items())

    def everything(self) -> None:
        order = np.argsort(self.surrogate.mean, kind="stable").tolist()
        self.run(order[:1])
        for start in range(1, len(order), EXHAUSTIVE_BATCH):
            self.run(order[start : start + EXHAUSTIVE_BATCH])

    def guided(self, brief: bool) -> None:
        count = len(self.candidates)
        budget = max(INFORMED_BUDGET if self.surrogate.informed else COLD_BUDGET, isqrt(count) * 19 // 20)
        if brief:
            budget = len(self.times_us) + BRIEF_BUDGET
        elif budget > 2 * COLD_BUDGET:
            self._follow_surrogate(budget * 2 // 5)
            self._tour_tiles(budget // 4)
        self._follow_surrogate(budget, may_spare=self.surrogate.informed and not brief)
        self.surrogate.update(self.times_us)
        # Callers who cannot take the winner still deserve a good answer.
        for members in (*_constituencies(self.candidates), *_schedules(self.candidates)):
            for _ in range(3):
                best = int(np.where(members, self.surrogate.mean, np.inf).argmin())
                if not members.any() or best in self.times_us:
                    break
                self.run([best])
                members[best] = best in self.times_us

    def _follow_surrogate(self, budget: int, *, may_spare: bool = False) -> None:
        # Failures teach nothing about speed, so they do not use up the budget.
        while (left := budget - len(self.times_us)) > 0 and not self.tried.all():
            self.surrogate.update(self.times_us)
            batch, gain = self.surrogate.propose(~self.tried, min(BATCH, left))
            if may_spare and gain < NEGLIGIBLE_GAIN and left <= MOST_SPARED:
                break
            self.run(batch)

    def _tour_tiles(self, count: int) -> None:
        """Try the most promising of each tile. One that was first met with poor settings gets no other chance."""
        self.surrogate.update(self.times_us)
        leaders: dict[tuple[object, ...], int] = {}
        for index in np.argsort(self.surrogate.mean, kind="stable").tolist():
            leaders.setdefault(tuple(self.candidates[index].traits.get(name) for name in TILE), index)
        self.run(list(leaders.values())[:count])


def _constituencies(candidates: Sequence[Instance]) -> list[np.typing.NDArray[np.bool_]]:
    """What common constraints leave: each library, the deterministic, and those that need no workspace for a split."""
    libraries = np.array([candidate.library for candidate in candidates])
    return [
        *(libraries == library for library in np.unique(libraries)),
        np.array([candidate.deterministic is True for candidate in candidates]),
        np.array([candidate.traits.get("split_k") == 1 for candidate in candidates]),
    ]


def _schedules(candidates: Sequence[Instance]) -> list[np.typing.NDArray[np.bool_]]:
    """Those of each `schedule`. Which one wins depends on how uneven the work is, and no model sees that."""
    schedules = np.array([str(candidate.traits.get("schedule")) for candidate in candidates])
    return [schedules == schedule for schedule in np.unique(schedules) if schedule != "None"]


def _earlier_winners(earlier: Findings, candidates: Sequence[Instance]) -> tuple[list[int], list[int]]:
    """The incumbents, and what else did well before. An import may know an instance by its name alone."""
    places = {(each.library, each.name): index for index, each in enumerate(candidates)}
    ids = {each.id: index for index, each in enumerate(candidates)}
    incumbents: list[int] = []
    seeds: list[int] = []
    for ranking in earlier.rankings[:4]:
        for rank, entry in enumerate(ranking.entries[:SEEDS]):
            index = ids.get(entry.instance.id, places.get((entry.instance.library, entry.instance.name)))
            if index is not None:
                (incumbents if rank == 0 and ranking.basis != "imported" else seeds).append(index)
    return incumbents, seeds


def _to_confirm(earlier: Findings, candidates: Sequence[Instance]) -> dict[int, float]:
    """Our leaders in an earlier search, with their times, if all that it lacks is today's code or the baseline."""
    searched = (each for each in earlier.rankings if each.finished and each.basis != "imported")
    ranking = next((each for each in searched if any(e.instance.library == OWN_LIBRARY for e in each.entries)), None)
    if ranking is None or not all(each.library == OWN_LIBRARY or is_vendor(each) for each in candidates):
        return {}
    compared = {each.instance.id for each in ranking.entries if is_vendor(each.instance) and not ranking.change(each)}
    uncompared = {each.id for each in candidates if is_vendor(each)} - compared - earlier.failed
    ours = [entry for entry in ranking.entries if entry.instance.library == OWN_LIBRARY]
    if not (ranking.basis == "stale" or ranking.change(ours[0]) or uncompared):
        return {}
    places = {each.id: index for index, each in enumerate(candidates)}
    if ours[0].instance.id not in places:
        return {}
    ours = [entry for entry in ours if entry.instance.id in places]
    leaders = [ours[int(each.argmax())] for each in _constituencies([e.instance for e in ours]) if each.any()]
    return {places[entry.instance.id]: entry.time_us for entry in leaders}


def _finalists(
    candidates: Sequence[Instance], times_us: dict[int, float], incumbents: Sequence[int], vendors: Sequence[int]
) -> list[int]:
    order = sorted(times_us, key=times_us.__getitem__)
    # Each library's best is timed well too, so that the gain over the vendor is a fair figure whoever wins.
    leaders: dict[str, list[int]] = {}
    for index in order:
        leaders.setdefault(candidates[index].library, []).append(index)
    close = [
        index
        for members in leaders.values()
        for index in members[:MAX_FINALISTS]
        if times_us[index] <= FINAL_MARGIN * times_us[members[0]]
    ]
    return [index for index in dict.fromkeys([*incumbents, *close, *vendors]) if index in times_us]
