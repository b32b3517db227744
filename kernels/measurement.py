"""One result of running an instance on a problem. Append-only; losers and failures are kept."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from .instance import Instance
from .problem import Problem

Outcome = Literal["ok", "wrong", "unsupported", "crashed", "timed_out"]

# probe: checked on a ragged size and not timed. screen: timed briefly, in the search.
# final: re-timed interleaved with its rivals. import: another tool's result, not verified by us.
Stage = Literal["probe", "screen", "final", "import"]

SEARCH_PROTOCOL = "cold-graph-"  # and a number: the protocols of tilepick's own profiler


@dataclass(frozen=True, slots=True)
class Measurement:
    device: str  # the full name
    problem: Problem
    instance: Instance
    outcome: Outcome
    stage: Stage
    protocol: str  # times under different protocols are never ranked against each other
    time_us: float | None = None  # the median of the samples
    samples_us: tuple[float, ...] = ()
    error: float | None = None  # the worst element's error, as a share of its tolerance
    workspace_bytes: int | None = None  # None: not known
    toolchain: str = ""
    code_hash: str = ""
    node: str = ""
    date: datetime | None = None
    detail: str = ""  # why it failed; or what a tool needs back in an export, as JSON
    # Of a wrong result: a second run gave a wrong result too, which bars that code for all shapes.
    reproduced: bool = False
    # With `code_hash`, the launch hash is the evidence key: the result holds in any release that has both the same.
    launch_hash: str = ""  # for a built-in kernel, followed by a colon and the digest of its release
    source_hash: str = ""  # what the code was compiled from
