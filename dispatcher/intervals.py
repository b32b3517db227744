"""A tuned range as a table of intervals, each with its winner.

Only the sizes that were timed are stored, as ordinary results. Each reader works the table out from those that hold
for it, so revocations, upgrades and a caller's constraints apply to a range as they do to one problem.
"""

from bisect import bisect_left
from collections.abc import Hashable, Mapping, Sequence
from itertools import combinations, pairwise, product
from math import inf
from typing import Any, NamedTuple

from ..kernels.device import Device
from ..kernels.errors import FieldError
from ..kernels.instance import OWN_LIBRARY, VENDOR_LIBRARY, Instance
from ..kernels.problem import Problem
from ..kernels.ranges import ProblemRange, Sizes, layer_key, steps_between
from . import standing
from .candidates import Constraints
from .catalogue import catalogue
from .gaps import Gap, Option
from .ranking import Entry, findings
from .records import read_range
from .results import rounded
from .snapshot import Snapshot

CONTENDERS = 16  # of each timed size, besides the vendor's
STEPS = (8, 3)  # in which the gap between two timed sizes is judged, with one axis and with two
SAME = 1.005  # the winner of the next larger sizes stays unless it is this much slower, which keeps the table short


class Interval(NamedTuple):
    first: Sizes
    last: Sizes
    options: Sequence[Option]  # the winner first
    between: tuple[Sizes, Sizes]  # the timed sizes that it rests on

    @property
    def winner(self) -> Option:
        return self.options[0]


