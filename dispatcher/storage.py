"""Snapshots as bytes. Equal contents give equal bytes, whatever order they arrived in.

The format is still that of 0.1.0, so that callers and daemons go on working while a fleet is upgraded. What has been
added since lies where that release does not look: under `evidence` in the header, and in blocks after the models.
The results that it measured are listed under the ids that it knows, which are their source hashes.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..kernels.errors import TilepickError
from ..kernels.instance import OWN_LIBRARY, Instance
from .archive import instance_to_plain, pack, unpacked
from .builds import Build, Builds, extended, tag
from .claims import Claim
from .first_release import current_id
from .predictor.model import Model
from .results import RECORD, Origin, Records, Run
from .snapshot import Policy, Snapshot, Table, far_reaching

_HEAD = np.dtype(RECORD.descr[:-2])  # a RECORD without `code` and `launch`, which are stored apart
_HEAD_BYTES = _HEAD.itemsize
_KEYS_AT_ONCE = 2000  # whose records are put together, so that loading holds no third copy of them all

Integers = NDArray[np.int64]


def dump_snapshot(snapshot: Snapshot) -> bytes:
    tables = dict(sorted(snapshot.tables.items()))
    keys = {device: sorted(table.records) for device, table in tables.items()}
    instances = list(snapshot.instances)
    ids = [instance.id for instance in instances]
    records, firsts = {}, {}
    for device, table in tables.items():
        records[device] = np.frombuffer(bytearray().join([table.records[key] for key in keys[device]]), RECORD)
        triples = [(*pair, sequence) for pair, sequence in table.firsts.items()]
        triples += _under_released_ids(records[device], snapshot.builds, instances, ids)
        firsts[device] = np.array(triples, "<i8").reshape(-1, 3)
    used = np.concatenate([np.empty((0, 3), "<i8"), *firsts.values()])
    listed = sorted(np.unique(used[:, 0]).tolist(), key=lambda index: instances[index].id)
    origins = sorted(np.unique(used[:, 1]).tolist(), key=snapshot.origins.__getitem__)
    new_instance, new_origin = _places(listed, len(instances)), _places(origins, len(snapshot.origins))
    blocks, tags = [], []
    for device, table in tables.items():
        rows, pairs = records[device], firsts[device]
        rows["instance"], rows["origin"] = new_instance[rows["instance"]], new_origin[rows["origin"]]
        pairs[:, 0], pairs[:, 1] = new_instance[pairs[:, 0]], new_origin[pairs[:, 1]]
        sizes = np.array([len(table.records[key]) for key in keys[device]], "<i8") // RECORD.itemsize * _HEAD_BYTES
        blocks += [sizes.tobytes(), _words(rows)[:, :-2].tobytes(), pairs[np.lexsort(pairs.T)].tobytes()]
        tags.append(_words(rows)[:, -2:].tobytes())
    scopes, policy = sorted(snapshot.models), snapshot.policy
    header = {
        "instances": [instance_to_plain(instances[index]) for index in listed],
        "origins": [snapshot.origins[index] for index in origins],
        "tables": [
            {"device": device, "counts": sorted(table.counts.items()), "digest": table.digest, "keys": keys[device]}
            | ({"ranges": sorted(table.ranges)} if table.ranges else {})
            for device, table in tables.items()
        ],
        "models": scopes,
        "revoked_instances": sorted(_released_bars(snapshot)),
        "revoked_nodes": sorted(policy.revoked_nodes),
        "toolchains": sorted(policy.toolchains.items()),
        "evidence": {
            "ids": [ids[index] for index in listed],
            "builds": sorted(build for builds in snapshot.builds.values() for build in builds),
            "revoked_instances": sorted(policy.revoked_instances),
            "libraries": sorted((*scope, sorted(versions)) for scope, versions in policy.libraries.items()),
            "lifted": sorted(policy.lifted),
            "claims": policy.claims and [_plain_claim(claim) for claim in policy.claims],
        },
    }
    return pack("snapshot", header, [*blocks, *(snapshot.models[scope].to_bytes() for scope in scopes), *tags])


def _words(rows: Records) -> NDArray[np.uint32]:
    """A view that NumPy copies many times faster than it does named fields."""
    return rows.view("<u4").reshape(-1, rows.itemsize // 4)


def _places(order: Sequence[int], count: int) -> Integers:
    places = np.zeros(count, np.int64)
    places[order] = range(len(order))
    return places


def _under_released_ids(
    rows: Records, builds: Builds, instances: list[Instance], ids: list[str]
) -> Iterator[tuple[int, int, int]]:
    """Point the rows that 0.1.0 measured at further entries of `instances`, and yield those entries' firsts."""
    released = np.flatnonzero((rows["launch"] == 0) & (rows["code"] != 0))
    sources = {
        index << 32 | tag(build.source_hash): build.source_hash
        for index, name in enumerate(ids if len(released) else ())
        for build in builds.get(name, ())
    }
    if not sources:
        return
    known = np.array(sorted(sources))
    pairs = rows["instance"][released].astype("<i8") << 32 | rows["code"][released]
    places = np.searchsorted(known, pairs) % len(known)
    found = known[places] == pairs
    released, places = released[found], places[found]
    used = np.flatnonzero(np.bincount(places))
    listed = rows["instance"][released] = _places(used.tolist(), len(known))[places] + len(instances)
    for pair in known[used].tolist():
        instances.append(replace(instances[pair >> 32], id=sources[pair]))
        ids.append(ids[pair >> 32])
    order = np.argsort(rows["sequence"][released], kind="stable")
    _, earliest = np.unique((listed << 32 | rows["origin"][released])[order], return_index=True)
    yield from rows[released[order[earliest]]][["instance", "origin", "sequence"]].tolist()


