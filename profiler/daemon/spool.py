"""A job's results on their way to the service, kept in a file until it has acknowledged them all.

The file is a journal of JSON lines: the lease, results, marks that close a batch, and how the job ended. The service
skips a batch number that it has stored, so after a restart the whole journal is simply sent again.
"""

import fcntl
import os
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from pydantic import ValidationError

from ...client.backend import Backend
from ...dispatcher.records import Detail, Ending, Lease, Record, Result
from ...dispatcher.refusals import Unavailable
from ...kernels.errors import TilepickError
from ...kernels.measurement import Measurement

HEADER = b"tilepick spool 2\n"
_FIRST_HEADER = b"tilepick spool 1\n"  # its results lack two hashes, and are otherwise the same
BATCH_RESULTS = 500  # keeps a report far below the service's limit on a body


class SpoolTaken(TilepickError):
    """Another process works on this device for this service."""


class _Entry(Record):
    lease: Lease | None = None
    results: list[Result] = []  # noqa: RUF012
    closes_batch: bool = False
    ending: Ending | None = None
    reason: Detail = ""
    tuned: str | None = None


class Spool:
    """Holds one job at a time. One thread may add while another delivers."""

    def __init__(self, path: Path) -> None:
        self._file = _open_alone(path)
        self._path = path
        self._lock = threading.Lock()
        self._forget()
        try:
            self._recover(path)
        except BaseException:
            self._file.close()
            raise

    def close(self) -> None:
        if self.lease is None:
            self._path.unlink(missing_ok=True)
        with suppress(OSError):  # of a write that has been reported already
            self._file.close()

    def begin(self, lease: Lease) -> None:
        assert self.lease is None, "the last job must be delivered first"
        with self._lock:
            self._write(_Entry(lease=lease))

    def add(self, measurements: Sequence[Measurement]) -> None:
        """Results added in one call are stored by the service together, or not at all."""
        entry = _Entry(results=[Result.of(measurement) for measurement in measurements])
        with self._lock:
            self._write(entry)
            if len(self._open) >= BATCH_RESULTS:
                self._write(_Entry(closes_batch=True))

    def end(self, ending: Ending, reason: str = "", tuned: str | None = None) -> None:
        with self._lock:
            self._write(_Entry(ending=ending, reason=reason, tuned=tuned))

    def send_results(self, service: Backend) -> bool:
        """Report what has come so far, and say whether there was anything."""
        assert self.lease is not None
        with self._lock:
            if self._open and not self._batches:
                self._write(_Entry(closes_batch=True))
            waiting = bool(self._batches)
        while self._batches:
            sequence, results = self._batches[0]
            try:
                service.report(self.lease, sequence, [result.plain() for result in results])
            except Unavailable:
                os.fsync(self._file.fileno())  # from now on this is the only copy, perhaps for long
                raise
            self._batches.popleft()
        return waiting

    def deliver(self, service: Backend) -> None:
        """Send the rest of a job that has ended, and empty the spool."""
        assert self.lease is not None and self.ending is not None
        while self.send_results(service):
            pass
        service.finish(self.lease, *self.ending, self._tuned)
        self.clear()

    def clear(self) -> None:
        with self._lock:
            self._start()
            self._forget()

    def _start(self) -> None:
        self._file.truncate(0)
        self._file.write(HEADER)
        self._file.flush()

    def _forget(self) -> None:
        self.lease: Lease | None = None
        self.ending: tuple[Ending, str] | None = None
        self._tuned: str | None = None
        self._open: list[Result] = []
        self._batches: deque[tuple[int, list[Result]]] = deque()
        self._closed = 0

    def _write(self, entry: _Entry) -> None:
        try:
            self._file.write(entry.model_dump_json(exclude_defaults=True).encode() + b"\n")
            self._file.flush()
        except OSError as error:
            error.filename = str(self._path)
            raise
        self._apply(entry)

    def _apply(self, entry: _Entry) -> None:
        self.lease = entry.lease or self.lease
        self._open += entry.results
        if entry.closes_batch:
            self._batches.append((self._closed, self._open))
            self._closed += 1
            self._open = []
        if entry.ending:
            self.ending, self._tuned = (entry.ending, entry.reason), entry.tuned

    def _recover(self, path: Path) -> None:
        self._file.seek(0)
        header = self._file.readline()
        if header not in (HEADER, _FIRST_HEADER):
            if not (HEADER.startswith(header) or _FIRST_HEADER.startswith(header)):
                raise TilepickError(f"{path} is not a spool that this release reads; run the release that wrote it")
            self._start()
            return
        whole = len(HEADER)
        for line in self._file:
            if not line.endswith(b"\n"):
                break  # the writer was killed in the middle of it
            try:
                self._apply(_Entry.model_validate_json(line))
            except ValidationError:
                break  # a power cut leaves rubbish after the last good line
            whole += len(line)
        self._file.truncate(whole)
        if self.lease is None:
            self._start()


def _open_alone(path: Path) -> IO[bytes]:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Private, since whoever reads the lease can report on its job.
    file = open(path, "a+b", opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
    with suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.fstat(file.fileno()).st_nlink:  # or its last holder removed it a moment ago
            return file
    file.close()
    raise SpoolTaken(f"another tilepick process works on this device for this service: it holds {path}")
