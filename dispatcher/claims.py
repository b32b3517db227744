"""What nodes have claimed against instances: wrong results, and failures on probes.

A claim takes effect at once. It falls when a later run of the same problem contradicts it, or an operator lifts it.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from ..kernels.instance import OWN_LIBRARY, content_id
from .builds import Build, Builds, code_tags
from .results import Origin, Run

_HARMLESS = ("ok", "unsupported")


class Claim(NamedTuple):
    run: Run
    confirmed: bool  # a second node has found the same of that code

    @property
    def bars(self) -> bool:
        """Whether it rules the code out for every problem."""
        return self.run.origin.outcome == "wrong" and self.run.origin.reproduced


def claim_key(run: Run) -> str:
    """The same in any database that holds the result."""
    return content_id(run.instance.id, run.device, run.problem, run.origin, run.code, run.date)


def is_claim(origin: Origin) -> bool:
    """A crash on a timed problem is none: it says nothing of other problems, and the next run replaces it."""
    if origin.outcome in _HARMLESS or origin.stage == "import":
        return False
    return origin.outcome == "wrong" or origin.stage == "probe"


def standing_claims(runs: Iterable[Run], builds: Builds, lifted: Collection[str]) -> Iterator[Claim]:
    """`runs` are those of the problems that have claims, each problem's in order."""
    histories: dict[tuple[str, str, str], list[Run]] = {}
    accusers: dict[tuple[str, int, bool], set[str]] = {}
    for run in runs:
        place = run.device, run.problem, run.instance.id
        if is_claim(run.origin) and claim_key(run) not in lifted:
            histories.setdefault(place, []).append(run)
            accusers.setdefault(_charge(run), set()).add(run.origin.node)
        elif run.origin.outcome in _HARMLESS and run.origin.stage != "import" and place in histories:
            histories[place].append(run)
    for (_, _, instance), history in histories.items():
        standing: dict[tuple[Origin, int, int], Claim] = {}  # a repeat replaces the first
        for run in history:
            if run.origin.outcome in _HARMLESS:
                known = builds.get(instance, ())
                standing = {said: claim for said, claim in standing.items() if not _overrules(run, claim, known)}
            else:
                standing[run.origin, run.code, run.launch] = Claim(run, len(accusers[_charge(run)]) > 1)
        yield from standing.values()


def _charge(run: Run) -> tuple[str, int, bool]:
    return run.instance.id, run.code, run.origin.outcome == "wrong"


def _overrules(later: Run, claim: Claim, builds: Collection[Build]) -> bool:
    failed = claim.run
    same = (later.code, later.launch, later.origin.toolchain) == (failed.code, failed.launch, failed.origin.toolchain)
    if not same and failed.instance.library != OWN_LIBRARY:
        return True  # no reader has another library's code to compare, so its newest version has the last word
    if later.origin.outcome != "ok":
        return False
    if same:
        # A race is right most of the time, so the node that saw a wrong result cannot take it back, nor one node two.
        return failed.origin.outcome != "wrong" or (later.origin.node != failed.origin.node and not claim.confirmed)
    # A claim on other code stands, for those who still have that code. One source with two codes means a damaged file.
    codes = (code_tags(builds, build.source_hash, later.origin.toolchain) for build in builds)
    one_source = not failed.code or any(failed.code in tags and later.code in tags for tags in codes)
    return one_source and failed.launch in (0, later.launch) and not claim.confirmed
