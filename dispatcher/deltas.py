"""What a snapshot has that a caller's earlier copy lacks, so that a refresh costs what has changed.

The service keeps nothing about its callers, and results are not stored in the order of their ids. So a delta may be
incomplete, which its version shows. The caller then asks for one that goes further back, and at last for everything.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from .archive import pack, unpacked
from .builds import extended
from .results import RECORD, ROW, Results
from .snapshot import Snapshot, Table
from .storage import dump_snapshot, load_snapshot

# The id of the newest measurement and of the newest range, whether all builds are wanted, and the models held.
SINCE = r"^[0-9]{1,19}\.[0-9]{1,19}\.[01](\.[0-9a-f]{20}){0,100}$"
OVERLAPS = (0, 500, 20_000)  # measurements that each attempt asks for again

_SEQUENCE_BYTES = RECORD["sequence"].itemsize


def attempts(held: Snapshot) -> Iterator[str]:
    """What to ask for, the cheapest first."""
    newest = max((table.newest for table in held.tables.values()), default=0)
    newest_range = max((number for table in held.tables.values() for number, _ in table.ranges), default=0)
    models = sorted(model.id for model in held.models.values())[:100]
    for overlap in OVERLAPS:
        yield ".".join(map(str, [max(newest - overlap, 0), 0 if overlap else newest_range, int(overlap > 0), *models]))


def dump_delta(snapshot: Snapshot, since: str) -> bytes:
    after, after_range, all_builds, *held_models = since.split(".")
    tables = {device: _later(table, int(after), int(after_range)) for device, table in snapshot.tables.items()}
    named = {snapshot.instances[instance].id for table in tables.values() for instance, _ in table.firsts}
    builds = {name: known for name, known in snapshot.builds.items() if all_builds == "1" or name in named}
    models = {scope: model for scope, model in snapshot.models.items() if model.id not in held_models}
    part = Snapshot(snapshot.instances, snapshot.origins, tables, models, snapshot.policy, builds)
    return pack("delta", {"version": snapshot.version, "all_builds": all_builds == "1"}, [dump_snapshot(part)])


def _later(table: Table, after: int, after_range: int) -> Table:
    records, firsts = {}, {}
    for key, packed in table.records.items() if table.newest > after else ():
        if int.from_bytes(packed[-RECORD.itemsize : _SEQUENCE_BYTES - RECORD.itemsize], "little") > after:
            rows = np.frombuffer(packed, RECORD)
            rows = rows[rows["sequence"] > after]
            records[key] = rows.tobytes()
            firsts.update({pair: table.firsts[pair] for pair in rows[["instance", "origin"]].tolist()})
    return Table(records, firsts, ranges=frozenset(pair for pair in table.ranges if pair[0] > after_range))


def apply_delta(held: Snapshot, content: bytes) -> Snapshot | None:
    """None if that does not give the snapshot that the delta was taken from."""
    with unpacked("delta", content) as (header, (block,)):
        part, version, all_builds = load_snapshot(bytes(block)), header["version"], header["all_builds"]
    snapshot = held.with_results(_results(part)).with_models(part.models).with_policy(part.policy)
    more = (build for known in part.builds.values() for build in known)
    builds = part.builds if all_builds else extended(held.builds, more)
    if builds is not held.builds and builds != held.builds:
        snapshot = replace(snapshot, builds=builds, derived={})
    return snapshot if snapshot.version == version else None


def _results(part: Snapshot) -> Results:
    places = [(device, key) for device, table in part.tables.items() for key in table.records]
    packed = [part.records(*place) for place in places]
    records = np.frombuffer(b"".join(packed), RECORD)
    rows = np.empty(len(records), ROW)
    rows[list(RECORD.names or ())] = records
    rows["problem"] = np.repeat(np.arange(len(places)), [len(each) // RECORD.itemsize for each in packed])
    ranges = [(device, *pair) for device, table in part.tables.items() for pair in table.ranges]
    instances, origins = dict(enumerate(part.instances)), dict(enumerate(part.origins))
    return Results(rows, dict(enumerate(places)), instances, origins, ranges=ranges)
