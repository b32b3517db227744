"""One device's loop: lease a job, tune it, report. The service sends only problems and timings, never code."""

import logging
import random
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from time import monotonic
from typing import Protocol

from ...client.backend import Backend
from ...dispatcher.records import Ending, Job, Lease, Worker, WorkerState
from ...dispatcher.refusals import Conflict, LeaseLost, NotFound, Refused, Unavailable
from ...dispatcher.snapshot import Snapshot
from ...dispatcher.storage import load_snapshot
from ...kernels.cache import CacheUnusable
from ...kernels.errors import TilepickError
from ...kernels.measurement import Measurement
from ...kernels.ranges import ProblemRange, Sizes, Tunable
from ...kernels.toolchain.compiler import MissingCompiler
from ...kernels.toolchain.manifest import DamagedBundle
from ..errors import DeviceBusy, NodeFault, NotInstalled, Stopped
from .reporter import REJECTIONS, Reporter
from .spool import Spool

log = logging.getLogger(__name__)

LOT_JOBS = 200  # a claim takes longer the more jobs it names


class Station(Protocol):
    """A device that tunes. `check` and `tune` raise DeviceBusy or NodeFault when the device is the trouble."""

    def check(self) -> None: ...

    def tune(
        self, problem: Tunable, snapshot: Snapshot, exhaustive: bool, stop: threading.Event
    ) -> Generator[Sequence[Measurement], None, None]:
        """Results in groups that belong together. Raises Stopped soon after `stop` is set."""

    def close(self) -> None:
        """Give up the device's memory, until the next call."""


@dataclass(frozen=True, slots=True)
class Pace:
    idle_s: float = 1  # between claims on an empty queue
    busy_s: float = 10  # between looks at a device that someone else uses
    fault_s: float = 300  # between checks of a device that is set aside
    announce_s: float = 20
    retry_s: float = 15  # the longest wait for a service that is away
    give_up_s: float = 600  # with `exit_when_empty`, a batch job must not hold its GPU for a service that is gone
    gather_s: float = 0.2  # results that come within this time share a report


