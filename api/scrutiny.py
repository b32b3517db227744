"""What the service makes of a node's report: times that cannot be, and findings that another node is to check."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

from ..dispatcher.builds import code_tag, launch_tag
from ..dispatcher.claims import is_claim
from ..dispatcher.predictor import cost_model
from ..dispatcher.results import UNPACK_RECORDS, Origin
from ..dispatcher.snapshot import Snapshot
from ..dispatcher.standing import claims_near, in_force
from ..kernels.device import parse_device
from ..kernels.measurement import Measurement
from ..kernels.problem import Problem

SHORTEST_US = 0.009  # the profiler reports nothing under 0.01
# The cost model's rates are rough, and Winograd, sparsity and the host's matrix units beat them honestly.
GPU_MARGIN, HOST_MARGIN = 32, 256
HOST_JITTER_US = 200  # a busy host can disturb the overhead that the profiler subtracts by this much
DISAGREEMENT = 2  # between two nodes' times for the same code


@lru_cache(maxsize=1024)
def least_us(problem: Problem, device_name: str) -> float:
    """No kernel on this device can be faster."""
    device, width = parse_device(device_name), min(cost_model.element_bytes(problem.specialisation), 2)
    unit = cost_model.rates(device.target, width)
    # Few tokens read few of a layer's experts, but each product needs at most one weight.
    needed_bytes = min(problem.traffic_bytes, problem.flops * width / 2)
    floor_us = max(problem.flops / unit.flops_per_us, needed_bytes / unit.memory_bytes_per_us) / device.units
    if device.target.platform == "host":
        return max(floor_us / HOST_MARGIN - HOST_JITTER_US, SHORTEST_US)
    return max(floor_us / GPU_MARGIN, SHORTEST_US)


def impossible(results: Sequence[Measurement]) -> str:
    """Why the report cannot be true, or nothing."""
    for result in results:
        if result.time_us is not None and result.time_us < (least := least_us(result.problem, result.device)):
            return (
                f"{result.node} reported {result.time_us:.3g} us for {result.instance.name} on {result.problem}, "
                f"which no kernel can do on {result.device} in under {least:.3g} us"
            )
    return ""


def own_bars(snapshot: Snapshot, device: str, problem: Problem, node: str) -> list[str]:
    """The names of the instances that a node would leave out of this problem on its own word alone."""
    claims = (claim for claim, _ in claims_near(snapshot, device, problem) if claim.run.origin.node == node)
    alone = (claim for claim in claims if claim.bars and not claim.confirmed)
    return [claim.run.instance.name for claim in alone if in_force(snapshot, claim, claim.run.origin.node_toolchain)]


def doubts(snapshot: Snapshot, results: Sequence[Measurement]) -> Iterator[str]:
    """The findings that rest on this node's word alone, as lines for the log."""
    if final := next((result for result in results if result.stage == "final"), None):
        for name in own_bars(snapshot, final.device, final.problem, final.node)[:1]:
            yield f"{final.node} tuned {final.problem} without {name}, which only it has barred"
    for result in results:
        said = f"{result.node} reports {result.instance.name} ({result.instance.id})"
        if result.outcome not in ("ok", "unsupported"):
            if not _seconded(snapshot, result):
                bar = ", which bars it" if result.outcome == "wrong" and result.reproduced else ""
                yield f"{said} as {result.outcome} on {result.problem}{bar}: {result.detail[:200]}"
        elif result.stage == "final" and result.time_us and (others := _times_elsewhere(snapshot, result)):
            nearest_us = min(others, key=lambda time_us: _ratio(time_us, result))
            if _ratio(nearest_us, result) > DISAGREEMENT:
                yield f"{said} at {result.time_us:.3g} us on {result.problem}, where another node had {nearest_us:.3g}"


def _ratio(time_us: float, result: Measurement) -> float:
    assert result.time_us is not None
    return max(time_us / result.time_us, result.time_us / time_us)


def _seconded(snapshot: Snapshot, failure: Measurement) -> bool:
    origin = Origin(failure.outcome, failure.stage, failure.protocol)
    if is_claim(origin):
        code = code_tag(failure.code_hash, failure.launch_hash, failure.source_hash)
        return any(
            (run.instance.id, run.code, run.origin.outcome) == (failure.instance.id, code, failure.outcome)
            and (confirmed or run.origin.node != failure.node)
            for run, confirmed in snapshot.claims
        )
    # An instance that does not compile fails on every problem, and two nodes' word for that is enough.
    return bool(_failed_on(snapshot, failure.device).get(failure.instance.id, set()) - {failure.node})


def _failed_on(snapshot: Snapshot, device: str) -> dict[str, set[str]]:
    def find() -> dict[str, set[str]]:
        nodes: dict[str, set[str]] = {}
        for instance, index in snapshot.table(device).firsts:
            origin = snapshot.origins[index]
            if origin.outcome in ("crashed", "timed_out") and origin.stage != "import":
                nodes.setdefault(snapshot.instances[instance].id, set()).add(origin.node)
        return nodes

    return snapshot.derive(("failed on", device), find)


def _times_elsewhere(snapshot: Snapshot, result: Measurement) -> list[float]:
    """Other nodes' times for the very same code and launch."""
    tags = code_tag(result.code_hash, result.launch_hash, result.source_hash), launch_tag(result.launch_hash)
    same = result.instance.id, result.protocol, result.toolchain, *tags
    times_us = []
    for _, instance, index, time_us, *_, code, launch in UNPACK_RECORDS(
        snapshot.records(result.device, result.problem.key)
    ):
        origin = snapshot.origins[index]
        trusted = origin.node != result.node and origin.node not in snapshot.policy.revoked_nodes
        if (
            trusted
            and time_us > 0
            and (snapshot.instances[instance].id, origin.protocol, origin.toolchain, code, launch) == same
        ):
            times_us.append(time_us)
    return times_us
