"""Which problems have been tuned. This reads the records as bytes, since ranking them all would take seconds."""

import struct
from collections.abc import Collection

from ..dispatcher.results import RECORD
from ..dispatcher.snapshot import Snapshot

_ORIGIN_AT = RECORD["sequence"].itemsize + RECORD["instance"].itemsize
_ORIGIN = struct.Struct(f"<{_ORIGIN_AT}xI{RECORD.itemsize - _ORIGIN_AT - 4}x")


def tuned_keys(snapshot: Snapshot, device: str) -> Collection[str]:
    """Without the ragged sizes on which instances were only checked."""
    probes = {(index,) for index, origin in enumerate(snapshot.origins) if origin.stage == "probe"}
    if not probes or device not in snapshot.tables:
        return snapshot.keys(device)
    records = snapshot.tables[device].records
    return [key for key, packed in records.items() if not probes.issuperset(_ORIGIN.iter_unpack(packed))]
