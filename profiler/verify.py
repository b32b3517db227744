"""Checking candidates against an operation's reference, without moving the operands off the device."""

from collections.abc import Iterable
from dataclasses import dataclass

from ..kernels.kernel import Kernel
from ..kernels.launch import WORKSPACE, round_up
from ..kernels.measurement import Outcome
from ..kernels.problem import Problem
from ..kernels.provider import Candidate, Unsupported
from ..kernels.runtimes.base import Runtime
from ..kernels.support import LINE_BYTES, REPORT, painted_checksum, support
from .errors import NodeFault, NotEnoughMemory
from .memory import Memory
from .providers.own import KernelCandidate
from .trial import GUARD_BYTES, Finding, Region, Trial, recipes, trial_bytes

# NaN, then small integers, which a kernel might take for a counter or a flag.
DIRT = (0xFFFFFFFF, 1, 0x3F803F80, 0)
# A composite rounds each intermediate to the output's type. This many such roundings of the largest value may add up.
_ROUNDINGS = 4
_ROUNDING = {"bf16": 2.0**-8, "fp16": 2.0**-11}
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

    def __init__(self, runtime: Runtime, problem: Problem, reference: Kernel, guard_bytes: int = GUARD_BYTES) -> None:
        self.runtime = runtime
        self.problem = problem
        self.regions = [Region.around(tensor, problem.alignment_bytes, guard_bytes) for tensor in problem.tensors()]
        wanted = recipes(problem)
        needed_bytes = len(wanted) * (trial_bytes(self.regions) + reference.workspace(problem))
        if needed_bytes > (free_bytes := runtime.free_bytes()):
            raise NotEnoughMemory(
                f"verifying {problem} takes {needed_bytes / 2**30:.1f} GiB, "
                f"and {runtime.device.name} has {free_bytes / 2**30:.1f} GiB free"
            )
        self.memory = Memory(runtime)
        self.workspace = Workspace(runtime, guard_bytes)
        try:
            self.trials = [Trial(self.memory, problem, reference, self.regions, recipe) for recipe in wanted]
        except BaseException:
            self.close()
            raise

    def verify(self, candidate: Candidate, *, confirm: bool = True, skip: int = 0) -> Verdict:
        """With `confirm`, a wrong result is tried again on fresh operands, to tell a bug from an accident."""
        worst = 0.0
        for turn, trial in list(enumerate(self.trials[:1] if candidate.composite else self.trials))[skip:]:
            try:
                finding = self._run(candidate, trial, turn - skip)
            except Unsupported as error:
                return Verdict("unsupported", detail=str(error))
            if finding.fault:
                return self._condemn(candidate, turn, finding, confirm)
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
        """Poison the first trial's outputs, after runs whose results nobody can be held to."""
        if self.trials[0].inspect().damaged:
            self._rebuild(self.trials[0])

    def close(self) -> None:
        self.workspace.close()
        self.memory.close()

    def _slack(self, candidate: Candidate) -> float:
        dtypes = [region.tensor.dtype for region in self.regions]
        return _ROUNDINGS * max(_ROUNDING.get(dtype, 2.0**-20) for dtype in dtypes) if candidate.composite else 0.0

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

    def _condemn(self, candidate: Candidate, turn: int, finding: Finding, confirm: bool) -> Verdict:
        trial, reproduced = self.trials[turn], False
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
    runtime: Runtime, problem: Problem, kernels: Iterable[Kernel], *, guard_bytes: int = GUARD_BYTES
) -> dict[str, Verdict]:
    """Compile and verify in this process, for tests. Verdicts are by name, of the kernels that support the problem.

    Under compute-sanitizer give `guard_bytes=0`, so that it sees every access outside a tensor.
    """
    supported = [kernel for kernel in kernels if kernel.supports(problem)]
    reference = problem.reference(runtime.target)
    for _, code in runtime.cache.build(kernel.program for kernel in (support(runtime.target), reference, *supported)):
        if isinstance(code, Exception):
            raise code
    verifier = Verifier(runtime, problem, reference, guard_bytes)
    try:
        return {kernel.name: verifier.verify(KernelCandidate(kernel), confirm=False) for kernel in supported}
    finally:
        verifier.close()
