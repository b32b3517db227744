"""Which instances the generated code holds, and for which problems."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, pairwise, product
from typing import NamedTuple

from ...dispatcher.builds import Build, code_hashes
from ...dispatcher.intervals import RangeTable, tables_for, tuned_ranges
from ...dispatcher.ranking import rankings
from ...dispatcher.records import read_key
from ...dispatcher.results import Results
from ...dispatcher.selection import TIMED_HERE, VENDOR_LIBRARY, Constraints, NoInstance, Selection, from_range, select
from ...dispatcher.snapshot import Snapshot
from ...kernels.bundle import spread
from ...kernels.cache import CodeCache
from ...kernels.device import Device
from ...kernels.errors import FieldError
from ...kernels.instance import OWN_LIBRARY
from ...kernels.kernel import Kernel
from ...kernels.problem import Problem
from ...kernels.ranges import ProblemRange, Sizes, Tunable, sampled
from .recipes import Variant, neighbours, sizes_of

RAGGED_SHAPES = 4


class Span(NamedTuple):
    """The sizes of one interval of a tuned range."""

    range: ProblemRange
    first: Sizes
    last: Sizes


class Row(NamedTuple):
    problem: Problem
    kernel: Kernel
    tuned: bool
    verified: bool
    gain_over_vendor: float  # 0 where they were not timed side by side
    selection: Selection
    span: Span | None = None  # with one, the row stands for all its sizes, and `problem` is a sample

    @property
    def device(self) -> Device:
        return self.selection.device

    @property
    def from_range(self) -> bool:
        return self.tuned and (self.selection.source == "range" or self.selection.problem != self.problem)


Tables = Mapping[Variant, Sequence[Row]]


def merged(of_devices: Iterable[Tables]) -> Tables:
    tables: dict[Variant, list[Row]] = defaultdict(list)
    for each in of_devices:
        for variant, rows in each.items():
            tables[variant] += rows
    return tables


class Chooser:
    """Asks the dispatcher, so that the generated code picks what the service picks among our own instances."""

    def __init__(self, snapshot: Snapshot, device: Device, cache: CodeCache) -> None:
        self.snapshot = snapshot
        self.device = device
        self.cache = cache
        self._compiled: set[Kernel] = set()
        toolchain, launchable = cache.toolchain(device.target), cache.launchable(device.target)
        self._constraints = Constraints(frozenset([OWN_LIBRARY]), toolchain, launchable=launchable)

    def tables(self, only: Collection[Tunable] = ()) -> Tables:
        """Rows for the tuned problems and ranges, by default all, then fallbacks. A variant with none has no table."""
        while self._carry_over(tables := self._tables(only)):
            pass
        return tables

    def _carry_over(self, tables: Tables) -> bool:
        """Compile the picks whose results are of another release, which then hold if their code is the same."""
        known, toolchain = self.snapshot.trusted_builds, self.cache.toolchain(self.device.target)
        kernels = {row.kernel for rows in tables.values() for row in rows if row.kernel.id in known} - self._compiled
        kernels = {each for each in kernels if not code_hashes(known[each.id], each.source_hash, toolchain)}
        self._compiled |= kernels
        codes = self.cache.get_all(kernel.program for kernel in kernels)
        made = ((kernel, codes[kernel.program.id]) for kernel in kernels)
        if builds := [Build(kernel.id, kernel.source_hash, code.toolchain, code.key) for kernel, code in made]:
            self.snapshot = self.snapshot.with_results(replace(Results.of([]), builds=builds))
        return bool(builds)

    def outdated(self, only: Collection[Tunable] = ()) -> list[Tunable]:
        """The ranges and problems that our instances were timed on, and whose results no longer hold."""
        ranges = self._ranges(only)
        points = {tuned.at(sizes) for tuned in ranges for sizes in tuned.points()}
        stale = [tuned.bounds for tuned in ranges if not all(self._holds(tuned.at(each)) for each in tuned.points())]
        return [*stale, *(each for each in self._timed(only) if each not in points and not self._holds(each))]

    def _holds(self, problem: Problem) -> bool:
        row = self._row(problem, self._constraints)
        return row is not None and row.tuned and row.selection.source != "stale"

    def _timed(self, only: Collection[Tunable]) -> list[Problem]:
        """Those of the workload, by default all, that an instance of ours has been timed on."""
        layers = [each for each in only if isinstance(each, ProblemRange)]
        known = filter(None, map(read_key, sorted(self.snapshot.keys(self.device.name)) if layers or not only else ()))
        listed = [problem for problem in known if not only or any(problem in layer for layer in layers)]
        return [
            problem
            for problem in dict.fromkeys([*(each for each in only if isinstance(each, Problem)), *listed])
            for found in [rankings(self.snapshot, self.device, problem, self._constraints.toolchain)]
            if any(entry.instance.library == OWN_LIBRARY for ranking in found for entry in ranking.entries)
        ]

    def _ranges(self, only: Collection[Tunable]) -> list[ProblemRange]:
        layers = [each for each in only if isinstance(each, ProblemRange)]
        return [each for each in tuned_ranges(self.snapshot, self.device) if not only or any(map(each.meets, layers))]

    def _tables(self, only: Collection[Tunable]) -> Tables:
        problems = dict.fromkeys([*sampled(dict.fromkeys(only, 1)), *self._timed(only)])
        rows = [row for problem in problems if (row := self._row(problem, self._constraints))]
        # The first row that fits a size answers it, so those that are stale go last.
        for rows_of in (self._interval_rows, self._stale_rows):
            rows += chain.from_iterable(map(rows_of, self._ranges(only)))
        tables: dict[Variant, list[Row]] = defaultdict(list)
        for row in rows:
            tables[Variant.of(row.problem)].append(row)
        return {variant: [*rows, *self._fallbacks(rows)] for variant, rows in tables.items()}

    def _table(self, tuned: ProblemRange) -> RangeTable:
        tables = tables_for(self.snapshot, self.device, tuned.largest, self._constraints)
        return next(each for each in tables if each.range == tuned)

    def _interval_rows(self, tuned: ProblemRange) -> Iterator[Row]:
        """Each interval's winner, then those that take its place on the sizes that it cannot run."""
        snapshot, device, constraints = self.snapshot, self.device, self._constraints
        for interval in self._table(tuned).intervals(snapshot):
            span, found = Span(tuned, interval.first, interval.last), []
            for problem in _samples(span):
                answer = from_range(snapshot, device, problem, constraints, frozenset(), top=1)
                # Where ranges overlap, the newer answers.
                if answer and answer.kernel and answer.evidence["range"] == tuned.bounds.key:
                    row = Row(problem, answer.kernel, True, True, self._gain(answer, constraints), answer)
                    found.append(_over(span, row))
            order = [option.kernel for option in interval.options]
            yield from sorted(found, key=lambda row: order.index(row.kernel))

    def _stale_rows(self, tuned: ProblemRange) -> Iterator[Row]:
        """Where no interval holds, each timed size's winner stands for the sizes down to the timed one before it."""
        table = self._table(tuned)
        gaps = [
            [(axis[0], axis[0]), *((low + 1, high) for low, high in pairwise(axis))] for axis in tuned.axes.values()
        ]
        for gap in product(*gaps):
            span = Span(tuned, *zip(*gap, strict=True))
            if table.find(self.snapshot, span.last):
                continue
            if (row := self._row(tuned.at(span.last), self._constraints)) and row.tuned:
                for problem in filter(row.kernel.supports, _samples(span)):
                    yield _over(span, row._replace(problem=problem, gain_over_vendor=0))

    def _row(self, problem: Problem, constraints: Constraints) -> Row | None:
        try:
            # Generated code has no other kernel to leave a call to.
            selection = select(self.snapshot, self.device, problem, replace(constraints, any_verified=True), top=1)
        except NoInstance:
            return None
        assert selection.kernel is not None
        tuned = selection.source in (*TIMED_HERE, "imported", "stale")
        return Row(problem, selection.kernel, tuned, selection.verified, self._gain(selection, constraints), selection)

    def _gain(self, ours: Selection, constraints: Constraints) -> float:
        if ours.source == "range":
            return round(float(ours.evidence.get("gain_over_vendor", 0)), 4)
        if ours.source != "measured":
            return 0
        contest = replace(constraints, libraries=frozenset([OWN_LIBRARY, VENDOR_LIBRARY]))
        evidence = select(self.snapshot, self.device, ours.problem, contest, top=1).evidence
        side_by_side = evidence.get("protocol") == ours.evidence["protocol"]
        return round(float(evidence.get("vendor_time_us", 0)) / ours.time_us, 4) if side_by_side else 0

    def _fallbacks(self, tuned: Sequence[Row]) -> list[Row]:
        """For what no winner runs: picks near the tuned problems, and last of all one that needs no workspace."""
        samples = [row.problem for row in spread(tuned, RAGGED_SHAPES)]
        smallest = _as_variant(samples[0].probes()[0], samples[0]) or _ragged(samples[0])
        frugal = replace(self._constraints, max_workspace=0)
        last = self._row(smallest, frugal) or self._row(smallest, self._constraints)
        picks = [self._row(_ragged(problem), self._constraints) for problem in samples]
        for near in chain.from_iterable(map(neighbours, samples)):
            if not any(row and row.kernel.supports(near) for row in (last, *picks, *tuned)):
                picks.append(self._row(near, self._constraints))
        return [row._replace(tuned=False) for row in (*picks, last) if row]


