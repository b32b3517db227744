"""What the measurements of one problem say: a ranking for each device, protocol and toolchain."""

import struct
from collections.abc import Sequence, Set
from dataclasses import dataclass
from math import hypot, inf
from typing import Literal, NamedTuple

from ..kernels.device import Device
from ..kernels.instance import OWN_LIBRARY, Instance
from ..kernels.measurement import Stage
from ..kernels.problem import Problem
from .catalogue import Catalogue, catalogue
from .snapshot import Snapshot

Source = Literal["measured", "imported", "stale", "predicted", "default"]
MEANINGS: dict[Source, str] = {
    "measured": "verified and timed on this device, with the current toolchain",
    "imported": "timed by another tool",
    "stale": "timed under an older toolchain or source",
    "predicted": "chosen by a model of other results",
    "default": "chosen by an analytical model, as nothing has been learned yet",
}
SOURCES = tuple(MEANINGS)  # the preferred first

# A challenger has to win by this many standard errors, and by the least gain. The samples of one round share its
# clocks and its buffers, so they understate how far two rounds differ; the least gain covers that.
CONFIDENCE = 3.0
LEAST_GAIN = 0.01
# A win inside the margin still counts if it keeps coming back: what it exceeds this share of the margin by adds up.
ALLOWANCE = 0.5

_RECORD = struct.Struct("<qIIffqI")
_Scope = tuple[bool, bool, str, str]  # imported, of an older source or library, protocol, toolchain


class Entry(NamedTuple):
    instance: Instance
    time_us: float
    noise: float  # the standard error, as a share of the time
    workspace_bytes: int | None
    stage: Stage
    date: int  # Unix seconds; 0: not known


@dataclass(frozen=True, slots=True)
class Ranking:
    source: Source
    device: str
    protocol: str
    toolchain: str
    entries: list[Entry]  # the incumbent, the other finalists, then the rest; each part by time
    sequence: int  # of the newest measurement


class Findings(NamedTuple):
    rankings: Sequence[Ranking]  # the preferred first
    failed: Set[str]  # ids that must not be served for this problem


_NOTHING = Findings((), frozenset())


def rankings(snapshot: Snapshot, device: Device, problem: Problem, toolchain: str | None = None) -> list[Ranking]:
    return list(findings(snapshot, device, problem, toolchain).rankings)


def findings(snapshot: Snapshot, device: Device, problem: Problem, toolchain: str | None = None) -> Findings:
    tables = snapshot.tables_of(device)
    name, key = tables[0], problem.key
    if not (snapshot.records(name, key) or snapshot.records(tables[-1], key)):
        return _NOTHING
    found: list[Ranking] = []
    failed: set[str] = set()
    doubted: set[str] = set()
    current = snapshot.toolchain(name) if toolchain is None else toolchain
    for table in tables:
        contests, wrong = _contests(snapshot, table, key, catalogue(problem, device))
        failed |= wrong
        for (imported, outdated, protocol, used), contest in contests.items():
            source: Source = "stale"
            if imported or (table != name and not outdated):
                source = "imported"
            elif used == current and not outdated:
                source = "measured"
                failed |= contest.failed
            doubted |= contest.failed
            found.append(Ranking(source, table, protocol, used, contest.ranked(), contest.sequence))
    if failed:
        for ranking in found:
            ranking.entries[:] = [entry for entry in ranking.entries if entry.instance.id not in failed]
    if doubted:
        # Another tool's failure, or an older toolchain's, stands unless the instance has run this problem somewhere.
        failed |= doubted - {entry.instance.id for ranking in found for entry in ranking.entries}
    found.sort(key=lambda r: (SOURCES.index(r.source), r.device != name, r.toolchain != current, -r.sequence))
    return Findings([ranking for ranking in found if ranking.entries], failed)


def _contests(snapshot: Snapshot, device: str, key: str, own: Catalogue) -> tuple[dict[_Scope, "_Contest"], set[str]]:
    contests: dict[_Scope, _Contest] = {}
    wrong = set()
    instances, origins = snapshot.instances, snapshot.origins
    barred, revoked, superseded = snapshot.barred, snapshot.policy.revoked_nodes, snapshot.superseded(device)
    for sequence, index, origin, time_us, noise, workspace_bytes, date in _RECORD.iter_unpack(
        snapshot.records(device, key)
    ):
        outcome, stage, protocol, toolchain, node, _ = origins[origin]
        instance = instances[index]
        if node in revoked or instance.id in barred:
            continue
        imported = stage == "import"
        if imported:
            scope = True, False, protocol, toolchain
        elif instance.library == OWN_LIBRARY:
            scope = False, instance.id not in own.by_id, protocol, toolchain
        else:
            scope = False, (instance.library, toolchain) in superseded, protocol, origins[origin].node_toolchain
        contest = contests.get(scope) or contests.setdefault(scope, _Contest())
        contest.sequence = sequence
        if outcome != "ok":
            contest.fail(instance.id)
            if outcome == "wrong" and not imported:
                wrong.add(instance.id)
        elif 0 < time_us < inf:
            workspace = None if workspace_bytes < 0 else workspace_bytes
            contest.add(Entry(instance, time_us, noise, workspace, stage, date), node)
    return contests, wrong


class _Contest:
    """Comparable measurements, replayed in order, so that every replica finds the same incumbent."""

    __slots__ = ("failed", "finalists", "incumbent", "latest", "leads", "node", "round", "sequence")

    def __init__(self) -> None:
        self.latest: dict[str, Entry] = {}
        self.failed: set[str] = set()
        self.round: dict[str, Entry] = {}  # finals that were timed together
        self.finalists: dict[str, Entry] = {}  # the last whole round
        self.leads: dict[str, float] = {}  # of each challenger over the incumbent, in margins
        self.incumbent = self.node = ""
        self.sequence = 0

    def fail(self, instance: str) -> None:
        self.failed.add(instance)
        for entries in (self.latest, self.round, self.finalists):
            entries.pop(instance, None)

    def add(self, entry: Entry, node: str) -> None:
        instance = entry.instance.id
        if self.round and (entry.stage != "final" or instance in self.round or node != self.node):
            self._judge()
        self.failed.discard(instance)
        self.latest[instance] = entry
        if entry.stage == "final":
            self.round[instance] = entry
            self.node = node

    def _judge(self) -> None:
        entries, self.round = self.round, {}
        # An incumbent that was not timed again defends itself with its last time.
        holder = entries.get(self.incumbent) or self.finalists.get(self.incumbent)
        if holder is not None:
            entries[self.incumbent] = holder
            self.leads = {name: self._lead(entry, holder) for name, entry in entries.items() if entry is not holder}
        winners = [name for name in entries if holder is None or self.leads.get(name, 0) > 1]
        if winners:
            self.incumbent = min(winners, key=lambda name: entries[name].time_us)
            self.leads = {}
        self.finalists = entries

    def _lead(self, challenger: Entry, holder: Entry) -> float:
        margin = max(LEAST_GAIN, CONFIDENCE * hypot(challenger.noise, holder.noise))
        gain = (holder.time_us / challenger.time_us - 1) / margin
        return gain + max(0.0, self.leads.get(challenger.instance.id, 0.0) - ALLOWANCE)

    def ranked(self) -> list[Entry]:
        if self.round:
            self._judge()
        finalists = sorted(self.finalists.values(), key=lambda e: (e.instance.id != self.incumbent, e.time_us))
        rest = [entry for name, entry in self.latest.items() if name not in self.finalists]
        return finalists + sorted(rest, key=lambda entry: entry.time_us)