class RangeTable:
    """For one caller's constraints. A gap's intervals are worked out when a size in it is first asked for."""

    def __init__(self, snapshot: Snapshot, device: Device, tuned: ProblemRange, constraints: Constraints) -> None:
        self.range = tuned
        self.toolchain = constraints.toolchain_on(snapshot, device)
        self.evidences: dict[tuple[Sizes, str], dict[str, Any]] = {}  # for selection, by interval and instance
        self._device = device
        self._constraints = constraints
        self._axes = list(tuned.axes.values())
        self._timed: dict[Sizes, dict[str, Entry]] = {}
        self._gaps: dict[tuple[int, ...], tuple[list[list[int]], dict[Sizes, Interval]]] = {}

    def find(self, snapshot: Snapshot, sizes: Sizes) -> Interval | None:
        """The snapshot is the one that gave this table, or a later one that gives it too."""
        tops, intervals = self._gap(snapshot, tuple(map(bisect_left, self._axes, sizes)))
        return intervals.get(tuple([each[bisect_left(each, size)] for each, size in zip(tops, sizes, strict=True)]))

    def intervals(self, snapshot: Snapshot) -> list[Interval]:
        """In order of size. Sizes that no result vouches for are in none."""
        gaps = product(*(range(len(axis)) for axis in self._axes))
        found = {each.last: each for gap in gaps for each in self._gap(snapshot, gap)[1].values()}
        return [found[last] for last in sorted(found)]

    def holds(self, snapshot: Snapshot) -> bool:
        """Whether every size that was timed still has results."""
        return all(self._results(snapshot, sizes) for sizes in self.range.points())

    def admits(self, snapshot: Snapshot, option: Option, problem: Problem) -> bool:
        """Whether the option is verified for this very problem, and can run it within the caller's constraints."""
        instance = option.instance
        if option.kernel is not None:
            return self._constraints.admits_launch(option.kernel, problem)
        if option.is_vendor:
            return True
        checked = standing.checked_sizes(snapshot, self._device.name, instance, problem.specialisation, self.toolchain)
        aligned = all((getattr(problem, name, 0) or 0) % step == 0 for name, step in (instance.multiples or {}).items())
        return aligned and (checked is None or checked.covers(problem))

    def evidence(self, interval: Interval, option: Option) -> dict[str, Any]:
        def named(*bounds: Sizes) -> dict[str, list[int]]:
            return {name: list(sizes) for name, *sizes in zip(self.range.axes, *bounds, strict=True)}

        evidence: dict[str, Any] = {
            "device": self._device.name,
            "protocol": option.entry.origin.protocol,
            "toolchain": self.toolchain,
            "range": self.range.bounds.key,
            "interval": named(interval.first, interval.last),
            "between": named(*interval.between),
            "timed_us": [self._time_us(sizes, option.instance) for sizes in interval.between],
        }
        if option.gain_over_vendor is not None:
            evidence["vendor_time_us"] = rounded(option.time_us * option.gain_over_vendor)
            evidence["gain_over_vendor"] = rounded(option.gain_over_vendor)
        return evidence

    def _time_us(self, sizes: Sizes, instance: Instance) -> float | None:
        entry = self._timed[sizes].get(instance.id)
        return entry and rounded(entry.time_us)

    def _results(self, snapshot: Snapshot, sizes: Sizes) -> Mapping[str, Entry]:
        """By instance, those that hold at one timed size: the vendor's, and the best that the caller may have."""
        if (known := self._timed.get(sizes)) is not None:
            return known
        found: dict[str, Entry] = {}
        problem = self.range.at(sizes)
        rankings = findings(snapshot, self._device, problem, self._constraints.toolchain).rankings
        for ranking in [each for each in rankings if each.basis == "measured" and each.finished][:1]:
            for entry in ranking.entries:
                is_vendor = entry.instance.library == VENDOR_LIBRARY
                wanted = is_vendor or (len(found) < CONTENDERS and self._allows(snapshot, entry, problem))
                if wanted and not ranking.change(entry):
                    found[entry.instance.id] = entry
        return self._timed.setdefault(sizes, found)

    def _allows(self, snapshot: Snapshot, entry: Entry, problem: Problem) -> bool:
        constraints, instance = self._constraints, entry.instance
        if instance.library != OWN_LIBRARY:
            # What it needs at other sizes is not known.
            fits = constraints.admits_workspace(0 if entry.workspace_bytes == 0 else None)
            passed = standing.passed(snapshot, self._device, instance, self.toolchain)
            return fits and passed and constraints.admits(instance)
        kernel = catalogue(problem, self._device).find(instance)
        if kernel is None or not (constraints.wants_own and constraints.admits_kernel(kernel)):
            return False
        passed_probes: dict[str, bool] = snapshot.derive(("passed", self._device.name, self.toolchain), dict)
        if kernel.id not in passed_probes:
            passed_probes[kernel.id] = standing.passed(snapshot, self._device, kernel, self.toolchain)
        return passed_probes[kernel.id] and constraints.admits_launch(kernel, problem)

    def _gap(self, snapshot: Snapshot, gap: tuple[int, ...]) -> tuple[list[list[int]], dict[Sizes, Interval]]:
        """The last size of each step along each axis, and the interval that each step is in, by its last sizes."""
        if (known := self._gaps.get(gap)) is not None:
            return known
        low = tuple(axis[max(at - 1, 0)] for axis, at in zip(self._axes, gap, strict=True))
        high = tuple(axis[at] for axis, at in zip(self._axes, gap, strict=True))
        tops = [steps_between(a, b, STEPS[len(gap) - 1]) for a, b in zip(low, high, strict=True)]
        try:
            intervals = self._judge(snapshot, low, high, tops)
        except FieldError:  # the operation does not allow some size between
            intervals = {}
        return self._gaps.setdefault(gap, (tops, intervals))

    def _judge(self, snapshot: Snapshot, low: Sizes, high: Sizes, tops: list[list[int]]) -> dict[Sizes, Interval]:
        corners = {sizes: self._results(snapshot, sizes) for sizes in product(*zip(low, high, strict=True))}
        if not all(corners.values()):
            return {}
        # From the largest sizes down, since a winner there is the one that was timed.
        spans = [
            [(min(below + 1, top), top) for below, top in pairwise([edge, *each])][::-1]
            for edge, each in zip(low, tops, strict=True)
        ]
        steps = [tuple(zip(*span, strict=True)) for span in product(*spans)]
        cliffs = {sizes: self._cliff(snapshot, sizes) for sizes in corners}
        gap = Gap(self.range, self._device, corners, cliffs)
        intervals: dict[Sizes, Interval] = {}
        run: list[Sizes] = []  # the last sizes of the steps that the latest interval covers
        for (first, last), estimates in zip(steps, gap.estimates(steps), strict=True):
            options = sorted(filter(self._is_offered, estimates), key=_cost)
            above = intervals[run[-1]] if run and run[-1][:-1] == last[:-1] else None
            if not options:
                run = []
            elif above is not None and (kept := _kept(above.winner, options)):
                run.append(last)
                intervals.update(dict.fromkeys(run, above._replace(first=first, options=[kept, *above.options[1:]])))
            else:
                run, intervals[last] = [last], Interval(first, last, options, (low, high))
        return intervals

    def _is_offered(self, option: Option) -> bool:
        """The vendor's results count as the baseline even for a caller who cannot take its kernel."""
        constraints = self._constraints
        return not option.is_vendor or (
            constraints.admits(option.instance) and constraints.admits_workspace(option.entry.workspace_bytes)
        )

    def _cliff(self, snapshot: Snapshot, sizes: Sizes) -> float:
        """How many times slower the vendor is at these sizes than a line between its times on either side."""
        cliff = 1.0
        for place, axis in enumerate(self._axes):
            at = axis.index(sizes[place])
            line = [(*sizes[:place], size, *sizes[place + 1 :]) for size in axis[max(at - 2, 0) : at + 3]]
            points = {each: self._vendor_point(snapshot, each) for each in line}
            work, time_us = points[sizes]
            for (work0, us0), (work1, us1) in combinations(points.values(), 2):
                if work0 < work < work1 and max(us0, us1, time_us) < inf:
                    cliff = max(cliff, time_us / (us0 + (us1 - us0) * (work - work0) / (work1 - work0)))
        return cliff

    def _vendor_point(self, snapshot: Snapshot, sizes: Sizes) -> tuple[int, float]:
        entries = self._results(snapshot, sizes).values()
        times_us = [entry.time_us for entry in entries if entry.instance.library == VENDOR_LIBRARY]
        return self.range.at(sizes).flops, min(times_us, default=inf)


