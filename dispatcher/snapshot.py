"""Everything that selection reads, as one immutable value. An update returns a new snapshot that shares the rest."""

import hashlib
import json
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..kernels.device import Device, parse_device
from ..kernels.instance import OWN_LIBRARY, Instance
from .predictor.model import Model
from .results import RECORD, Origin, Records, Results, merged, stripped

_MASK = (1 << 64) - 1


@dataclass(frozen=True)
class Policy:
    """What an operator has decided. It applies when a question is asked, so it can be taken back."""

    revoked_instances: frozenset[str] = frozenset()
    revoked_nodes: frozenset[str] = frozenset()
    toolchains: Mapping[str, str] = field(default_factory=dict)  # the current one, by device


@dataclass(frozen=True, eq=False)
class Table:
    """One device's measurements."""

    # By problem key, RECORDs in order of sequence. Bytes cost a third of what an array object does.
    records: Mapping[str, bytes] = field(default_factory=dict)
    # The earliest sequence of each (instance, origin), which is all that verdicts across shapes need.
    firsts: Mapping[tuple[int, int], int] = field(default_factory=dict)
    counts: Mapping[str, int] = field(default_factory=dict)  # by operation
    digest: int = 0  # a sum over the records, so that their order of arrival does not show


@dataclass(frozen=True, eq=False)
class Snapshot:
    instances: Sequence[Instance] = ()
    origins: Sequence[Origin] = ()
    tables: Mapping[str, Table] = field(default_factory=dict)
    models: Mapping[tuple[str, str], Model] = field(default_factory=dict)  # by device and operation
    policy: Policy = Policy()
    # What selection derives from all but the records. Updates that leave that alone hand it on.
    derived: dict[Any, Any] = field(default_factory=dict, repr=False)

    @property
    def devices(self) -> list[str]:
        return sorted(self.tables)

    @property
    def count(self) -> int:
        return sum(sum(table.counts.values()) for table in self.tables.values())

    def keys(self, device: str) -> Collection[str]:
        return self.tables.get(device, _EMPTY).records.keys()

    def records(self, device: str, key: str) -> bytes:
        return self.tables.get(device, _EMPTY).records.get(key, b"")

    @staticmethod
    def tables_of(device: Device) -> tuple[str, ...]:
        """The names whose results serve a device: its own, then its family's."""
        return _names(device.arch, device.units, device.model)

    @cached_property
    def version(self) -> str:
        parts = [
            {device: table.digest for device, table in self.tables.items()},
            {" ".join(scope): model.id for scope, model in self.models.items()},
            [sorted(self.policy.revoked_instances), sorted(self.policy.revoked_nodes), dict(self.policy.toolchains)],
        ]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]

    def stamp(self, device: Device, key: str) -> object:
        """While this compares equal, the answers for the problem stay the same."""
        epoch = self.derived.get("epoch") or self.derived.setdefault("epoch", object())
        return epoch, *[self.records(name, key) for name in self.tables_of(device)]

    @property
    def barred(self) -> frozenset[str]:
        """The ids that are never served: revoked, or found wrong twice by a node that is trusted."""
        if (barred := self.derived.get("barred")) is None:
            wrong = {
                index
                for index, origin in enumerate(self.origins)
                if origin.outcome == "wrong" and origin.reproduced and origin.node not in self.policy.revoked_nodes
            }
            pairs = (pair for table in self.tables.values() for pair in table.firsts) if wrong else ()
            found = {self.instances[instance].id for instance, origin in pairs if origin in wrong}
            barred = self.derived["barred"] = self.policy.revoked_instances | found
        return frozenset(barred)

    def toolchain(self, device: str) -> str:
        """The device's current toolchain: the policy's, else the one that came last. Late results do not undo that."""
        if (toolchain := self.policy.toolchains.get(device, self.derived.get(("toolchain", device)))) is None:
            arrivals = list(dict.fromkeys(origin.node_toolchain for _, origin in self._verdicts(device)))
            toolchain = self.derived["toolchain", device] = arrivals[-1] if arrivals else ""
        return str(toolchain)

    def superseded(self, device: str) -> frozenset[tuple[str, str]]:
        """The (library, joint toolchain) pairs where a later version of the library has come since."""
        if (superseded := self.derived.get(("superseded", device))) is None:
            arrivals = dict.fromkeys((i.library, o.node_toolchain, o.toolchain) for i, o in self._verdicts(device))
            newest = {(library, node): joint for library, node, joint in arrivals}
            pairs = frozenset((library, joint) for library, node, joint in arrivals if joint != newest[library, node])
            superseded = self.derived["superseded", device] = pairs
        return frozenset(superseded)

    def _verdicts(self, device: str) -> list[tuple[Instance, Origin]]:
        """What trusted daemons have reported of each instance, whichever node said it, in the order first said."""
        if device not in self.tables:
            return []
        verdicts: list[tuple[Instance, Origin]] | None = self.derived.get(("verdicts", device))
        if verdicts is None:
            trusted = {
                index: origin._replace(node="")
                for index, origin in enumerate(self.origins)
                if origin.stage != "import" and origin.node not in self.policy.revoked_nodes
            }
            firsts = self.tables[device].firsts
            pairs = dict.fromkeys((i, trusted[o]) for i, o in sorted(firsts, key=firsts.__getitem__) if o in trusted)
            verdicts = self.derived["verdicts", device] = [(self.instances[i], origin) for i, origin in pairs]
        return verdicts

    def passed(self, device: str, toolchain: str | None = None) -> frozenset[str]:
        """The ids that were checked here and found right; for our own, on ragged sizes."""
        if toolchain is None:
            toolchain = self.toolchain(device)
        if (passed := self.derived.get(("passed", device, toolchain))) is not None:
            return frozenset(passed)
        right, doubted = set(), set()
        for instance, origin in self._verdicts(device):
            if origin.node_toolchain != toolchain:
                continue
            if origin.outcome == "ok":
                if origin.stage == "probe" or instance.library != OWN_LIBRARY:
                    right.add(instance.id)
            elif origin.outcome == "wrong" or (origin.stage == "probe" and origin.outcome != "unsupported"):
                doubted.add(instance.id)
        passed = frozenset(right - doubted - self.barred)
        if right or toolchain == self.toolchain(device):  # callers name toolchains, and unknown ones must take no room
            self.derived["passed", device, toolchain] = passed
        return passed

    def with_policy(self, policy: Policy) -> "Snapshot":
        return self if policy == self.policy else replace(self, policy=policy, derived={})

    def with_models(self, models: Mapping[tuple[str, str], Model]) -> "Snapshot":
        return replace(self, models={**self.models, **models}, derived={}) if models else self

    def under(self, current: "Snapshot") -> "Snapshot":
        """This snapshot with the bars and revocations of a later one."""
        instances = self.policy.revoked_instances | current.barred
        nodes = self.policy.revoked_nodes | current.policy.revoked_nodes
        return self.with_policy(Policy(instances, nodes, self.policy.toolchains))

    def after(self, earlier: "Snapshot") -> "Snapshot":
        """This snapshot, with what an earlier copy has derived if the two differ only in their records."""
        return replace(self, derived=earlier.derived) if self._frame() == earlier._frame() else self

    def _frame(self) -> object:
        firsts = {device: table.firsts for device, table in self.tables.items()}
        models = {scope: model.id for scope, model in self.models.items()}
        return self.instances, self.origins, firsts, models, self.policy

    def with_results(self, *batches: Results) -> "Snapshot":
        """Add measurements. Their order does not matter, and those already here are passed over."""
        results = merged(batches, self.instances, self.origins)
        if not len(results.rows):
            return self
        devices: dict[str, list[int]] = {}
        for index, (device, _) in results.problems.items():
            devices.setdefault(device, []).append(index)
        tables = dict(self.tables)
        for device, indices in devices.items():
            rows = results.rows if len(devices) == 1 else results.rows[np.isin(results.rows["problem"], indices)]
            tables[device] = _extended(tables.get(device, _EMPTY), rows, results.problems)
        if all(table is self.tables.get(device) for device, table in tables.items()):
            return self
        same = all(table.firsts is self.tables.get(device, _EMPTY).firsts for device, table in tables.items())
        instances, origins = tuple(results.instances.values()), tuple(results.origins.values())
        return Snapshot(instances, origins, tables, self.models, self.policy, self.derived if same else {})

    def subset(self, device: Device | str, keys: Iterable[str] | None = None) -> "Snapshot":
        """What answers one device's questions; with `keys`, only those problems keep their measurements."""
        known = parse_device(device) if isinstance(device, str) else device
        names = self.tables_of(known)
        tables = {name: table for name, table in self.tables.items() if name in names}
        if keys is not None:
            wanted = list(keys)
            for name, table in tables.items():
                records = {key: table.records[key] for key in wanted if key in table.records}
                tables[name] = replace(table, records=records)
        models = {scope: model for scope, model in self.models.items() if parse_device(scope[0]).arch == known.arch}
        toolchains = {known.name: self.toolchain(known.name)}
        policy = Policy(self.barred, self.policy.revoked_nodes, toolchains)
        return Snapshot(self.instances, self.origins, tables, models, policy)


