"""What the service's calls share: the database, what is kept in memory, and the threads that keep it current."""

import logging
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Self

from sqlalchemy import Connection

from ...dispatcher.predictor.fitting import due
from ...dispatcher.refusals import Unavailable
from ...dispatcher.snapshot import Snapshot
from ...kernels.device import parse_device
from ...tuning_db import feed
from ...tuning_db.database import Database
from .. import refit
from ..answers import Answers
from ..chores import Chores
from ..copies import Copies
from ..health import WriteMonitor
from ..misses import Misses
from ..replica import Replica
from ..settings import Settings

SETTLE_S = 60  # how long a write waits for this replica's own answers to show it
UNREAD_S = 30  # a database that has not been read for this long hangs

log = logging.getLogger("tilepick.service")


class Core:
    def __init__(self, database: Database, settings: Settings | None = None) -> None:
        self.database = database
        self.address = database.name
        self.settings = settings or Settings.from_environment()
        self.replica = Replica(database)
        self.misses = Misses(self.settings.repay_s)
        self.answers = Answers(self.replica, self.misses, refit=self.settings.refit)
        self.copies = Copies(self.replica)
        self._writes = WriteMonitor(database)
        self._chores: Chores | None = None
        self._stored_results = False

    @classmethod
    def open(cls, db: str | None = None, *, background: bool = False, settings: Settings | None = None) -> Self:
        """`db` defaults to TILEPICK_DB, and that to SQLite in the user's data folder.

        With `background`, threads keep it current. Without, each read catches up, and `close` does the rest.
        """
        service = cls(Database(db), settings)
        if background:
            service.start()
        return service

    def start(self) -> None:
        if self._chores is None:
            self.replica.start()
            self._writes.start()
            self._chores = Chores(self.database, self.replica, self.misses, self.settings)

    def close(self) -> None:
        if self._chores is not None:
            self._chores.stop()
            self._writes.stop()
            self.replica.stop()
        try:
            self.flush_misses()
            if self._stored_results and self._chores is None:
                self._stored_results = False
                refit.checkpoint_if_due(self.database, feed.Follower(self.database))
        except Unavailable as error:
            log.warning("the last misses were not queued, or no checkpoint was written: %s", error)
        finally:
            self.database.close()

    @property
    def database_trouble(self) -> str:
        """Why the database cannot be read or written, or empty if it can."""
        away = self.replica.connected_at is None or time.monotonic() - self.replica.refreshed_at > UNREAD_S
        if trouble := self._writes.trouble:
            return trouble
        return f"the database {self.address} does not answer" if self.replica.following and away else ""

    def check_writes(self) -> None:
        if trouble := self.database_trouble:
            raise Unavailable(trouble)

    @contextmanager
    def _changing(self, *, long: bool = False) -> Iterator[Connection]:
        """A transaction whose effect this replica serves by the time it returns."""
        with self.database.write(long=long) as connection:
            yield connection
        self._settle()

    def _settle(self) -> None:
        if self.replica.following:
            self.replica.catch_up(SETTLE_S)

    def flush_misses(self) -> None:
        self.misses.flush(self.database, self.replica.live, self.settings)

    def _fit(self, ops: Collection[str], devices: Collection[str]) -> None:
        """With no service to do it meanwhile, a model is fitted by the first command that needs it."""
        if self.settings.refit and not self.replica.following:
            for device, op in due(self.replica.live):
                if op in ops and device in _teachers(self.replica.live, devices, op):
                    log.warning("Fitting the predictor of %s on %s to the new results...", op, device)
                    try:
                        refit.store_refit(self.database, self.replica.live, device, op)
                    except Unavailable as error:
                        log.warning("going on without it: %s", error)
                        return
                    self.replica.refresh()


def _teachers(live: Snapshot, devices: Collection[str], op: str) -> list[str]:
    """Whose models answer for these devices: their own, or where they have no results, their architecture's."""
    holders = [name for name, table in live.tables.items() if op in table.counts]
    archs = {parse_device(name).arch for name in devices}
    return [name for name in holders if name in devices] or [n for n in holders if parse_device(n).arch in archs]
