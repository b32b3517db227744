"""The plain values that the database, the service and its clients exchange. Their JSON is the wire format."""

import hashlib
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import cache, lru_cache
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AwareDatetime,
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    WithJsonSchema,
    field_validator,
)

from ..kernels.device import parse_device
from ..kernels.errors import FieldError
from ..kernels.instance import Instance
from ..kernels.measurement import Measurement, Outcome, Stage
from ..kernels.problem import Problem, find_operation, make_problem, parse_key
from ..kernels.ranges import ProblemRange, Tunable, make_tunable, parse_tunable
from ..kernels.toolchain.program import TILES

MAX_BATCH = 10_000  # problems or results in one request
MAX_SAMPLES = 1_000
MAX_DETAIL = 4_000
MAX_TOOLCHAIN = 2_000
MAX_CALLS = 10**12
MAX_ID = (1 << 63) - 1

LIVE = "live"  # in place of a snapshot's name: the current results
DELTA_TYPE = "application/vnd.tilepick.delta"

_parse_key = lru_cache(maxsize=4096)(parse_key)
_parse_tunable = lru_cache(maxsize=4096)(parse_tunable)


def read_problem(value: Any) -> Problem:
    """A problem from its wire form: `{"op": ..., fields}`, or its key."""
    if isinstance(value, Problem):
        return value
    if isinstance(value, str) and len(value) < 2000:
        return _parse_key(value)
    if not isinstance(value, dict):
        raise FieldError("op", "a problem is an object with `op` and that operation's fields")
    scalars = all(type(field) in (int, float, bool, str) for field in value.values())
    return (_remembered if scalars else _from_members)(**value)


def _from_members(**members: Any) -> Problem:
    return make_problem(members.pop("op", None), members)


# Each result of a report spells the same problem. With `typed`, true and 1.0 do not pass for 1.
_remembered = lru_cache(maxsize=256, typed=True)(_from_members)


def read_key(key: str) -> Problem | None:
    """None for a stored key whose operation, epilogue or field is from a package or release that is not installed."""
    try:
        return _parse_key(key)
    except FieldError:
        return None


def read_tunable(value: Any) -> Tunable:
    """A problem or a range, from its wire form."""
    if isinstance(value, ProblemRange):
        return value
    if isinstance(value, str) and len(value) < 2000:
        return _parse_tunable(value)
    if isinstance(value, dict):
        return make_tunable(value.get("op"), {name: field for name, field in value.items() if name != "op"})
    return read_problem(value)


def read_job_key(key: str) -> Tunable | None:
    """As `read_key`, for a key that may be a range's."""
    try:
        return _parse_tunable(key)
    except FieldError:
        return None


def read_range(key: str) -> ProblemRange | None:
    return tuned if isinstance(tuned := read_job_key(key), ProblemRange) else None


def write_problem(problem: Tunable) -> dict[str, Any]:
    return {"op": problem.op, **problem.fields}