_EMPTY = Table()


@lru_cache(maxsize=1024)
def _names(arch: str, units: int, model: str) -> tuple[str, ...]:
    device = Device(arch, units, model)
    return (device.name, device.family.name) if device.model else (device.name,)


def _extended(table: Table, rows: Records, problems: Mapping[int, tuple[str, str]]) -> Table:
    rows = rows[np.lexsort((rows["sequence"], rows["problem"]))]
    repeated = (np.diff(rows["sequence"]) == 0) & (np.diff(rows["problem"]) == 0)
    if repeated.any():
        rows = rows[np.concatenate(([True], ~repeated))]
    starts = np.flatnonzero(np.diff(rows["problem"], prepend=-1))
    ends = [*starts[1:].tolist(), len(rows)]
    packed = stripped(rows).tobytes()
    fresh = np.ones(len(rows), bool)
    records = dict(table.records)
    counts = Counter(table.counts)
    for problem, start, end in zip(rows["problem"][starts].tolist(), starts.tolist(), ends, strict=True):
        key = problems[problem][1]
        new = packed[start * RECORD.itemsize : end * RECORD.itemsize]
        old = records.get(key, b"")
        if old:
            new, fresh[start:end] = _interleaved(old, new)
        records[key] = new
        counts[key.partition(":")[0]] += (len(new) - len(old)) // RECORD.itemsize
    if not fresh.any():
        return table
    if not fresh.all():
        rows = rows[fresh]
    return Table(records, _earliest(table.firsts, rows), dict(counts), (table.digest + _digest(rows)) & _MASK)


