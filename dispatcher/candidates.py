"""Which instances may be predicted for a specialisation, in pools whose members can be compared with each other."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

from ..kernels.device import Device, parse_device
from ..kernels.instance import OWN_LIBRARY, Instance
from ..kernels.kernel import Kernel
from ..kernels.problem import Problem
from . import standing
from .builds import Builds
from .catalogue import catalogue
from .predictor.cost_model import Traits
from .predictor.model import Model, Network, Range
from .predictor.prior import outdoes, shipped
from .predictor.scoring import Scorer
from .records import Filters
from .snapshot import Snapshot

Candidate = Kernel | Range


@dataclass(frozen=True)
class Constraints:
    """A caller's limits. They filter the answer and change nothing for other callers."""

    libraries: frozenset[str] | None = None
    toolchain: str | None = None  # None: the device's current one
    deterministic: bool = False
    max_workspace: int | None = None
    launchable: frozenset[str] | None = None  # the source hashes of our own instances that the caller has
    any_verified: bool = False  # a verified guess goes first even where an unchecked one should be much faster

    @classmethod
    def of(cls, filters: Filters) -> "Constraints":
        return cls(frozenset(filters.library) or None, filters.toolchain, filters.deterministic, filters.max_workspace)

    def admits(self, instance: Instance) -> bool:
        if self.libraries is not None and instance.library not in self.libraries:
            return False
        return not self.deterministic or instance.deterministic is True

    def admits_kernel(self, kernel: Kernel) -> bool:
        if self.launchable is not None and kernel.source_hash not in self.launchable:
            return False
        return not self.deterministic or kernel.deterministic

    def admits_launch(self, kernel: Kernel, problem: Problem) -> bool:
        if kernel.limit(problem) is not None:
            return False
        return self.max_workspace is None or kernel.workspace(problem) <= self.max_workspace

    def admits_workspace(self, workspace_bytes: int | None) -> bool:
        return self.max_workspace is None or (workspace_bytes is not None and workspace_bytes <= self.max_workspace)

    def toolchain_on(self, snapshot: Snapshot, device: Device) -> str:
        return snapshot.toolchain(device.name) if self.toolchain is None else self.toolchain

    @cached_property
    def kind(self) -> Hashable:
        """Constraints of one kind leave the same candidates."""
        return self.libraries, self.toolchain, self.deterministic, self.launchable, self.max_workspace is None

    @property
    def wants_own(self) -> bool:
        return self.libraries is None or OWN_LIBRARY in self.libraries


@dataclass(frozen=True)
class Pool:
    candidates: Sequence[Candidate]
    spec: Problem
    device: Device
    verified: bool
    model: Model | None = None
    model_device: str = ""
    protocol: str = ""
    # Of a verified pool: what it was that passed.
    builds: Builds = field(default_factory=dict)
    toolchain: str = ""
    versions: Mapping[str, list[str]] = field(default_factory=dict)
    _passed: dict[str, bool] = field(default_factory=dict, init=False)

    def vouches_for(self, snapshot: Snapshot, kernel: Kernel | None) -> bool:
        """Whether its probes hold in this release, if they have to. That takes time, so only picks are asked about."""
        if kernel is None or not self.verified:
            return True
        if (passed := self._passed.get(kernel.id)) is None:
            passed = self._passed[kernel.id] = standing.passed(snapshot, self.device, kernel, self.toolchain)
        return passed

    @cached_property
    def network(self) -> Network | None:
        return self.model.network if self.model else self._prior

    @cached_property
    def _prior(self) -> Network | None:
        return shipped(self.spec, self.device)

    def is_guide_to(self, problem: Problem) -> bool:
        """Whether its model has learned enough to pick among our instances for this problem."""
        return self.model is not None and self.network is not None and outdoes(self.network, self._prior, problem)

    @cached_property
    def unlearned(self) -> "Pool":
        """Our instances alone, as a device with no results would rank them."""
        own = [each for each in self.candidates if isinstance(each, Kernel)]
        return replace(self, candidates=own, model=None, model_device="", protocol="") if self.model else self

    @cached_property
    def scorer(self) -> Scorer:
        named = [
            _Own(each.traits, each.name) if isinstance(each, Kernel) else each.instance for each in self.candidates
        ]
        return Scorer(named, self.spec, self.device, self.network, self.protocol)

    @cached_property
    def contenders(self) -> Sequence[Candidate]:
        """Those that `scorer.briefly` scores."""
        return [self.candidates[index] for index in self.scorer.contenders]


class _Own(NamedTuple):
    """Without an id, which would cost a hash."""

    traits: Traits
    name: str  # by which its cost hints are found
    library: str = OWN_LIBRARY


def models_for(snapshot: Snapshot, device: Device, op: str) -> list[tuple[str, Model]]:
    """The device's model, then its family's, then those of the same architecture with the nearest unit count."""

    def distance(name: str) -> tuple[bool, int, bool, str]:
        other = parse_device(name)
        return other != device, abs(other.units - device.units), bool(other.model), name

    names = [name for name, each in snapshot.models if each == op and parse_device(name).arch == device.arch]
    return [(name, snapshot.models[name, op]) for name in sorted(names, key=distance)]


