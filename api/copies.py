"""Snapshots as bytes, for dispatchers and daemons to take away."""

import threading

from ..dispatcher.deltas import dump_delta
from ..dispatcher.records import Served
from ..dispatcher.storage import dump_snapshot
from ..kernels.instance import content_id
from .replica import Replica


class Copies:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._last: dict[bool, tuple[str | None, Served]] = {}  # the last delta, and the last whole one
        self._lock = threading.Lock()

    def get(
        self, device: str, name: str | None, held: str | None, key: str | None, since: str | None = None
    ) -> tuple[str, Served | None]:
        """The ETag, and the copy unless the caller has `held` it already. With `key`, only that problem's."""
        subset = self._replica.snapshot(name).subset(device, None if key is None else [key])
        etag = f'"{content_id(subset.version, key)}"'
        # A proxy that compresses makes the tag weak.
        if held and etag in (tag.strip().removeprefix("W/") for tag in held.split(",")):
            return etag, None
        if key is not None:
            return etag, Served(etag=etag, content=dump_snapshot(subset))
        # Every rank of a job asks for the same one, at the same moment.
        with self._lock:
            is_delta = since is not None
            asked, served = self._last.get(is_delta, (None, None))
            if served is None or (asked, served.etag) != (since, etag):
                content = dump_snapshot(subset) if since is None else dump_delta(subset, since)
                served = Served(etag=etag, content=content, is_delta=is_delta)
                self._last[is_delta] = since, served
            return etag, served
