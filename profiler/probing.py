"""Which probes a candidate has to pass before it is timed, or trusted with sizes that it has not run."""

from collections.abc import Sequence
from typing import NamedTuple

from ..kernels.problem import Problem
from ..kernels.provider import Candidate
from .supervisor import Supervisor
from .verify import Verdict


class Probed(NamedTuple):
    probe: Problem
    verdict: Verdict

    @property
    def failed(self) -> bool:
        return self.verdict.outcome not in ("ok", "unsupported")


class Prober:
    """Probes the candidates of one problem."""

    def __init__(self, supervisor: Supervisor, problem: Problem) -> None:
        self._supervisor = supervisor
        self._probes = problem.probes()

    def keep(self) -> None:
        """Free the operands of everything but the probes, which the next problem is likely to share."""
        self._supervisor.keep(self._probes)

    def run(self, candidate: Candidate) -> Sequence[Probed] | None:
        """The candidate's verdicts, up to the first failure. None if memory ran out, which is no verdict."""
        results = []
        for probe in filter(candidate.supports, self._probes):
            if (verdict := self._supervisor.verify(probe, candidate)) is None:
                return None
            results.append(Probed(probe, verdict))
            if results[-1].failed:
                break
        return results