def _released_bars(snapshot: Snapshot) -> set[str]:
    """All that 0.1.0 must not serve, by the ids that it knows."""
    names = snapshot.policy.revoked_instances | {claim.run.instance.id for claim in snapshot.claims if claim.bars}
    return {*names, *(build.source_hash for name in names for build in snapshot.builds.get(name, ()))}


def _plain_claim(claim: Claim) -> list[Any]:
    return [claim.confirmed, instance_to_plain(claim.run.instance), *claim.run[1:]]


def _read_claim(confirmed: bool, instance: list[Any], device: str, key: str, origin: list[Any], *rest: int) -> Claim:
    return Claim(Run(Instance(*instance), device, key, Origin(*origin), *rest), confirmed)


def read_snapshot(path: Path) -> Snapshot:
    try:
        return load_snapshot(path.read_bytes())
    except TilepickError as error:
        raise TilepickError(f"{path}: {error}") from None


def load_snapshot(data: bytes) -> Snapshot:
    with unpacked("snapshot", data) as (header, blocks):
        stored, origins = header["tables"], tuple(Origin(*plain) for plain in header["origins"])
        tables_end = 3 * len(stored)
        models_end = tables_end + len(header["models"])
        ends = [np.cumsum(np.frombuffer(sizes, "<i8") // _HEAD_BYTES) for sizes in blocks[0:tables_end:3]]
        heads = [np.frombuffer(block, _HEAD) for block in blocks[1:tables_end:3]]
        tags = [np.frombuffer(block, "<u4").reshape(-1, 2) for block in blocks[models_end:]]
        listed = [Instance(*plain) for plain in header["instances"]]
        if (evidence := header.get("evidence")) is None:
            evidence, tags = _evidence_of_release(header, listed, heads, ends)
        places: dict[str, int] = {}
        new_instance = np.array([places.setdefault(name, len(places)) for name in evidence["ids"]], "<u4")
        named = zip(evidence["ids"], listed, strict=True)
        instances = tuple({name: each if each.id == name else replace(each, id=name) for name, each in named}.values())
        tables = {
            table["device"]: _table(table, ends[at], heads[at], tags[at], blocks[3 * at + 2], new_instance, origins)
            for at, table in enumerate(stored)
        }
        scopes = map(tuple, header["models"])
        models = dict(
            zip(scopes, (Model.from_bytes(bytes(each)) for each in blocks[tables_end:models_end]), strict=True)
        )
        claims = evidence["claims"]
        policy = Policy(
            frozenset(evidence["revoked_instances"]),
            frozenset(header["revoked_nodes"]),
            dict(header["toolchains"]),
            {(device, library): frozenset(versions) for device, library, versions in evidence["libraries"]},
            frozenset(evidence["lifted"]),
            None if claims is None else tuple(_read_claim(*claim) for claim in claims),
        )
        builds = extended({}, (Build(*build) for build in evidence["builds"]))
        return Snapshot(instances, origins, tables, models, policy, builds)


def _table(
    stored: Mapping[str, Any],
    ends: Integers,
    heads: Records,
    tags: NDArray[np.uint32],
    triples: memoryview,
    new_instance: NDArray[np.uint32],
    origins: Sequence[Origin],
) -> Table:
    keys, bounds = stored["keys"], np.concatenate(([0], ends))
    records: dict[str, bytes] = {}
    for at in range(0, len(keys), _KEYS_AT_ONCE):
        part = bounds[at : at + _KEYS_AT_ONCE + 1]
        words = np.hstack((_words(heads[part[0] : part[-1]]), tags[part[0] : part[-1]]))
        rows = words.reshape(-1).view(RECORD)
        rows["instance"] = new_instance[rows["instance"]]
        packed, offsets = words.tobytes(), ((part - part[0]) * RECORD.itemsize).tolist()
        records.update(zip(keys[at : at + _KEYS_AT_ONCE], (packed[a:b] for a, b in pairwise(offsets)), strict=True))
    probed, disputed = (
        frozenset(keys[at] for at in np.unique(np.searchsorted(ends, np.flatnonzero(chosen), "right")).tolist())
        for chosen in far_reaching(heads, origins)
    )
    firsts = np.frombuffer(triples, "<i8").reshape(-1, 3).copy()
    firsts[:, 0] = new_instance[firsts[:, 0]]
    latest_first = firsts[np.argsort(-firsts[:, 2])].tolist()  # so that the earliest of a pair's sequences remains
    earliest = {(instance, origin): sequence for instance, origin, sequence in latest_first}
    ranges = frozenset((number, key) for number, key in stored.get("ranges", ()))
    newest = int(heads["sequence"].max(initial=0))
    return Table(records, earliest, dict(stored["counts"]), stored["digest"], probed, disputed, ranges, newest)


def _evidence_of_release(
    header: Mapping[str, Any], listed: Sequence[Instance], heads: Sequence[Records], ends: Sequence[Integers]
) -> tuple[dict[str, Any], list[NDArray[np.uint32]]]:
    """What a file of 0.1.0 lacks, and its tags. It says which source each of our results was of, but not which code."""
    ids = {instance.id: instance.id for instance in listed}
    for table, rows, table_ends in zip(header["tables"], heads, ends, strict=True):
        used, where = np.unique(rows["instance"], return_index=True)
        for index, at in zip(used.tolist(), np.searchsorted(table_ends, where, "right").tolist(), strict=True):
            ids[listed[index].id] = current_id(listed[index], table["device"], table["keys"][at])
    tags = np.array([(tag(each.id) if each.library == OWN_LIBRARY else 0, 0) for each in listed], "<u4").reshape(-1, 2)
    evidence = {
        "ids": list(ids.values()),
        "builds": [Build(name, source_hash, "", "") for source_hash, name in ids.items() if name != source_hash],
        "revoked_instances": [ids.get(name, name) for name in header["revoked_instances"]],
        "libraries": [],
        "lifted": [],
        "claims": None,
    }
    return evidence, [tags[rows["instance"]] for rows in heads]
