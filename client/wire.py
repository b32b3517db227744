"""The bodies of requests."""

from typing import Annotated

from pydantic import Field

from ..dispatcher.records import (
    MAX_BATCH,
    AnyProblem,
    Demand,
    Detail,
    DeviceName,
    Ending,
    Filters,
    Label,
    Name,
    Record,
    Result,
    RowId,
    Worker,
)

Batch = Field(max_length=MAX_BATCH)


class SelectRequest(Filters):
    device: DeviceName
    problems: Annotated[list[AnyProblem], Batch]


class Misses(Record):
    device: DeviceName
    toolchain: Name | None = None
    demands: Annotated[list[Demand], Batch]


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


class Additions(Record):
    source: Label = ""
    results: Annotated[list[Result], Batch]
