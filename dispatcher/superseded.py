"""Which measurements later ones have replaced, so that no answer would change without them."""

from collections import ChainMap
from collections.abc import Iterator
from dataclasses import replace
from typing import cast

import numpy as np

from ..kernels.device import Device, parse_device
from ..kernels.problem import Problem
from .ranking import findings
from .records import read_key
from .results import RECORD, UNPACK_RECORDS
from .snapshot import Snapshot


def superseded(snapshot: Snapshot, *, other_toolchains: bool = False) -> Iterator[int]:
    """Their ids. Failures, probes and all results of a problem that has a claim are kept.

    With `other_toolchains`, a problem that is measured under its device's toolchain loses its results under the others.
    """
    for name, table in snapshot.tables.items():
        device = parse_device(name)
        for key in table.records:
            if key not in table.disputed and (problem := read_key(key)) is not None:
                # SQLite would give the greatest id out again.
                yield from _of_problem(snapshot, device, problem, other_toolchains) - {table.newest}


def _of_problem(snapshot: Snapshot, device: Device, problem: Problem, other_toolchains: bool) -> set[int]:
    current = snapshot.toolchain(device.name)
    if other_toolchains:
        rankings = findings(snapshot, device, problem).rankings
        other_toolchains = any(ranking.source == "measured" for ranking in rankings)
    brief, finals, outdated = set[int](), set[int](), set[int]()
    later: set[tuple[object, ...]] = set()
    toolchains = {current}
    records = snapshot.records(device.name, problem.key)
    for sequence, instance, index, *_, code, launch in reversed(list(UNPACK_RECORDS(records))):
        origin = snapshot.origins[index]
        if origin.outcome != "ok" or origin.stage == "probe" or origin.node in snapshot.policy.revoked_nodes:
            continue
        ran = instance, origin.stage == "import", origin.protocol, origin.toolchain, code, launch
        if other_toolchains and origin.stage != "import" and origin.node_toolchain != current:
            outdated.add(sequence)
            continue
        if ran in later:
            (finals if origin.stage == "final" else brief).add(sequence)
        later.add(ran)
        toolchains.add(current if origin.stage == "import" else origin.node_toolchain)
    # An incumbent may owe its place to an earlier round of finals.
    for dropped in filter(None, (brief | finals, brief)):
        before, after = (_without(snapshot, device, problem, ids) for ids in (outdated, outdated | dropped))
        if all(
            _answers(before, device, problem, each) == _answers(after, device, problem, each) for each in toolchains
        ):
            return outdated | dropped
    return outdated


def _without(snapshot: Snapshot, device: Device, problem: Problem, ids: set[int]) -> Snapshot:
    table = snapshot.table(device.name)
    rows = np.frombuffer(table.records[problem.key], RECORD)
    records = {problem.key: rows[~np.isin(rows["sequence"], list(ids))].tobytes()}
    tables = {
        **snapshot.tables,
        device.name: replace(table, records=ChainMap(records, cast(dict[str, bytes], table.records))),
    }
    return replace(snapshot, tables=tables)


def _answers(snapshot: Snapshot, device: Device, problem: Problem, toolchain: str) -> object:
    rankings, failed = findings(snapshot, device, problem, toolchain)
    return [(each.basis, each.protocol, each.toolchain, each.finished, each.entries) for each in rankings], failed
