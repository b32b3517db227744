"""Which of a snapshot's results and claims hold for the kernels of this release.

A result of ours holds if it ran the code object and the launch that this release would run. Each reader works that
out for itself, so releases can share a database without changing each other's answers.
"""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Literal

from ..kernels.device import Device, parse_device
from ..kernels.instance import OWN_LIBRARY, VENDOR_LIBRARY, Instance
from ..kernels.kernel import Kernel
from ..kernels.problem import Problem
from ..kernels.released import launched_as_released
from .builds import code_hashes, code_tags, tag
from .catalogue import catalogue
from .checked_sizes import CheckedSizes
from .claims import Claim
from .records import installed_release, read_key
from .results import Origin, Run
from .snapshot import Snapshot

Change = Literal["", "unbuilt", "code", "launch", "library", "toolchain"]
CHANGES: dict[Change, str] = {
    "unbuilt": "its source has changed; the next tilepick tune, build or daemon start finds out whether its code has",
    "code": "its code has changed since it was timed",
    "launch": "its launch has changed since it was timed",
    "library": "it was timed with a version of its library that has been replaced",
    "toolchain": "it was timed with another toolchain",
}


def code_change(snapshot: Snapshot, kernel: Kernel, toolchain: str, code: int) -> Change:
    """A result that names no code did not come from the profiler, and is taken at its word."""
    if not code:
        return ""
    known: dict[str, frozenset[int]] = snapshot.derive(("code tags", toolchain), dict)
    source_hash, builds = kernel.source_hash, snapshot.trusted_builds.get(kernel.id, ())
    if code in (known.get(source_hash) or known.setdefault(source_hash, code_tags(builds, source_hash, toolchain))):
        return ""
    return "code" if code_hashes(builds, source_hash, toolchain) else "unbuilt"


def measured_only_here(snapshot: Snapshot, name: str) -> bool:
    """Whether all of an instance's results are of this very release, so that no hash need be worked out."""

    def find() -> frozenset[str]:
        named = {name: {build.release for build in builds} for name, builds in snapshot.trusted_builds.items()}
        return frozenset(
            name for name, releases in named.items() if "" not in releases and releases == {installed_release()}
        )

    return name in snapshot.derive("measured only here", find)


def launch_change(kernel: Kernel, stored: Instance, problem: Problem, device: Device, code: int, launch: int) -> Change:
    if launch:
        same = kernel.limit(problem) is None and tag(kernel.launch_hash(problem, device)) == launch
    else:
        same = not code or launched_as_released(kernel, stored)
    return "" if same else "launch"


def in_force(snapshot: Snapshot, claim: Claim, toolchain: str, kernel: Kernel | None = None) -> bool:
    """Unless this release is known to run other code than the claim is on, or to launch it differently."""
    run, device = claim.run, parse_device(claim.run.device)
    if run.instance.library != OWN_LIBRARY or (problem := read_key(run.problem)) is None:
        return True
    if (kernel := kernel or catalogue(problem, device).find(run.instance)) is None:
        return True
    if run.launch and launch_change(kernel, run.instance, problem, device, run.code, run.launch):
        return False
    return code_change(snapshot, kernel, toolchain, run.code) != "code"


def claims_near(snapshot: Snapshot, device: str, problem: Problem) -> Iterator[tuple[Claim, Problem]]:
    """Those on this device against instances that might run the problem, each with the problem it was made on."""
    for claim in snapshot.claims:
        run = claim.run
        if run.device != device or run.instance.op != problem.op or (witness := read_key(run.problem)) is None:
            continue
        # Only the id of an instance of ours stands for one specialisation.
        if run.instance.library != OWN_LIBRARY or witness.specialisation == problem.specialisation:
            yield claim, witness


def claims_in_force(snapshot: Snapshot, toolchain: str) -> list[Claim]:
    def find() -> list[Claim]:
        return [claim for claim in snapshot.claims if in_force(snapshot, claim, toolchain)]

    return snapshot.derive(("in force", toolchain), find) if snapshot.claims else []


def barred(snapshot: Snapshot, toolchain: str) -> frozenset[str]:
    """The ids that are never served: revoked, or with code that a trusted node found wrong twice."""

    def find() -> frozenset[str]:
        wrong = {claim.run.instance.id for claim in claims_in_force(snapshot, toolchain) if claim.bars}
        return snapshot.policy.revoked_instances | wrong

    return snapshot.derive(("barred", toolchain), find) if snapshot.claims else snapshot.policy.revoked_instances


def wrong_on(snapshot: Snapshot, device: str, key: str, toolchain: str) -> frozenset[str]:
    """The ids that gave a wrong result on this problem, if only once."""

    def find() -> dict[tuple[str, str], frozenset[str]]:
        wrong: dict[tuple[str, str], frozenset[str]] = {}
        for run, _ in claims_in_force(snapshot, toolchain):
            if run.origin.outcome == "wrong":
                wrong[run.device, run.problem] = wrong.get((run.device, run.problem), frozenset()) | {run.instance.id}
        return wrong

    return snapshot.derive(("wrong", toolchain), find).get((device, key), frozenset())


def superseded(snapshot: Snapshot, device: str, library: str, origin: Origin) -> bool:
    """Whether the device's nodes have all moved on from the version of the library that a result is of."""
    versions = snapshot.policy.libraries.get((device, library))
    return versions is not None and origin.library_version not in versions


