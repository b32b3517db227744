"""Which instances the generated code holds, and for which problems."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from ...dispatcher.builds import Build, code_hashes
from ...dispatcher.records import read_key
from ...dispatcher.results import Results
from ...dispatcher.selection import VENDOR_LIBRARY, Constraints, NoInstance, Selection, select
from ...dispatcher.snapshot import Snapshot
from ...kernels.bundle import spread
from ...kernels.cache import CodeCache
from ...kernels.device import Device
from ...kernels.instance import OWN_LIBRARY
from ...kernels.kernel import Kernel
from ...kernels.problem import Problem
from .recipes import Variant, neighbours, sizes_of

RAGGED_SHAPES = 4


class Row(NamedTuple):
    problem: Problem
    kernel: Kernel
    tuned: bool
    verified: bool
    gain_over_vendor: float  # 0 where they were not timed side by side
    selection: Selection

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

    def tables(self, only: Collection[Problem] = ()) -> Tables:
        """Rows for the tuned problems, by default all, then fallbacks. A variant with none tuned has no table."""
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

    def _tables(self, only: Collection[Problem]) -> Tables:
        problems = only or filter(None, map(read_key, sorted(self.snapshot.keys(self.device.name))))
        tables: dict[Variant, list[Row]] = defaultdict(list)
        for problem in problems:
            if (row := self._row(problem, self._constraints)) and (row.tuned or only):
                tables[Variant.of(problem)].append(row)
        return {variant: [*rows, *self._fallbacks(rows)] for variant, rows in tables.items()}

    def _row(self, problem: Problem, constraints: Constraints) -> Row | None:
        try:
            selection = select(self.snapshot, self.device, problem, constraints, top=1)
        except NoInstance:
            return None
        assert selection.kernel is not None
        tuned = selection.source in ("measured", "imported", "stale")
        return Row(problem, selection.kernel, tuned, selection.verified, self._gain(selection, constraints), selection)

    def _gain(self, ours: Selection, constraints: Constraints) -> float:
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
