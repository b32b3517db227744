"""Which instances the generated code holds, and for which problems."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from ...dispatcher.builds import Build, code_hashes
from ...dispatcher.intervals import tables_for, tuned_ranges
from ...dispatcher.records import read_key
from ...dispatcher.results import Results
from ...dispatcher.selection import TIMED_HERE, VENDOR_LIBRARY, Constraints, NoInstance, Selection, from_range, select
from ...dispatcher.snapshot import Snapshot
from ...kernels.bundle import spread
from ...kernels.cache import CodeCache
from ...kernels.device import Device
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

    def _tables(self, only: Collection[Tunable]) -> Tables:
        layers = [each for each in only if isinstance(each, ProblemRange)]
        named = sampled(dict.fromkeys(only, 1))
        known = filter(None, map(read_key, sorted(self.snapshot.keys(self.device.name)) if layers or not only else ()))
        timed = [problem for problem in known if not only or any(problem in layer for layer in layers)]
        rows = [row for problem in dict.fromkeys([*named, *timed]) if (row := self._row(problem, self._constraints))]
        rows = [row for row in rows if row.tuned or row.problem in named]
        for tuned in tuned_ranges(self.snapshot, self.device):
            if not only or any(map(tuned.meets, layers)):
                rows += self._interval_rows(tuned)
        tables: dict[Variant, list[Row]] = defaultdict(list)
        for row in rows:
            tables[Variant.of(row.problem)].append(row)
        return {variant: [*rows, *self._fallbacks(rows)] for variant, rows in tables.items()}

    def _interval_rows(self, tuned: ProblemRange) -> Iterator[Row]:
        """Each interval's winner, then those that take its place on the sizes that it cannot run."""
        snapshot, device, constraints = self.snapshot, self.device, self._constraints
        (table,) = (each for each in tables_for(snapshot, device, tuned.largest, constraints) if each.range == tuned)
        for interval in table.intervals(snapshot):
            span, found = Span(tuned, interval.first, interval.last), []
            problems = [tuned.at(sizes) for sizes in _samples(span)]
            for problem in problems:
                answer = from_range(snapshot, device, problem, constraints, frozenset(), top=1)
                # Where ranges overlap, the newer answers.
                if answer and answer.kernel and answer.evidence["range"] == tuned.bounds.key:
                    row = Row(problem, answer.kernel, True, True, self._gain(answer, constraints), answer)
                    # The smallest sizes may be spelled as another variant, whose other sizes are not in the range.
                    alike = Variant.of(problem) == Variant.of(problems[0])
                    found.append(row._replace(span=span) if alike else row)
            order = [option.kernel for option in interval.options]
            yield from sorted(found, key=lambda row: order.index(row.kernel))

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


def _samples(span: Span) -> Collection[Sizes]:
    """Its last sizes, its first, and the most and the least aligned between them."""
    ends = list(zip(span.first, span.last, strict=True))
    even = tuple(high & -(1 << ((low - 1) ^ high).bit_length() - 1) for low, high in ends)
    odd = tuple(max(low, high - 1 | 1) for low, high in ends)
    return dict.fromkeys([span.last, span.first, even, odd])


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
