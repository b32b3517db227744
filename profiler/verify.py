"""Checking candidates against an operation's reference, without moving the operands off the device."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from ..kernels.dtypes import DTYPES
from ..kernels.function_reference import FunctionReference
from ..kernels.kernel import Kernel
from ..kernels.launch import WORKSPACE, round_up
from ..kernels.measurement import Outcome
from ..kernels.problem import Problem
from ..kernels.provider import Candidate, Unsupported
from ..kernels.runtimes.base import Runtime
from ..kernels.support import LINE_BYTES, REPORT, checking_programs, painted_checksum
from .errors import NodeFault, NotEnoughMemory
from .expectations import ROUNDINGS
from .memory import Memory
from .providers.own import KernelCandidate
from .recipes import Recipe, Rigour, may_be_infinite, recipes
from .trial import GUARD_BYTES, Finding, Region, Trial, trial_bytes

# NaN, then small integers, which a kernel might take for a counter or a flag.
DIRT = (0xFFFFFFFF, 1, 0x3F803F80, 0)
_MOST_EXCUSED = 0.4
_RERUNS = 3


@dataclass(frozen=True, slots=True)
class Verdict:
    outcome: Outcome
    error: float | None = None  # the worst element's, as a share of its tolerance
    detail: str = ""
    reproduced: bool = False


class Workspace:
    """Scratch memory between guard bands, dirtied before each checked run."""

    def __init__(self, runtime: Runtime, guard_bytes: int) -> None:
        self._memory = Memory(runtime)
        self._guard_bytes = guard_bytes
        self._capacity_bytes = -1
        self._size_bytes = self._word = self._base = self._reports = 0

    def reserve(self, size_bytes: int) -> int:
        """The address, which changes when the size grows."""
        self._size_bytes = round_up(size_bytes, LINE_BYTES)
        # With no guard bands a sanitizer is watching, which needs the allocation to end where the workspace does.
        if self._size_bytes > self._capacity_bytes or not self._guard_bytes:
            self.close()
            self._base = self._memory.allocate(max(self._size_bytes + 2 * self._guard_bytes, LINE_BYTES))
            self._reports = self._memory.allocate(2 * REPORT.size)
            self._capacity_bytes = self._size_bytes
        return self._base + self._guard_bytes

    def dirty(self, turn: int) -> None:
        self._word = DIRT[turn % len(DIRT)]
        self._memory.paint(self._base, self._size_bytes + 2 * self._guard_bytes, self._word)

    def overrun(self) -> bool:
        memory, guard_bytes = self._memory, self._guard_bytes
        memory.paint(self._reports, 2 * REPORT.size, 0)
        for slot, start in enumerate((self._base, self._base + guard_bytes + self._size_bytes)):
            memory.bind(memory.support.checksum(guard_bytes), data=start, report=self._reports + slot * REPORT.size)()
        return any(
            r.checksum != painted_checksum(self._word, guard_bytes) for r in memory.read_reports(self._reports, 2)
        )

    def close(self) -> None:
        self._capacity_bytes = -1
        self._memory.close()


class Verifier:
    """Holds a problem's trials, so that the reference runs once however many candidates there are."""

    def __init__(
        self,
        runtime: Runtime,
        problem: Problem,
        reference: Kernel | FunctionReference,
        guard_bytes: int = GUARD_BYTES,
        rigour: Rigour = Rigour.EXACT,
    ) -> None:
        self.runtime = runtime
        self.problem = problem
        self.regions = [Region.around(tensor, problem.alignment_bytes, guard_bytes) for tensor in problem.tensors()]
        self.memory = Memory(runtime)
        self.workspace = Workspace(runtime, guard_bytes)
        self._reference = reference
        self._trials: dict[Recipe, Trial] = {}
        self._by_rigour: dict[Rigour, list[Trial]] = {}
        try:
            self.trials = self.prepare(rigour)
        except BaseException:
            self.close()
            raise

    def prepare(self, rigour: Rigour) -> list[Trial]:
        """The trials of that rigour. Those that are new are built."""
        if rigour not in self._by_rigour:
            trials = self._build(recipes(self.problem, rigour))
            if rigour >= Rigour.EXTREME:
                # The last random one has the least even index tensors.
                trials += self._with_infinities([trial for trial in trials if not trial.recipe.exact][-1])
            self._by_rigour[rigour] = trials
        return self._by_rigour[rigour]

    def verify(
        self, candidate: Candidate, *, confirm: bool = True, skip: int = 0, rigour: Rigour | None = None
    ) -> Verdict:
        """With `confirm`, a wrong result is tried again on fresh operands, to tell a bug from an accident."""
        trials, worst = self.trials if rigour is None else self.prepare(rigour), 0.0
        for turn, trial in enumerate((trials[:1] if candidate.composite else trials)[skip:]):
            try:
                finding = self._run(candidate, trial, turn)
            except Unsupported as error:
                return Verdict("unsupported", detail=str(error))
            if finding.fault:
                return self._condemn(candidate, trial, turn, finding, confirm)
            worst = worst if trial.recipe.exact else max(worst, finding.error)
        return Verdict("ok", worst)

    def recheck(self, candidate: Candidate) -> Verdict:
        """Check the first trial after timed runs, where a race shows that a lone launch does not."""
        finding = self.trials[0].inspect()
        if finding.damaged or (finding.fault and candidate.in_place):
            self._rebuild(self.trials[0])
            return Verdict("wrong", finding.error, f"after timed runs: {finding.fault}")
        return Verdict("ok", finding.error if candidate.in_place else None)

    def reset(self) -> None:
        """Put the first trial's results back as they were, after runs whose results nobody can be held to."""
        if self.trials[0].inspect().damaged:
            self._rebuild(self.trials[0])

    def close(self) -> None:
        self.workspace.close()
        self.memory.close()

    def _build(self, wanted: Sequence[Recipe], finite: Trial | None = None) -> list[Trial]:
        new = [recipe for recipe in wanted if recipe not in self._trials]
        scratch_bytes = self._reference.workspace(self.problem) if isinstance(self._reference, Kernel) else 0
        needed_bytes = len(new) * trial_bytes(self.regions) + (scratch_bytes if new else 0)
        if needed_bytes > (free_bytes := self.runtime.free_bytes()):
            raise NotEnoughMemory(
                f"verifying {self.problem} takes {needed_bytes / 2**30:.1f} GiB, "
                f"and {self.runtime.device.name} has {free_bytes / 2**30:.1f} GiB free"
            )
        for recipe in new:
            self._trials[recipe] = Trial(self.memory, self.problem, self._reference, self.regions, recipe, finite)
        return [self._trials[recipe] for recipe in wanted]

    def _with_infinities(self, finite: Trial) -> list[Trial]:
        """One trial for all the inputs, unless together they have a part in so many results that little is checked."""
        names = tuple(region.tensor.name for region in self.regions if may_be_infinite(region.tensor))
        trials = self._build([replace(finite.recipe, infinite=names)] if names else [], finite)
        if len(names) > 1 and trials[0].excused > _MOST_EXCUSED:
            trials = self._build([replace(finite.recipe, infinite=(name,)) for name in names], finite)
        return [trial for trial in trials if trial.excused < 1]

    def _slack(self, candidate: Candidate) -> float:
        """A composite rounds each intermediate to its operands' type."""
        dtypes = [DTYPES[region.tensor.dtype] for region in self.regions]
        rounding = max((dtype.rounding for dtype in dtypes if dtype.bits == 16), default=2.0**-20)
        return ROUNDINGS * rounding if candidate.composite else 0.0

    def _run(self, candidate: Candidate, trial: Trial, turn: int) -> Finding:
        workspace_bytes = candidate.workspace(self.problem)
        addresses = trial.addresses | {WORKSPACE: self.workspace.reserve(workspace_bytes)}
        if workspace_bytes:
            self.workspace.dirty(turn)
        candidate.run(self.runtime, self.problem, addresses)
        finding = trial.inspect(self._slack(candidate))
        if workspace_bytes and self.workspace.overrun():
            return Finding(finding.error, "wrote outside its workspace", finding.damaged)
        return finding

    def _condemn(self, candidate: Candidate, trial: Trial, turn: int, finding: Finding, confirm: bool) -> Verdict:
        reproduced = False
        if confirm or finding.damaged:
            self._rebuild(trial)
        if confirm and not candidate.composite:
            reruns = (self._run(candidate, trial, turn) for _ in range(_RERUNS))
            if again := next((rerun for rerun in reruns if rerun.fault), None):
                reproduced = True
                if again.damaged:
                    self._rebuild(trial)
        return Verdict("wrong", finding.error, finding.fault, reproduced)

    def _rebuild(self, trial: Trial) -> None:
        if not trial.rebuild():
            raise NodeFault(
                f"{self.runtime.device.name} gave two different results for the reference of {self.problem}"
            )


def check(
    runtime: Runtime,
    problem: Problem,
    kernels: Iterable[Kernel],
    *,
    guard_bytes: int = GUARD_BYTES,
    rigour: Rigour = Rigour.EXTREME,
) -> dict[str, Verdict]:
    """Compile and verify in this process, for tests. Verdicts are by name, of the kernels that support the problem.

    Under compute-sanitizer give `guard_bytes=0`, so that it sees every access outside a tensor.
    """
    supported = [kernel for kernel in kernels if kernel.supports(problem)]
    programs = [*checking_programs(problem, runtime.target), *(kernel.program for kernel in supported)]
    for _, code in runtime.cache.build(programs):
        if isinstance(code, Exception):
            raise code
    verifier = Verifier(runtime, problem, problem.reference(runtime.target), guard_bytes, rigour)
    try:
        return {kernel.name: verifier.verify(KernelCandidate(kernel), confirm=False) for kernel in supported}
    finally:
        verifier.close()
