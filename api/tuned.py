"""Which problems have been tuned. These read the records as bytes, since ranking them all would take seconds."""

import heapq
import struct
from collections.abc import Collection

from ..dispatcher.results import RECORD
from ..dispatcher.snapshot import Snapshot

_SEQUENCE = struct.Struct("<q")
_ORIGIN_AT = RECORD["sequence"].itemsize + RECORD["instance"].itemsize
_ORIGIN = struct.Struct(f"<{_ORIGIN_AT}xI{RECORD.itemsize - _ORIGIN_AT - 4}x")


def tuned_keys(snapshot: Snapshot, device: str) -> Collection[str]:
    """Without the ragged sizes on which instances were only checked."""
    probes = {(index,) for index, origin in enumerate(snapshot.origins) if origin.stage == "probe"}
    if not probes or device not in snapshot.tables:
        return snapshot.keys(device)
    records = snapshot.tables[device].records
    return [key for key, packed in records.items() if not probes.issuperset(_ORIGIN.iter_unpack(packed))]


def latest_keys(snapshot: Snapshot, most: int) -> list[tuple[str, str]]:
    """The devices and keys of the problems that were measured last, the latest first."""
    dated = (
        (_SEQUENCE.unpack_from(packed, -RECORD.itemsize)[0], device, key)
        for device, table in snapshot.tables.items()
        for key, packed in table.records.items()
    )
    return [(device, key) for _, device, key in heapq.nlargest(most, dated)]
