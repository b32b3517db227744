"""What the child process does with its device."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import import_module
from math import sqrt

from ..dispatcher.ranking import CONFIDENCE, LEAST_GAIN
from ..dispatcher.results import noise_of
from ..kernels.launch import WORKSPACE
from ..kernels.problem import Problem
from ..kernels.provider import Candidate
from ..kernels.runtimes.base import Runtime
from ..kernels.support import REPORT, painted_checksum
from .errors import NodeFault
from .memory import Memory
from .recipes import Rigour
from .timing import Graph, Stopwatch, launches_per_sample, restorer, rotate
from .trial import GUARD_BYTES
from .verify import Verdict, Verifier

SCREEN_ROUNDS = 3
FINAL_ROUNDS = (7, 21)  # the fewest and the most
_FINAL_BUDGET_US = 30_000
_SETTLED = LEAST_GAIN / CONFIDENCE / sqrt(2)  # with less noise than this, the ranking's margin is already its least


@dataclass(frozen=True, slots=True)
class Timing:
    verdict: Verdict
    samples_us: tuple[float, ...] = ()


class Workbench:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._verifiers: dict[str, Verifier] = {}
        self._rotations: dict[str, list[dict[str, int]]] = {}

    @cached_property
    def stopwatch(self) -> Stopwatch:
        return Stopwatch(self.runtime)

    def import_torch(self) -> None:
        """Ahead of its first candidate, whose failure it is if this fails."""
        with suppress(Exception):
            import_module("torch")

    def prepare(self, problem: Problem, rigour: Rigour = Rigour.EXACT) -> None:
        """Fill the operands and run the reference, which is no candidate's work."""
        if problem.key in self._verifiers:
            self._verifiers[problem.key].prepare(rigour)
        else:
            reference = problem.reference(self.runtime.target)
            self._verifiers[problem.key] = Verifier(self.runtime, problem, reference, GUARD_BYTES, rigour)

    def release(self, keys: Collection[str]) -> None:
        for key in keys:
            self._verifiers.pop(key).close()
            self._rotations.pop(key, None)

    def operands(self, key: str) -> tuple[Problem, dict[str, int]]:
        """The problem, and the addresses of the tensors that it is timed on."""
        return self._verifiers[key].problem, self._verifiers[key].trials[0].addresses

    def reset(self, key: str) -> None:
        """Forget the results of runs that were not checked."""
        self._verifiers[key].reset()

    def verify(self, key: str, candidate: Candidate, confirm: bool, rigour: Rigour = Rigour.EXACT) -> Verdict:
        return self._verifiers[key].verify(candidate, confirm=confirm, rigour=rigour)

    def screen(self, key: str, candidate: Candidate, confirm: bool, cutoff_us: float | None) -> Timing:
        """Verify, then time briefly. A first sample over the cutoff is the only one."""
        # The first trial is the one that is timed, so its check can wait for those runs and needs none of its own.
        deferred = candidate.in_place and not candidate.composite
        verdict = self._verifiers[key].verify(candidate, confirm=confirm, skip=int(deferred), rigour=Rigour.EXACT)
        if verdict.outcome != "ok":
            return Timing(verdict)
        graphs, launches = self.record(key, [candidate])
        try:
            (samples_us,) = self.stopwatch.sample(graphs, launches, 1 if cutoff_us else SCREEN_ROUNDS)
            if cutoff_us and samples_us[0] <= cutoff_us:
                samples_us += self.stopwatch.sample(graphs, launches, SCREEN_ROUNDS - 1)[0]
        finally:  # also on a busy GPU, or the next candidate would inherit these results
            after = self._verifiers[key].recheck(candidate)
        if after.outcome == "ok":
            return Timing(after if deferred else verdict, tuple(samples_us))
        alone = self.verify(key, candidate, confirm)  # which may reproduce it
        return Timing(after if alone.outcome == "ok" else alone)

    def final(self, key: str, candidates: Sequence[Candidate]) -> list[Timing]:
        """Time verified candidates against each other, interleaved, and check each once more."""
        graphs, launches = self.record(key, candidates)
        fewest, most = FINAL_ROUNDS
        samples_us = self.stopwatch.sample(graphs, launches, fewest)
        round_us = launches * sum(map(sum, samples_us)) / fewest
        if (
            self.runtime.target.platform != "host"
            and max(map(noise_of, samples_us)) > _SETTLED
            and (more := min(int(_FINAL_BUDGET_US / round_us), most) - fewest) > 0
        ):
            for samples, extra in zip(samples_us, self.stopwatch.sample(graphs, launches, more), strict=True):
                samples += extra
        verifier = self._verifiers[key]
        verifier.reset()
        timings = []
        for candidate, graph, samples in zip(candidates, graphs, samples_us, strict=True):
            graph.replay()
            verdict = verifier.recheck(candidate)
            timings.append(Timing(verdict, tuple(samples) if verdict.outcome == "ok" else ()))
        return timings

    def check_health(self) -> None:
        """Run known-good kernels. Raises DeviceError or NodeFault if they fail too."""
        size_bytes, word = 1 << 20, 0x9E3779B9
        with Memory(self.runtime) as memory:
            data, report = memory.allocate(size_bytes), memory.allocate(REPORT.size)
            memory.paint(data, size_bytes, word)
            memory.paint(report, REPORT.size, 0)
            memory.bind(memory.support.checksum(size_bytes), data=data, report=report)()
            if memory.read_reports(report, 1)[0].checksum != painted_checksum(word, size_bytes):
                raise NodeFault(f"{self.runtime.device.name} miscalculates a known checksum")

    def check_calm(self, max_age_s: float = 0) -> None:
        self.stopwatch.check_calm(max_age_s)

    def record(self, key: str, candidates: Sequence[Candidate]) -> tuple[list[Graph], int]:
        """A graph for each candidate to give the stopwatch, and how many launches each holds."""
        verifier = self._verifiers[key]
        problem = verifier.problem
        if key not in self._rotations:
            launches = launches_per_sample(problem, self.runtime.target)
            self._rotations[key] = rotate(verifier.memory, verifier.trials[0], launches)
        scratch = {WORKSPACE: verifier.workspace.reserve(max(each.workspace(problem) for each in candidates))}
        restore = restorer(self.runtime, verifier.trials[0], self._rotations[key])
        graphs = []
        for candidate in candidates:
            works = [candidate.bind(self.runtime, problem, operands | scratch) for operands in self._rotations[key]]
            if candidate.startup_s:
                works[0]()  # what a library sets up at its first call in a process cannot be captured
            graphs.append(self.stopwatch.record(works, partial(candidate.capture, self.runtime), restore))
        return graphs, len(self._rotations[key])