def withdrawn(snapshot: Snapshot, device: str, instance: Instance, origin: Origin) -> bool:
    """Whether a result of another library's instance is of a version that is superseded, or was found wrong.

    Once another version passes, the claim falls, but some node may still have the version that it was on.
    """

    def find() -> frozenset[tuple[str, str]]:
        right: dict[str, set[str]] = {}
        wrong = set()
        for each, said in snapshot.verdicts(device):
            if each.library != OWN_LIBRARY and said.outcome == "ok":
                right.setdefault(each.id, set()).add(said.library_version)
            elif each.library != OWN_LIBRARY and said.reproduced:
                wrong.add((each.id, said.library_version))
        return frozenset((name, version) for name, version in wrong if right.get(name, set()) - {version})

    discredited = snapshot.derive(("discredited", device), find)
    if discredited and (instance.id, origin.library_version) in discredited:
        return True
    return superseded(snapshot, device, instance.library, origin)


def passed(snapshot: Snapshot, device: Device, instance: Kernel | Instance, toolchain: str) -> bool:
    """Whether it was checked on this device and found right; for one of ours, as it is now, on ragged sizes."""
    if instance.id in doubted(snapshot, device.name, toolchain):
        return False
    if isinstance(instance, Kernel):
        return _probed(snapshot, device, instance, toolchain)
    return instance.id in others_passed(snapshot, device.name, toolchain)


def checked_sizes(
    snapshot: Snapshot, device: str, instance: Instance, spec: Problem, toolchain: str
) -> CheckedSizes | None:
    """What another library's instance is verified for, if it has `passed`. None: for every problem."""
    if instance.library == VENDOR_LIBRARY:  # never probed: it is what the caller would run anyway
        return None
    keys = {
        run.problem
        for run in probes(snapshot, device).get(instance.id, ())
        if run.origin.node_toolchain == toolchain and not withdrawn(snapshot, device, instance, run.origin)
    }
    return _checked_sizes(frozenset(keys), spec)


@lru_cache(maxsize=1024)
def _checked_sizes(keys: frozenset[str], spec: Problem) -> CheckedSizes:
    return CheckedSizes([probe for key in keys if (probe := read_key(key)) and probe.specialisation == spec], spec)


def retired(snapshot: Snapshot, device: str, toolchain: str) -> frozenset[str]:
    """Other libraries' instances that have run here, but not as they are now. What they need may have changed."""

    def find() -> frozenset[str]:
        known = {instance.id for instance, _ in snapshot.verdicts(device) if instance.library != OWN_LIBRARY}
        return frozenset(known.difference(others_passed(snapshot, device, toolchain)))

    return snapshot.derive(("retired", device, toolchain), find)


def doubted(snapshot: Snapshot, device: str, toolchain: str) -> frozenset[str]:
    """The ids that are barred, or have a claim against them on this device."""

    def find() -> frozenset[str]:
        claims = claims_in_force(snapshot, toolchain)
        here = {run.instance.id for run, _ in claims if (run.device, run.origin.node_toolchain) == (device, toolchain)}
        return barred(snapshot, toolchain) | here

    return snapshot.derive(("doubted", device, toolchain), find)


def others_passed(snapshot: Snapshot, device: str, toolchain: str) -> Mapping[str, list[str]]:
    """Other libraries' instances that were found right, each with the versions of its library that were."""

    def find() -> dict[str, list[str]]:
        versions: dict[str, set[str]] = {}
        for instance, origin in snapshot.verdicts(device):
            right = instance.library != OWN_LIBRARY and (origin.outcome, origin.node_toolchain) == ("ok", toolchain)
            if right and not withdrawn(snapshot, device, instance, origin):
                versions.setdefault(instance.id, set()).add(origin.library_version)
        return {name: sorted(found) for name, found in versions.items()}

    return snapshot.derive(("others passed", device, toolchain), find)


def _probed(snapshot: Snapshot, device: Device, kernel: Kernel, toolchain: str) -> bool:
    """Whether its code has passed a round of probes, none of which it would now launch differently."""
    rounds: dict[tuple[str, int], dict[str, bool]] = {}  # the probes of one round share their node and date
    for run in probes(snapshot, device.name).get(kernel.id, ()):
        if run.origin.toolchain == toolchain and not code_change(snapshot, kernel, toolchain, run.code):
            holds = rounds.setdefault((run.origin.node, run.date), {})
            if not holds.get(run.problem) and (problem := read_key(run.problem)) is not None:
                holds[run.problem] = not _probe_change(kernel, run.instance, problem, device, run.code, run.launch)
    return any(holds and all(holds.values()) for holds in rounds.values())


# Every new instance makes a snapshot derive `passed` again, which would otherwise hash every probe's launch again.
_probe_change = lru_cache(maxsize=16_384)(launch_change)


def probes(snapshot: Snapshot, device: str) -> Mapping[str, list[Run]]:
    """The probes that instances have passed on the device, by id."""

    def find() -> dict[str, list[Run]]:
        found: dict[str, list[Run]] = {}
        for key in snapshot.table(device).probed:
            for run in snapshot.runs(device, key):
                if (run.origin.stage, run.origin.outcome) == ("probe", "ok"):
                    found.setdefault(run.instance.id, []).append(run)
        return found

    return snapshot.derive(("probes", device), find)
