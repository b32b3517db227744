"""A model or workload by layer: where its time goes, what tuning gained, and each layer's winners across its sizes."""

import io
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import log2
from typing import Any, NamedTuple

from ...dispatcher.coverage import sizes_of
from ...dispatcher.intervals import RangeTable, tables_for
from ...dispatcher.selection import Constraints
from ...dispatcher.snapshot import Snapshot
from ...formats.options import Options
from ...formats.reading import read_workload
from ...formats.report import Report
from ...kernels.device import Device
from ...kernels.instance import Instance
from ...kernels.ranges import ProblemRange, Tunable, largest
from . import sweeps
from .problems import Answered, answer

MAX_SIZES = 5000  # that one page selects for
DETAILED_LAYERS = 40
STRIP_SIZES = 64


class Part(NamedTuple):
    answered: Answered
    calls: float  # a range's are spread over its sizes

    @property
    def time_us(self) -> float:
        return self.calls * self.answered.estimate_us


class Gain(NamedTuple):
    """Of the calls that were timed beside the vendor's default."""

    time_us: float
    vendor_time_us: float

    @property
    def ratio(self) -> float:
        return self.vendor_time_us / self.time_us

    @property
    def saved_us(self) -> float:
        return self.vendor_time_us - self.time_us


def gain_of(parts: Iterable[Part]) -> Gain | None:
    compared = [(part.time_us, gain) for part in parts if (gain := part.answered.gain)]
    return Gain(sum(us for us, _ in compared), sum(us * gain for us, gain in compared)) if compared else None


class Stretch(NamedTuple):
    """Sizes that one instance wins: an interval of a tuned range, or one size that was timed."""

    first: tuple[int, ...]
    last: tuple[int, ...]
    instance: Instance
    time_us: float  # at the last
    gains: tuple[float, ...]  # the least and the most, if they are known


@dataclass(frozen=True)
class Winners:
    fields: Sequence[str]
    stretches: Sequence[Stretch]
    of_range: bool

    @cached_property
    def looks(self) -> dict[Instance, str]:
        return sweeps.colours(Counter(each.instance for each in self.stretches))

    def place(self, stretch: Stretch) -> tuple[float, float]:
        """Where it begins on a logarithmic strip, and its width, in percent."""
        if not self.of_range:
            return 100 * self.stretches.index(stretch) / len(self.stretches), 100 / len(self.stretches)
        low, high = log2(self.stretches[0].first[0]), log2(self.stretches[-1].last[0] + 1)
        begin, end = (100 * (log2(size) - low) / (high - low) for size in (stretch.first[0], stretch.last[0] + 1))
        return begin, end - begin


@dataclass(frozen=True)
class Layer:
    """A range, or the problems that differ only in the sizes that may range."""

    members: Sequence[Tunable]
    calls: int
    parts: Sequence[Part]

    @property
    def key(self) -> str:
        """With the least and the greatest of each size in which its problems differ."""
        if len(self.members) == 1:
            return self.members[0].key
        problems = list(map(largest, self.members))
        spans = {name: sorted({getattr(each, name) or 0 for each in problems}) for name in problems[0].ranging}
        fields = problems[-1].fields | {name: f"{sizes[0]}..{sizes[-1]}" for name, sizes in spans.items() if sizes[1:]}
        return f"{problems[0].op}:" + ",".join(f"{name}={value}" for name, value in fields.items())

    @cached_property
    def time_us(self) -> float:
        return sum(part.time_us for part in self.parts)

    @property
    def sources(self) -> list[str]:
        return list(dict.fromkeys(part.answered.source for part in self.parts))

    @property
    def timed(self) -> bool:
        return all(part.answered.timed for part in self.parts)

    @property
    def gain(self) -> Gain | None:
        """Only if all of it was compared, since the sizes that happen to be tuned may not be typical."""
        return gain_of(self.parts) if all(part.answered.gain for part in self.parts) else None

    def winners(self, snapshot: Snapshot, device: Device) -> Winners | None:
        problem = self.parts[-1].answered.problem
        for table in tables_for(snapshot, device, problem, Constraints()):
            meets = any(part.answered.problem in table.range for part in self.parts)
            if meets and (stretches := list(_stretches(snapshot, table))):
                return Winners(list(table.range.axes), stretches, of_range=True)
        for field, sizes in sweeps.sizes_beside(snapshot, device, problem).items():
            if field in problem.ranging and (
                sweep := sweeps.sweep(snapshot, device, problem, field, sizes, STRIP_SIZES)
            ):
                stretches = [
                    Stretch((size,), (size,), won.instance, won.time_us, tuple(filter(None, [answered.gain])))
                    for size, answered, won in sweep.points
                ]
                return Winners([field], stretches, of_range=False)
        return None


