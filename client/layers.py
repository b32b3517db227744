"""A dispatcher's short way to the sizes of a tuned GEMM layer: one answer stands for its whole interval."""

from bisect import bisect_left
from dataclasses import fields

from ..dispatcher.intervals import tables_for
from ..dispatcher.selection import Constraints, Selection, is_vendor
from ..dispatcher.snapshot import Snapshot
from ..kernels.cached import cached
from ..kernels.problem import Problem, parse_key


class InInterval(Selection):
    """Each interval has a subclass, which holds all but the problem. Most callers never read that."""

    def __init__(self, key: str) -> None:
        self.key = key

    @cached
    def problem(self) -> Problem:
        return parse_key(self.key)


class Layer:
    """The intervals that have been met, of GEMMs that differ only in M. It holds while the ranges' results do."""

    def __init__(self) -> None:
        self._lasts: list[int] = []
        self._intervals: list[tuple[int, str, type[InInterval]]] = []  # the first M, the key's tail, and the answer

    def answer(self, snapshot: Snapshot, m: int) -> InInterval | None:
        if (at := bisect_left(self._lasts, m)) == len(self._lasts):
            return None
        first, tail, kind = self._intervals[at]
        key = f"gemm:m={m},{tail}"
        for table in snapshot.tables.values():
            if key in table.records:  # its own results go first
                return None
        return kind(key) if first <= m else None

    def learn(self, snapshot: Snapshot, selection: Selection, constraints: Constraints) -> None:
        """Keep an answer from a range, if every size of its interval is sure to get the same."""
        problem, kernel = selection.problem, selection.kernel
        first, last = selection.evidence["interval"]["m"]
        depends_on_size = selection.alternatives or constraints.max_workspace is not None
        if depends_on_size or first == last or last in self._lasts or not (kernel or is_vendor(selection.instance)):
            return
        # A newer range may cover a part of the interval.
        newest, *_ = tables_for(snapshot, selection.device, problem, constraints)
        if newest.range.multiples or newest.range.bounds.key != selection.evidence["range"]:
            return
        interval = newest.find(snapshot, (last,))
        # A limit is a bound or a multiple, which the ends and two sizes in a row show.
        samples = map(newest.range.at, [(first,), (first + 1,), (last,)])
        is_winner = interval is not None and interval.winner.instance == selection.instance
        if is_winner and (kernel is None or all(map(kernel.supports, samples))):
            shared = {each.name: getattr(selection, each.name) for each in fields(selection) if each.name != "problem"}
            at = bisect_left(self._lasts, last)
            self._lasts.insert(at, last)
            self._intervals.insert(at, (first, layer_spelling(problem), type("Selection", (InInterval,), shared)))


def layer_spelling(gemm: Problem) -> str:
    """Its key after M."""
    return gemm.key.partition(",")[2]