def pools(snapshot: Snapshot, device: Device, spec: Problem, constraints: Constraints) -> list[Pool]:
    """The preferred first: what passed on this device and toolchain, what only others have run, then the unchecked."""
    scope = "pools", device.arch, device.units, device.model, spec.key, constraints.kind
    found: list[Pool] | None = snapshot.derived.get(scope)
    if found is None:
        tiers = (build(snapshot, device, spec, constraints) for build in (_verified, _reported, _unchecked))
        found = snapshot.derive(scope, lambda: [pool for tier in tiers for pool in tier if pool.candidates])
    return found


def _verified(snapshot: Snapshot, device: Device, spec: Problem, constraints: Constraints) -> Iterator[Pool]:
    if device.name not in snapshot.tables:
        return
    toolchain = constraints.toolchain_on(snapshot, device)
    passed = partial(standing.passed, snapshot, device, toolchain=toolchain)
    probed = standing.probes(snapshot, device.name)
    own = [kernel for kernel in _own(snapshot, device, spec, constraints) if kernel.id in probed] if probed else []
    model = snapshot.models.get((device.name, spec.op))
    protocols = {
        protocol: [
            each._replace(checked=standing.checked_sizes(snapshot, device.name, each.instance, spec, toolchain))
            for each in _others(snapshot, device, ranges, constraints)
            if passed(each.instance)
        ]
        for protocol, ranges in (model.ranges.get(spec.key, {}) if model else {}).items()
    }
    ours = _own_pool(snapshot, device, spec, own, verified=True)
    if ours.model is model:
        ours = replace(ours, candidates=[*own, *protocols.pop(ours.protocol, ())])
    others = [Pool(ranges, spec, device, True, model, device.name, protocol) for protocol, ranges in protocols.items()]
    versions = standing.others_passed(snapshot, device.name, toolchain)
    for pool in [ours, *others] if ours.model else [*others, ours]:
        yield replace(pool, builds=snapshot.trusted_builds, toolchain=toolchain, versions=versions)


def _reported(snapshot: Snapshot, device: Device, spec: Problem, constraints: Constraints) -> Iterator[Pool]:
    for name, model in models_for(snapshot, device, spec.op):
        for protocol, ranges in model.ranges.get(spec.key, {}).items():
            others = _others(snapshot, device, ranges, constraints)
            own = _own(snapshot, device, spec, constraints) if others and protocol in model.own_protocols else []
            yield Pool([*own, *others], spec, device, False, model, name, protocol)


def _unchecked(snapshot: Snapshot, device: Device, spec: Problem, constraints: Constraints) -> Iterator[Pool]:
    yield _own_pool(snapshot, device, spec, _own(snapshot, device, spec, constraints), verified=False)


def _own_pool(snapshot: Snapshot, device: Device, spec: Problem, own: Sequence[Kernel], *, verified: bool) -> Pool:
    for name, model in models_for(snapshot, device, spec.op):
        if model.own_protocols and model.network:
            return Pool(own, spec, device, verified, model, name, model.own_protocols[0])
    return Pool(own, spec, device, verified)


def _own(snapshot: Snapshot, device: Device, spec: Problem, constraints: Constraints) -> list[Kernel]:
    if not constraints.wants_own:
        return []
    barred = standing.barred(snapshot, constraints.toolchain_on(snapshot, device))
    kernels = catalogue(spec, device).kernels
    return [kernel for kernel in kernels if constraints.admits_kernel(kernel) and not (barred and kernel.id in barred)]


def _others(snapshot: Snapshot, device: Device, ranges: Sequence[Range], constraints: Constraints) -> list[Range]:
    toolchain = constraints.toolchain_on(snapshot, device)
    barred, retired = standing.barred(snapshot, toolchain), standing.retired(snapshot, device.name, toolchain)
    return [
        each
        for each in ranges
        if each.instance.id not in barred
        and constraints.admits(each.instance)
        and constraints.admits_workspace(None if each.needs_workspace or each.instance.id in retired else 0)
    ]


def model_of(
    snapshot: Snapshot, device: Device, spec: Problem, candidates: Sequence[Instance]
) -> tuple[Model | None, str]:
    """The nearest model that has seen most of these candidates' libraries, and the protocol that it saw them under."""
    library = Counter(candidate.library for candidate in candidates).most_common(1)[0][0]
    for _, model in models_for(snapshot, device, spec.op):
        if library == OWN_LIBRARY and model.own_protocols:
            return model, model.own_protocols[0]
        for groups in (model.ranges.get(spec.key, {}), *model.ranges.values()):
            for protocol, ranges in groups.items():
                if any(each.instance.library == library for each in ranges):
                    return model, protocol
    return None, ""
