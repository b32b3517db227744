"""Snapshots as bytes. Equal contents give equal bytes, whatever order they arrived in.

The format is still that of 0.1.0, so that callers and daemons go on working while a fleet is upgraded. What has been
added since lies where that release does not look: under `evidence` in the header, and in blocks after the models.
The results that it measured are listed under the ids that it knows, which are their source hashes.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..kernels.instance import OWN_LIBRARY, Instance
from .archive import instance_to_plain, pack, unpacked
from .builds import Build, Builds, extended, tag
from .claims import Claim
from .first_release import current_id
from .predictor.model import Model
from .results import RECORD, Origin, Records, Run
from .snapshot import Policy, Snapshot, Table, far_reaching

_TAGS_BYTES = 8  # `code` and `launch`, with which a RECORD ends
_HEAD_BYTES = RECORD.itemsize - _TAGS_BYTES
_PARTS = np.dtype([("head", f"V{_HEAD_BYTES}"), ("tags", f"V{_TAGS_BYTES}")])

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
        blocks += [sizes.tobytes(), rows.view(_PARTS)["head"].tobytes(), pairs[np.lexsort(pairs.T)].tobytes()]
        tags.append(rows.view(_PARTS)["tags"].tobytes())
    scopes, policy = sorted(snapshot.models), snapshot.policy
    header = {
        "instances": [instance_to_plain(instances[index]) for index in listed],
        "origins": [snapshot.origins[index] for index in origins],
        "tables": [
            {"device": device, "counts": sorted(table.counts.items()), "digest": table.digest, "keys": keys[device]}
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


def _places(order: Sequence[int], count: int) -> Integers:
    places = np.zeros(count, np.int64)
    places[order] = range(len(order))
    return places


def _under_released_ids(
    rows: Records, builds: Builds, instances: list[Instance], ids: list[str]
) -> Iterator[tuple[int, int, int]]:
    """Point the rows that 0.1.0 measured at further entries of `instances`, and yield those entries' firsts."""
    released = np.flatnonzero((rows["launch"] == 0) & (rows["code"] != 0))
    if not len(released):
        return
    pairs, where = np.unique(
        rows["instance"][released].astype("<i8") << 32 | rows["code"][released], return_inverse=True
    )
    indices = []
    for pair in pairs.tolist():
        index, code = divmod(pair, 1 << 32)
        sources = [build.source_hash for build in builds.get(ids[index], ()) if tag(build.source_hash) == code]
        indices.append(len(instances) if sources else index)
        if sources:
            instances.append(replace(instances[index], id=sources[0]))
            ids.append(ids[index])
    before = rows["instance"][released]
    rows["instance"][released] = np.array(indices)[where]
    moved = rows[released[rows["instance"][released] != before]]
    moved = moved[np.argsort(moved["sequence"])]
    _, earliest = np.unique(moved["instance"].astype("<i8") << 32 | moved["origin"], return_index=True)
    yield from moved[earliest][["instance", "origin", "sequence"]].tolist()


def _released_bars(snapshot: Snapshot) -> set[str]:
    """All that 0.1.0 must not serve, by the ids that it knows."""
    names = snapshot.policy.revoked_instances | {claim.run.instance.id for claim in snapshot.claims if claim.bars}
    return {*names, *(build.source_hash for name in names for build in snapshot.builds.get(name, ()))}


def _plain_claim(claim: Claim) -> list[Any]:
    return [claim.confirmed, instance_to_plain(claim.run.instance), *claim.run[1:]]


def _read_claim(confirmed: bool, instance: list[Any], device: str, key: str, origin: list[Any], *rest: int) -> Claim:
    return Claim(Run(Instance(*instance), device, key, Origin(*origin), *rest), confirmed)


def load_snapshot(data: bytes) -> Snapshot:
    with unpacked("snapshot", data) as (header, blocks):
        stored, origins = header["tables"], tuple(Origin(*plain) for plain in header["origins"])
        tables_end = 3 * len(stored)
        models_end = tables_end + len(header["models"])
        counts = [np.frombuffer(sizes, "<i8") // _HEAD_BYTES for sizes in blocks[0:tables_end:3]]
        rows = [_widened(heads, blocks[models_end:], place) for place, heads in enumerate(blocks[1:tables_end:3])]
        listed = [Instance(*plain) for plain in header["instances"]]
        evidence = header.get("evidence") or _evidence_of_release(header, listed, rows, counts)
        places: dict[str, int] = {}
        new_instance = np.array([places.setdefault(name, len(places)) for name in evidence["ids"]], np.int64)
        named = zip(evidence["ids"], listed, strict=True)
        instances = tuple({name: each if each.id == name else replace(each, id=name) for name, each in named}.values())
        tables = {}
        for table, sizes, records, triples in zip(stored, counts, rows, blocks[2:tables_end:3], strict=True):
            records["instance"] = new_instance[records["instance"]]
            firsts = np.frombuffer(triples, "<i8").reshape(-1, 3).copy()
            firsts[:, 0] = new_instance[firsts[:, 0]]
            tables[table["device"]] = _table(table, sizes, records, firsts, far_reaching(records, origins))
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


def _widened(heads: memoryview, tags: Sequence[memoryview], place: int) -> Records:
    rows = np.zeros(len(heads) // _HEAD_BYTES, _PARTS)
    rows["head"] = np.frombuffer(heads, _PARTS["head"])
    if tags:
        rows["tags"] = np.frombuffer(tags[place], _PARTS["tags"])
    return rows.view(RECORD)


def _table(
    stored: Mapping[str, Any], counts: Integers, rows: Records, firsts: Integers, marked: Sequence[NDArray[np.bool_]]
) -> Table:
    keys, ends, packed = stored["keys"], np.cumsum(counts), rows.tobytes()
    spans = zip(keys, (ends * RECORD.itemsize).tolist(), (counts * RECORD.itemsize).tolist(), strict=True)
    probed, disputed = (
        frozenset(keys[at] for at in np.unique(np.searchsorted(ends, np.flatnonzero(chosen), "right")).tolist())
        for chosen in marked
    )
    latest_first = firsts[np.argsort(-firsts[:, 2])].tolist()  # so that the earliest of a pair's sequences remains
    return Table(
        {key: packed[end - size : end] for key, end, size in spans},
        {(instance, origin): sequence for instance, origin, sequence in latest_first},
        dict(stored["counts"]),
        stored["digest"],
        probed,
        disputed,
    )


def _evidence_of_release(
    header: Mapping[str, Any], listed: Sequence[Instance], rows: Sequence[Records], counts: Sequence[Integers]
) -> dict[str, Any]:
    """Fill in what a file of 0.1.0 lacks. It says which source each of our results was of, though not which code."""
    ids = {instance.id: instance.id for instance in listed}
    tags = np.array([tag(each.id) if each.library == OWN_LIBRARY else 0 for each in listed], "<u4")
    for table, records, sizes in zip(header["tables"], rows, counts, strict=True):
        records["code"] = tags[records["instance"]]
        used, where = np.unique(records["instance"], return_index=True)
        for index, at in zip(used.tolist(), np.searchsorted(np.cumsum(sizes), where, "right").tolist(), strict=True):
            ids[listed[index].id] = current_id(listed[index], table["device"], table["keys"][at])
    return {
        "ids": list(ids.values()),
        "builds": [Build(name, source_hash, "", "") for source_hash, name in ids.items() if name != source_hash],
        "revoked_instances": [ids.get(name, name) for name in header["revoked_instances"]],
        "libraries": [],
        "lifted": [],
        "claims": None,
    }
