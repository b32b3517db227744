"""Snapshots as bytes, for dispatchers and daemons to take away."""

import threading

from ..dispatcher.storage import dump_snapshot
from ..kernels.instance import content_id
from .replica import Replica


class Copies:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._last = "", b""
        self._lock = threading.Lock()

    def get(self, device: str, name: str | None, held: str | None, key: str | None) -> tuple[str, bytes | None]:
        """The ETag, and the bytes unless the caller has `held` them already. With `key`, only that problem's."""
        subset = self._replica.snapshot(name).subset(device, None if key is None else [key])
        etag = f'"{content_id(subset.version, key)}"'
        # A proxy that compresses makes the tag weak.
        if held and etag in (tag.strip().removeprefix("W/") for tag in held.split(",")):
            return etag, None
        if key is not None:
            return etag, dump_snapshot(subset)
        # Every rank of a job asks for the same one, at the same moment.
        with self._lock:
            if self._last[0] != etag:
                self._last = etag, dump_snapshot(subset)
            return self._last
