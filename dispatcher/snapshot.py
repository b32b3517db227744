"""Everything that selection reads, as one immutable value. An update returns a new snapshot that shares the rest."""

import hashlib
import json
from collections import ChainMap, Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..kernels.device import Device, parse_device
from ..kernels.instance import OWN_LIBRARY, Instance, content_id
from ..kernels.ranges import ProblemRange
from .builds import Build, Builds, extended, tag
from .claims import Claim, claim_key, is_claim, standing_claims
from .predictor.model import Model
from .records import read_range
from .results import RECORD, UNPACK_RECORDS, Origin, Records, Results, Run, merged, stripped

T = TypeVar("T")

MAX_DERIVED = 2048  # callers choose toolchains and constraints, and so how much is derived
MAX_LATEST = 2048
_MASK = (1 << 64) - 1
_GIST = attrgetter(*(name for name in Origin._fields if name != "node"))


@dataclass(frozen=True)
class Policy:
    """What operators and the fleet have decided. It applies when a question is asked, so it can be taken back."""

    revoked_instances: frozenset[str] = frozenset()
    revoked_nodes: frozenset[str] = frozenset()
    toolchains: Mapping[str, str] = field(default_factory=dict)  # the current one, by device
    # By device and library, the versions that nodes use now.
    libraries: Mapping[tuple[str, str], frozenset[str]] = field(default_factory=dict)
    lifted: frozenset[str] = frozenset()  # the keys of claims
    claims: tuple[Claim, ...] | None = None  # those of the whole or a later snapshot, in place of this one's own


@dataclass(frozen=True, eq=False)
class Table:
    """One device's measurements."""

    # By problem key, RECORDs in order of sequence. Bytes cost a third of what an array object does.
    records: Mapping[str, bytes] = field(default_factory=dict)
    # The earliest sequence of each (instance, origin), which says who has run what under which toolchain.
    firsts: Mapping[tuple[int, int], int] = field(default_factory=dict)
    counts: Mapping[str, int] = field(default_factory=dict)  # by operation
    digest: int = 0  # a sum over the records, so that their order of arrival does not show
    # The keys whose records say something of other problems too: where probes were run, and where a claim was made.
    probed: frozenset[str] = frozenset()
    disputed: frozenset[str] = frozenset()
    # The ranges that have been tuned: each one's id in the database, and its key with the sizes that were timed.
    ranges: frozenset[tuple[int, str]] = frozenset()
    newest: int = 0  # the greatest sequence
    # The digest before the last update, and the keys that it added to, so that a refresh need not compare them all.
    update: tuple[int, Collection[str]] | None = None

    def reaching_others(self) -> frozenset[str]:
        """The keys whose records bear on other problems' answers."""
        return self.probed | self.disputed | _timed_in(self.ranges)


