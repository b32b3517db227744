"""Which instance wins as one size of a problem varies: M, unless another is asked for."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from markupsafe import Markup

from ...dispatcher.selection import Selection, is_vendor
from ...dispatcher.snapshot import Snapshot
from ...kernels.device import Device
from ...kernels.errors import FieldError
from ...kernels.instance import Instance
from ...kernels.problem import Problem, make_problem
from . import charts
from .charts import Axis, Dot, Series
from .problems import Answered, answer, keys_of
from .rendering import Links, figure

COLOURS = 10  # in the style sheet
COLUMNS = 16
EVERY_RIVAL = 10_000


def sizes_beside(snapshot: Snapshot, device: Device, problem: Problem) -> dict[str, list[int]]:
    """For each size, its values among the stored problems that differ in nothing else. The one to show is first."""
    model = type(problem).model_fields
    own = {name: value for name, value in problem if name in model and type(value) is int}

    def spelling(varied: str) -> str:
        parts = (
            rf"{name}=(?P<{name}>\d+)" if name == varied else re.escape(f"{name}={problem.fields[name]}")
            for name in model
            if name == varied or name in problem.fields
        )
        return ",".join(parts)

    # One pass over the keys as text: parsing them all would take seconds.
    neighbour = re.compile(f"{re.escape(problem.op)}:(?:{'|'.join(map(spelling, own))})")
    values: dict[str, set[int]] = {name: set() for name in own}
    for table in snapshot.tables_of(device):
        if snapshot.records(table, problem.key):
            for name, value in own.items():
                values[name].add(value)
        for match in filter(None, map(neighbour.fullmatch, keys_of(snapshot, table))):
            assert match.lastgroup is not None
            values[match.lastgroup].add(int(match[match.lastgroup]))
        # A key leaves out a size that has its default.
        for name in own.keys() & problem.fields.keys():
            default = model[name].default
            if type(default) is int and (other := _with(problem, name, default)) and snapshot.records(table, other.key):
                values[name].add(default)
    varied = sorted((name for name in own if len(values[name]) > 1), key=lambda name: (name != "m", -len(values[name])))
    return {name: sorted(values[name] - {0}) for name in varied}


def _with(problem: Problem, field: str, value: int) -> Problem | None:
    with suppress(FieldError):
        return make_problem(problem.op, {**problem.fields, field: value})
    return None


def thinned(sizes: Sequence[int], most: int) -> Sequence[int]:
    """With both ends, and evenly by ratio, since the winner changes most often among the small sizes."""
    if len(sizes) <= most:
        return sizes
    places = [0]
    for left in range(most - 1, 0, -1):
        last = sizes[places[-1]]
        aim = round(last * (sizes[-1] / last) ** (1 / left))
        places.append(min(bisect_left(sizes, aim, places[-1] + 1), len(sizes) - left))
    return [sizes[place] for place in places]


@dataclass(frozen=True)
class Point:
    size: int
    answered: Answered
    selection: Selection


@dataclass(frozen=True)
class Reign:
    """An instance, with the runs of neighbouring sizes that it wins."""

    instance: Instance
    look: str
    runs: list[list[Point]]


@dataclass(frozen=True)
class Sweep:
    field: str
    protocol: str
    points: list[Point]
    known: int  # sizes, with those that are left out

    @cached_property
    def reigns(self) -> list[Reign]:
        """In the order of their first wins. Those with the most wins get a colour."""
        runs: dict[Instance, list[list[Point]]] = {}
        for instance, run in groupby(self.points, lambda point: point.selection.instance):
            runs.setdefault(instance, []).append(list(run))
        looks = dict.fromkeys(filter(is_vendor, runs), "vendor-wins")
        leaders = sorted(runs.keys() - looks.keys(), key=lambda each: (-sum(map(len, runs[each])), each.id))[:COLOURS]
        looks |= {instance: f"c{place}" for place, instance in enumerate(each for each in runs if each in leaders)}
        return [Reign(instance, looks.get(instance, "other"), won) for instance, won in runs.items()]

    def chart(self, link: Links, width: int = charts.WIDTH) -> Markup:
        vendor = [
            Dot(point.size, time_us, f"{point.answered.problem}\nvendor default, {figure(time_us)} µs")
            for point in self.points
            if (time_us := point.answered.vendor_time_us)
        ]
        series = [
            Series("vendor", vendor, line=True, radius=2.5),
            Series("trace", [Dot(point.size, point.selection.time_us) for point in self.points], line=True, radius=0),
        ]
        # A series for each colour, not each instance: pygal's time grows with their number times the longest.
        for look in dict.fromkeys(reign.look for reign in self.reigns):
            won = [point for reign in self.reigns if reign.look == look for run in reign.runs for point in run]
            dots = [point.answered.dot(point.size, point.selection.time_us, link) for point in won]
            series.append(Series(look, dots, radius=5 if len(self.points) < 60 else 3))
        name = self.field.upper() if len(self.field) == 1 else self.field
        return charts.scatter(f"The winner across {name}", Axis(name, base=2), Axis("µs"), series, width)

    def slowdowns(self, snapshot: Snapshot) -> list[tuple[Point, dict[str, float]]]:
        """At some of the sizes, each instance's time over the winner's, by id: what one choice for all would cost."""
        columns = []
        by_size = {point.size: point for point in self.points}
        for point in map(by_size.__getitem__, thinned(list(by_size), COLUMNS)):
            winner = point.selection
            full = answer(snapshot, winner.device, winner.problem, EVERY_RIVAL).selection
            rivals = {each.instance.id: each.time_us / winner.time_us for each in full.alternatives} if full else {}
            columns.append((point, {**rivals, winner.instance.id: 1.0}))
        return columns


def sweep(
    snapshot: Snapshot, device: Device, problem: Problem, field: str, sizes: Sequence[int], most: int
) -> Sweep | None:
    """Of the protocol that most sizes were timed under, since one curve must not mix two."""
    points = []
    for size in thinned(sizes, most):
        if other := _with(problem, field, size):
            answered = answer(snapshot, device, other)
            if answered.selection and answered.timed:
                points.append(Point(size, answered, answered.selection))
    protocols = Counter(point.selection.evidence["protocol"] for point in points)
    for protocol, count in protocols.most_common(1):
        if count > 1:
            return Sweep(
                field, protocol, [p for p in points if p.selection.evidence["protocol"] == protocol], len(sizes)
            )
    return None