def _interleaved(old: bytes, new: bytes) -> tuple[bytes, NDArray[np.bool_] | bool]:
    """One problem's records in order, and which of the new ones were not there."""
    before, after = np.frombuffer(old, RECORD), np.frombuffer(new, RECORD)
    if before["sequence"][-1] < after["sequence"][0]:
        return old + new, True
    fresh = ~np.isin(after["sequence"], before["sequence"])
    both = np.concatenate((before, after[fresh]))
    return both[np.argsort(both["sequence"])].tobytes(), fresh


def _earliest(firsts: Mapping[tuple[int, int], int], rows: Records) -> Mapping[tuple[int, int], int]:
    order = np.argsort(rows["sequence"])
    pairs, where = np.unique((rows["instance"].astype(np.int64) << 32 | rows["origin"])[order], return_index=True)
    seen = zip(pairs.tolist(), rows["sequence"][order[where]].tolist(), strict=True)
    found = {divmod(pair, 1 << 32): sequence for pair, sequence in seen}
    earlier = {pair: sequence for pair, sequence in found.items() if sequence < firsts.get(pair, sequence + 1)}
    return {**firsts, **earlier} if earlier else firsts


def _digest(rows: Records) -> int:
    # The times are mixed in so that two databases with the same ids differ.
    mixed = rows["sequence"].astype(np.uint64) << np.uint64(32) ^ np.nan_to_num(rows["time_us"]).view(np.uint32)
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        mixed = (mixed ^ mixed >> np.uint64(29)) * np.uint64(multiplier)
    return int(mixed.sum())
