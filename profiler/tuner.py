"""Tuning one problem on one device: what the daemon, `tilepick tune` and `tilepick bench` call."""

import socket
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from queue import Empty, SimpleQueue
from statistics import median
from typing import Self

from ..dispatcher.results import joint_toolchain
from ..dispatcher.snapshot import Snapshot
from ..kernels.cache import CodeCache
from ..kernels.instance import OWN_LIBRARY, Instance
from ..kernels.measurement import Measurement, Stage
from ..kernels.problem import Problem
from ..kernels.runtimes import LocalDevice
from ..kernels.support import checking_programs, find_reference
from ..kernels.toolchain.bundle import spread
from ..kernels.toolchain.compiler import CompileError
from .errors import NotInstalled, Stopped
from .probing import Prober
from .providers import Candidate, Provider, Site, installed_providers
from .search import search
from .supervisor import DEADLINE_S, PATIENCE_S, Supervisor
from .timing import PROTOCOL
from .verify import Verdict
from .workbench import Timing, Workbench

Report = Callable[[Sequence[Measurement]], None]

_DETAIL_CHARACTERS = 1000


class Tuner:
    """Keeps its child process between problems. `close` frees the device, after which it can be used again."""

    def __init__(
        self,
        local: LocalDevice,
        cache: CodeCache,
        providers: Sequence[Provider] | None = None,
        *,
        limit: int | None = None,
        probe_all: bool = True,
        deadline_s: float = DEADLINE_S,
        patience_s: float = PATIENCE_S,
    ) -> None:
        """`limit` caps each provider's candidates.

        With `probe_all`, compiled instances that the search passed over are probed too, for predictions to use.
        """
        self.local = local
        self.cache = cache
        self.providers = installed_providers() if providers is None else providers
        self.toolchain = cache.toolchain(local.device.target)
        self.supervisor = Supervisor(local, cache, deadline_s=deadline_s, patience_s=patience_s)
        self.limit = limit
        self.probe_all = probe_all
        # Whether an instance passed its probes, by specialisation and id.
        self.probed: dict[tuple[str, str], bool] = {}

    def check(self) -> None:
        """Raises NodeFault or DeviceBusy unless the device is fit for tuning."""
        self.supervisor.stop = threading.Event()
        self.supervisor.trusted(Workbench.check_health)
        self.supervisor.trusted(Workbench.check_calm)

    def tune(
        self,
        problem: Problem,
        snapshot: Snapshot | None = None,
        exhaustive: bool = False,
        stop: threading.Event | None = None,
    ) -> Generator[Sequence[Measurement], None, None]:
        """Results as they come, in groups that belong together, such as one round of finals.

        Raises NodeFault, DeviceBusy or NotEnoughMemory when the device is the trouble, and Stopped once `stop` is set.
        """
        # The search calls its runner, so it needs a thread for its results to be yielded.
        results: SimpleQueue[Sequence[Measurement] | Exception | None] = SimpleQueue()
        site = Site(self.local, self.cache)

        def run() -> None:
            try:
                self._tune(problem, snapshot or Snapshot(), exhaustive, site, results.put)
                results.put(None)
            except Exception as error:
                results.put(error)

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        try:
            while True:
                if stop is not None and stop.is_set():
                    site.stop.set()
                try:
                    result = results.get(timeout=0.1)
                except Empty:
                    continue
                if result is None:
                    return
                if isinstance(result, Exception):
                    raise result
                yield result
        except BaseException:
            site.stop.set()
            thread.join()
            self.close()
            raise

    def close(self) -> None:
        self.supervisor.close()
        self.probed.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _tune(self, problem: Problem, snapshot: Snapshot, exhaustive: bool, site: Site, report: Report) -> None:
        self.supervisor.stop = site.stop
        offered = [provider.candidates(problem, site) for provider in self.providers]
        candidates = [
            candidate
            for group in offered
            for candidate in spread([candidate for candidate in group if candidate.supports(problem)], self.limit)
        ]
        tools = [provider for provider in self.providers if provider.measures(problem, site)]
        if candidates and find_reference(problem, self.local.device.target) is not None:
            runner = LiveRunner(self, problem, candidates, snapshot, report)
            search(problem, self.local.device, [each.instance for each in candidates], runner, snapshot, exhaustive)
            if self.probe_all:
                runner.probe_compiled(candidate for group in offered for candidate in group)
            runner.prober.keep()
        elif not tools:
            where = "" if self.cache.can_compile(self.local.device.target) else ", which has only its bundles"
            raise NotInstalled(f"no instance can run {problem} on {self.local.device.name}{where}")
        for provider in tools:
            self.supervisor.close()
            for measurement in provider.measure(problem, site):
                report([_stamp(replace(measurement, toolchain=joint_toolchain(self.toolchain, measurement.toolchain)))])
        if site.stop.is_set():
            raise Stopped


