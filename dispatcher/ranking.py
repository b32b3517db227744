"""What the measurements of one problem say: a ranking for each device, protocol and toolchain."""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field
from math import hypot, inf
from operator import attrgetter
from typing import Literal, NamedTuple

from ..kernels.device import Device, parse_device
from ..kernels.instance import OWN_LIBRARY, Instance
from ..kernels.measurement import SEARCH_PROTOCOL, Stage
from ..kernels.problem import Problem
from . import standing
from .catalogue import catalogue
from .results import UNPACK_RECORDS, Origin
from .snapshot import Snapshot
from .standing import Change

Source = Literal["measured", "range", "imported", "stale", "predicted", "default"]
MEANINGS: dict[Source, str] = {
    "measured": "verified and timed on this device, as it would run now",
    "range": "verified on this device, and chosen from timings at the sizes on either side",
    "imported": "timed by another tool",
    "stale": "timed with other code, another launch or another toolchain",
    "predicted": "chosen by a model of other results",
    "default": "chosen by a built-in model, as too little has been learned here",
}
SOURCES = tuple(MEANINGS)  # the preferred first

# A challenger has to win by this many standard errors, and by the least gain. The samples of one round share its
# clocks and its buffers, so they understate how far two rounds differ; the least gain covers that.
CONFIDENCE = 3.0
LEAST_GAIN = 0.01
# A win inside the margin still counts if it keeps coming back: what it exceeds this share of the margin by adds up.
ALLOWANCE = 0.5

_Scope = tuple[bool, str, str]  # imported, protocol, toolchain


class Entry(NamedTuple):
    instance: Instance
    time_us: float
    noise: float  # the standard error, as a share of the time
    workspace_bytes: int | None
    date: int  # Unix seconds; 0: not known
    origin: Origin
    code: int  # the tags of its evidence key
    launch: int

    @property
    def stage(self) -> Stage:
        return self.origin.stage


class Changes:
    """Says how what one problem's results ran differs from what would run now. Working out a launch takes time."""

    __slots__ = ("_device", "_launches", "_problem", "_snapshot")

    def __init__(self, snapshot: Snapshot, device: str, problem: Problem) -> None:
        self._snapshot = snapshot
        self._device = parse_device(device)
        self._problem = problem
        self._launches: dict[tuple[str, int], Change] = {}

    def __call__(self, entry: Entry, *, launch: bool = True) -> Change:
        instance, origin, device = entry.instance, entry.origin, self._device
        if origin.stage == "import":
            return ""
        if instance.library != OWN_LIBRARY:
            gone = standing.withdrawn(self._snapshot, device.name, instance, origin)
            return "library" if gone else ""
        if standing.measured_only_here(self._snapshot, instance.id):
            return ""
        if (kernel := catalogue(self._problem, device).find(instance)) is None:
            return "code"
        if (change := standing.code_change(self._snapshot, kernel, origin.toolchain, entry.code)) or not launch:
            return change
        if (known := self._launches.get((instance.id, entry.launch))) is None:
            known = standing.launch_change(kernel, instance, self._problem, device, entry.code, entry.launch)
            self._launches[instance.id, entry.launch] = known
        return known


@dataclass(frozen=True, slots=True)
class Ranking:
    basis: Source  # the source of those entries that have not changed
    device: str
    protocol: str
    toolchain: str
    entries: list[Entry]  # the incumbent, the other finalists, then the rest; each part by time
    sequence: int  # of the newest measurement
    finished: bool  # otherwise the search was cut short, and its best may be far from the best
    change: Changes = field(compare=False)

    @property
    def source(self) -> Source:
        """Of its winner."""
        return "stale" if self.change(self.entries[0]) or not self.finished else self.basis


class Findings(NamedTuple):
    rankings: Sequence[Ranking]  # the preferred first
    failed: Set[str]  # ids that must not be served for this problem


_NOTHING = Findings((), frozenset())


def rankings(snapshot: Snapshot, device: Device, problem: Problem, toolchain: str | None = None) -> list[Ranking]:
    return list(findings(snapshot, device, problem, toolchain).rankings)