class DeviceWorker:
    def __init__(
        self,
        service: Backend,
        station: Station,
        identity: Worker,
        spool: Spool,
        pace: Pace,
        prepare: Callable[[threading.Event], None] | None = None,
        *,
        whole_snapshots: bool = False,
    ) -> None:
        """`prepare` has to succeed once before the first job. It raises Stopped soon after its event is set.

        With `whole_snapshots`, the station is given every problem's results, and not only its job's.
        """
        self._whole_snapshots = whole_snapshots
        self._prepare = prepare
        self.identity = identity  # with its present state
        self._service = service
        self._station = station
        self._spool = spool
        self._pace = pace
        self._stopping = threading.Event()
        self._abandon = threading.Event()  # the job in hand
        self._next_check = 0.0
        self._faulted_on: int | None = None
        self._lots: deque[Sequence[int] | None] = deque([None])  # what to claim among; None is the whole queue

    def stop(self) -> None:
        """Make `run` hand its job back and return. Any thread or signal handler may call it."""
        self._stopping.set()
        self._abandon.set()

    def run(self, *, exit_when_empty: bool = False, only: Sequence[int] | None = None) -> None:
        """Work until stopped, on any job or on `only` these, the most urgent first.

        With `exit_when_empty`, a faulty device or a long outage is not waited out: it raises.
        """
        if only is not None:
            self._lots = deque(only[at : at + LOT_JOBS] for at in range(0, len(only), LOT_JOBS))
        if self._spool.lease and not self._spool.ending:
            self._spool.end("failed", f"{self.identity.name} was killed while it worked on the job")
        outages, away_since = 0, 0.0
        try:
            while not self._stopping.is_set():
                try:
                    if not self._step(exit_when_empty):
                        break
                    outages = 0
                except Unavailable as error:
                    self._station.close()
                    if not outages:
                        away_since = monotonic()
                        self._log(logging.WARNING, f"{error}; retrying")
                    elif exit_when_empty and monotonic() - away_since > self._pace.give_up_s:
                        raise
                    # Spread out, so that a fleet does not come back as one.
                    longest_s = min(0.25 * 2 ** min(outages, 10), self._pace.retry_s)
                    self._stopping.wait(longest_s * random.uniform(0.5, 1))
                    outages += 1
        finally:
            self._station.close()
            self._leave()

    def _step(self, exit_when_empty: bool) -> bool:
        """Do the next thing, and say whether there may be more to do."""
        self._deliver()
        if self.identity.state != "idle" and not self._recovered():
            self._service.announce(self.identity)
            if exit_when_empty and self.identity.state == "faulted":
                raise NodeFault(self.identity.detail)
            if exit_when_empty and not self._has_queue():
                return False
            self._stopping.wait(min(self._next_check - monotonic(), self._pace.announce_s))
            return True
        if self._prepare is not None:
            self._run_preparation(self._prepare)
            return True
        if lease := self._claim():
            self._work(lease)
            return True
        self._station.close()
        if exit_when_empty:
            self._log(logging.INFO, f"no job is queued for {self.identity.device} with {self.identity.toolchain}")
            return False
        self._stopping.wait(self._pace.idle_s)
        return True

    def _run_preparation(self, prepare: Callable[[threading.Event], None]) -> None:
        try:
            with suppress(Stopped):
                prepare(self._stopping)
            self._prepare = None
        except (Unavailable, Refused):
            raise
        except TilepickError as trouble:
            self._set_aside(trouble)

    def _claim(self) -> Lease | None:
        for _ in range(len(self._lots)):
            if lease := self._service.claim(self.identity, self._lots[0]):
                return lease
            self._lots.rotate(-1)
        return None

    def _has_queue(self) -> bool:
        return any(status.queued for status in self._service.queue() if status.device == self.identity.device)

    def _recovered(self) -> bool:
        if monotonic() < self._next_check or not self._fit():
            return False
        self._become("idle")
        self._log(logging.INFO, "the device is usable again")
        return True

    def _fit(self) -> bool:
        """Run a known-good kernel. That also fails for want of a compiler, or with a bundle of another release."""
        try:
            self._station.check()
        except TilepickError as trouble:
            self._set_aside(trouble)
            return False
        return True

    def _set_aside(self, trouble: TilepickError) -> None:
        self._station.close()
        state: WorkerState = "waiting" if isinstance(trouble, DeviceBusy) else "faulted"
        if state != self.identity.state:
            self._log(logging.WARNING, f"{state}: {trouble}")
        self._become(state, str(trouble))
        self._next_check = monotonic() + (self._pace.busy_s if state == "waiting" else self._pace.fault_s)

    def _work(self, lease: Lease) -> None:
        started = monotonic()
        try:
            self._spool.begin(lease)
            with closing(Reporter(self._service, self._spool, self._abandon, self._pace.gather_s)):
                timed: set[Sizes] = set()
                ending, reason = self._attempt(lease.job, timed)
                self._spool.end(ending, reason, _listed(lease.job.problem, timed) if ending == "done" else None)
        except OSError as error:
            # The spool cannot say how the job ended, and a lease that ran out would cost the job an attempt.
            self._become("faulted", str(error))
            with suppress(TilepickError):
                self._service.finish(lease, "released", str(error))
            raise
        self._abandon.clear()
        if self._stopping.is_set():
            self._abandon.set()
        text = f"{lease.job.problem} {ending} after {monotonic() - started:.1f} s" + (f": {reason}" if reason else "")
        level = logging.WARNING if ending in ("failed", "declined") else logging.INFO
        self._log(level, text, job=lease.job.id, ending=ending)

    def _attempt(self, job: Job, timed: set[Sizes]) -> tuple[Ending, str]:
        try:
            return self._tune(job, timed)
        except Stopped:
            return "released", "the daemon is stopping" if self._stopping.is_set() else "the service took it back"
        except Unavailable as error:
            return "released", str(error)
        except (DeviceBusy, CacheUnusable, DamagedBundle, NodeFault) as trouble:
            self._set_aside(trouble)
            if not isinstance(trouble, NodeFault):
                return "released", str(trouble)
            # A job that brings down a healthy device twice must use up its attempts, or it would tour the fleet.
            again, self._faulted_on = self._faulted_on == job.id, job.id
            return "failed" if again else "released", str(trouble)
        except TilepickError as error:
            # A node that can run nothing would otherwise park the whole queue within seconds.
            if not self._fit():
                return "released", str(error)
            return "declined" if isinstance(error, NotInstalled | MissingCompiler) else "failed", str(error)
        except OSError:
            raise  # such as a full disk, which is the node's fault and would fail every job
        except Exception as error:
            log.exception("%s: %s", self.identity.name, job.problem)
            self._station.close()
            return "failed", f"{type(error).__name__}: {error}"

    def _tune(self, job: Job, sizes_timed: set[Sizes]) -> tuple[Ending, str]:
        served = self._service.snapshot(job.device, "live", problem=None if self._whole_snapshots else job.problem)
        snapshot = load_snapshot(served.content) if served else Snapshot()
        timed, complaint = False, "no instance is installed for it"
        with closing(self._station.tune(job.problem, snapshot, job.exhaustive, self._abandon)) as groups:
            for group in groups:
                # A signal to the whole process group can kill a candidate, which says nothing about it.
                if self._abandon.is_set():
                    raise Stopped
                self._spool.add(group)
                if isinstance(job.problem, ProblemRange):
                    finals = {result.problem for result in group if result.stage == "final"}
                    sizes_timed.update(filter(None, map(job.problem.sizes_of, finals)))
                for result in group:
                    timed |= result.time_us is not None
                    if result.outcome != "ok":
                        complaint = f"no instance passed; {result.instance.name}: {result.outcome} {result.detail}"
        return ("done", "") if timed else ("failed", complaint)

    def _deliver(self) -> None:
        lease = self._spool.lease
        if lease is None:
            return
        try:
            self._spool.deliver(self._service)
        except (LeaseLost, NotFound):
            self._log(logging.WARNING, f"{lease.job.problem} has passed to another worker", job=lease.job.id)
        except Conflict as impossible:  # the service has taken the job back
            self._set_aside(impossible)
        except REJECTIONS as error:
            self._log(logging.ERROR, f"the results of {lease.job.problem} were refused: {error}", job=lease.job.id)
            with suppress(LeaseLost, *REJECTIONS):
                self._service.finish(lease, "failed", f"its results were refused: {error}")
        else:
            return
        self._spool.clear()

    def _leave(self) -> None:
        try:
            if self.identity.state == "faulted":  # first, since the spool may be what is at fault
                self._service.announce(self.identity)
            if self._spool.lease and not self._spool.ending:
                self._spool.end("released", "the daemon is stopping")
            self._deliver()
            if self.identity.state != "faulted":
                self._become("stopped")
            self._service.announce(self.identity)
        except (TilepickError, OSError) as error:
            if self._spool.lease:
                self._log(logging.WARNING, f"{error}; results are left undelivered in the spool")

    def _become(self, state: WorkerState, detail: str = "") -> None:
        self.identity = Worker(**{**self.identity.model_dump(), "state": state, "detail": detail})

    def _log(self, level: int, text: str, **fields: object) -> None:
        log.log(level, "%s: %s", self.identity.name, text, extra={"worker": self.identity.name, **fields})


def _listed(job: Tunable, timed: set[Sizes]) -> str | None:
    """A range's key with the sizes that were timed."""
    if not isinstance(job, ProblemRange):
        return None
    return job.with_axes([sorted(set(sizes)) for sizes in zip(*job.bounds.points(), *timed, strict=True)]).key