class LiveRunner:
    """The search's runner on a real device. Nothing is timed before it has passed the probes and this problem."""

    def __init__(
        self, tuner: Tuner, problem: Problem, candidates: Sequence[Candidate], snapshot: Snapshot, report: Report
    ) -> None:
        self._tuner = tuner
        self._supervisor = tuner.supervisor
        self._problem = problem
        self._candidates = {candidate.instance.id: candidate for candidate in candidates}
        self._report = report
        self.prober = Prober(tuner.supervisor, problem)
        self._passed = snapshot.passed(tuner.local.device.name, tuner.toolchain)
        self._barred = snapshot.barred
        self._begun = False
        self._supervisor.start()
        self.prober.keep()

    def screen(self, instances: Sequence[Instance], cutoff_us: float | None) -> Sequence[float | None]:
        candidates = [self._candidates[instance.id] for instance in instances]
        errors = self._compile(candidates)
        if not self._begun:  # before taking memory that another user of the GPU may need
            self._supervisor.trusted(Workbench.check_calm)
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

    def _compile(self, candidates: Sequence[Candidate]) -> dict[str, str]:
        """The compiler's complaints by program id. Everything is compiled first, so that no timing runs beside it."""
        target = self._tuner.local.device.target
        programs = checking_programs(self._problem, target)
        programs += [candidate.program for candidate in candidates if candidate.program]
        errors = {}
        for program, code in self._tuner.cache.build(programs):
            if self._supervisor.stop.is_set():
                raise Stopped
            if isinstance(code, CompileError):
                errors[program.id] = str(code)
        return errors

    def _unproven(self, candidate: Candidate) -> bool:
        instance = candidate.instance
        # Only the id of an instance of ours stands for one specialisation.
        settled = instance.id in self._barred or (instance.library == OWN_LIBRARY and instance.id in self._passed)
        known = (self._problem.specialisation.key, instance.id) in self._tuner.probed
        return not (candidate.composite or settled or known)

    def _probe(self, candidate: Candidate) -> bool:
        key = (self._problem.specialisation.key, candidate.instance.id)
        if self._unproven(candidate):
            if (results := self.prober.run(candidate)) is None:
                return False
            self._tuner.probed[key] = not any(result.failed for result in results)
            if results:
                self._report(
                    [self._measurement(each.probe, candidate, "probe", Timing(each.verdict)) for each in results]
                )
        return self._tuner.probed.get(key, True)

    def _record(
        self, stage: Stage, candidates: Sequence[Candidate], timings: Sequence[Timing | None]
    ) -> list[float | None]:
        results = [
            timing and self._measurement(self._problem, candidate, stage, timing)
            for candidate, timing in zip(candidates, timings, strict=True)
        ]
        if any(results):
            self._report([result for result in results if result])
        return [result.time_us if result else None for result in results]

    def _measurement(self, problem: Problem, candidate: Candidate, stage: Stage, timing: Timing) -> Measurement:
        tuner, verdict = self._tuner, timing.verdict
        code = candidate.program and tuner.cache.find(candidate.program)
        measurement = Measurement(
            device=tuner.local.device.name,
            problem=problem,
            instance=candidate.instance,
            outcome=verdict.outcome,
            stage=stage,
            protocol=PROTOCOL,
            time_us=median(timing.samples_us) if timing.samples_us else None,
            samples_us=timing.samples_us,
            error=verdict.error,
            workspace_bytes=None if candidate.composite else candidate.workspace(problem),
            toolchain=joint_toolchain(tuner.toolchain, candidate.toolchain),
            code_hash=code.hash if code else "",
            detail=verdict.detail[:_DETAIL_CHARACTERS],
            reproduced=verdict.reproduced,
        )
        return _stamp(measurement)


def _stamp(measurement: Measurement) -> Measurement:
    return replace(measurement, node=socket.gethostname(), date=datetime.now(UTC))
