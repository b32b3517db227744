"""One problem's rankings, joined with what a snapshot does not keep: the samples, and why a run failed."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...dispatcher.ranking import Entry, Ranking
from ...dispatcher.selection import Selection, is_vendor
from ...kernels.measurement import Measurement

SHOWN = 10
GRAVITY = ("wrong", "crashed", "timed_out", "unsupported")


@dataclass(frozen=True)
class Place:
    number: int
    entry: Entry
    samples_us: Sequence[float]
    served: bool

    @property
    def vendor(self) -> bool:
        return is_vendor(self.entry.instance)


@dataclass(frozen=True)
class League:
    """Times that may be compared with each other."""

    ranking: Ranking
    places: list[Place]

    @property
    def longest_us(self) -> float:
        """Where the bars end. One far slower instance must not flatten the rest."""
        slowest_us = max(max([place.entry.time_us, *place.samples_us]) for place in self.places)
        return min(slowest_us, 3 * self.ranking.entries[0].time_us)


def leagues(
    rankings: Sequence[Ranking], history: Sequence[Measurement], selection: Selection | None, whole: bool
) -> list[League]:
    # A snapshot keeps single precision. The time tells which of an instance's runs the entry is.
    samples = {
        (each.instance.id, each.stage, float(np.float32(each.time_us))): each.samples_us
        for each in history
        if each.samples_us and each.time_us
    }
    found = []
    for ranking in rankings:
        places = []
        for number, entry in enumerate(ranking.entries, 1):
            served = selection is not None and _is_served(ranking, entry, selection)
            if whole or number <= SHOWN or served or is_vendor(entry.instance):
                run = entry.instance.id, entry.stage, entry.time_us
                places.append(Place(number, entry, samples.get(run, ()), served))
        found.append(League(ranking, places))
    return found


def _is_served(ranking: Ranking, entry: Entry, selection: Selection) -> bool:
    if (entry.instance.name, entry.time_us) != (selection.instance.name, selection.time_us):
        return False
    return all(getattr(ranking, name) == selection.evidence.get(name) for name in ("device", "protocol", "toolchain"))


def failures(history: Sequence[Measurement], whole: bool) -> tuple[Counter[str], list[Measurement]]:
    """How many of each kind, and those to list: the gravest first, then the newest."""
    failed = sorted((each for each in history[::-1] if each.outcome != "ok"), key=lambda m: GRAVITY.index(m.outcome))
    return Counter(each.outcome for each in failed), failed if whole else failed[:SHOWN]
