"""Narrows an engine's thousands of Triton configurations down to the few that then meet the other libraries."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from heapq import nsmallest
from typing import NamedTuple

from ..dispatcher.results import UNPACK_RECORDS
from ..dispatcher.snapshot import Snapshot
from ..kernels.device import Device
from ..kernels.instance import Instance
from ..kernels.libraries.engine_configs import SGLANG, VLLM, Config, config_instance, config_of
from ..kernels.libraries.engines import EngineCandidate, EngineProvider
from ..kernels.libraries.triton_jit import compile_ahead
from ..kernels.problem import Problem, split_key
from .errors import NotInstalled
from .exploring import BATCH, distance, expected_gaps, explore
from .live_runner import LiveRunner, Offer
from .search import CUTOFF
from .supervisor import Supervisor
from .workbench import Workbench

SHORTLIST = 4
SEEDS = 3  # from the nearest entries of imported files
_LOOKED_AT = 500  # of the nearest problems


Fields = dict[str, object]
Timed = tuple[Fields, dict[str, float]]  # a problem's times by instance id


class Narrowed(NamedTuple):
    offers: list[Offer]  # the engines' are cut short
    shortlist: set[str]  # the ids of their fastest
    baselines: set[str]  # and of their own choices, which a winner has to beat in the same round


@dataclass
class Narrower:
    """For one job, whose sizes learn from each other and from the snapshot's other problems."""

    supervisor: Supervisor
    snapshot: Snapshot
    exhaustive: bool
    _timed: list[Timed] = field(default_factory=list)

    def narrow(self, runner: LiveRunner, problem: Problem, offers: Sequence[Offer]) -> Narrowed:
        found = Narrowed([], set(), set())
        for offer in offers:
            if isinstance(offer.provider, EngineProvider) and offer.suited:
                fastest, own = self._explore(runner, problem, offer.provider, offer)
                if own:
                    # A round of their own makes the best the incumbent, which a gain within noise does not displace.
                    runner.final([each.instance for each in own])
                found.shortlist.update(each.instance.id for each in fastest)
                found.baselines.update(each.instance.id for each in own)
                offer = Offer(offer.provider, kept := list(dict.fromkeys([*fastest, *own])), kept)
            found.offers.append(offer)
        return found

    def _explore(
        self, runner: LiveRunner, problem: Problem, provider: EngineProvider, offer: Offer
    ) -> tuple[list[EngineCandidate], list[EngineCandidate]]:
        """The fastest, and what the engine would have run."""
        answer = self.supervisor.call(problem, _consult, offer.suited[:1])
        if not isinstance(answer, tuple):
            raise NotInstalled(f"{provider.package} does not run here: {answer.detail if answer else 'out of memory'}")
        stored, seeds = _nearest(self.snapshot, self.supervisor.local.device, problem)
        given = [config_instance(provider.library, problem.op, config) for config in (*answer[0], *seeds)]
        revoked = self.snapshot.policy.revoked_instances
        every = dict.fromkeys([*(each.instance for each in offer.suited), *given])
        instances = [each for each in every if each.id not in revoked]
        places = {instance.id: at for at, instance in enumerate(instances)}
        candidates = [provider.candidate(problem, instance) for instance in instances]
        for candidate in candidates:
            candidate.cells = json.dumps({"file": answer[1]})
        runner.add(provider, candidates)
        times_us: dict[int, float] = {}

        def screen(indices: Sequence[int]) -> list[float | None]:
            errors = self.supervisor.call(problem, _compile, [candidates[at] for at in indices])
            for at, error in zip(indices, errors if isinstance(errors, list) else [""] * len(indices), strict=True):
                cutoff_us = CUTOFF * min(times_us.values()) if times_us else None
                if error:
                    runner.refuse(instances[at], error)
                elif time_us := runner.screen([instances[at]], cutoff_us)[0]:
                    times_us[at] = time_us
            return [times_us.get(at) for at in indices]

        fields = _fields(problem.key)
        gaps = expected_gaps(
            (distance(fields, other), {places[name]: us for name, us in times.items() if name in places})
            for other, times in (*self._timed, *stored)
        )
        if self.exhaustive:
            for start in range(0, len(instances), 4 * BATCH):
                screen(range(len(instances))[start : start + 4 * BATCH])
        else:
            first = [places[each.id] for each in given if each.id in places]
            explore([instance.traits for instance in instances], screen, gaps, first)
        self._timed.append((fields, {instances[at].id: time_us for at, time_us in times_us.items()}))
        fastest = sorted(times_us, key=times_us.__getitem__)[:SHORTLIST]
        own = [at for at in times_us if instances[at] in given[: len(answer[0])]]
        return [candidates[at] for at in fastest], [candidates[at] for at in own]


def _consult(workbench: Workbench, key: str, candidates: Sequence[EngineCandidate]) -> tuple[list[Config], str]:
    return candidates[0].consult(workbench.operands(key)[0])


def _compile(workbench: Workbench, key: str, candidates: Sequence[EngineCandidate]) -> list[str]:
    problem, addresses = workbench.operands(key)
    errors = compile_ahead([each.bind(workbench.runtime, problem, addresses) for each in candidates])
    workbench.runtime.synchronize()
    return errors


def _fields(key: str) -> Fields:
    return {name: int(value) if value.isdecimal() else value for name, value in split_key(key)[1].items()}


def _nearest(snapshot: Snapshot, device: Device, problem: Problem) -> tuple[list[Timed], list[Config]]:
    """The engines' times on the nearest problems, and the configurations that files hold for the nearest."""
    tables = [snapshot.table(name).records for name in snapshot.tables_of(device)]
    fields, prefix = _fields(problem.key), f"{problem.op}:"
    others = [(_fields(key), records) for table in tables for key, records in table.items() if key.startswith(prefix)]
    timed: list[Timed] = []
    seeds: list[Config] = []
    for other, records in nsmallest(_LOOKED_AT, others, key=lambda each: distance(fields, each[0])):
        found = list(_engines_results(snapshot, records))
        timed.append((other, {instance.id: time_us for instance, time_us in found if time_us > 0}))
        seeds += [config_of(instance) for instance, time_us in found if not time_us > 0]
    return timed, seeds[:SEEDS]


def _engines_results(snapshot: Snapshot, records: bytes) -> Iterator[tuple[Instance, float]]:
    for _, instance, origin, time_us, *_ in UNPACK_RECORDS(records):
        if snapshot.instances[instance].library in (VLLM, SGLANG) and snapshot.origins[origin].outcome == "ok":
            yield snapshot.instances[instance], time_us