def _samples(span: Span) -> Iterator[Problem]:
    """Its last sizes, its first, and the most and the least aligned between them."""
    ends = list(zip(span.first, span.last, strict=True))
    even = tuple(high & -(1 << ((low - 1) ^ high).bit_length() - 1) for low, high in ends)
    odd = tuple(max(low, high - 1 | 1) for low, high in ends)
    for sizes in dict.fromkeys([span.last, span.first, even, odd]):
        with suppress(FieldError):  # the operation does not allow every size
            yield span.range.at(sizes)


def _over(span: Span, row: Row) -> Row:
    """The smallest sizes may be spelled as another variant, whose other sizes are not in the range."""
    return row._replace(span=span) if Variant.of(row.problem) == Variant.of(span.range.at(span.last)) else row


def _ragged(problem: Problem) -> Problem:
    """With each size that the operation requires made odd, as far as that is valid."""
    variant = Variant.of(problem)
    for name, value in sizes_of(problem).items():
        if type(problem).model_fields[name].is_required():
            for odd in (value | 1, (value | 2) & ~1):
                with suppress(ValueError):
                    if Variant.of(changed := problem.replace(**{name: odd})) == variant:
                        problem = changed
                        break
    return problem


def _as_variant(probe: Problem, example: Problem) -> Problem | None:
    variant = Variant.of(example)
    sizes = {name: value for name, value in probe.fields.items() if name in variant.sizes}
    with suppress(ValueError):
        if Variant.of(problem := type(probe)(**{**dict(variant.fixed), **sizes})) == variant:
            return problem
    return None