@dataclass(frozen=True, eq=False)
class Snapshot:
    instances: Sequence[Instance] = ()
    origins: Sequence[Origin] = ()
    tables: Mapping[str, Table] = field(default_factory=dict)
    models: Mapping[tuple[str, str], Model] = field(default_factory=dict)  # by device and operation
    policy: Policy = Policy()
    builds: Builds = field(default_factory=dict)
    # What selection derives from all but the timings. Updates that leave that alone hand it on.
    derived: dict[Any, Any] = field(default_factory=dict, repr=False)

    @property
    def devices(self) -> list[str]:
        return sorted(self.tables)

    @property
    def saved_for(self) -> list[str]:
        """The devices that it answers for. A subset also has results of its device's family."""
        return list(self.policy.toolchains) or self.devices

    @property
    def count(self) -> int:
        return sum(sum(table.counts.values()) for table in self.tables.values())

    def table(self, device: str) -> Table:
        return self.tables.get(device, _EMPTY)

    def keys(self, device: str) -> Collection[str]:
        return self.table(device).records.keys()

    def records(self, device: str, key: str) -> bytes:
        return self.tables.get(device, _EMPTY).records.get(key, b"")

    def runs(self, device: str, key: str) -> Iterator[Run]:
        """What trusted nodes have reported of one problem, in order."""
        revoked = self.policy.revoked_nodes
        for sequence, instance, index, _, _, _, date, code, launch in UNPACK_RECORDS(self.records(device, key)):
            if (origin := self.origins[index]).node not in revoked:
                yield Run(self.instances[instance], device, key, origin, code, launch, sequence, date)

    def derive(self, name: Hashable, work: Callable[[], T]) -> T:
        """What `work` gives, which is kept for as long as only timings are added."""
        value: T | None = self.derived.get(name)
        if value is None:
            if len(self.derived) > MAX_DERIVED:
                self.derived.clear()
            value = self.derived[name] = work()
        return value

    @staticmethod
    def tables_of(device: Device) -> tuple[str, ...]:
        """The names whose results serve a device: its own, then its family's."""
        return _names(device.arch, device.units, device.model)

    @cached_property
    def version(self) -> str:
        parts = [
            {device: table.digest for device, table in self.tables.items()},
            {" ".join(scope): model.id for scope, model in self.models.items()},
            self.derive("frame digest", self._frame_digest),
        ]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]

    def _frame_digest(self) -> str:
        policy = self.policy
        return content_id(
            [sorted(names) for names in (policy.revoked_instances, policy.revoked_nodes, policy.lifted)],
            dict(policy.toolchains),
            sorted((scope, sorted(versions)) for scope, versions in policy.libraries.items()),
            [(claim_key(claim.run), claim.confirmed) for claim in self.claims],
            sorted(build for builds in self.trusted_builds.values() for build in builds),
        )

    def stamp(self, device: Device, key: str) -> object:
        """While this compares equal, the answers for the problem stay the same."""
        epoch = self.derived.get("epoch") or self.derived.setdefault("epoch", object())
        return epoch, *[self.records(name, key) for name in self.tables_of(device)]

    def changed_since(self, earlier: "Snapshot") -> set[str]:
        """The keys whose records differ, on any device."""
        changed: set[str] = set()
        for device in self.tables.keys() | earlier.tables.keys():
            table, older = self.table(device), earlier.table(device)
            now, before = table.records, older.records
            if now is before:
                continue
            if table.update and table.update[0] == older.digest:
                changed.update(table.update[1])
            else:
                changed.update(key for key in now.keys() | before.keys() if now.get(key) != before.get(key))
        return changed

    @property
    def claims(self) -> tuple[Claim, ...]:
        """Those that stand, the oldest first, whichever release's code they are on."""
        return self.derive("claims", self._own_claims) if self.policy.claims is None else self.policy.claims

    def _own_claims(self) -> tuple[Claim, ...]:
        places = [(device, key) for device, table in self.tables.items() for key in table.disputed]
        runs = (run for place in places for run in self.runs(*place))
        claims = standing_claims(runs, self.trusted_builds, self.policy.lifted) if places else ()
        return tuple(sorted(claims, key=lambda claim: claim.run.sequence))

    @property
    def trusted_builds(self) -> Builds:
        """Without those that only revoked nodes reported, and without the nodes' names."""

        def find() -> Builds:
            revoked = self.policy.revoked_nodes
            every = (build for builds in self.builds.values() for build in builds if build.node not in revoked)
            return extended({}, (build._replace(node="") if build.node else build for build in every))

        return self.derive("builds", find)

    def toolchain(self, device: str) -> str:
        """The device's current toolchain: the policy's, else the one that came last. Late results do not undo that."""

        def last_to_come() -> str:
            return [*dict.fromkeys(["", *(origin.node_toolchain for _, origin in self.verdicts(device))])][-1]

        if (toolchain := self.policy.toolchains.get(device)) is not None:
            return toolchain
        return self.derive(("toolchain", device), last_to_come) if device in self.tables else ""

    def verdicts(self, device: str) -> list[tuple[Instance, Origin]]:
        """What trusted daemons have reported of each instance, whichever node said it, in the order first said."""

        def find() -> list[tuple[Instance, Origin]]:
            trusted = {
                index: origin._replace(node="")
                for index, origin in enumerate(self.origins)
                if origin.stage != "import" and origin.node not in self.policy.revoked_nodes
            }
            firsts = self.tables[device].firsts
            pairs = dict.fromkeys((i, trusted[o]) for i, o in sorted(firsts, key=firsts.__getitem__) if o in trusted)
            return [(self.instances[i], origin) for i, origin in pairs]

        return self.derive(("verdicts", device), find) if device in self.tables else []

    def with_policy(self, policy: Policy) -> "Snapshot":
        return self if policy == self.policy else replace(self, policy=policy, derived={})

    def with_models(self, models: Mapping[tuple[str, str], Model]) -> "Snapshot":
        return replace(self, models={**self.models, **models}, derived={}) if models else self

    def under(self, current: "Snapshot") -> "Snapshot":
        """This snapshot with a later one's revocations and claims, and what that knows of its instances' code."""
        later = current.policy
        policy = replace(
            self.policy,
            revoked_instances=later.revoked_instances,
            revoked_nodes=later.revoked_nodes,
            claims=current.claims,
        )
        names = {*self.builds, *(claim.run.instance.id for claim in current.claims)}
        builds = {**self.builds, **{name: known for name, known in current.trusted_builds.items() if name in names}}
        return replace(self, policy=policy, builds=builds, derived={})

    def after(self, earlier: "Snapshot") -> "Snapshot":
        """This snapshot, with what an earlier copy has derived if the two differ only in their timings."""
        return replace(self, derived=earlier.derived) if self._frame() == earlier._frame() else self

    def _frame(self) -> object:
        tables = {
            device: (table.firsts, table.ranges, {key: table.records.get(key) for key in table.reaching_others()})
            for device, table in self.tables.items()
        }
        models = {scope: model.id for scope, model in self.models.items()}
        return self.instances, self.origins, tables, models, self.policy, self.builds

    def with_results(self, *batches: Results) -> "Snapshot":
        """Add measurements and builds. Their order does not matter, and those already here are passed over."""
        builds = extended(self.builds, (build for batch in batches for build in batch.builds))
        results = merged(batches, self.instances, self.origins)
        devices: dict[str, dict[int, str]] = {}
        for index, (device, key) in results.problems.items():
            devices.setdefault(device, {})[index] = key
        tables = dict(self.tables)
        same = builds is self.builds or all(self._knows(build) for batch in batches for build in batch.builds)
        for device, keys in devices.items():
            rows = results.rows if len(devices) == 1 else results.rows[np.isin(results.rows["problem"], list(keys))]
            before = self.table(device)
            table = tables[device] = _extended(before, rows, results)
            reaching = table.reaching_others().intersection(keys.values())
            same &= all(table.records[key] == before.records.get(key) for key in reaching)
            same = same and (table.firsts is before.firsts or self._has_heard(device, rows, results))
        for device, number, key in (tuned for batch in batches for tuned in batch.ranges):
            if (number, key) not in (table := tables.get(device, _EMPTY)).ranges:
                digest = (table.digest + tag(f"{number} {key}")) & _MASK
                tables[device], same = replace(table, ranges=table.ranges | {(number, key)}, digest=digest), False
        if builds is self.builds and all(table is self.tables.get(device) for device, table in tables.items()):
            return self
        instances, origins = tuple(results.instances.values()), tuple(results.origins.values())
        return Snapshot(instances, origins, tables, self.models, self.policy, builds, self.derived if same else {})

    def _knows(self, build: Build) -> bool:
        return build._replace(node="") in self.trusted_builds.get(build.instance, ())

    def _has_heard(self, device: str, rows: Records, results: Results) -> bool:
        """Whether these say only what some node has said of their instances before, as a new node's mostly do."""
        if not self.derived:
            return False  # there is nothing to hand on
        firsts, revoked = self.table(device).firsts, self.policy.revoked_nodes

        news: dict[tuple[Any, ...], set[int]] = {}  # the instances of which each thing is said
        for instance, index in set(rows[["instance", "origin"]].tolist()):
            if (instance, index) not in firsts:
                if (said := results.origins[index]).outcome != "ok" or said.stage == "import":
                    return False
                news.setdefault(_GIST(said), set()).add(instance)
        # Not from `verdicts`, which reads the pairs of every node, where the first few nodes mostly settle it.
        for gist, unheard in news.items():
            alike = (at for at, each in enumerate(self.origins) if _GIST(each) == gist and each.node not in revoked)
            while unheard and (at := next(alike, None)) is not None:
                unheard -= {instance for instance in unheard if (instance, at) in firsts}
        return not any(news.values())

    def subset(self, device: Device | str, keys: Iterable[str] | None = None) -> "Snapshot":
        """What answers one device's questions. With `keys`, only what tuning those problems or ranges needs."""
        known = parse_device(device) if isinstance(device, str) else device
        names = self.tables_of(known)
        tables = {name: table for name, table in self.tables.items() if name in names}
        if keys is not None:
            wanted = set(keys)
            tables = {name: _narrowed(table, wanted) for name, table in tables.items()}
        models = {scope: model for scope, model in self.models.items() if parse_device(scope[0]).arch == known.arch}
        policy, builds, digest = self.derive(("subset", known.name), lambda: self._subset_frame(known))
        return Snapshot(self.instances, self.origins, tables, models, policy, builds, {"frame digest": digest})

    def _subset_frame(self, device: Device) -> tuple[Policy, Builds, str]:
        """Every poll of every client asks for this."""
        names = self.tables_of(device)
        claims = tuple(
            claim
            for claim in self.claims
            if claim.run.instance.library != OWN_LIBRARY or parse_device(claim.run.device).arch == device.arch
        )
        policy = replace(
            self.policy,
            toolchains={device.name: self.toolchain(device.name)},
            libraries={scope: versions for scope, versions in self.policy.libraries.items() if scope[0] in names},
            lifted=frozenset(),
            claims=claims,
        )
        used = {self.instances[instance].id for name in names for instance, _ in self.table(name).firsts}
        used |= {claim.run.instance.id for claim in claims}
        builds = {name: known for name, known in self.trusted_builds.items() if name in used}
        return policy, builds, Snapshot(policy=policy, builds=builds)._frame_digest()


