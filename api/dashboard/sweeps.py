"""Which instance wins as one size of a problem varies: M, unless another is asked for."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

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
from .rendering import Links, figure, size_name

COLOURS = 10  # in the style sheet
COLUMNS = 16
DOTS = 256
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


def colours(wins: Mapping[Instance, int]) -> dict[Instance, str]:
    """Each winner's class in the style sheet. Those with the most wins get a colour, in the order given."""
    looks = {instance: "vendor-wins" if is_vendor(instance) else "other" for instance in wins}
    leaders = sorted((each for each in wins if not is_vendor(each)), key=lambda each: (-wins[each], each.id))[:COLOURS]
    return looks | {instance: f"c{place}" for place, instance in enumerate(each for each in wins if each in leaders)}


class Point(NamedTuple):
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
    sizes: Sequence[int]  # with those that are left out

    @cached_property
    def reigns(self) -> list[Reign]:
        """In the order of their first wins. A size that was left out ends a run, since another may win there."""
        places = {size: place for place, size in enumerate(self.sizes)}
        runs: dict[Instance, list[list[Point]]] = {}
        for point in self.points:
            won = runs.setdefault(point.selection.instance, [])
            if not won or places[won[-1][-1].size] + 1 != places[point.size]:
                won.append([])
            won[-1].append(point)
        looks = colours({instance: sum(map(len, won)) for instance, won in runs.items()})
        return [Reign(instance, looks[instance], won) for instance, won in runs.items()]

    @property
    def known(self) -> int:
        return len(self.sizes)

    def thinned(self, most: int) -> list[Point]:
        by_size = {point.size: point for point in self.points}
        return [by_size[size] for size in thinned(list(by_size), most)]

    def chart(self, link: Links, width: int = charts.WIDTH) -> Markup:
        points = self.thinned(DOTS)
        vendor = [
            Dot(point.size, time_us, f"{point.answered.problem}\nvendor default, {figure(time_us)} µs")
            for point in points
            if (time_us := point.answered.vendor_time_us)
        ]
        series = [
            Series("vendor", vendor, line=True, radius=2.5),
            Series("trace", [Dot(point.size, point.selection.time_us) for point in points], line=True, radius=0),
        ]
        # A series for each colour, not each instance: pygal's time grows with their number times the longest.
        looks = {reign.instance: reign.look for reign in self.reigns}
        for look in dict.fromkeys(looks.values()):
            won = [point for point in points if looks[point.selection.instance] == look]
            dots = [point.answered.dot(point.size, point.selection.time_us, link) for point in won]
            series.append(Series(look, dots, radius=5 if len(points) < 60 else 3))
        name = size_name(self.field)
        return charts.scatter(f"The winner across {name}", Axis(name, base=2), Axis("µs"), series, width)

    def slowdowns(self, snapshot: Snapshot) -> list[tuple[Point, dict[str, float]]]:
        """At some of the sizes, each instance's time over the winner's, by id: what one choice for all would cost."""
        columns = []
        for point in self.thinned(COLUMNS):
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
            return Sweep(field, protocol, [p for p in points if p.selection.evidence["protocol"] == protocol], sizes)
    return None
