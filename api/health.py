"""Whether the database takes writes. A full disk or a frozen writer leaves reads working, so reads cannot tell."""

import logging
import secrets
import threading
import time
from contextlib import suppress

from ..dispatcher.refusals import Unavailable
from ..tuning_db import leader
from ..tuning_db.database import Database

TICK_S = 0.5
PROBE_S = 5
HUNG_S = 10
# A nearly full disk may still take one row, so it takes a write of some size to end an outage.
RECOVERY_BYTES = 256 << 10

log = logging.getLogger("tilepick.service")


class WriteMonitor:
    """Any failed write starts an outage, and only a probe that succeeds ends it."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._probing_since: float | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tilepick-health", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join(5)

    @property
    def trouble(self) -> str:
        """Why writes fail, or empty if they work."""
        if failure := self._database.write_failure:
            return failure
        since = self._probing_since
        if since is not None and time.monotonic() - since > HUNG_S:
            return f"the database {self._database.name} takes no writes: it hangs, or another process holds its lock"
        return ""

    def _run(self) -> None:
        due, logged = time.monotonic() + PROBE_S, ""
        while not self._stopping.wait(TICK_S):
            if (failure := self._database.write_failure) != logged:
                log.log(logging.ERROR if failure else logging.INFO, failure or "the database takes writes again")
                logged = failure
            if failure or time.monotonic() >= due:
                self._probing_since = time.monotonic()
                with suppress(Unavailable):  # the database has noted it
                    self._probe(RECOVERY_BYTES if failure else 16)
                    if failure:
                        self._database.write_failure = ""
                self._probing_since, due = None, time.monotonic() + PROBE_S

    def _probe(self, size_bytes: int) -> None:
        """Take a lease that has run out already, under a holder's name of this size, and give it up."""
        holder = secrets.token_hex(size_bytes // 2)
        with self._database.write() as connection:
            leader.take(connection, "write probe", holder, lease_s=-60)
        with self._database.write() as connection:
            leader.give_up(connection, "write probe", holder)