_EMPTY = Table()


@lru_cache(maxsize=1024)
def _names(arch: str, units: int, model: str) -> tuple[str, ...]:
    device = Device(arch, units, model)
    return (device.name, device.family.name) if device.model else (device.name,)


def _narrowed(table: Table, wanted: set[str]) -> Table:
    operations = {key.partition(":")[0] for key in wanted}
    asked = [each for key in wanted if ".." in key and (each := read_range(key))]
    earlier = [pair for pair in table.ranges if any(_overlap(read_range(pair[1]), each) for each in asked)]
    wanted = wanted.union(_timed_in(frozenset(earlier)), *(_keys_of(each.ladder) for each in asked))
    kept = wanted | {key for key in table.probed | table.disputed if key.partition(":")[0] in operations}
    records = {key: table.records[key] for key in kept if key in table.records}
    probed, disputed = table.probed & kept, table.disputed & kept
    return replace(table, records=records, probed=probed, disputed=disputed, ranges=frozenset(), update=None)


def _overlap(one: ProblemRange | None, other: ProblemRange) -> bool:
    return one is not None and one.op == other.op and (one.largest in other or other.largest in one)


@lru_cache(maxsize=64)
def _timed_in(ranges: frozenset[tuple[int, str]]) -> frozenset[str]:
    return frozenset().union(*(_keys_of(tuned) for _, key in ranges if (tuned := read_range(key))))


