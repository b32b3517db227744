"""Which sizes of a range to time, and which instances have to be among those timed at each.

The powers of two come first. Along a lone axis, the gaps between them are then cut where that should gain most for
its cost: where the winners on either side differ, where the vendor is close or has a cliff, and where a tile's wave
ends that neither side could show.
"""

from collections.abc import Callable, Collection, Mapping
from itertools import pairwise
from math import inf, log

from ..dispatcher.selection import is_vendor
from ..kernels.launch import grain
from ..kernels.problem import Problem
from ..kernels.ranges import MAX_TIMED, ProblemRange, Sizes, steps_between
from .search import SearchResult

# Searches one problem, timing the given ids whatever it expects. With the flag set, it tries only a few more.
SearchAt = Callable[[Problem, Collection[str], bool], SearchResult]
# The likely candidates' expected times by id. The fastest of them can run the problem.
Expect = Callable[[Problem], Mapping[str, float]]

LEADERS = 2  # of each neighbouring size, which are timed again
FULL_SEARCH_EVERY = 4  # times the size. Between these, the neighbours' leaders make a short search enough
FINEST = 8  # cuts are multiples of this, and of that share of the power of two below them
TILE = 128  # or of this, the height of most large tiles
# What timing one more size costs: this, and so many runs of its winner.
FIXED_US, RUNS = 100_000, 400
WORTHWHILE = 0.008  # of the range's speed, expected from one second of tuning
LEAST_DOUBT, MOST_DOUBT = 0.01, 0.1  # the share of its speed that a gap is thought to lose


def search_range(wanted: ProblemRange, search_at: SearchAt, expect: Expect) -> dict[Sizes, SearchResult]:
    sweep = _Sweep(wanted, search_at, expect)
    sweep.climb()
    if len(wanted.axes) == 1:
        sweep.refine()
    return sweep.results


class _Sweep:
    def __init__(self, wanted: ProblemRange, search_at: SearchAt, expect: Expect) -> None:
        self.results: dict[Sizes, SearchResult] = {}
        self._range = wanted
        self._search_at = search_at
        self._expect = expect
        self._expected: dict[Sizes, Mapping[str, float]] = {}
        self._vendors: set[str] = set()

    def climb(self) -> None:
        axes = list(self._range.ladder.axes.values())
        searched_flops = 0
        for sizes in self._range.ladder.points():
            below = [
                (*sizes[:place], axis[at - 1], *sizes[place + 1 :])
                for place, axis in enumerate(axes)
                if (at := axis.index(sizes[place]))
            ]
            flops = self._range.at(sizes).flops
            brief = bool(below) and flops < FULL_SEARCH_EVERY * searched_flops
            searched_flops = searched_flops if brief else flops
            self._time(sizes, below, brief)

    def refine(self) -> None:
        ladder = sorted(size for (size,) in self.results)
        cuts = {gap: self._best_cut(*gap) for gap in pairwise(ladder)}
        while len(self.results) < MAX_TIMED:
            low, high = gap = max(cuts, key=cuts.__getitem__)
            worth, size = cuts.pop(gap)
            if worth < WORTHWHILE:
                return
            self._time((size,), [(low,), (high,)], brief=True)
            cuts |= {part: self._best_cut(*part) for part in ((low, size), (size, high))}

    def _time(self, sizes: Sizes, neighbours: list[Sizes], brief: bool) -> None:
        first = {name for each in neighbours for name in self._leaders(each)}
        if neighbours and len(sizes) == 1:
            # The sizes just below are judged by these results, so their likely winners need one too.
            steps = steps_between(neighbours[0][0], sizes[0], 4)
            first.update(min(times, key=times.__getitem__) for size in steps if (times := self._expected_at((size,))))
        result = self.results[sizes] = self._search_at(self._range.at(sizes), first, brief)
        self._vendors.update(each.id for each in result.timed if is_vendor(each))

    def _leaders(self, sizes: Sizes) -> list[str]:
        times_us = self.results[sizes].times_us
        return sorted(times_us.keys() - self._vendors, key=times_us.__getitem__)[:LEADERS]

    def _expected_at(self, sizes: Sizes) -> Mapping[str, float]:
        if sizes not in self._expected:
            expected = self._expect(self._range.at(sizes))
            self._expected[sizes] = {name: us for name, us in expected.items() if name not in self._vendors}
        return self._expected[sizes]

    def _best_cut(self, low: int, high: int) -> tuple[float, int]:
        """What a second spent on this gap is expected to gain, and the size to spend it on."""
        step = min(max(FINEST, (1 << low.bit_length() - 1) // FINEST), TILE)
        sizes = [size for size in steps_between(low, high, FINEST)[:-1] if size % step == 0]
        below, above = self.results[low,].times_us, self.results[high,].times_us
        if not (sizes and below and above):
            return 0.0, high
        promises = {size: self._promise(size, above) for size in sizes}
        # The roundest size lies nearest the middle, and is the likeliest to be asked for.
        size = max(sizes, key=lambda size: promises[size] + 0.01 * log(grain(size)))
        doubt = LEAST_DOUBT + promises[size] + self._crossing(low, high) + self._vendor_doubt(below, above)
        ((first, *_, last),) = self._range.axes.values()
        # Prompts spread evenly over a range, and batches of decoded tokens crowd its start.
        share = ((high - low) / (last - first) + log(high / low) / log(last / first)) / 2
        return doubt * share / ((FIXED_US + RUNS * min(above.values())) / 1e6), size

    def _promise(self, size: int, timed: Collection[str]) -> float:
        """How much an instance that has not been timed above is expected to gain here."""
        expected = self._expected_at((size,))
        known_us = min((expected[name] for name in timed if name in expected), default=inf)
        return min(known_us / min(expected.values()) - 1, MOST_DOUBT) if expected else 0.0

    def _crossing(self, low: int, high: int) -> float:
        """What the winner below loses above."""
        times_us, winners = self.results[high,].times_us, [self._leaders((size,))[:1] for size in (low, high)]
        if not all(winners):
            return 0.0
        return min(times_us.get(winners[0][0], inf) / times_us[winners[1][0]] - 1, MOST_DOUBT) / 2

    def _vendor_doubt(self, *ends: Mapping[str, float]) -> float:
        """A cliff shows as a gain that differs between the ends, and a narrow one may be lost between them."""
        gains = []
        for times_us in ends:
            theirs_us = min((us for name, us in times_us.items() if name in self._vendors), default=0)
            ours_us = min((us for name, us in times_us.items() if name not in self._vendors), default=0)
            if not (theirs_us and ours_us):
                return 0.0
            gains.append(theirs_us / ours_us)
        return min(max(gains) / min(gains) - 1, MOST_DOUBT) / 4 + LEAST_DOUBT * (1 / 1.05 < min(gains) < 1.05)
