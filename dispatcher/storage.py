"""Snapshots as bytes. Equal contents give equal bytes, whatever order they arrived in."""

from typing import Any

import numpy as np

from ..kernels.instance import Instance
from .archive import instance_to_plain, pack, unpacked
from .predictor.model import Model
from .results import RECORD, Origin
from .snapshot import Policy, Snapshot, Table


def dump_snapshot(snapshot: Snapshot) -> bytes:
    pairs = [pair for table in snapshot.tables.values() for pair in table.firsts]
    instances = sorted({instance for instance, _ in pairs}, key=lambda index: snapshot.instances[index].id)
    origins = sorted({origin for _, origin in pairs}, key=snapshot.origins.__getitem__)
    new_instance, new_origin = np.zeros(len(snapshot.instances), np.int64), np.zeros(len(snapshot.origins), np.int64)
    new_instance[instances], new_origin[origins] = range(len(instances)), range(len(origins))
    tables: list[dict[str, Any]] = []
    blocks = []
    for device, table in sorted(snapshot.tables.items()):
        keys = sorted(table.records)
        records = np.frombuffer(bytearray().join([table.records[key] for key in keys]), RECORD)
        records["instance"], records["origin"] = new_instance[records["instance"]], new_origin[records["origin"]]
        firsts = np.array([(*pair, sequence) for pair, sequence in table.firsts.items()], "<i8").reshape(-1, 3)
        firsts[:, 0], firsts[:, 1] = new_instance[firsts[:, 0]], new_origin[firsts[:, 1]]
        sizes = np.array([len(table.records[key]) for key in keys], "<i8")
        tables.append({"device": device, "counts": sorted(table.counts.items()), "digest": table.digest, "keys": keys})
        blocks += [sizes.tobytes(), records.tobytes(), firsts[np.lexsort(firsts.T)].tobytes()]
    scopes = sorted(snapshot.models)
    header = {
        "instances": [instance_to_plain(snapshot.instances[index]) for index in instances],
        "origins": [snapshot.origins[index] for index in origins],
        "tables": tables,
        "models": scopes,
        "revoked_instances": sorted(snapshot.policy.revoked_instances),
        "revoked_nodes": sorted(snapshot.policy.revoked_nodes),
        "toolchains": sorted(snapshot.policy.toolchains.items()),
    }
    return pack("snapshot", header, [*blocks, *(snapshot.models[scope].to_bytes() for scope in scopes)])


def load_snapshot(data: bytes) -> Snapshot:
    with unpacked("snapshot", data) as (header, blocks):
        remaining = iter(blocks)
        tables = {}
        for table in header["tables"]:
            sizes, packed, firsts = np.frombuffer(next(remaining), "<i8"), next(remaining), next(remaining)
            spans = zip(table["keys"], np.cumsum(sizes).tolist(), sizes.tolist(), strict=True)
            triples = np.frombuffer(firsts, "<i8").reshape(-1, 3).tolist()
            tables[table["device"]] = Table(
                {key: bytes(packed[end - size : end]) for key, end, size in spans},
                {(instance, origin): sequence for instance, origin, sequence in triples},
                dict(table["counts"]),
                table["digest"],
            )
        models = {(device, op): Model.from_bytes(bytes(next(remaining))) for device, op in header["models"]}
        revoked = frozenset(header["revoked_instances"]), frozenset(header["revoked_nodes"])
        return Snapshot(
            tuple(Instance(*plain) for plain in header["instances"]),
            tuple(Origin(*plain) for plain in header["origins"]),
            tables,
            models,
            Policy(*revoked, dict(header["toolchains"])),
        )
