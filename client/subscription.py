"""A dispatcher's link to the service: the fetch, the copy on disk, and the thread that keeps both fresh."""

import logging
import random
import threading
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from time import monotonic

from platformdirs import user_cache_path

from ..dispatcher.deltas import apply_delta, attempts
from ..dispatcher.refusals import Unavailable
from ..dispatcher.snapshot import Snapshot
from ..dispatcher.storage import dump_snapshot, load_snapshot
from ..kernels.device import Device
from ..kernels.errors import FieldError, TilepickError
from ..kernels.files import write_whole
from ..kernels.instance import content_id
from ..kernels.problem import Problem
from .http import Client

TIMEOUT_S = 10
COPY_S = 600  # between writes of the copy on disk for new results alone

log = logging.getLogger(__name__)


class Subscription:
    def __init__(
        self, url: str, token: str | None, device: Device, name: str | None, refresh_s: float, cache: Path | str | None
    ) -> None:
        if not 0 < refresh_s <= threading.TIMEOUT_MAX / 2:
            raise FieldError("refresh_s", "must be a positive number of seconds")
        self._connect = partial(Client, url, token, TIMEOUT_S)
        self._client: Client | None = self._connect()
        self._device = device.name
        self._name = name
        self._refresh_s = refresh_s
        self._etag: str | None = None
        self._held: Snapshot | None = None
        self._copied_at, self._copy_is_behind = 0.0, False
        folder = Path(cache) if cache else user_cache_path("tilepick") / "snapshots"
        self._copy = folder / f"{device.name}-{content_id(self._client.url, name)}.snapshot"
        self._stop = threading.Event()
        self.lock = threading.Lock()  # one exchange with the service at a time
        self.following = False

    def first(self) -> Snapshot:
        try:
            snapshot = self.fetch()
        except Unavailable as error:
            try:
                snapshot = self._held = load_snapshot(self._copy.read_bytes())
            except (OSError, TilepickError):
                raise Unavailable(
                    f"{error}; and there is no usable copy of its snapshot in {self._copy.parent}"
                ) from None
            log.warning("%s; using the copy of its snapshot until it is back", error)
        assert snapshot is not None, "the first fetch has no ETag to match"
        return snapshot

    def fetch(self) -> Snapshot | None:
        """None if nothing has changed."""
        held = self._held
        for since in [*(attempts(held) if held else ()), None]:
            served = self._connected().snapshot(self._device, self._name, self._etag, since=since)
            if served is None:
                return None
            if held is None or not served.is_delta:
                whole = load_snapshot(served.content)
                self._held = whole.after(held) if held else whole
                self._write_copy(served.content)
                break
            if snapshot := apply_delta(held, served.content):
                self._held, self._copy_is_behind = snapshot, True
                # A restart while the service is away must not bring back what has been barred.
                if snapshot.policy != held.policy or monotonic() - self._copied_at > COPY_S:
                    self._write_copy(dump_snapshot(snapshot))
                break
        self._etag = served.etag if served else None
        return self._held

    def _write_copy(self, content: bytes) -> None:
        self._copied_at, self._copy_is_behind = monotonic(), False
        try:
            self._copy.parent.mkdir(parents=True, exist_ok=True)
            write_whole(self._copy, content)
        except OSError as error:
            log.warning("cannot keep a copy of the snapshot: %s", error)

    def report(self, calls: Mapping[Problem, int], toolchain: str | None) -> bool:
        """False if the calls should be kept for another try."""
        try:
            self._connected().report_misses(self._device, calls, toolchain)
        except Unavailable:
            return False
        except TilepickError as error:
            log.warning("the service refused a report of misses: %s", error)
        return True

    def follow(self, refresh: Callable[[], object]) -> None:
        """Call a bound method every so often, until its object is closed or collected."""
        self.following = True
        arguments = weakref.WeakMethod(refresh), self._stop
        threading.Thread(target=self._follow, args=arguments, name="tilepick-refresh", daemon=True).start()

    def forked(self) -> None:
        """The thread is gone, and the connection is the parent's."""
        self._client, self._etag, self.following = None, None, False
        self._stop, self.lock = threading.Event(), threading.Lock()

    def close(self) -> None:
        self._stop.set()
        if self._held is not None and self._copy_is_behind:
            self._write_copy(dump_snapshot(self._held))
        if self._client is not None:
            self._client.close()
            self._client = None

    def _connected(self) -> Client:
        if self._client is None:
            self._client = self._connect()
        return self._client

    def _follow(self, method: "weakref.WeakMethod[Callable[[], object]]", stop: threading.Event) -> None:
        jitter = random.Random()  # ranks that start together should not all ask together
        failing = False
        while not stop.wait(self._refresh_s * jitter.uniform(0.8, 1.2)):
            if (refresh := method()) is None:
                self.close()
                return
            try:
                refresh()
                failing = False
            except Exception as error:
                if not failing:
                    log.warning("keeping the present answers: %s", error, exc_info=not isinstance(error, TilepickError))
                failing = True
            del refresh