@lru_cache(maxsize=4096)
def _keys_of(listed: ProblemRange) -> frozenset[str]:
    return frozenset(listed.at(sizes).key for sizes in listed.points())


def _extended(table: Table, rows: Records, results: Results) -> Table:
    problems = results.problems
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
    probed, disputed = (
        known.union(problems[problem][1] for problem in np.unique(rows["problem"][chosen]).tolist())
        for known, chosen in zip(
            (table.probed, table.disputed),
            far_reaching(rows, list(results.origins.values())),
            strict=True,
        )
    )
    digest = (table.digest + _digest(rows)) & _MASK
    newest = max(table.newest, int(rows["sequence"].max()))
    update = table.digest, [problems[problem][1] for problem in np.unique(rows["problem"]).tolist()]
    firsts = _earliest(table.firsts, rows)
    return Table(records, firsts, dict(counts), digest, probed, disputed, table.ranges, newest, update)


def far_reaching(rows: Records, origins: Sequence[Origin]) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Which rows are probes, and which are claims."""
    probes, claims = np.zeros((2, len(origins)), bool)
    for index in np.flatnonzero(np.bincount(rows["origin"])).tolist():  # a report uses few of a fleet's origins
        probes[index], claims[index] = origins[index].stage == "probe", is_claim(origins[index])
    return probes[rows["origin"]], claims[rows["origin"]]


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
    if not earlier:
        return firsts
    # A large fleet has a pair for each node and instance, too many to copy for each report. They lie under the latest.
    layers: Sequence[Any] = firsts.maps if isinstance(firsts, ChainMap) else ({}, firsts)
    latest, rest = layers
    if len(latest) + len(earlier) < min(MAX_LATEST, len(rest)):
        return ChainMap({**latest, **earlier}, rest)
    return {**rest, **latest, **earlier}


def _digest(rows: Records) -> int:
    # The times are mixed in so that two databases with the same ids differ.
    mixed = rows["sequence"].astype(np.uint64) << np.uint64(32) ^ np.nan_to_num(rows["time_us"]).view(np.uint32)
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        mixed = (mixed ^ mixed >> np.uint64(29)) * np.uint64(multiplier)
    return int(mixed.sum())
