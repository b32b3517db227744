"""For which numbers of tokens one of our kernels has beaten the very kernel that vLLM would run."""

from bisect import bisect_right
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from ...dispatcher.ranking import findings
from ...dispatcher.selection import Selection, is_vendor
from ...kernels import vllm_engine
from ...kernels.kernel import Kernel
from ...kernels.problem import Problem, find_operation
from ...kernels.provider import Candidate
from ...kernels.ranges import ProblemRange, Tunable, largest, make_tunable, parse_tunable
from ..torch.choices import PYTORCH_WON, UNCOMPARED, UNTUNED, Chooser
from ..torch.launching import MAX_REMEMBERED, Launcher

NOT_BESIDE_VLLM = "not timed beside this installation of vLLM"
LOST = "no kernel of ours was faster"
NOT_AS_TIMED = "their operands have other types or strides than those that were timed"


class Shape(NamedTuple):
    """A problem but for its number of tokens."""

    op: str
    fields: tuple[tuple[str, Any], ...]  # some may follow the tokens, as in a range
    by: str = ""  # the field that has them, if not the operation's first that may range

    @classmethod
    def of(cls, op: str, **fields: Any) -> "Shape":
        return cls(op, tuple(fields.items()))

    @property
    def axis(self) -> str:
        return self.by or find_operation(self.op).ranging[0]

    def at(self, tokens: int) -> Problem:
        size = f"{tokens}..{tokens}" if self.by else tokens  # only a range has fields that follow another
        return largest(make_tunable(self.op, {**dict(self.fields), self.axis: size}))

    def up_to(self, tokens: int) -> Tunable:
        return make_tunable(self.op, {**dict(self.fields), self.axis: f"1..{tokens}"})


class Verdict(NamedTuple):
    """Ours runs if there is a `winner`. Otherwise vLLM's does, for a `reason`."""

    selection: Selection | None = None
    winner: Kernel | Candidate | None = None
    reason: str = ""


class Span(NamedTuple):
    first: int
    last: int
    reason: str  # empty where ours runs
    gain: float = 1.0  # over the fastest baseline, which vLLM's own is no faster than
    workspace_bytes: int = 0


class Coverage:
    """Of the problems that one call makes, from one token up. Ours runs only where all of them have won."""

    def __init__(self, shapes: Sequence[Shape], spans: Sequence[Span]) -> None:
        self.shapes = shapes
        self.spans = spans
        self.most = spans[-1].last
        self.won = [span for span in spans if not span.reason]
        self._firsts = [span.first for span in spans]

    def __contains__(self, tokens: int) -> bool:
        return 0 < tokens <= self.most and not self.spans[bisect_right(self._firsts, tokens) - 1].reason

    def covers(self, first: int, last: int) -> bool:
        return not self.gap(first, last)

    def gap(self, first: int, last: int) -> str:
        """Why ours does not run at all of these sizes. Empty if it does."""
        if last > self.most:
            return f"at {self.most + 1}: {UNTUNED}"
        lost = (span for span in self.spans if span.reason and span.first <= last and first <= span.last)
        return next((f"at {max(span.first, first)}: {span.reason}" for span in lost), "")


