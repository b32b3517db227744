"""A dispatcher's short way to the sizes of a tuned GEMM layer: one answer stands for its whole interval."""

from bisect import bisect_left, insort
from operator import itemgetter

from ..dispatcher.intervals import tables_for
from ..dispatcher.selection import Constraints, Selection, is_vendor
from ..dispatcher.snapshot import Snapshot
from ..kernels.cached import cached
from ..kernels.problem import Problem, parse_key

_LAST = itemgetter(0)


class _OtherSize(Selection):
    """Building the problem would be most of the look-up's time, and most callers never read it."""

    def __init__(self, like: Selection, key: str) -> None:
        self.device, self.instance, self.source, self.time_us = like.device, like.instance, like.source, like.time_us
        self.verified, self.kernel, self.alternatives = like.verified, like.kernel, like.alternatives
        self.is_miss, self._basis, self._key = like.is_miss, like._basis, key

    @cached
    def problem(self) -> Problem:
        return parse_key(self._key)


class Layer:
    """The intervals that have been met, of GEMMs that differ only in M. It holds while the ranges' results do."""

    def __init__(self) -> None:
        self._intervals: list[tuple[int, int, Selection, str]] = []  # the last and first M, and the key's tail

    def answer(self, snapshot: Snapshot, m: int) -> tuple[Selection, str] | None:
        """With the problem's key."""
        at = bisect_left(self._intervals, m, key=_LAST)
        if at == len(self._intervals):
            return None
        _, first, like, tail = self._intervals[at]
        key = f"gemm:m={m},{tail}"
        for table in snapshot.tables.values():
            if key in table.records:  # its own results go first
                return None
        return (_OtherSize(like, key), key) if first <= m else None

    def learn(self, snapshot: Snapshot, selection: Selection, constraints: Constraints) -> None:
        """Keep an answer from a range, if every size of its interval is sure to get the same."""
        problem, kernel = selection.problem, selection.kernel
        if (
            selection.alternatives
            or constraints.max_workspace is not None
            or not (kernel or is_vendor(selection.instance))
        ):
            return
        m, (first, last) = problem.fields["m"], selection.evidence["interval"]["m"]
        # A newer range may cover a part of the interval.
        newest, *_ = tables_for(snapshot, selection.device, problem, constraints)
        if first == last or newest.range.multiples or newest.range.bounds.key != selection.evidence["range"]:
            return
        interval = newest.find(snapshot, (m,))
        # A limit is a bound or a multiple, which the ends and two sizes in a row show.
        sizes = map(newest.range.at, [(first,), (first + 1,), (last,)])
        is_winner = interval is not None and interval.winner.instance == selection.instance
        is_new = all(last != known for known, *_ in self._intervals)
        if is_winner and is_new and (kernel is None or all(map(kernel.supports, sizes))):
            insort(self._intervals, (last, first, selection, problem.key.partition(",")[2]), key=_LAST)
