"""The one answer to "which instance?", for the service and for the dispatcher inside a caller's process."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice
from typing import Any, NamedTuple

from ..kernels.cached import cached
from ..kernels.device import Device
from ..kernels.errors import TilepickError
from ..kernels.instance import OWN_LIBRARY, VENDOR_LIBRARY, Instance
from ..kernels.kernel import Kernel
from ..kernels.problem import Problem
from ..kernels.toolchain.code import Code
from . import standing
from .builds import code_hashes, tag
from .candidates import Candidate, Constraints, Pool, models_for, pools
from .catalogue import catalogue
from .gaps import Option
from .intervals import Interval, RangeTable, tables_for
from .predictor import cost_model, scoring
from .predictor.model import Range
from .ranking import Entry, Findings, Ranking, Source, findings
from .records import write_problem
from .results import rounded
from .snapshot import Snapshot
from .standing import CHANGES, Change

__all__ = [
    "TIMED_HERE",
    "VENDOR_LIBRARY",
    "Alternative",
    "Constraints",
    "NoInstance",
    "Selection",
    "is_vendor",
    "select",
]

UNCONSTRAINED = Constraints()
NEARLY = 1.01  # times the expected time of the best unchecked instance, up to which a verified one goes first
TIMED_HERE: tuple[Source, ...] = ("measured", "range")  # whose winners were verified and compared as they run now

# The share of a call's time that tuning is expected to save, where no model says better.
EXPECTED_GAIN: dict[Source, float] = {
    "measured": 0.02,
    "range": 0.01,
    "imported": 0.05,
    "stale": 0.03,
    "predicted": 0.1,
    "default": 0.25,
}


class NoInstance(TilepickError):
    """Nothing that is known can run the problem within the caller's constraints."""


def is_vendor(instance: Instance) -> bool:
    return instance.library == VENDOR_LIBRARY


class Alternative(NamedTuple):
    instance: Instance
    time_us: float
    kernel: Kernel | None = None  # for our own instances

    def to_json(self) -> dict[str, Any]:
        return {"instance": _instance_json(self.instance), "time_us": rounded(self.time_us)}


@dataclass(eq=False)
class Selection:
    """An answer. Callers share these, so treat them as read-only; what costs time is worked out when first read."""

    device: Device
    problem: Problem
    instance: Instance
    source: Source
    time_us: float
    verified: bool  # checked on this device and toolchain; otherwise check it before trusting its output
    kernel: Kernel | None
    alternatives: Sequence[Alternative]
    is_miss: bool  # tuning the problem would improve on this answer
    _basis: "Pool | dict[str, Any]"  # what predicted it, or the evidence of its measurement

    @cached
    def launch(self) -> dict[str, Any] | None:
        return None if self.kernel is None else self.kernel.launch(self.problem, self.device)

    @cached
    def evidence(self) -> dict[str, Any]:
        pool = self._basis
        if isinstance(pool, dict):
            return dict(pool)
        evidence: dict[str, Any] = {"model": "analytical", "candidates": len(pool.candidates), "uncertainty": 1.0}
        if pool.model is not None and (network := pool.model.network) is not None:
            borrowed = pool.model_device not in Snapshot.tables_of(self.device)
            evidence |= {
                "model": pool.model.id,
                "model_device": pool.model_device,
                "uncertainty": rounded(network.uncertainty(self.problem) + 0.3 * borrowed),
                "expected_loss": rounded(network.loss + 0.05 * borrowed),
            }
        elif pool.network is not None:
            evidence |= {"model": "prior", "expected_loss": rounded(pool.network.loss)}
        if pool.protocol:
            evidence["protocol"] = pool.protocol
        if self.kernel is not None and self.verified:
            known = code_hashes(pool.builds.get(self.kernel.id, ()), self.kernel.source_hash, pool.toolchain)
            evidence |= {"code_hashes": known} if known else {}
        elif self.verified:
            evidence["library_versions"] = pool.versions[self.instance.id]
        return evidence

    @property
    def beats_baseline(self) -> bool:
        """Whether it was timed beside the vendor's default and did not lose. Otherwise the caller's kernel runs."""
        return self.source in TIMED_HERE and self.evidence.get("gain_over_vendor", 0) >= 1

    def check_code(self, code: Code) -> None:
        """Raises TilepickError unless this is the code object that was verified. Call it before the first launch."""
        known = self.evidence.get("code_hashes")
        if known and not code.is_among(known):
            raise TilepickError(
                f"{self.instance.name} was verified as the code object {known[0]}, but is {code.key} here: "
                "use the compiler or bundle that the daemons use"
            )

    def check_version(self, version: str) -> None:
        """Likewise for another library's instance, given what `Provider.version_of` says of it here."""
        known = self.evidence.get("library_versions")
        if known and version not in known:
            raise TilepickError(f"{self.instance.name} was verified with {known[0]!r}, but has {version!r} here")

    @property
    def stake_us(self) -> float:
        """The time that tuning is expected to save in each call."""
        gain = EXPECTED_GAIN[self.source]
        if self.source == "predicted" and "expected_loss" in self.evidence:
            gain = min(self.evidence["expected_loss"] + 0.1 * self.evidence["uncertainty"], EXPECTED_GAIN["default"])
        return self.time_us * gain

    def to_json(self, *, launch: bool = True) -> dict[str, Any]:
        return {
            "device": self.device.name,
            "problem": write_problem(self.problem),
            "instance": _instance_json(self.instance),
            "source": self.source,
            "verified": self.verified,
            "time_us": rounded(self.time_us),
            "evidence": self.evidence,
            "launch": self.launch if launch else None,
            "alternatives": [each.to_json() for each in self.alternatives],
        }


