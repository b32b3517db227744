"""Tuning one problem or range on one device: what the daemon, `tilepick tune` and `tilepick bench` call."""

import socket
import threading
from collections.abc import Collection, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from itertools import dropwhile, islice, product, takewhile
from queue import Empty, SimpleQueue
from typing import Self

from ..dispatcher.results import joint_toolchain
from ..dispatcher.snapshot import Snapshot
from ..kernels.bundle import spread
from ..kernels.cache import CacheUnusable, CodeCache
from ..kernels.measurement import Measurement
from ..kernels.problem import Problem
from ..kernels.ranges import ProblemRange, Tunable, largest, sampled
from ..kernels.runtimes import LocalDevice
from ..kernels.support import checking_programs, find_reference
from ..kernels.toolchain.program import Program
from ..kernels.torch_candidate import TorchCandidate
from . import rechecks
from .errors import NotInstalled, Stopped
from .live_runner import LiveRunner, Offer, Report, offer_of
from .lookahead import Lookahead
from .narrowing import Narrower
from .probing import supports
from .providers import Candidate, Provider, Site, installed_providers
from .range_search import search_range
from .search import SearchResult, search
from .supervisor import DEADLINE_S, PATIENCE_S, Supervisor
from .surrogate import Prior
from .workbench import Workbench

