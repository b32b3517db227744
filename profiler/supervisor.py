"""Runs candidates in the child under a deadline, and decides whether a failure is theirs or the node's."""

import threading
import time
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from typing import Any, TypeVar

from ..kernels.cache import CodeCache
from ..kernels.errors import MissingDevice, TilepickError
from ..kernels.problem import Problem
from ..kernels.provider import Candidate
from ..kernels.runtimes import LocalDevice
from ..kernels.runtimes.base import DeviceError, OutOfMemory
from ..kernels.support import checking_programs
from .child import Child, Crashed, Killed, TimedOut
from .errors import DeviceBusy, NodeFault, NotEnoughMemory, Stopped
from .recipes import Rigour
from .verify import Verdict
from .workbench import FINAL_ROUNDS, Timing, Workbench

T = TypeVar("T")

DEADLINE_S = 20.0
PATIENCE_S = 3.0
_SETUP_S = 120.0


class Supervisor:
    """A result of None means that the candidate's own memory did not fit, which is no verdict on it."""

    def __init__(
        self,
        local: LocalDevice,
        cache: CodeCache,
        *,
        deadline_s: float = DEADLINE_S,
        patience_s: float = PATIENCE_S,
        confirm: bool = True,
    ) -> None:
        """`deadline_s` is for a small problem, and grows with the work. `patience_s` is spent on a busy GPU."""
        self.local = local
        self.cache = cache
        self.stop = threading.Event()
        self._deadline_s = deadline_s
        self._patience_s = patience_s
        self._confirm = confirm
        self._child: Child | None = None
        self._prepared: dict[str, Rigour] = {}

    def start(self) -> Child:
        """Returns at once, while the child opens the device."""
        if self._child is None or not self._child.alive:
            self.close()
            self._child = Child(self.local, self.cache)
        return self._child

    def close(self) -> None:
        child, self._child, self._prepared = self._child, None, {}
        if child is not None:
            child.close()

    def keep(self, problems: Collection[Problem]) -> None:
        """Free the operands of every other problem."""
        if spent := self._prepared.keys() - {problem.key for problem in problems}:
            try:
                self.start().call(_SETUP_S, self.stop, Workbench.release, spent & self._prepared.keys())
                self._prepared = {key: rigour for key, rigour in self._prepared.items() if key not in spent}
            except (Crashed, TimedOut, DeviceError):
                self.close()

    def verify(self, problem: Problem, candidate: Candidate, rigour: Rigour = Rigour.EXACT) -> Verdict | None:
        return self._attempt(problem, [candidate], Workbench.verify, candidate, self._confirm, rigour, rigour=rigour)

    def screen(self, problem: Problem, candidate: Candidate, cutoff_us: float | None = None) -> Timing | None:
        result = self._attempt(problem, [candidate], Workbench.screen, candidate, self._confirm, cutoff_us)
        return Timing(result) if isinstance(result, Verdict) else result

    def final(self, problem: Problem, candidates: Sequence[Candidate]) -> Sequence[Timing | None]:
        result = self._attempt(problem, candidates, Workbench.final, candidates)
        if isinstance(result, list):
            return result
        if len(candidates) == 1:
            return [None if result is None else Timing(result)]
        # One of them failed the round. Run each alone to find it, and the round again without it.
        alone = [self.final(problem, [candidate])[0] for candidate in candidates]
        sound = [at for at, timing in enumerate(alone) if timing and timing.samples_us]
        if 1 < len(sound) < len(candidates):
            for at, timing in zip(sound, self.final(problem, [candidates[at] for at in sound]), strict=True):
                alone[at] = timing
        return alone

    def call(self, problem: Problem, function: Callable[..., T], candidates: Sequence[Candidate]) -> T | Verdict | None:
        """Run `function(workbench, problem.key, candidates)` over there, once the problem's operands are."""
        return self._attempt(problem, candidates, function, candidates)

    def trusted(self, function: Callable[..., T], *arguments: Any, deadline_s: float = _SETUP_S) -> T:
        """Run code of ours that involves no candidate. It gets a second, fresh child."""
        for last in (False, True):
            try:
                return self._call(self.start(), deadline_s, function, *arguments)
            except OutOfMemory as error:
                raise NotEnoughMemory(f"{self.local.device.name} is out of memory: {error}") from None
            except (Crashed, TimedOut, DeviceError, MissingDevice) as error:
                self.close()
                if last and function is Workbench.check_health:
                    raise NodeFault(f"{self.local.device.name} fails with a known-good kernel: {error}") from None
                if last:
                    self.trusted(Workbench.check_health)
                    raise TilepickError(f"the profiler's own kernels failed on a sound device: {error}") from None
        raise AssertionError

    def _attempt(
        self,
        problem: Problem,
        candidates: Sequence[Candidate],
        method: Callable[..., T],
        *arguments: Any,
        rigour: Rigour = Rigour.EXACT,
    ) -> T | Verdict | None:
        runs = 16 if method is not Workbench.final else 2 * FINAL_ROUNDS[0]
        deadline_s = sum(self._deadline_s + c.startup_s + runs * self._slowest_s(problem) for c in candidates)
        for last in (False, True):
            child = self._prepare(problem, rigour)
            try:
                return self._call(child, deadline_s, method, problem.key, *arguments)
            except OutOfMemory:
                self.close()
                return None
            except (Crashed, TimedOut, DeviceError) as error:
                # Even where the context survives, the operands may not have.
                self.close()
                self.trusted(Workbench.check_health)
                if isinstance(error, TimedOut):
                    self.trusted(Workbench.check_calm)
                    return Verdict("timed_out", detail=str(error))
                if last or not isinstance(error, Killed):
                    return Verdict("crashed", detail=str(error))
        raise AssertionError

    def _prepare(self, problem: Problem, rigour: Rigour) -> Child:
        self.start()
        if self._prepared.get(problem.key, -1) < rigour:
            for program in checking_programs(problem, self.local.device.target):
                self.cache.get(program)
            self.trusted(Workbench.prepare, problem, rigour, deadline_s=_SETUP_S + 100 * self._slowest_s(problem))
            self._prepared[problem.key] = rigour
        assert self._child is not None  # not `start`, since a new child would lack the operands
        return self._child

    def _slowest_s(self, problem: Problem) -> float:
        """How long one run of the worst instance that still works might take."""
        flops_per_s = 1e9 if self.local.device.target.platform == "host" else 1e12
        return _work(problem) / flops_per_s

    def _call(self, child: Child, deadline_s: float, function: Callable[..., T], *arguments: Any) -> T:
        end_s = time.monotonic() + self._patience_s
        while not self.stop.is_set():
            try:
                return child.call(deadline_s, self.stop, function, *arguments)
            except DeviceBusy:
                if time.monotonic() > end_s:
                    self.close()
                    raise
                self.stop.wait(0.2)
        raise Stopped


@lru_cache(maxsize=64)
def _work(problem: Problem) -> int:
    """In flops. Every call to the child needs it for its deadline."""
    return max(problem.flops, 100 * problem.traffic_bytes)
