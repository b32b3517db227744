"""What one process keeps in memory, so that selection needs no SQL and outlives the database."""

import logging
import threading
import time
from collections.abc import Iterator
from functools import lru_cache

from ..dispatcher.records import LIVE
from ..dispatcher.refusals import Unavailable
from ..dispatcher.snapshot import Snapshot
from ..tuning_db import decisions, tokens
from ..tuning_db.database import Database
from ..tuning_db.feed import Follower

POLL_S = 0.25
CATCH_UP_S = 5
REST_S = 0.02  # between refreshes, however many callers ask for one

log = logging.getLogger("tilepick.service")


class _Named:
    """A stored snapshot, under the claims, revocations and builds of the live one."""

    def __init__(self, stored: Snapshot) -> None:
        self._stored = stored
        self._last: tuple[object, Snapshot] = None, stored

    def under(self, live: Snapshot) -> Snapshot:
        frame, snapshot = self._last
        if frame is not live.derived:  # which an update hands on unless more than timings have changed
            fresh = self._stored.under(live)
            if (fresh.policy, fresh.builds) != (snapshot.policy, snapshot.builds):
                snapshot = fresh
            self._last = live.derived, snapshot
        return snapshot


class Replica:
    def __init__(self, database: Database) -> None:
        self.grants: dict[str, tokens.Grant] = {}
        self.refreshed_at = 0.0  # when the last refresh that succeeded began, on the monotonic clock
        self.connected_at: float | None = None  # since when the database has answered; None while it does not
        self._database = database
        self._follower = Follower(database)
        self._promoted: _Named | None = None
        self._named = lru_cache(maxsize=4)(self._load)
        self._versions: set[tuple[str, str]] = set()
        self._refreshing = threading.Lock()
        self._wanted = threading.Event()
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    @property
    def live(self) -> Snapshot:
        return self._follower.snapshot

    def snapshot(self, name: str | None) -> Snapshot:
        """By default the promoted one. Only the first use of another name reads the database."""
        if name is None:
            named = self._promoted
        elif name == LIVE:
            named = None
        else:
            named = self._named(name)
        return self.live if named is None else named.under(self.live)

    def is_live(self, name: str | None) -> bool:
        return name == LIVE or (name is None and self._promoted is None)

    def _load(self, name: str) -> _Named:
        with self._database.read() as connection:
            return _Named(decisions.read_snapshot(connection, name))

    def refresh(self) -> None:
        with self._refreshing:
            began = time.monotonic()
            with self._database.read() as connection:
                self.grants = tokens.grants(connection)
                name, versions = decisions.promoted(connection), decisions.versions(connection)
            if not self._versions <= versions:  # one was deleted, and its name may be another's by now
                self._named.cache_clear()
            self._versions = versions
            self._promoted = None if name == LIVE else self._named(name)
            self._follower.refresh()
            self.refreshed_at = began
            self.connected_at = self.connected_at or began

    @property
    def following(self) -> bool:
        return self._thread is not None

    def catch_up(self, wait_s: float = CATCH_UP_S) -> None:
        """Take in all that is committed by now. While following, wait only so long, and never fail."""
        if not self.following:
            self.refresh()
            return
        for pause_s in self.catching_up(wait_s):
            time.sleep(pause_s)

    def catching_up(self, wait_s: float = CATCH_UP_S) -> Iterator[float]:
        """Ask for a refresh, and yield pauses until it is done, so that a coroutine can wait with no thread."""
        asked = time.monotonic()
        self._wanted.set()
        # Counted from the last refresh, so that a database that hangs is not waited for again and again.
        deadline = min(asked, self.refreshed_at + 2 * POLL_S) + wait_s
        while self.refreshed_at < asked and self.connected_at is not None and time.monotonic() < deadline:
            yield 0.005

    def start(self) -> None:
        self.refresh()
        self._thread = threading.Thread(target=self._follow, name="tilepick-follow", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._wanted.set()
        if self._thread is not None:
            self._thread.join(5)

    def _follow(self) -> None:
        while not self._stopping.wait(REST_S):
            self._wanted.wait(POLL_S)
            self._wanted.clear()
            was_connected = self.connected_at is not None
            try:
                self.refresh()
                if not was_connected:
                    log.info("the database is back")
            except Exception as error:
                self.connected_at = None
                if was_connected:
                    log.error("selecting from memory: %s", error, exc_info=not isinstance(error, Unavailable))
