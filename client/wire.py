"""The bodies of requests."""

from collections import Counter
from typing import Annotated

from pydantic import Field

from ..dispatcher.records import (
    MAX_BATCH,
    BuildRecord,
    Demand,
    Detail,
    DeviceName,
    Ending,
    Label,
    Name,
    Record,
    Result,
    RowId,
    Scope,
    SnapshotName,
    TunableKey,
    Worker,
)
from ..kernels.ranges import Tunable

MAX_RANKED = 200_000  # problems times `top` in one request, which bounds its answer to about 100 MB

# Only the first complaint is reported, and all of them could take gigabytes.
Batch = Field(max_length=MAX_BATCH, fail_fast=True)


class Misses(Record):
    device: DeviceName
    toolchain: Name | None = None
    demands: Annotated[list[Demand], Batch]

    @property
    def calls(self) -> Counter[Tunable]:
        calls: Counter[Tunable] = Counter()
        for demand in self.demands:
            calls[demand.problem] += demand.calls
        return calls


class Submission(Misses):
    retune: bool = False
    exhaustive: bool = False


class JobIds(Record):
    ids: Annotated[list[RowId], Batch]


class Claim(Record):
    worker: Worker
    only: Annotated[list[RowId] | None, Batch] = None


class Heartbeat(Record):
    fence: Name


class Report(Heartbeat):
    sequence: RowId
    results: Annotated[list[Result], Batch]


class Finish(Heartbeat):
    ending: Ending = "done"
    reason: Detail = ""
    tuned: Annotated[TunableKey | None, Field(description="Of a range that is done: the sizes that were timed")] = None


class Additions(Record):
    source: Label = ""
    results: Annotated[list[Result], Batch]


class Pruning(Record):
    other_toolchains: bool = False
    delete: Annotated[bool, Field(description="Otherwise they are only counted")] = False


class TokenRequest(Record):
    name: Name
    scope: Scope


class SnapshotRequest(Record):
    name: SnapshotName


class Builds(Record):
    builds: Annotated[list[BuildRecord], Batch]