class Verdicts:
    def __init__(self, chooser: Chooser, report_miss: Callable[[Problem], None]) -> None:
        self.chooser = chooser
        self._report_miss = report_miss
        self.of = lru_cache(maxsize=1 << 16)(self._judge)
        self._launchers: dict[Hashable, Launcher | None] = {}

    def launcher(self, signature: Hashable, make: Callable[[], Launcher | None]) -> Launcher | None:
        """For a call that is not the very problem that was timed. All the layers of a step share one."""
        if signature not in self._launchers:
            if len(self._launchers) >= MAX_REMEMBERED:
                del self._launchers[next(iter(self._launchers))]
            self._launchers[signature] = make()
        return self._launchers[signature]

    def wins(self, problem: Problem) -> bool:
        return self.of(problem).winner is not None

    def also_beats(self, winner: Kernel, problem: Problem) -> bool:
        """Whether another problem's winner is faster than every baseline on this one too."""
        ranking = self.chooser.ranking(problem)
        ours_us = [each.time_us for each in ranking if each.instance.id == winner.instance.id]
        return self.wins(problem) and any(
            us < min(e.time_us for e in ranking if is_vendor(e.instance)) for us in ours_us
        )

    def survey(self, shapes: Sequence[Shape], most: int, usual: Sequence[int] = ()) -> Coverage:
        """Outside a tuned range only the powers of two are looked up, and the `usual` sizes."""
        stops = sorted({*usual, *(1 << power for power in range(most.bit_length())), most, most + 1})
        spans: list[Span] = []
        while (first := spans[-1].last + 1 if spans else 1) <= most:
            verdicts = [self.of(shape.at(first)) for shape in shapes]
            next_stop = stops[bisect_right(stops, first)]
            last = min(most, *(_reach(*each, first, next_stop) for each in zip(shapes, verdicts, strict=True)))
            for shape, verdict in zip(shapes, verdicts, strict=True):
                if verdict.reason in (UNTUNED, NOT_BESIDE_VLLM) and (first & (first - 1) == 0 or first == most):
                    self._report_miss(shape.at(first))
            spans.append(_span(shapes, verdicts, first, last))
        return Coverage(shapes, spans)

    def _judge(self, problem: Problem) -> Verdict:
        dispatcher = self.chooser.dispatcher
        # The predictor would answer for anything else, slowly, and with nothing that may be launched.
        if not (dispatcher.snapshot.records(dispatcher.device.name, problem.key) or self.chooser.is_in_range(problem)):
            return Verdict(reason=UNTUNED)
        selection = self.chooser.select(problem)
        choice = self.chooser.choose(selection)
        if selection is None or choice.reason == UNTUNED:
            return Verdict(reason=UNTUNED)
        if choice.reason == UNCOMPARED or not all(map(self._met_vllm, _timed(selection))):
            return Verdict(selection, reason=NOT_BESIDE_VLLM)
        return Verdict(selection, choice.winner, LOST if choice.reason == PYTORCH_WON else choice.reason)

    def _met_vllm(self, problem: Problem) -> bool:
        dispatcher = self.chooser.dispatcher
        rankings = findings(dispatcher.snapshot, dispatcher.device, problem, dispatcher.constraints.toolchain).rankings
        ranking = next((each for each in rankings if each.basis == "measured" and each.finished), None)
        return ranking is not None and any(
            vllm_engine.is_baseline(entry.instance)
            and vllm_engine.installation() in entry.origin.library_version.split()
            and not ranking.change(entry)
            for entry in ranking.entries
        )


def _timed(selection: Selection) -> list[Problem]:
    """The problems whose times the answer rests on."""
    if selection.source != "range":
        return [selection.problem]
    tuned, between = parse_tunable(selection.evidence["range"]), selection.evidence["between"]
    assert isinstance(tuned, ProblemRange)
    return [tuned.at(tuple(between[name][at] for name in tuned.axes)) for at in (0, 1)]


def _reach(shape: Shape, verdict: Verdict, first: int, next_stop: int) -> int:
    """The most tokens for which the verdict holds. An interval may end at a timed size, which has its own."""
    if verdict.selection is None:
        return next_stop - 1
    if verdict.selection.source != "range":
        return first
    last: int = verdict.selection.evidence["interval"][shape.axis][1]
    return max(first, last - 1)


def _span(shapes: Sequence[Shape], verdicts: Sequence[Verdict], first: int, last: int) -> Span:
    ours_us = theirs_us = 0.0
    workspace_bytes = 0
    for shape, (selection, winner, reason) in zip(shapes, verdicts, strict=True):
        if selection is None or winner is None:
            return Span(first, last, reason)
        ours_us += selection.time_us
        theirs_us += selection.time_us * selection.evidence["gain_over_vendor"]
        workspace_bytes = max(workspace_bytes, winner.workspace(shape.at(last)))
    return Span(first, last, "", theirs_us / ours_us, workspace_bytes)
