"""What a running service does twice a second, away from the requests."""

import logging
import threading
import time

from ..dispatcher.refusals import Unavailable
from ..tuning_db import feed, fleet, leases
from ..tuning_db.database import Database
from . import refit
from .misses import Misses
from .replica import Replica
from .settings import Settings

TICK_S = 0.5
STALL_S = 10

log = logging.getLogger("tilepick.service")


class Chores:
    def __init__(self, database: Database, replica: Replica, misses: Misses, settings: Settings) -> None:
        self._database = database
        self._replica = replica
        self._misses = misses
        self._settings = settings
        self._refit = refit.Child(database)
        self._writable_since = time.monotonic()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tilepick-chores", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join(5)
        self._refit.stop()

    def _run(self) -> None:
        while not self._stopping.wait(TICK_S):
            for chore in (self._reap, self._queue_misses, self._number, self._tend):
                try:
                    chore()
                except Unavailable:
                    self._writable_since = time.monotonic()
                    break
                except Exception:
                    log.exception("a background task failed")

    def _reap(self) -> None:
        asked = time.monotonic()
        with self._database.write() as connection:
            now = time.monotonic()
            if now - asked > STALL_S:
                self._writable_since = now
            # After an outage every lease has run out. Give their holders the time to come back first.
            if now - max(self._writable_since, self._replica.connected_at or now) > self._settings.lease_s:
                leases.reap(connection, self._settings.max_attempts)
            fleet.forget_absent(connection)

    def _queue_misses(self) -> None:
        self._misses.flush(self._database, self._replica.live, self._settings)

    def _number(self) -> None:
        feed.number_batches(self._database)

    def _tend(self) -> None:
        if self._settings.refit:
            self._refit.tend(self._replica.live)