LIKELY = 20  # of each size's candidates, which are compiled before the next so many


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
        node: str | None = None,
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
        self.node = node or socket.gethostname()
        self._cache_failed = False
        # Whether an instance passed its probes, by specialisation and id.
        self.probed: dict[tuple[str, str], bool] = {}

    def check(self) -> None:
        """Raises NodeFault, DeviceBusy or CacheUnusable unless the device is fit for tuning."""
        if self._cache_failed:  # only then, since a cache that is read-only may have all that is needed
            self.cache.check_room()
            self._cache_failed = False
        self.supervisor.stop = threading.Event()
        self.supervisor.trusted(Workbench.check_health)
        self.supervisor.trusted(Workbench.check_calm)

    def tune(
        self,
        problem: Tunable,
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
                self._cache_failed |= isinstance(error, CacheUnusable)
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

    def _tune(self, wanted: Tunable, snapshot: Snapshot, exhaustive: bool, site: Site, report: Report) -> None:
        self.supervisor.stop = site.stop
        with Lookahead(self.cache, self.local.device.target) as lookahead:
            narrower = Narrower(self.supervisor, snapshot, exhaustive)
            job = _Job(self, snapshot, exhaustive, site, report, lookahead, narrower)
            tools = [provider for provider in self.providers if provider.measures(largest(wanted), site)]
            try:
                job.run(wanted)
            except NotInstalled:
                if not tools:
                    raise
        for provider, problem in product(tools, sampled({wanted: 1})):
            self.supervisor.close()
            for result in provider.measure(problem, site):
                toolchain = joint_toolchain(self.toolchain, provider.version_of(result))
                report([replace(result, toolchain=toolchain, node=self.node, date=datetime.now(UTC))])
        if site.stop.is_set():
            raise Stopped


@dataclass
class _Job:
    """The searches of one problem, or of the sizes of one range."""

    tuner: Tuner
    snapshot: Snapshot
    exhaustive: bool
    site: Site
    report: Report
    lookahead: Lookahead
    narrower: Narrower
    _priors: dict[tuple[str, ...], Prior] = field(default_factory=dict)  # by the candidates' ids
    _barred: set[str] | None = None

    def run(self, wanted: Tunable) -> None:
        tuner, problem = self.tuner, largest(wanted)
        tuner.supervisor.start()
        offers = self._offers(problem)
        every = [candidate for offer in offers for candidate in offer.candidates]
        self._warm_up(wanted, offers, with_torch=any(isinstance(candidate, TorchCandidate) for candidate in every))
        if isinstance(wanted, ProblemRange):
            search_range(wanted, self._search_size, partial(self._expect, offers))
        else:
            self._search(problem, offers)
        runner = LiveRunner(tuner, problem, offers, self.snapshot, self.report)
        if tuner.probe_all:
            runner.probe_compiled(each for each in every if each.instance.id not in (self._barred or ()))
        runner.prober.keep()

    def _warm_up(self, wanted: Tunable, offers: Sequence[Offer], *, with_torch: bool) -> None:
        """The child takes seconds to import PyTorch. Meanwhile the likely candidates are compiled, or hashed."""
        tuner = self.tuner
        with ThreadPoolExecutor(1) as pool:
            importing = pool.submit(tuner.supervisor.trusted, Workbench.import_torch) if with_torch else None
            self.lookahead.compile(checking_programs(largest(wanted), tuner.local.device.target))
            rankings = [self._likely(offers, each) for each in sampled({wanted: 1})]
            programs: list[Program] = []
            for count, ranking in product((LIKELY, LIKELY, None), rankings):
                programs += (more := [each.program for each in islice(ranking, count) if each.program])
                self.lookahead.compile(more)
            if importing is not None:
                for program in takewhile(lambda _: not importing.done(), programs):
                    if code := tuner.cache.find(program):
                        _ = code.key  # which each of its results needs
                importing.result()

    def _offers(self, problem: Problem) -> list[Offer]:
        tuner = self.tuner
        troubles: list[str] = []
        offers = [offer_of(provider, problem, self.site, troubles) for provider in tuner.providers]
        target = tuner.local.device.target
        if not any(offer.suited for offer in offers) or find_reference(problem, target) is None:
            where = "" if tuner.cache.can_compile(target) else ", which has only its bundles"
            raise NotInstalled(
                "; ".join([f"no instance can run {problem} on {tuner.local.device.name}{where}", *troubles])
            )
        return offers

    def _prior(self, problem: Problem, offers: Sequence[Offer]) -> Prior:
        instances = {each.instance.id: each.instance for offer in offers for each in offer.candidates}
        if (ids := tuple(instances)) not in self._priors:
            device = self.tuner.local.device
            self._priors[ids] = Prior(self.snapshot, device, problem.specialisation, list(instances.values()))
        return self._priors[ids]

    def _ranked(self, offers: Sequence[Offer], problem: Problem) -> tuple[list[Candidate], dict[str, float]]:
        """Those with code of their own, the fastest first, and the expected times by id."""
        times_us = self._prior(problem, offers).times_us(problem)
        compiled = [each for offer in offers for each in spread(offer.candidates, self.tuner.limit) if each.program]
        return sorted(compiled, key=lambda each: times_us[each.instance.id]), times_us

    def _likely(self, offers: Sequence[Offer], problem: Problem) -> Iterator[Candidate]:
        return (each for each in self._ranked(offers, problem)[0] if supports(each, problem))

    def _expect(self, offers: Sequence[Offer], problem: Problem) -> dict[str, float]:
        """Asking each whether it can run the problem would take longer than ranking them all."""
        ranked, times_us = self._ranked(offers, problem)
        able = dropwhile(lambda each: not supports(each, problem), ranked)
        return {each.instance.id: times_us[each.instance.id] for each in islice(able, 2 * LIKELY)}

    def _search_size(self, problem: Problem, first: Collection[str], brief: bool) -> SearchResult:
        """A size that nothing can run leaves a hole in its range."""
        try:
            return self._search(problem, self._offers(problem), first, brief)
        except NotInstalled:
            return SearchResult(None, {}, 0)

    def _search(
        self, problem: Problem, offers: Sequence[Offer], first: Collection[str] = (), brief: bool = False
    ) -> SearchResult:
        tuner, snapshot, device = self.tuner, self.snapshot, self.tuner.local.device
        runner = LiveRunner(tuner, problem, offers, snapshot, self.report)
        if self._barred is None:
            self._barred = runner.recheck(self.site)
        offers, shortlist, baselines = self.narrower.narrow(runner, problem, offers)
        suited = [candidate.instance for offer in offers for candidate in spread(offer.suited, tuner.limit)]
        if not (instances := [instance for instance in suited if instance.id not in self._barred]):
            raise NotInstalled(f"every instance here that can run {problem} is barred or revoked; see tilepick bars")
        found = search(
            problem,
            device,
            instances,
            runner,
            snapshot,
            self.exhaustive,
            toolchain=tuner.toolchain,
            barred=self._barred,
            first={*first, *shortlist, *rechecks.lone_failures(snapshot, device.name, problem, tuner.node)},
            baselines=baselines,
            brief=brief,
            prior=self._prior(problem, offers),
        )
        self._barred |= runner.condemned
        return found
