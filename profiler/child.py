"""The process that touches the device, so that a crash or a hang costs one candidate and a poisoned context."""

import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Concatenate, ParamSpec, TypeVar

from ..kernels.cache import CodeCache
from ..kernels.errors import TilepickError
from ..kernels.runtimes import LocalDevice
from .errors import NodeFault, Stopped
from .workbench import Workbench

P = ParamSpec("P")
T = TypeVar("T")

_EXIT_S = 60
# On the cpu device, a library's spinning threads would take the cores from the next candidate, and from each other.
_ENVIRONMENT = {"OMP_WAIT_POLICY": "passive"}


class Crashed(Exception):
    """The child died, or the call raised something unforeseen."""


class Killed(Crashed):
    """Someone else killed the child, such as the kernel when memory ran out."""


class TimedOut(Exception):
    pass


class Child:
    """Pickles travel only between this process and its own child."""

    def __init__(self, local: LocalDevice, cache: CodeCache) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({theirs.fileno()})"],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,
                stdout=2,  # the command's own output may be JSON or CSV
                env=os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # so that Ctrl-C is not taken for a candidate's crash
            )
        self._connection = Connection(ours.detach())
        self._connection.send((local, [bundle.folder for bundle in cache.bundles], cache.folder))

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def call(
        self,
        deadline_s: float,
        stop: threading.Event,
        function: Callable[Concatenate[Workbench, P], T],
        /,
        *arguments: P.args,
        **options: P.kwargs,
    ) -> T:
        """Run a module-level function or a method of Workbench over there. Our own errors come back as they are."""
        end_s = time.monotonic() + deadline_s
        try:
            self._connection.send((function, arguments, options))
            while not self._connection.poll(0.1):
                if stop.is_set() or time.monotonic() > end_s:
                    self.close()
                    raise Stopped if stop.is_set() else TimedOut(f"no result in {deadline_s:.3g} s")
            result: T
            result, error = self._connection.recv()
        except (EOFError, ConnectionError):
            status = self._wait()
            self.close()
            ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise (Killed if -status in (signal.SIGKILL, signal.SIGTERM) else Crashed)(
                f"the process ended: {ending}"
            ) from None
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        if self.alive:
            os.killpg(self.pid, signal.SIGKILL)
        self._connection.close()
        assert self._process.stdin is not None
        self._process.stdin.close()
        self._wait()

    def _wait(self) -> int:
        try:
            return self._process.wait(_EXIT_S)
        except subprocess.TimeoutExpired:
            raise NodeFault(f"process {self.pid} does not end, so the device's driver is stuck") from None


def serve(descriptor: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm and systemd signal every process; the parent ends this one
    threading.Thread(target=_follow_parent, daemon=True).start()
    connection = Connection(descriptor)
    local, bundles, folder = connection.recv()
    workbench = None
    # Opening takes a second, during which the parent compiles. A failure recurs in the first call, and is sent then.
    with suppress(TilepickError):
        workbench = Workbench(local.open(CodeCache(bundles, folder=folder)))
    while True:
        reply: tuple[Any, Exception | None]
        try:
            function, arguments, options = connection.recv()
            workbench = workbench or Workbench(local.open(CodeCache(bundles, folder=folder)))
            reply = function(workbench, *arguments, **options), None
        except EOFError:
            os._exit(0)
        except TilepickError as error:
            reply = None, error
        except Exception:
            reply = None, Crashed(traceback.format_exc(limit=-3))
        connection.send(reply)


def _follow_parent() -> None:
    """End when the parent does, even in the middle of a hung kernel."""
    os.read(0, 1)
    os._exit(0)