def select(
    snapshot: Snapshot, device: Device, problem: Problem, constraints: Constraints = UNCONSTRAINED, top: int = 3
) -> Selection:
    """The best instance, with up to `top - 1` alternatives that were compared with it on equal terms."""
    found = findings(snapshot, device, problem, constraints.toolchain)
    timed = _Timed(snapshot, device, problem, constraints, found).best(max(top, 1)) if found.rankings else None
    if timed is not None and timed.source == "measured":
        return timed
    if selection := from_range(snapshot, device, problem, constraints, found.failed, top) or timed:
        return selection
    every = pools(snapshot, device, problem.specialisation, constraints)
    for pool in every:
        if guesses := _guesses(snapshot, pool, problem, constraints, found.failed, top):
            # Another library's instance is known only through the model, however little that has learned.
            is_foreign = guesses[0].kernel is None and not is_vendor(guesses[0].instance)
            unlearned = None
            if not (is_foreign or pool.is_guide_to(problem) or pool.unlearned is every[-1]):
                unlearned = _unlearned(snapshot, (pool, every[-1]), problem, constraints, found.failed, top)
            return unlearned or _predicted(pool, problem, guesses)
    limits = " within the given constraints" if constraints != UNCONSTRAINED else ""
    hint = _hint(snapshot, device, problem, constraints)
    raise NoInstance(f"no known instance can run {problem} on {device.name}{limits}{hint}")


def from_range(
    snapshot: Snapshot, device: Device, problem: Problem, constraints: Constraints, failed: Set[str], top: int
) -> Selection | None:
    for table in tables_for(snapshot, device, problem, constraints):
        if (sizes := table.range.sizes_of(problem)) is None or (interval := table.find(snapshot, sizes)) is None:
            continue
        usable = (
            option
            for option in interval.options
            if option.instance.id not in failed and table.admits(snapshot, option, problem)
        )
        if options := list(islice(usable, max(top, 1))):
            instance, kernel, time_us, *_ = winner = options[0]
            others = [Alternative(each.instance, each.time_us, each.kernel) for each in options[1:]]
            evidence = _range_evidence(snapshot, table, interval, winner)
            return Selection(device, problem, instance, "range", time_us, True, kernel, others, False, evidence)
    return None


def _range_evidence(snapshot: Snapshot, table: RangeTable, interval: Interval, option: Option) -> dict[str, Any]:
    """Shared by all the sizes of the interval."""
    if (evidence := table.evidences.get((interval.last, option.instance.id))) is None:
        evidence = table.evidence(interval, option)
        if option.kernel is None:
            evidence["library_versions"] = [option.entry.origin.library_version]
        elif known := _code_hashes(snapshot, option.kernel, table.toolchain, option.entry):
            evidence["code_hashes"] = known
        table.evidences[interval.last, option.instance.id] = evidence
    return evidence


def _code_hashes(snapshot: Snapshot, kernel: Kernel, toolchain: str, timed: Entry | None) -> list[str]:
    """Of the code that was timed, or else of that which passed its probes."""
    known = code_hashes(snapshot.trusted_builds.get(kernel.id, ()), kernel.source_hash, toolchain)
    if len(known) > 1 and timed is not None:
        return [key for key in known if tag(key.partition(":")[0]) == timed.code] or known
    return known


