"""A compiled graph's sites: which of them are ours, which would be worth tuning, and how often each has run."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

import sympy
import torch

from ...kernels.problem import Problem
from .choices import AWAITS_TUNING, UNTUNED, Choice, local_device
from .operators import OBSERVER, overruled
from .sites import MAX_REMEMBERED, Kind, Site, Sizes, disjoint
from .state import STATE, Tally

COMPILED_BEFORE = "the graph was compiled before it had a winner; `use` compiles it again"
NEEDS_RANGE = "its sizes vary, and a fusion is kept for all of them, so it needs a tuned range"

# Where a call's inputs give a symbol: the input's position, and its axis unless it is the number itself.
Source = tuple[int, int | None]
Values = tuple[int, ...]  # of the symbols that have a source


class CompiledGraph:
    def __init__(
        self, sites: Sequence[Site], hints: Sizes, sources: Mapping[sympy.Symbol, Source], frame: CodeType | None
    ) -> None:
        self._frame = frame  # the Python code that Dynamo traced
        self._sites = sites
        self._hints = hints
        self._sources = sources
        self.taken = self.winning()
        self.runs: Counter[Values] = Counter()
        self._wanted: dict[Values, Counter[Problem]] = {}
        STATE.graphs.add(self)

    def winning(self) -> list[Site]:
        """The sites that should be ours, by the answers for the sizes that the graph was compiled with."""
        wins = {kind: self._choice(kind, self._hints).winner for kind in {site.kind for site in self._sites}}
        return disjoint(site for site in self._sites if site.written or wins[site.kind])

    def counting(self, run: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
        """Counted here and not by the operators, which a replayed graph does not call."""
        sources = list(self._sources.values())

        def counted(inputs: list[Any]) -> Any:
            self._count(tuple([inputs[at] if axis is None else inputs[at].shape[axis] for at, axis in sources]))
            outer, OBSERVER.counting = OBSERVER.counting, False
            try:
                return run(inputs)
            finally:
                OBSERVER.counting = outer

        counted._boxed_call = True  # type: ignore[attr-defined]
        return counted

    def follow(self) -> None:
        """Start counting anew under new dispatchers, and compile again if they choose other sites."""
        self.runs.clear()
        self._wanted.clear()
        if self._frame is not None and self.winning() != self.taken:
            self.recompile()

    def recompile(self) -> None:
        """At the next call."""
        if self._frame is not None:
            torch._dynamo.eval_frame.remove_from_cache(self._frame)
            # Or sizes that it has seen vary would be symbolic from the first, in other graphs than those tuned for.
            torch._dynamo.pgo.reset_code_state()
            self._frame = None

    def _count(self, values: Values) -> None:
        if not self.runs:
            STATE.graphs_run.append(self)
        if values in self.runs or len(self.runs) < MAX_REMEMBERED:
            self.runs[values] += 1
        for calls in STATE.recordings:
            calls.update(self.wanted(values))
        for dispatcher in STATE.dispatchers:
            if dispatcher.reports_misses and (chooser := STATE.chooser(self._sites[0].kind.device)):
                for problem in self.wanted(values) if chooser.dispatcher is dispatcher else ():
                    chooser.select(problem)

    def wanted(self, values: Values) -> Counter[Problem]:
        """What is worth tuning: the largest fusions that have not lost."""
        if values not in self._wanted:
            if len(self._wanted) >= MAX_REMEMBERED:
                self._wanted.clear()
            sizes = self._sizes(values)
            kinds = {site.kind for site in self._sites}
            hopeful = {kind for kind in kinds if self._may_win(kind, sizes)}
            problems = [site for site in self._sites if isinstance(site.kind.at(sizes).what, Problem)]
            # Where nothing can win, the plainest form stands for the work.
            chosen = disjoint([*(site for site in problems if site.kind in hopeful), *reversed(problems)])
            self._wanted[values] = Counter(site.kind.at(sizes).what for site in chosen)  # type: ignore[misc]
        return self._wanted[values]

    def _may_win(self, kind: Kind, sizes: Sizes) -> bool:
        choice, problem = self._choice(kind, sizes), kind.at(sizes).what
        if choice.reason not in AWAITS_TUNING or not isinstance(problem, Problem):
            return choice.winner is not None
        local = local_device(kind.device)
        return local is None or any(kernel.supports(problem) for kernel in problem.kernels(local.device.target))

    def tallies(self) -> Iterator[Tally]:
        for values, runs in list(self.runs.items()):
            sizes, taken = self._sizes(values), set(self.taken)
            choices = {kind: self._choice(kind, sizes) for kind in {site.kind for site in self._sites}}
            hopeful = {kind for kind in choices if self._may_win(kind, sizes)}
            rest = [*(site for site in self._sites if site.kind in hopeful), *reversed(self._sites)]
            counts = Counter((site.kind, site in taken) for site in disjoint([*self.taken, *rest]))
            for (kind, ours), count in counts.items():
                work, choice = kind.at(sizes), choices[kind]
                if choice.winner is not None and not ours:
                    choice = Choice(choice.selection, reason=COMPILED_BEFORE)
                yield Tally(work.what, kind.device, work.flops, choice, count * runs)

    def _sizes(self, values: Values) -> Sizes:
        return {**self._hints, **dict(zip(self._sources, map(sympy.Integer, values), strict=True))}

    def _choice(self, kind: Kind, sizes: Sizes) -> Choice:
        problem, _, reason = kind.at(sizes)
        if not isinstance(problem, Problem):
            return Choice(reason=reason)
        if (chooser := STATE.chooser(kind.device)) is None:
            return Choice(reason=UNTUNED)
        choice = chooser.for_graph(problem)
        if choice.winner is None or choice.selection is None:
            return choice
        # At a size with no winner our operator runs PyTorch's eager kernels, which are more than Inductor's.
        if kind.symbols and problem.fusible and not (STATE.predicted or chooser.is_in_range(problem)):
            return Choice(choice.selection, reason=NEEDS_RANGE)
        dtype = kind.arguments[0].dtype
        return Choice(choice.selection, reason=why) if (why := overruled(choice.winner, dtype, kind.device)) else choice