def _stretches(snapshot: Snapshot, table: RangeTable) -> Iterator[Stretch]:
    """Neighbouring intervals with one winner are joined."""
    held: Stretch | None = None
    for first, last, (winner, *_), _ in table.intervals(snapshot):
        gains = tuple(filter(None, [winner.gain_over_vendor]))
        if held and held.instance == winner.instance and len(first) == 1 and held.last[0] + 1 == first[0]:
            both = sorted({*held.gains, *gains}) if held.gains and gains else []
            held = Stretch(held.first, last, winner.instance, winner.time_us, tuple(both[:1] + both[1:][-1:]))
        else:
            yield from filter(None, [held])
            held = Stretch(first, last, winner.instance, winner.time_us, gains)
    yield from filter(None, [held])


def _layer_of(tunable: Tunable) -> object:
    if isinstance(tunable, ProblemRange):
        return tunable
    return tunable.op, *(item for item in tunable.fields.items() if item[0] not in tunable.ranging)


def _layers(snapshot: Snapshot, device: Device, calls: Mapping[Tunable, int]) -> tuple[list[Layer], int]:
    """The most time first; and how many problems were left out, which are the last of `calls`."""
    members: dict[object, list[Tunable]] = {}
    parts: dict[object, list[Part]] = {}
    left, room = len(calls), MAX_SIZES
    for tunable, count in calls.items():
        problems = sizes_of(tunable) if isinstance(tunable, ProblemRange) else [tunable]
        if (room := room - len(problems)) < 0:
            break
        left -= 1
        members.setdefault(layer := _layer_of(tunable), []).append(tunable)
        parts.setdefault(layer, []).extend(
            Part(answer(snapshot, device, each), count / len(problems)) for each in problems
        )
    found = [Layer(group, sum(map(calls.__getitem__, group)), parts[layer]) for layer, group in members.items()]
    return sorted(found, key=lambda layer: -layer.time_us), left


def _shares(parts: Iterable[tuple[str, float]]) -> dict[str, float]:
    """The time under each name, the most first."""
    totals: dict[str, float] = {}
    for name, time_us in parts:
        totals[name] = totals.get(name, 0) + time_us
    return dict(sorted(totals.items(), key=lambda item: -item[1]))


def summary(snapshot: Snapshot, device: Device, calls: Mapping[Tunable, int]) -> dict[str, Any]:
    """What the page shows."""
    layers, left = _layers(snapshot, device, calls)
    parts = [part for layer in layers for part in layer.parts]
    return {
        "layers": layers,
        "left": left,
        "has_ranges": any(isinstance(each, ProblemRange) for each in calls),
        "winners": [layer.winners(snapshot, device) for layer in layers[:DETAILED_LAYERS]],
        "total_us": sum(part.time_us for part in parts),
        "timed_us": sum(part.time_us for part in parts if part.answered.timed),
        "gain": gain_of(parts),
        "by_operation": _shares((part.answered.problem.op, part.time_us) for part in parts),
        "by_source": _shares((part.answered.source, part.time_us) for part in parts),
    }


def read_text(text: str, options: Options) -> tuple[Counter[Tunable], Report]:
    read = read_workload(io.BytesIO(text.encode(errors="replace")), options, name="the text")
    return read.calls, read.report