def _cost(option: Option) -> float:
    return option.time_us if option.gain_over_vendor is None else 1 / option.gain_over_vendor


def _kept(winner: Option, options: Sequence[Option]) -> Option | None:
    """The winner of the sizes above, if it will do for these too."""
    here = next((each for each in options if each.instance.id == winner.instance.id), None)
    if here is None or _cost(here) > SAME * _cost(options[0]):
        return None
    if here.gain_over_vendor is None or winner.gain_over_vendor is None:
        return winner
    if (here.gain_over_vendor >= 1) != (winner.gain_over_vendor >= 1):
        return None
    return winner._replace(gain_over_vendor=min(here.gain_over_vendor, winner.gain_over_vendor))


def tuned_ranges(snapshot: Snapshot, device: Device) -> list[ProblemRange]:
    """The newest first, each with the sizes that were timed. One that was tuned again is listed once."""

    def find() -> list[ProblemRange]:
        newest: dict[ProblemRange, ProblemRange] = {}
        for _, key in sorted(snapshot.table(device.name).ranges, reverse=True):
            if (tuned := read_range(key)) is not None:
                newest.setdefault(tuned.bounds, tuned)
        return list(newest.values())

    return snapshot.derive(("tuned ranges", device.name), find) if snapshot.table(device.name).ranges else []


def tables_for(snapshot: Snapshot, device: Device, problem: Problem, constraints: Constraints) -> Sequence[RangeTable]:
    """Those of the problem's layer, the newest first. It need not lie in any of them."""
    name = snapshot.tables_of(device)[0]
    if not snapshot.table(name).ranges:
        return ()

    def find() -> dict[Hashable, list[RangeTable]]:
        layers: dict[Hashable, list[RangeTable]] = {}
        for tuned in tuned_ranges(snapshot, device):
            layers.setdefault(layer_key(tuned.largest), []).append(RangeTable(snapshot, device, tuned, constraints))
        return layers

    scope = "range tables", name, constraints.kind, constraints.max_workspace
    return snapshot.derive(scope, find).get(layer_key(problem), ())


def table_of(snapshot: Snapshot, device: Device, wanted: ProblemRange, constraints: Constraints) -> RangeTable | None:
    """The newest table that covers all of this range."""
    tables = tables_for(snapshot, device, wanted.largest, constraints)
    return next((table for table in tables if table.range.covers(wanted)), None)
