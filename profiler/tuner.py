"""Tuning one problem on one device: what the daemon, `tilepick tune` and `tilepick bench` call."""

import socket
import threading
from collections.abc import Generator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from queue import Empty, SimpleQueue
from typing import Self

from ..dispatcher.results import joint_toolchain
from ..dispatcher.snapshot import Snapshot
from ..kernels.bundle import spread
from ..kernels.cache import CacheUnusable, CodeCache
from ..kernels.measurement import Measurement
from ..kernels.problem import Problem
from ..kernels.runtimes import LocalDevice
from ..kernels.support import find_reference
from . import rechecks
from .errors import NotInstalled, Stopped
from .live_runner import LiveRunner, Report, offer_of
from .providers import Provider, Site, installed_providers
from .search import search
from .supervisor import DEADLINE_S, PATIENCE_S, Supervisor
from .workbench import Workbench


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

    def _tune(self, problem: Problem, snapshot: Snapshot, exhaustive: bool, site: Site, report: Report) -> None:
        self.supervisor.stop = site.stop
        troubles: list[str] = []
        offers = [offer_of(provider, problem, site, troubles) for provider in self.providers]
        candidates = [candidate for offer in offers for candidate in spread(offer.suited, self.limit)]
        tools = [provider for provider in self.providers if provider.measures(problem, site)]
        if candidates and find_reference(problem, self.local.device.target) is not None:
            runner = LiveRunner(self, problem, offers, snapshot, report)
            barred = runner.recheck(site)
            instances = [candidate.instance for candidate in candidates if candidate.instance.id not in barred]
            if not instances and not tools:
                raise NotInstalled(
                    f"every instance here that can run {problem} is barred or revoked; see tilepick bars"
                )
            first = rechecks.lone_failures(snapshot, self.local.device.name, problem, self.node)
            device, toolchain = self.local.device, self.toolchain
            search(
                problem,
                device,
                instances,
                runner,
                snapshot,
                exhaustive,
                toolchain=toolchain,
                barred=barred,
                first=first,
            )
            if self.probe_all:
                runner.probe_compiled(candidate for offer in offers for candidate in offer.candidates)
            runner.prober.keep()
        elif not tools:
            where = "" if self.cache.can_compile(self.local.device.target) else ", which has only its bundles"
            raise NotInstalled(
                "; ".join([f"no instance can run {problem} on {self.local.device.name}{where}", *troubles])
            )
        for provider in tools:
            self.supervisor.close()
            for result in provider.measure(problem, site):
                toolchain = joint_toolchain(self.toolchain, provider.version_of(result))
                report([replace(result, toolchain=toolchain, node=self.node, date=datetime.now(UTC))])
        if site.stop.is_set():
            raise Stopped