def _hint(snapshot: Snapshot, device: Device, problem: Problem, constraints: Constraints) -> str:
    """Why other libraries' results do not help. A table's scales and layout are easy to leave out of a question."""
    for name in snapshot.tables_of(device):
        counts = snapshot.tables[name].counts if name in snapshot.tables else {}
        if problem.op in counts and (name, problem.op) not in snapshot.models:
            return ", until the predictor has been fitted to the new results"
    known = [
        spec
        for _, model in models_for(snapshot, device, problem.op)
        for spec, protocols in model.ranges.items()
        if any(constraints.admits(each.instance) for ranges in protocols.values() for each in ranges)
    ]
    if problem.specialisation.key in known:
        return "; another library's instance is predicted only for sizes as aligned as those that it has run"
    asked = set(problem.specialisation.key.split(","))
    nearest = sorted(dict.fromkeys(known), key=lambda spec: -len(asked.intersection(spec.split(","))))[:3]
    pairs = (spec.partition(":")[2].split(",") for spec in nearest)
    kinds = [",".join(pair for pair in each if pair.partition("=")[0] in problem.compiled) for each in pairs]
    return f"; there are results for {' and for '.join(kinds)}" if kinds else ""


class _Timed:
    """The answer from a problem's own results, for one caller."""

    def __init__(
        self, snapshot: Snapshot, device: Device, problem: Problem, constraints: Constraints, found: Findings
    ) -> None:
        self._snapshot = snapshot
        self._device = device
        self._problem = problem
        self._constraints = constraints
        self._rankings = [ranking for ranking in found.rankings if ranking.finished]
        self._toolchain = constraints.toolchain_on(snapshot, device)
        self._own = catalogue(problem, device)

    def best(self, top: int) -> Selection | None:
        """From the first ranking with a result that holds. Failing that, the earlier winner, as stale."""
        owed = any(ranking.basis == "stale" for ranking in self._rankings)
        stale: tuple[Ranking, Entry, Change] | None = None
        for ranking in self._rankings:
            passed_over = False
            for entry, _ in self._usable(ranking):
                change = ranking.change(entry) or ("toolchain" if ranking.basis == "stale" else "")
                # A runner-up stands in for a winner that has changed only if it was a finalist that beat the vendor.
                if not change and not (passed_over and (is_vendor(entry.instance) or entry.stage != "final")):
                    is_miss = passed_over or stale is not None or (owed and ranking.basis != "measured")
                    return self._selection(ranking, entry, "", top, is_miss)
                stale, passed_over = stale or (ranking, entry, change), True
                if is_vendor(entry.instance) or entry.stage != "final" or ranking.basis == "stale":
                    break
        return stale and self._selection(*stale, top, is_miss=True)

    def _selection(self, ranking: Ranking, entry: Entry, change: Change, top: int, is_miss: bool) -> Selection:
        kernel = self._own.find(entry.instance) if entry.instance.library == OWN_LIBRARY else None
        source = "stale" if change else ranking.basis
        verified = source == "measured" or self._passed(kernel or entry.instance)
        others = (
            alternative
            for other, alternative in self._usable(ranking)
            if other is not entry and (change or not ranking.change(other, launch=False))
        )
        evidence = self._evidence(ranking, entry)
        timed = entry if source == "measured" else None
        if kernel is not None and verified and (known := _code_hashes(self._snapshot, kernel, self._toolchain, timed)):
            evidence["code_hashes"] = known
        elif kernel is None and verified:
            passed = standing.others_passed(self._snapshot, self._device.name, self._toolchain)
            evidence["library_versions"] = [entry.origin.library_version] if timed else passed[entry.instance.id]
        if change:
            evidence["stale_because"] = CHANGES[change]
        for vendor in ranking.entries:
            if is_vendor(vendor.instance):
                evidence["vendor_time_us"] = rounded(vendor.time_us)
                evidence["vendor_version"] = vendor.origin.library_version
                evidence["gain_over_vendor"] = rounded(vendor.time_us / entry.time_us)
                is_miss |= bool(ranking.change(vendor))
                break
        instance = entry.instance if kernel is None else kernel.instance
        alternatives = list(islice(others, top - 1)) if top > 1 else []
        return Selection(
            self._device,
            self._problem,
            instance,
            source,
            entry.time_us,
            verified,
            kernel,
            alternatives,
            is_miss,
            evidence,
        )

    def _passed(self, instance: Kernel | Instance) -> bool:
        snapshot, device, problem = self._snapshot, self._device, self._problem
        if not standing.passed(snapshot, device, instance, self._toolchain):
            return False
        if isinstance(instance, Kernel):
            return True
        checked = standing.checked_sizes(snapshot, device.name, instance, problem.specialisation, self._toolchain)
        return checked is None or checked.covers(problem)

    def _usable(self, ranking: Ranking) -> Iterator[tuple[Entry, Alternative]]:
        constraints = self._constraints
        for entry in ranking.entries:
            if entry.instance.library != OWN_LIBRARY:
                # What another version of the library needed says nothing of this one.
                known = constraints.max_workspace is None or not (ranking.basis == "stale" or ranking.change(entry))
                if constraints.admits(entry.instance) and known and constraints.admits_workspace(entry.workspace_bytes):
                    yield entry, Alternative(entry.instance, entry.time_us)
            elif constraints.wants_own:
                kernel = self._own.find(entry.instance)
                if (
                    kernel is not None
                    and constraints.admits_kernel(kernel)
                    and constraints.admits_launch(kernel, self._problem)
                ):
                    yield entry, Alternative(kernel.instance, entry.time_us, kernel)

    def _evidence(self, ranking: Ranking, entry: Entry) -> dict[str, Any]:
        evidence: dict[str, Any] = {
            "device": ranking.device,
            "protocol": ranking.protocol,
            "toolchain": ranking.toolchain,
            "stage": entry.stage,
            "candidates": len(ranking.entries),
            "uncertainty": rounded(entry.noise) or None,
            "date": datetime.fromtimestamp(entry.date, UTC).isoformat() if entry.date else None,
        }
        if len(self._rankings) > 1 and (others := self._other_protocols(ranking.protocol)):
            evidence["other_protocols"] = others
        return evidence

    def _other_protocols(self, protocol: str) -> list[dict[str, Any]]:
        winners = {}
        for other in self._rankings:
            if other.protocol != protocol and other.protocol not in winners:
                for entry, winner in islice(self._usable(other), 1):
                    source = "stale" if other.change(entry) else other.basis
                    winners[other.protocol] = {"protocol": other.protocol, "source": source, **winner.to_json()}
        return list(winners.values())


