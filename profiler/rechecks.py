"""Which claims against instances this node is to check, by running the very problem that each was made on."""

from ..dispatcher.builds import code_tag, launch_tag
from ..dispatcher.claims import Claim
from ..dispatcher.results import Run
from ..dispatcher.snapshot import Snapshot
from ..kernels.measurement import Measurement
from ..kernels.problem import Problem


def is_owed(snapshot: Snapshot, claim: Claim, planned: Measurement) -> bool:
    """Whether the run that is planned would add anything: a second node's word, or the first on other code."""
    run = claim.run
    if _is_repeat(run, planned):
        return run.origin.node != planned.node and not claim.confirmed
    later = (each for each in snapshot.runs(run.device, run.problem) if each.sequence > run.sequence)
    return not any(_is_repeat(each, planned) for each in later)


def _is_repeat(run: Run, planned: Measurement) -> bool:
    code = code_tag(planned.code_hash, planned.launch_hash, planned.source_hash)
    ran = run.instance.id, run.code, run.launch, run.origin.toolchain
    return ran == (planned.instance.id, code, launch_tag(planned.launch_hash), planned.toolchain)


def lone_failures(snapshot: Snapshot, device: str, problem: Problem, node: str) -> set[str]:
    """The instances that crashed or hung on this problem when they last ran it, by the word of one other node."""
    accusers: dict[str, set[str]] = {}
    for run in snapshot.runs(device, problem.key):
        if run.origin.outcome in ("crashed", "timed_out"):
            accusers.setdefault(run.instance.id, set()).add(run.origin.node)
        else:
            accusers.pop(run.instance.id, None)
    return {instance for instance, nodes in accusers.items() if len(nodes) == 1 and node not in nodes}
