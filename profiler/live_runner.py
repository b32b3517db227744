"""The search's runner on a real device: it probes, verifies and times candidates, and reports each result."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache, partial
from statistics import median
from typing import NamedTuple, Protocol

from ..dispatcher import standing
from ..dispatcher.claims import Claim
from ..dispatcher.records import installed_release
from ..dispatcher.results import joint_toolchain
from ..dispatcher.snapshot import Snapshot
from ..kernels.cache import CodeCache
from ..kernels.device import Device
from ..kernels.epilogue import has_added_stages
from ..kernels.errors import TilepickError
from ..kernels.instance import Instance
from ..kernels.kernel import Kernel
from ..kernels.measurement import Measurement, Stage
from ..kernels.problem import Problem
from ..kernels.runtimes import LocalDevice
from ..kernels.support import checking_programs
from ..kernels.toolchain.compiler import CompileError
from . import rechecks
from .errors import NotEnoughMemory, Stopped
from .probing import Prober, draw_probes
from .providers import Candidate, Provider, Site
from .providers.own import KernelCandidate
from .recipes import Rigour
from .supervisor import Supervisor
from .timing import CANARY_PERIOD_S, PROTOCOL
from .verify import Verdict
from .workbench import Timing, Workbench

Report = Callable[[Sequence[Measurement]], None]

_DETAIL_CHARACTERS = 1000

log = logging.getLogger(__name__)


class Offer(NamedTuple):
    """What one provider has for a problem."""

    provider: Provider
    candidates: Sequence[Candidate]  # for its specialisation
    suited: Sequence[Candidate]  # those that can run it


def offer_of(provider: Provider, problem: Problem, site: Site, troubles: list[str]) -> Offer:
    """A provider or a candidate that raises costs only itself."""

    def note(who: str, error: Exception) -> None:
        troubles.append(f"{who} raised {type(error).__name__}: {error}")
        log.error("left out of %s: %s", problem, troubles[-1])

    candidates, suited = [], []
    try:
        listed = provider.candidates(problem, site)
    except TilepickError:
        raise
    except Exception as error:
        note(f"the provider {provider.library}", error)
        listed = ()
    for candidate in listed:
        try:
            suited += [candidate] if candidate.supports(problem) else []
            candidates.append(candidate)
        except Exception as error:
            note(f"`supports` of {candidate.instance.name}", error)
    return Offer(provider, candidates, suited)


class Tuning(Protocol):
    """What a runner needs of the Tuner, which outlives one problem."""

    local: LocalDevice
    cache: CodeCache
    supervisor: Supervisor
    node: str
    probed: dict[tuple[str, str], bool]

    @property
    def toolchain(self) -> str: ...


class LiveRunner:
    """Nothing is timed before it has passed the probes and this problem."""

    def __init__(
        self, tuner: Tuning, problem: Problem, offers: Sequence[Offer], snapshot: Snapshot, report: Report
    ) -> None:
        self._tuner = tuner
        self._supervisor = tuner.supervisor
        self._device = tuner.local.device
        self._problem = problem
        self._candidates = {each.instance.id: each for offer in offers for each in offer.candidates}
        self._providers = {each.instance.id: offer.provider for offer in offers for each in offer.candidates}
        self._snapshot = snapshot
        self._report = report
        self.prober = Prober(tuner.supervisor, problem)
        self._barred = set(snapshot.policy.revoked_instances)
        self._checking = cache(partial(checking_programs, target=self._device.target))
        self._begun = False
        self.condemned: set[str] = set()  # the ids that it has found wrong twice
        self._supervisor.start()
        self.prober.keep()

    def add(self, provider: Provider, candidates: Sequence[Candidate]) -> None:
        """Beside the offers, or in place of their candidates."""
        self._candidates |= {each.instance.id: each for each in candidates}
        self._providers |= {each.instance.id: provider for each in candidates}

    def refuse(self, instance: Instance, reason: str) -> None:
        self._record("screen", [self._candidates[instance.id]], [Timing(Verdict("unsupported", detail=reason))])

    def recheck(self, site: Site) -> set[str]:
        """Run again what another node, or other code, has failed. Returns the ids that stay barred."""
        snapshot, rerun = self._snapshot, {}
        for claim, witness in standing.claims_near(snapshot, self._device.name, self._problem):
            name = claim.run.instance.id
            if name in self._candidates and name not in self._barred:
                rerun[claim.run.sequence] = self._rerun(claim, witness, site)
        for claim in snapshot.claims:
            name, result = claim.run.instance.id, rerun.get(claim.run.sequence)
            if result is not None:
                self._barred |= {name} if result.reproduced else set()
            elif claim.bars and name in self._candidates:
                in_force = standing.in_force(snapshot, claim, self._tuner.toolchain, _kernel(self._candidates[name]))
                self._barred |= {name} if in_force else set()
        return self._barred

    def _rerun(self, claim: Claim, witness: Problem, site: Site) -> Measurement | None:
        name = claim.run.instance.id
        offer = offer_of(self._providers[name], witness, site, [])
        candidate = next((each for each in offer.candidates if each.instance.id == name), self._candidates[name])
        if self._compile([candidate], witness):
            return None
        suited = any(each is candidate for each in offer.suited)
        planned = self._measurement(witness, candidate, "probe", Timing(Verdict("unsupported")), launched=suited)
        if not rechecks.is_owed(self._snapshot, claim, planned):
            return None
        # The probes come too, since a lone pass would be taken for a whole round of them.
        probed = self.prober.run(candidate) if _kernel(candidate) else []
        verdict = self._repeat(claim, witness, candidate) if suited else Verdict("unsupported")
        self.prober.keep()
        if probed is None or verdict is None:
            return None
        verdicts = {witness: verdict} | {
            each.probe: each.verdict for each in probed if each.failed or each.probe != witness
        }
        results = [
            self._measurement(problem, candidate, "probe", Timing(each), launched=suited or problem != witness)
            for problem, each in verdicts.items()
        ]
        self._send(results)
        result = next((each for each in results if each.reproduced), results[0])
        # Only a pass takes a bar away. A crash where there was a wrong result does not.
        return result if result.reproduced or result.outcome in ("ok", "unsupported") else None

    def _repeat(self, claim: Claim, witness: Problem, candidate: Candidate) -> Verdict | None:
        """As hard as the run that failed: a race may show only while it is timed, an overflow only in a probe."""
        try:
            if claim.run.origin.stage != "probe":
                timing = self._supervisor.screen(witness, candidate)
                return None if timing is None else timing.verdict
            drawn = dict(draw_probes(self._problem, self._device, candidate))
            return self._supervisor.verify(witness, candidate, drawn.get(witness, max(Rigour)))
        except NotEnoughMemory:
            return None

    def screen(self, instances: Sequence[Instance], cutoff_us: float | None) -> Sequence[float | None]:
        candidates = [self._candidates[instance.id] for instance in instances]
        errors = self._compile(candidates, self._problem)
        if not self._begun:  # before taking memory that another user of the GPU may need
            self._supervisor.trusted(Workbench.check_calm, CANARY_PERIOD_S)
            self._begun = True
        times_us: list[float | None] = []
        for candidate in candidates:
            timing = None
            if candidate.program and candidate.program.id in errors:
                timing = Timing(Verdict("crashed", detail=errors[candidate.program.id]))
            elif self._probe(candidate):
                timing = self._supervisor.screen(self._problem, candidate, cutoff_us)
            times_us += self._record("screen", [candidate], [timing])
        return times_us

    def final(self, instances: Sequence[Instance]) -> Sequence[float | None]:
        candidates = [self._candidates[instance.id] for instance in instances]
        return self._record("final", candidates, self._supervisor.final(self._problem, candidates))

    def probe_compiled(self, candidates: Iterable[Candidate]) -> None:
        for candidate in candidates:
            if candidate.program and self._unproven(candidate) and self._tuner.cache.find(candidate.program):
                self._probe(candidate)

    def _compile(self, candidates: Sequence[Candidate], problem: Problem) -> dict[str, str]:
        """The compiler's complaints by program id. These are compiled before any of them is timed."""
        programs = [*self._checking(problem), *(candidate.program for candidate in candidates if candidate.program)]
        errors = {}
        for program, code in self._tuner.cache.build(programs):
            if self._supervisor.stop.is_set():
                raise Stopped
            if isinstance(code, CompileError):
                errors[program.id] = str(code)
        return errors

    def _unproven(self, candidate: Candidate) -> bool:
        name, kernel = candidate.instance.id, _kernel(candidate)
        if (
            candidate.composite
            or name in self._barred
            or (self._problem.specialisation.key, name) in self._tuner.probed
        ):
            return False
        # Only the id of an instance of ours stands for one specialisation.
        return kernel is None or not standing.passed(self._snapshot, self._device, kernel, self._tuner.toolchain)

    def _probe(self, candidate: Candidate) -> bool:
        key = (self._problem.specialisation.key, candidate.instance.id)
        if self._unproven(candidate):
            if (results := self.prober.run(candidate)) is None:
                return False
            self._tuner.probed[key] = not any(result.failed for result in results)
            if results:
                self._send([self._measurement(e.probe, candidate, "probe", Timing(e.verdict)) for e in results])
        return self._tuner.probed.get(key, True)

    def _record(
        self, stage: Stage, candidates: Sequence[Candidate], timings: Sequence[Timing | None]
    ) -> list[float | None]:
        results = [
            timing and self._measurement(self._problem, candidate, stage, timing)
            for candidate, timing in zip(candidates, timings, strict=True)
        ]
        if any(results):
            self._send([result for result in results if result])
        return [result.time_us if result else None for result in results]

    def _send(self, results: Sequence[Measurement]) -> None:
        self.condemned.update(result.instance.id for result in results if result.reproduced)
        now = datetime.now(UTC)  # one date for all, which is how a round of probes is known
        self._report([replace(result, date=now) for result in results])

    def _measurement(
        self, problem: Problem, candidate: Candidate, stage: Stage, timing: Timing, *, launched: bool = True
    ) -> Measurement:
        tuner, verdict, kernel = self._tuner, timing.verdict, _kernel(candidate)
        code = candidate.program and tuner.cache.find(candidate.program)
        version = "" if kernel else self._providers[candidate.instance.id].version_of(candidate)
        return Measurement(
            device=self._device.name,
            problem=problem,
            instance=candidate.instance,
            outcome=verdict.outcome,
            stage=stage,
            protocol=PROTOCOL,
            time_us=median(timing.samples_us) if timing.samples_us else None,
            samples_us=timing.samples_us,
            error=verdict.error,
            workspace_bytes=candidate.workspace(problem) if launched and not candidate.composite else None,
            toolchain=joint_toolchain(tuner.toolchain, version),
            code_hash=code.key if code else "",
            node=tuner.node,
            detail=verdict.detail[:_DETAIL_CHARACTERS] or candidate.cells,
            reproduced=verdict.reproduced,
            launch_hash=_launch_hash(kernel, problem, self._device) if kernel and code and launched else "",
            source_hash=kernel.source_hash if kernel else "",
        )


def _kernel(candidate: Candidate) -> Kernel | None:
    return candidate.kernel if isinstance(candidate, KernelCandidate) else None


def _launch_hash(kernel: Kernel, problem: Problem, device: Device) -> str:
    """With the release, which spares a reader on the same one working it out. No plug-in's source is in that."""
    built_in = all(type(each).__module__.startswith("tilepick.kernels.") for each in (kernel, problem))
    release = f":{installed_release()}" if built_in and not has_added_stages() else ""
    return kernel.launch_hash(problem, device) + release