def _predicted(pool: Pool, problem: Problem, guesses: Sequence[Alternative]) -> Selection:
    source: Source = "predicted"
    if pool.model is None or not pool.model.fitted:
        floor_us = cost_model.floor_us(problem, pool.device)
        source, guesses = "default", [each._replace(time_us=max(each.time_us, floor_us)) for each in guesses]
    instance, time_us, kernel = guesses[0]
    return Selection(pool.device, problem, instance, source, time_us, pool.verified, kernel, guesses[1:], True, pool)


def _unlearned(
    snapshot: Snapshot, among: tuple[Pool, Pool], problem: Problem, constraints: Constraints, failed: Set[str], top: int
) -> Selection | None:
    """As an empty database would answer, but with an instance of the first pool if that is nearly as good.

    The instances that a few searches have verified may all be for quite other sizes.
    """
    preferred, everything = (each.unlearned for each in among)
    if preferred.verified:
        failed = failed | standing.doubted(snapshot, preferred.device.name, preferred.toolchain)
    guesses, best = (_guesses(snapshot, pool, problem, constraints, failed, top) for pool in (preferred, everything))
    if guesses and best and (constraints.any_verified or guesses[0].time_us <= NEARLY * best[0].time_us):
        return _predicted(preferred, problem, guesses)
    return _predicted(everything, problem, best) if best else None


def _guesses(
    snapshot: Snapshot, pool: Pool, problem: Problem, constraints: Constraints, failed: Set[str], top: int
) -> list[Alternative]:
    """Among the contenders if the best of them can run the problem, and otherwise among all."""
    candidates = pool.contenders
    log_times = pool.scorer.briefly(problem)
    best = None
    if log_times is not None:
        index = int(log_times.argmin())
        best = _guess(candidates[index], log_times.item(index), problem, constraints, failed)
        best = best if best and pool.vouches_for(snapshot, best.kernel) else None
    if best is not None and top <= 1:
        return [best]
    if log_times is None or best is None:
        candidates, log_times = pool.candidates, pool.scorer(problem)
    guesses = []
    for index in log_times.argsort(kind="stable").tolist():
        guess = _guess(candidates[index], log_times.item(index), problem, constraints, failed)
        if guess and pool.vouches_for(snapshot, guess.kernel):
            guesses.append(guess)
            if len(guesses) >= top:
                break
    return guesses


def _guess(
    candidate: Candidate, log_time: float, problem: Problem, constraints: Constraints, failed: Set[str]
) -> Alternative | None:
    if isinstance(candidate, Range):
        usable, kernel = candidate.admits(problem), None
    else:
        usable, kernel = constraints.admits_launch(candidate, problem), candidate
    if usable and candidate.instance.id not in failed:
        return Alternative(candidate.instance, scoring.time_us(log_time), kernel)
    return None


def _instance_json(instance: Instance) -> dict[str, Any]:
    return {"id": instance.id, "name": instance.name, "library": instance.library, "traits": dict(instance.traits)}
