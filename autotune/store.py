"""One kernel's results, in the service or the local database. Trouble with either costs only the sharing."""

import atexit
import fcntl
import os
import socket
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cache
from typing import NamedTuple

from platformdirs import user_cache_path

from ..client.backend import Backend
from ..dispatcher.records import MeasurementQuery
from ..kernels.errors import TilepickError
from ..kernels.instance import Instance, content_id
from ..kernels.measurement import Measurement, Outcome
from ..kernels.ops.triton_call import TritonCall

PROTOCOL = "triton-autotune-1"
_TIMEOUT_S = 5


class Finding(NamedTuple):
    """Of one configuration on one key. Only a fault on the device is `crashed`."""

    outcome: Outcome
    time_us: float | None = None
    detail: str = ""


class Store:
    def __init__(self, device: Callable[[], str], toolchain: str) -> None:
        """`device` names the GPU, or raises TilepickError. No other kernel has this `toolchain`."""
        self._device = device
        self._toolchain = toolchain
        self.findings: dict[TritonCall, dict[str, Finding]] = {}  # by instance id

    def refresh(self, call: TritonCall | None = None) -> None:
        """Read the results of one key, or of all. Of two searches the first counts, so that every rank agrees."""
        with _tolerated("read"):
            query = MeasurementQuery(
                device=self._device(), toolchain=self._toolchain, problem=call.key if call else None
            )
            found: dict[TritonCall, dict[str, Finding]] = {}
            searches: dict[TritonCall, object] = {}
            for each in _backend().measurements(query):
                assert isinstance(each.problem, TritonCall)
                if each.outcome != "ok" or searches.setdefault(each.problem, each.detail) == each.detail:
                    finding = Finding(each.outcome, each.time_us, each.detail)
                    found.setdefault(each.problem, {})[each.instance.id] = finding
            self.findings |= found

    def times_us(self, call: TritonCall, instances: Sequence[Instance]) -> dict[int, float]:
        found = self.findings.get(call, {})
        return {at: us for at, each in enumerate(instances) if each.id in found and (us := found[each.id].time_us)}

    def having(self, *outcomes: Outcome) -> set[str]:
        """The ids that have had one of these outcomes on any key."""
        return {name for found in self.findings.values() for name, each in found.items() if each.outcome in outcomes}

    def add(self, call: TritonCall, findings: Mapping[Instance, Finding]) -> None:
        self.findings[call] = {instance.id: finding for instance, finding in findings.items()}
        now, node, search = datetime.now(UTC), socket.gethostname(), f'{{"search": "{os.urandom(8).hex()}"}}'
        with _tolerated("store"):
            device = self._device()
            # As imports: no daemon vouches for them, and a daemon's new compiler does not outdate them.
            results = [
                Measurement(
                    device,
                    call,
                    instance,
                    outcome,
                    "import",
                    PROTOCOL,
                    time_us,
                    toolchain=self._toolchain,
                    node=node,
                    date=now,
                    detail=detail or search,
                )
                for instance, (outcome, time_us, detail) in findings.items()
            ]
            _backend().add(results, "tilepick.client.triton")
            self.refresh(call)


@contextmanager
def one_at_a_time(call: TritonCall) -> Iterator[None]:
    """Of the ranks on one machine, the first tunes the key, and the others then find its result."""
    folder = user_cache_path("tilepick") / "autotune"
    file = None
    with _tolerated("share"):
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / f"{content_id(call.source)}.lock").open("w")
        fcntl.lockf(file, fcntl.LOCK_EX)  # which, unlike flock, a fork does not inherit
    try:
        yield
    finally:
        if file is not None:
            file.close()


@contextmanager
def _tolerated(verb: str) -> Iterator[None]:
    try:
        yield
    except (TilepickError, OSError) as error:
        warnings.warn(f"tilepick cannot {verb} tuning results: {error}", stacklevel=1)


def _backend() -> Backend:
    settings = (os.environ.get(f"TILEPICK_{name}") for name in ("URL", "TOKEN", "DB"))
    return _open(os.getpid(), *settings)


@cache
def _open(pid: int, url: str | None, token: str | None, db: str | None) -> Backend:
    """By process, since a fork cannot share a connection."""
    if url:
        from ..client.http import Client

        return Client(url, token, _TIMEOUT_S)
    try:
        from ..api.service import Service
    except ModuleNotFoundError:
        raise TilepickError("set TILEPICK_URL, or for a local database pip install 'tilepick[server]'") from None
    service = Service.open(db)
    atexit.register(service.database.close)
    return service
