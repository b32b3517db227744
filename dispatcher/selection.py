"""The one answer to "which instance?", for the service and for the dispatcher inside a caller's process."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice
from typing import Any, NamedTuple

from ..kernels.cached import cached
from ..kernels.device import Device
from ..kernels.errors import TilepickError
from ..kernels.instance import OWN_LIBRARY, Instance
from ..kernels.kernel import Kernel
from ..kernels.problem import Problem
from .candidates import Candidate, Constraints, Pool, models_for, pools
from .catalogue import catalogue
from .predictor import cost_model, scoring
from .predictor.model import Range
from .ranking import Entry, Findings, Ranking, Source, findings
from .records import write_problem
from .results import rounded
from .snapshot import Snapshot

__all__ = ["Alternative", "Constraints", "NoInstance", "Selection", "is_vendor", "select"]

VENDOR_LIBRARY = "vendor"
UNCONSTRAINED = Constraints()

# The share of a call's time that tuning is expected to save, where no model says better.
EXPECTED_GAIN: dict[Source, float] = {
    "measured": 0.02,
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
            return pool
        evidence: dict[str, Any] = {"model": "analytical", "candidates": len(pool.candidates), "uncertainty": 1.0}
        if pool.model is not None and (network := pool.model.network) is not None:
            borrowed = pool.model_device not in Snapshot.tables_of(self.device)
            evidence |= {
                "model": pool.model.id,
                "model_device": pool.model_device,
                "uncertainty": rounded(network.uncertainty(self.problem) + 0.3 * borrowed),
                "expected_loss": rounded(network.loss + 0.05 * borrowed),
            }
        if pool.protocol:
            evidence["protocol"] = pool.protocol
        return evidence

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
    if found.rankings and (selection := _Timed(snapshot, device, problem, constraints, found).best(max(top, 1))):
        return selection
    for pool in pools(snapshot, device, problem.specialisation, constraints):
        if guesses := _guesses(pool, problem, constraints, found.failed, top):
            return _predicted(pool, problem, guesses)
    limits = " within the given constraints" if constraints != UNCONSTRAINED else ""
    hint = _hint(snapshot, device, problem, constraints)
    raise NoInstance(f"no known instance can run {problem} on {device.name}{limits}{hint}")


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
        self._rankings, self._failed = found
        self._own = catalogue(problem, device)

    def best(self, top: int) -> Selection | None:
        for ranking in self._rankings:
            if usable := list(islice(self._usable(ranking), top)):
                entries, (winner, *alternatives) = zip(*usable, strict=True)
                return Selection(
                    self._device,
                    self._problem,
                    winner.instance,
                    ranking.source,
                    winner.time_us,
                    verified=ranking.source == "measured" or self._passed(winner.instance),
                    kernel=winner.kernel,
                    alternatives=alternatives,
                    is_miss=self._owes_retune(ranking),
                    _basis=self._evidence(ranking, entries[0]),
                )
        return None

    def _usable(self, ranking: Ranking) -> Iterator[tuple[Entry, Alternative]]:
        constraints, barred = self._constraints, self._snapshot.barred
        for entry in ranking.entries:
            if entry.instance.library != OWN_LIBRARY:
                if constraints.admits(entry.instance) and constraints.admits_workspace(entry.workspace_bytes):
                    yield entry, Alternative(entry.instance, entry.time_us)
            elif constraints.wants_own:
                kernel = self._own.find(entry.instance)
                if kernel is None or kernel.id in self._failed or kernel.id in barred:
                    continue
                if constraints.admits_kernel(kernel) and _runs(kernel, self._problem, constraints):
                    yield entry, Alternative(kernel.instance, entry.time_us, kernel)

    def _passed(self, instance: Instance) -> bool:
        return instance.id in self._snapshot.passed(self._device.name, self._constraints.toolchain)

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
        for vendor in ranking.entries:
            if is_vendor(vendor.instance):
                evidence["vendor_time_us"] = rounded(vendor.time_us)
                evidence["gain_over_vendor"] = rounded(vendor.time_us / entry.time_us)
                break
        if others := self._other_protocols(ranking.protocol):
            evidence["other_protocols"] = others
        return evidence

    def _other_protocols(self, protocol: str) -> list[dict[str, Any]]:
        winners = {}
        for other in self._rankings:
            if other.protocol != protocol and other.protocol not in winners:
                for _, winner in islice(self._usable(other), 1):
                    winners[other.protocol] = {"protocol": other.protocol, "source": other.source, **winner.to_json()}
        return list(winners.values())

    def _owes_retune(self, ranking: Ranking) -> bool:
        """The answer is stale, an import hides one that is, or a faster instance has changed since it was timed."""
        stale = [other for other in self._rankings if other.source == "stale"]
        if ranking.source != "measured":
            return bool(stale)
        for other in stale:
            comparable = (other.protocol, other.toolchain) == (ranking.protocol, ranking.toolchain)
            if comparable and other.entries[0].time_us < ranking.entries[0].time_us:
                successor = self._successor(other.entries[0].instance)
                settled = {entry.instance.id for entry in ranking.entries} | self._failed | self._snapshot.barred
                if successor is not None and successor.id not in settled:
                    return True
        return False

    def _successor(self, instance: Instance) -> Instance | None:
        if instance.library != OWN_LIBRARY:
            return instance
        kernel = self._own.find(instance)
        return kernel.instance if kernel and kernel.supports(self._problem) else None


def _runs(kernel: Kernel, problem: Problem, constraints: Constraints) -> bool:
    if kernel.limit(problem) is not None:
        return False
    return constraints.max_workspace is None or kernel.workspace(problem) <= constraints.max_workspace


def _predicted(pool: Pool, problem: Problem, guesses: Sequence[Alternative]) -> Selection:
    source: Source = "predicted"
    if pool.model is None or not pool.model.fitted:
        floor_us = cost_model.floor_us(problem, pool.device)
        source, guesses = "default", [each._replace(time_us=max(each.time_us, floor_us)) for each in guesses]
    instance, time_us, kernel = guesses[0]
    return Selection(pool.device, problem, instance, source, time_us, pool.verified, kernel, guesses[1:], True, pool)


def _guesses(pool: Pool, problem: Problem, constraints: Constraints, failed: Set[str], top: int) -> list[Alternative]:
    """Among the contenders if the best of them can run the problem, and otherwise among all."""
    candidates = pool.contenders
    log_times = pool.scorer.briefly(problem)
    best = None
    if log_times is not None:
        index = int(log_times.argmin())
        best = _guess(candidates[index], log_times.item(index), problem, constraints, failed)
    if best is not None and top <= 1:
        return [best]
    if log_times is None or best is None:
        candidates, log_times = pool.candidates, pool.scorer(problem)
    guesses = []
    for index in log_times.argsort(kind="stable").tolist():
        if guess := _guess(candidates[index], log_times.item(index), problem, constraints, failed):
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
        usable, kernel = _runs(candidate, problem, constraints), candidate
    if usable and candidate.instance.id not in failed:
        return Alternative(candidate.instance, scoring.time_us(log_time), kernel)
    return None


def _instance_json(instance: Instance) -> dict[str, Any]:
    return {"id": instance.id, "name": instance.name, "library": instance.library, "traits": dict(instance.traits)}
