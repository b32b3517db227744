"""Refitting the models and writing the checkpoint, which one process does for all.

The service runs this module as a child, so that seconds of arithmetic hold up no request.
"""

import logging
import os
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial

from ..dispatcher.predictor.fitting import due, foreign_instances, limits, refit
from ..dispatcher.predictor.model import Model, Ranges
from ..dispatcher.refusals import Unavailable
from ..dispatcher.snapshot import Snapshot
from ..kernels.device import Device
from ..tuning_db import feed, leader
from ..tuning_db.database import Database

LEASE = "upkeep"
LEASE_S = 120
CHECKPOINT_ROWS = 50_000  # fewer than this are read from the tables in a moment
PAUSE_S = 2
QUICK_ROWS = 150_000  # the limits of a device with no more measurements than this take a second or two

log = logging.getLogger("tilepick.service")


def perform(database: Database) -> None:
    """Do what is due, unless another process is at it."""
    holder = secrets.token_hex(8)

    def hold() -> bool:
        with database.write() as connection:
            return leader.take(connection, LEASE, holder, LEASE_S)

    if not hold():
        return
    try:
        follower = feed.Follower(database)
        checkpoint_if_due(database, follower)
        snapshot = follower.refresh()
        for device, op in due(snapshot):
            if not hold():
                return
            store_refit(database, snapshot, device, op)
    finally:
        with database.write() as connection:
            leader.give_up(connection, LEASE, holder)


def store_refit(database: Database, snapshot: Snapshot, device: str, op: str) -> None:
    model = refit(snapshot, device, op, on_limits=partial(_store_ranges, database, snapshot, device, op))
    with database.write() as connection:
        feed.store_model(connection, device, op, model)


def store_limits(database: Database, snapshot: Snapshot, devices: Collection[str], ops: Collection[str]) -> None:
    """So that a small import's instances are predicted as soon as it returns."""
    for device, op in due(snapshot):
        if device in devices and op in ops and snapshot.tables[device].counts[op] <= QUICK_ROWS:
            with suppress(Unavailable):  # the import is stored, and the fit that is due finds these too
                _store_ranges(database, snapshot, device, op, limits(snapshot, device, op))


def _store_ranges(database: Database, snapshot: Snapshot, device: str, op: str, ranges: Ranges) -> None:
    """Training takes up to minutes, and the present model can rank the new instances meanwhile. Its fit stays due."""
    model = snapshot.models.get((device, op), Model())
    if ranges != model.ranges:
        with database.write() as connection:
            feed.store_model(connection, device, op, replace(model, ranges=ranges))


def limits_pending(snapshot: Snapshot, device: Device, op: str) -> bool:
    """Whether a fit is due that may add candidates, after an import that was too large for `store_limits`."""
    if snapshot.count <= QUICK_ROWS:
        return False
    behind = due(snapshot)
    return any((name, op) in behind and foreign_instances(snapshot, name, op) for name in snapshot.tables_of(device))


def checkpoint_if_due(database: Database, follower: feed.Follower) -> None:
    feed.number_batches(database)
    if _checkpoint_due(database):
        follower.refresh()
        follower.save_checkpoint()


def _checkpoint_due(database: Database) -> bool:
    with database.read() as connection:
        return feed.rows_since_checkpoint(connection) >= CHECKPOINT_ROWS


class Child:
    """Runs `perform` in another process whenever something is due."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._process: subprocess.Popen[bytes] | None = None
        self._started_at = self._next_at = 0.0

    def tend(self, snapshot: Snapshot) -> None:
        now = time.monotonic()
        if self._process is not None:
            if (status := self._process.poll()) is None:
                return
            took_s = now - self._started_at
            log.log(logging.ERROR if status else logging.INFO, "the refit took %.1f s, with status %d", took_s, status)
            self._process, self._next_at = None, now + (60 if status else min(took_s, 60))
        if now < self._next_at:
            return
        self._next_at = now + PAUSE_S
        with self._database.read() as connection:
            if leader.is_held(connection, LEASE):
                return
        if any(due(snapshot)) or _checkpoint_due(self._database):
            # The URL may hold a password, so it stays off the command line.
            url = self._database.url.render_as_string(hide_password=False)
            environment = {**os.environ, "TILEPICK_DB": url, "PYTHONPATH": os.pathsep.join(sys.path)}
            environment["OPENBLAS_NUM_THREADS"] = "1"
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__], env=environment, stdin=subprocess.DEVNULL, process_group=0
            )
            self._started_at = now

    def stop(self) -> None:
        if self._process is not None:
            self._process.terminate()
            self._process.wait()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # so that the leader lease is given up
    os.nice(10)
    try:
        perform(Database(os.environ["TILEPICK_DB"]))
    except Unavailable:
        sys.exit(0)  # the service says so itself, and will try again
