"""Compiles Triton kernels in parallel, into Triton's own cache. Triton is imported late.

They compile in forks. That needs no pickling of the kernel, and a compiler's abort or hang costs one kernel.
"""

import faulthandler
import gc
import os
import resource
import signal
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from time import monotonic
from typing import Any

from ..device import usable_cores
from ..toolchain.compiler import DEADLINE_S

# A kernel that takes this much longer to compile than three quarters of its batch is spilling, and would not win.
STRAGGLER, LEAST_PATIENCE_S = 3, 4.0
_LEAST_BATCH = 8
_DETAIL = 1000


def describe(error: BaseException) -> str:
    """Triton's messages quote the source first, and give the cause last."""
    return f"{type(error).__name__}: {str(error).strip()[-_DETAIL:]}"


def compile_ahead(calls: Sequence[Callable[[], Any]]) -> list[str]:
    """Compile what each call would launch, and return for each why that failed, or nothing.

    The calls are made. Those of their kernels that this process has compiled already are launched, unless they ask
    for a warm-up; the others are not.
    """
    import triton

    jobs: dict[str, Callable[[], Any]] = {}
    needs: list[list[str]] = []

    class Collecting(triton.AsyncCompileMode):  # type: ignore[misc]
        def submit(self, key: str, compile_: Callable[[], Any], *_: object) -> None:
            jobs[key] = compile_
            needs[-1].append(key)

    refusals = []
    with Collecting(None):
        for call in calls:
            needs.append([])
            refusals.append(_failure(call))
    errors = run_forked(jobs)
    return [
        refusal or next((errors[key] for key in keys if errors[key]), "")
        for refusal, keys in zip(refusals, needs, strict=True)
    ]


def run_forked(jobs: Mapping[str, Callable[[], Any]]) -> dict[str, str]:
    """Why each job failed, or nothing."""
    waiting = list(jobs)[::-1]
    forks: dict[Connection, _Fork] = {}
    errors: dict[str, str] = {}
    longest_s, patience_s, cores = 0.0, float(DEADLINE_S), usable_cores()
    try:
        while waiting or forks:
            while waiting and len(forks) < cores:
                fork = _Fork(jobs)
                forks[fork.connection] = fork
                fork.begin(waiting.pop())
            ready = wait(list(forks), 0.1)
            for connection, fork in list(forks.items()):
                spent_s, alive = monotonic() - fork.start_s, False
                if connection in ready:
                    errors[fork.key], longest_s = "its process crashed", max(longest_s, spent_s)
                    with suppress(EOFError, ConnectionError):
                        errors[fork.key], alive = connection.recv(), True
                elif spent_s > patience_s:
                    errors[fork.key] = f"it was still at work after {spent_s:.0f} s, long after the others"
                else:
                    continue
                if alive and waiting:
                    fork.begin(waiting.pop())
                else:
                    forks.pop(connection).end()
            if len(jobs) >= _LEAST_BATCH and 4 * len(errors) >= 3 * len(jobs):
                patience_s = min(patience_s, max(STRAGGLER * longest_s, LEAST_PATIENCE_S))
    finally:
        for fork in forks.values():
            fork.end()
    return errors


class _Fork:
    """Runs the jobs whose keys it is sent. It is no multiprocessing.Process, which an engine's worker may not start."""

    def __init__(self, jobs: Mapping[str, Callable[[], Any]]) -> None:
        self.connection, theirs = Pipe()
        self.key, self.start_s = "", 0.0
        self._pid = os.fork()
        if not self._pid:
            try:
                gc.disable()  # the caller's garbage may hold memory on a GPU, which a fork cannot free
                faulthandler.disable()
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # a pass that fails prints the whole module
                self.connection.close()
                while True:
                    theirs.send(_failure(jobs[theirs.recv()]))
            finally:
                os._exit(0)
        theirs.close()
        os.setpgid(self._pid, self._pid)  # so that its assembler can be ended with it

    def begin(self, key: str) -> None:
        self.key, self.start_s = key, monotonic()
        self.connection.send(key)

    def end(self) -> None:
        self.connection.close()
        with suppress(ProcessLookupError, ChildProcessError):  # a program that ignores SIGCHLD has none to wait for
            os.killpg(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)


def _failure(call: Callable[[], Any]) -> str:
    try:
        call()
    except Exception as error:
        return describe(error)
    return ""