@cache
def installed_release() -> str:
    """A digest of the installed kernels, which tells nodes on different releases apart."""
    sources = sorted(path for path in TILES.parent.rglob("*") if path.suffix in (".py", ".hpp"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


def storable(text: str) -> str:
    """A tool's output as both databases can keep it."""
    return text[:MAX_DETAIL].encode(errors="replace").decode().replace("\0", "?")


def _text(longest: int, shortest: int = 0) -> Any:
    # PostgreSQL stores no NUL.
    return Field(min_length=shortest, max_length=longest, pattern=r"^[^\x00]*$")


Name = Annotated[str, _text(200, 1)]
Label = Annotated[str, _text(200)]
Detail = Annotated[str, AfterValidator(storable)]
SnapshotName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$")]
RowId = Annotated[int, Field(ge=0, le=MAX_ID)]
Time = Annotated[float, Field(ge=1e-6, le=1e15)]
Toolchain = Annotated[str, _text(MAX_TOOLCHAIN)]  # an imported file's may list many versions
Date = Annotated[AwareDatetime, Field(ge=datetime(1970, 1, 1, tzinfo=UTC), le=datetime(2100, 1, 1, tzinfo=UTC))]
OpName = Annotated[str, AfterValidator(lambda op: find_operation(op).op)]
DeviceName = Annotated[
    str,
    AfterValidator(lambda name: parse_device(name).name),
    Field(description="ARCH-UNITS[-MODEL]", examples=["sm90-132-h100"]),
]
AnyProblem = Annotated[
    Problem,
    PlainValidator(read_problem),
    PlainSerializer(write_problem),
    # The service replaces this with each operation's fields.
    WithJsonSchema({"x-problem": True}),
]
AnyTunable = Annotated[
    Tunable, PlainValidator(read_tunable), PlainSerializer(write_problem), WithJsonSchema({"x-tunable": True})
]
TunableKey = Annotated[
    str,
    _text(2000),
    AfterValidator(lambda key: parse_tunable(key).key),
    Field(examples=["gemm:m=1..8192,n=4096,k=4096,dtype=bf16"]),
]
ProblemKey = Annotated[
    str,
    _text(2000),
    AfterValidator(lambda key: parse_key(key).key),
    Field(examples=["gemm:m=16,n=4096,k=4096,dtype=bf16"]),
]
TraitValue = bool | Annotated[int, Field(ge=-MAX_ID, le=MAX_ID)] | float | Annotated[str, _text(2000)]

Scope = Literal["read", "worker", "admin"]
JobState = Literal["queued", "running", "done", "parked"]
# waiting: someone else uses the GPU. faulted: the GPU is set aside.
WorkerState = Literal["idle", "working", "waiting", "faulted", "stopped"]
# failed counts as one of the job's attempts. released does not: the node was at fault, or is shutting down.
# Nor does declined: the node lacks the job's operation or instances, and is not offered it again.
Ending = Literal["done", "failed", "released", "declined"]


def field_error(first: Mapping[str, Any], *within: object) -> FieldError:
    """One of pydantic's complaints, with the path to its field."""
    path, reason = [*within, *first["loc"]], first["msg"]
    if isinstance(cause := first.get("ctx", {}).get("error"), FieldError):
        path, reason = path + [cause.field] * (cause.field not in path[-1:]), cause.reason
    return FieldError(".".join(str(part)[:80] for part in path) or "body", reason)


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def build_all(cls) -> None:
        """Validators are built on first use, for a command's sake. A server builds them before its threads start."""
        cls.model_config["defer_build"] = False
        cls.model_rebuild()
        for kind in cls.__subclasses__():
            kind.build_all()


class Filters(Record):
    """What a caller may ask of a selection."""

    library: Annotated[tuple[Name, ...], Field(max_length=32, description="Default: all")] = ()
    toolchain: Annotated[Name | None, Field(description="The caller's; default: the device's current one")] = None
    deterministic: Annotated[bool, Field(description="Only instances known to be")] = False
    max_workspace: Annotated[int | None, Field(ge=0, le=MAX_ID, description="Bytes")] = None
    top: Annotated[int, Field(ge=1, le=1000, description="The winner and its alternatives, in all")] = 3
    snapshot: Annotated[SnapshotName | None, Field(description="Default: the promoted one, else `live`")] = None
    count_miss: Annotated[bool, Field(description="Whether a miss is counted and queued")] = True
    launch: Annotated[bool, Field(description="Whether to work out the `launch` block")] = True

    @field_validator("library", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        names = [value] if isinstance(value, str) else () if value is None else value
        if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
            return names
        return [part.strip() for name in names for part in name.split(",")]


class Demand(Record):
    problem: AnyTunable
    calls: Annotated[int, Field(ge=1, le=MAX_CALLS)] = 1


class Worker(Record):
    """One GPU of one daemon."""

    name: Annotated[Name, Field(description="Unique in the fleet, and the same after a restart")]
    node: Name
    device: DeviceName
    toolchain: Label
    release: Label = Field(default_factory=installed_release)
    state: WorkerState = "idle"
    detail: Detail = ""
    libraries: Annotated[
        dict[Name, Label], Field(max_length=200, description="Its providers, with their versions")
    ] = {}


class WorkerStatus(Worker):
    seen: datetime
    alive: bool


class Job(Record):
    id: int
    device: str
    problem: AnyTunable
    toolchain: Annotated[str, Field(description="Empty: the device's current one")]
    state: JobState
    requested: Annotated[bool, Field(description="Submitted by name, and so ahead of the misses")]
    exhaustive: bool
    calls: int
    stake_us: float
    attempts: int
    worker: str
    reason: str
    queued: datetime


class Lease(Record):
    job: Job
    fence: Annotated[str, Field(description="Proof of holding the job; a later claim replaces it")]
    lease_s: float


class QueueStatus(Record):
    device: str
    queued: int = 0
    running: int = 0
    done: int = 0
    parked: int = 0
    oldest_s: float = 0
    workers: Annotated[int, Field(description="Alive, and idle or working")] = 0
    starved: Annotated[str, Field(description="Why queued jobs are not being run, if so")] = ""


class DeviceStatus(Record):
    name: str
    toolchain: Annotated[str, Field(description="The current one")]
    toolchains: list[str]
    problems: int


class InstanceRecord(Record):
    id: Annotated[str, _text(64, 1)]
    name: Annotated[str, _text(4000, 1)]
    library: Name
    op: OpName
    traits: Annotated[dict[Name, TraitValue], Field(max_length=500)] = {}
    deterministic: bool | None = None
    multiples: Annotated[dict[Name, Annotated[int, Field(ge=1, le=MAX_ID)]] | None, Field(max_length=50)] = None

    @classmethod
    def of(cls, instance: Instance) -> Self:
        return cls.model_validate(instance, from_attributes=True)

    def plain(self) -> Instance:
        return Instance(**self.__dict__)


class Result(Record):
    """A measurement on the wire."""

    device: DeviceName
    problem: AnyProblem
    instance: InstanceRecord
    outcome: Outcome
    stage: Stage
    protocol: Label
    time_us: Time | None = None
    samples_us: Annotated[tuple[Annotated[float, Field(ge=0, le=1e15)], ...], Field(max_length=MAX_SAMPLES)] = ()
    error: Annotated[float | None, Field(description="The worst element's, as a share of its tolerance")] = None
    workspace_bytes: Annotated[int | None, Field(ge=0, le=MAX_ID)] = None
    toolchain: Toolchain = ""
    code_hash: Label = ""
    node: Label = ""
    date: Date | None = None
    detail: Detail = ""
    reproduced: bool = False
    launch_hash: Label = ""
    source_hash: Label = ""

    @classmethod
    def of(cls, measurement: Measurement) -> Self:
        fields = {name: getattr(measurement, name) for name in cls.model_fields}
        # JSON has no infinity or NaN, and a poisoned output gives just those.
        if measurement.error is not None and not measurement.error < 1e300:
            fields["error"] = 1e300
        fields["detail"] = storable(measurement.detail)
        if measurement.date is not None:
            fields["date"] = measurement.date.astimezone(UTC)
        return cls.model_validate(fields, from_attributes=True)

    def plain(self, **changes: Any) -> Measurement:
        return Measurement(**{**self.__dict__, "instance": self.instance.plain(), **changes})


class MeasurementQuery(Record):
    device: DeviceName | None = None
    op: OpName | None = None
    problem: ProblemKey | None = None
    library: Name | None = None
    instance: Annotated[Name | None, Field(description="An instance's id")] = None
    node: Name | None = None
    toolchain: Toolchain | None = None
    outcome: Outcome | None = None


class MeasurementPage(Record):
    measurements: list[Result]
    next: Annotated[int | None, Field(description="`after` for the next page")]


class Stored(Record):
    added: int
    duplicates: int


class Pruned(Record):
    superseded: Annotated[int, Field(description="Measurements that were deleted, or would be")]
    kept: int


class Served(Record):
    """A snapshot's bytes, for `dispatcher`'s reader."""

    etag: str
    content: bytes
    is_delta: bool = False  # only what has changed; see deltas.py


class TokenInfo(Record):
    name: str
    scope: Scope
    created: datetime
    revoked: datetime | None = None


class NewToken(Record):
    name: str
    scope: Scope
    secret: Annotated[str, Field(repr=False, description="Shown only now; the database keeps its hash")]


class Revocation(Record):
    kind: Literal["instance", "node"]
    name: Annotated[Name, Field(description="An instance's id, or a node's name")]
    reason: Detail = ""


class BuildRecord(Record):
    """What one of our instances compiles to."""

    instance: Annotated[Name, Field(description="Its id")]
    source_hash: Name
    toolchain: Name
    code_hash: Name
    node: Name


class Bar(Record):
    """A node's claim against an instance: a wrong result, or a failure on a probe."""

    instance: Annotated[str, Field(description="Its id")]
    name: str
    device: str
    problem: str
    outcome: Outcome
    detail: str
    node: str
    date: datetime | None
    effect: Annotated[
        Literal["barred", "unverified", "none"],
        Field(description="Barred for all problems; not trusted beyond those it passed; or its code has changed since"),
    ]
    confirmed: Annotated[bool, Field(description="A second node has found the same")]


class SnapshotInfo(Record):
    name: str
    version: str
    measurements: int
    created: datetime
    promoted: bool


class Promoted(Record):
    name: Annotated[SnapshotName, Field(description="What is served by default; `live` follows the results")]


class ImportOptions(Record):
    """What a file does not say."""

    device: Annotated[Name | None, Field(description="Several, joined by commas, if rows give only a unit count")] = (
        None
    )
    dtype: Name | None = None
    layout: Name | None = None
    aiter_table: Name | None = None
    with_tokens: Annotated[bool, Field(description="Of a whole database: let its tokens in here")] = False


class Imported(Stored):
    format: str
    taken: int
    failures: Annotated[int, Field(description="Of those taken: failed in their own tool, so they never win")] = 0
    left_count: int = 0
    left: Annotated[list[tuple[int, str]], Field(description="The first lines left, each with its reason")] = []
    devices: dict[str, int] = {}
    notes: list[str] = []
    summary: Annotated[list[str], Field(description="Lines for people")]