def findings(snapshot: Snapshot, device: Device, problem: Problem, toolchain: str | None = None) -> Findings:
    tables = snapshot.tables_of(device)
    name, key = tables[0], problem.key
    if not (snapshot.records(name, key) or snapshot.records(tables[-1], key) or snapshot.policy.claims):
        return _NOTHING
    found: list[Ranking] = []
    failed: set[str] = set()
    doubted: set[str] = set()
    current = snapshot.toolchain(name) if toolchain is None else toolchain
    if snapshot.claims:
        failed.update(*(standing.wrong_on(snapshot, table, key, current) for table in tables))
    for table in tables:
        if not (records := snapshot.records(table, key)):
            continue
        change = Changes(snapshot, table, problem)
        contests = _contests(snapshot, records, standing.barred(snapshot, current), change)
        for (imported, protocol, used), contest in contests.items():
            basis: Source = "imported" if imported or table != name else "measured" if used == current else "stale"
            if basis == "measured":
                failed |= contest.failed
            doubted |= contest.failed
            entries = contest.ranked()
            finished = imported or contest.searched or not _is_searched(protocol, entries)
            found.append(Ranking(basis, table, protocol, used, entries, contest.sequence, finished, change))
    if failed:
        for ranking in found:
            ranking.entries[:] = [entry for entry in ranking.entries if entry.instance.id not in failed]
    if doubted:
        # Another tool's failure, or an older toolchain's, stands unless the instance has run this problem somewhere.
        failed |= doubted - {entry.instance.id for ranking in found for entry in ranking.entries}
    if len(found) > 1:
        # The newest first; but only our own protocol has the baseline in it, and winners that a client can launch.
        found.sort(key=lambda r: (not r.protocol.startswith(SEARCH_PROTOCOL), -r.sequence))
        found.sort(key=lambda r: (SOURCES.index(r.basis), r.device != name, r.toolchain != current))
    return Findings([ranking for ranking in found if ranking.entries], failed)


def _is_searched(protocol: str, entries: Sequence[Entry]) -> bool:
    """Our search ends in a round of finals. Another tool may time each instance just once."""
    return protocol.startswith(SEARCH_PROTOCOL) or any(entry.instance.library == OWN_LIBRARY for entry in entries)


def _contests(
    snapshot: Snapshot, records: bytes, barred: Set[str], change: Callable[[Entry], Change]
) -> dict[_Scope, "_Contest"]:
    contests: dict[_Scope, _Contest] = {}
    instances, revoked, last = snapshot.instances, snapshot.policy.revoked_nodes, -1
    new = tuple.__new__  # a third of what calling Entry costs
    for sequence, index, place, time_us, noise, workspace_bytes, date, code, launch in UNPACK_RECORDS(records):
        if place != last:  # most records follow one of the same origin
            origin, last = snapshot.origins[place], place
            outcome, stage, protocol, _, node, _ = origin
            scope = stage == "import", protocol, origin.node_toolchain
            contest = contests.get(scope) or contests.setdefault(scope, _Contest(change))
        if node in revoked:
            continue
        contest.sequence = sequence
        instance = instances[index]
        workspace = None if workspace_bytes < 0 else workspace_bytes
        entry = new(Entry, (instance, time_us, noise, workspace, date, origin, code, launch))
        if outcome != "ok":
            if outcome != "wrong" or stage == "import":  # a daemon's is a claim, which may have fallen since
                contest.fail(entry)
        elif instance.id in barred:
            contest.searched |= stage == "final"
        elif 0 < time_us < inf:
            if stage == "final" or contest.round or contest.failed or instance.id in contest.latest:
                contest.add(entry, instance.id, stage == "final", node)
            else:  # a first screening, as most are
                contest.latest[instance.id] = entry
        else:
            contest.failed.discard(instance.id)
    return contests


class _Contest:
    """Comparable measurements, replayed in order, so that every replica finds the same incumbent."""

    __slots__ = (
        "change", "failed", "finalists", "incumbent", "latest", "leads", "node", "round", "searched", "sequence",
    )  # fmt: skip

    def __init__(self, change: Callable[[Entry], Change]) -> None:
        self.change = change
        self.latest: dict[str, Entry] = {}
        self.failed: set[str] = set()
        self.round: dict[str, Entry] = {}  # finals that were timed together
        self.finalists: dict[str, Entry] = {}  # the last whole round
        self.leads: dict[str, float] = {}  # of each challenger over the incumbent, in margins
        self.incumbent = self.node = ""
        self.sequence = 0
        self.searched = False  # whether there have been finals

    def fail(self, run: Entry) -> None:
        instance = run.instance.id
        if self.change(run) in ("", "unbuilt"):
            self.failed.add(instance)
        elif (before := self.latest.get(instance)) is None or not _ran_the_same(before, run):
            return  # it was another release's code that failed
        for entries in (self.latest, self.round, self.finalists):
            entries.pop(instance, None)

    def add(self, entry: Entry, instance: str, final: bool, node: str) -> None:
        if self.round and (not final or instance in self.round or node != self.node):
            self._judge()
        before = self.latest.get(instance)
        if before and not _ran_the_same(before, entry) and self.change(entry) and not self.change(before):
            return  # another release's time says nothing against ours
        if self.failed and instance in self.failed and not self.change(entry):
            self.failed.remove(instance)
        self.latest[instance] = entry
        if final:
            self.round[instance] = entry
            self.node, self.searched = node, True

    def _judge(self) -> None:
        entries, self.round = self.round, {}
        # An incumbent that was not timed again defends itself with its last time, if that still holds.
        holder = entries.get(self.incumbent)
        if holder is None and (last := self.finalists.get(self.incumbent)) and not self.change(last):
            holder = entries[self.incumbent] = last
        if holder is not None:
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
        return finalists + sorted(rest, key=attrgetter("time_us"))


def _ran_the_same(one: Entry, other: Entry) -> bool:
    return one.code == other.code and one.launch == other.launch and one.origin.toolchain == other.origin.toolchain
