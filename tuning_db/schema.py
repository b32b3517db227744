"""The tables. Times of day are Unix seconds on the database's clock. A change here needs a migration."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
    false,
    text,
)

VERSION = "0002"
VERSION_TABLE = "tilepick_version"

metadata = MetaData(
    naming_convention={
        "pk": "%(table_name)s_pk",
        "fk": "%(table_name)s_%(column_0_name)s_fk",
        "uq": "%(table_name)s_%(column_0_N_name)s_uq",
        "ck": "%(table_name)s_%(constraint_name)s_ck",
    }
)

# SQLite numbers only an INTEGER key by itself, which is 64 bits there.
Id = BigInteger().with_variant(Integer, "sqlite")


def _id() -> Column[int]:
    return Column("id", Id, primary_key=True)


def _required(name: str, kind: Any, *constraints: Any, **options: Any) -> Column[Any]:
    return Column(name, kind, *constraints, nullable=False, **options)


def _added(name: str, kind: Any = Text) -> Column[Any]:
    """A column that came after the first release, whose rows get the empty text or false."""
    return Column(name, kind, nullable=False, server_default="" if kind is Text else false())


def _partial(name: str, *columns: Any, where: str) -> Index:
    return Index(name, *columns, sqlite_where=text(where), postgresql_where=text(where))


# Results. These rows are never changed, but for a batch's revision, and only pruning.py deletes any.

problems = Table(
    "problems",
    metadata,
    _id(),
    _required("device", Text),
    _required("key", Text),
    UniqueConstraint("device", "key"),
)

instances = Table(
    "instances",
    metadata,
    _id(),
    _required("key", Text, unique=True),  # Instance.id
    _required("name", Text),
    _required("library", Text),
    _required("op", Text),
    _required("description", Text),  # JSON of the other fields
)

origins = Table(
    "origins",
    metadata,
    _id(),
    _required("key", Text, unique=True),  # a digest of the rest, which is too long for an index
    _required("outcome", Text),
    _required("stage", Text),
    _required("protocol", Text),
    _required("toolchain", Text),
    _required("node", Text),
    _required("reproduced", Boolean),
    CheckConstraint("outcome IN ('ok', 'wrong', 'unsupported', 'crashed', 'timed_out')", name="outcome"),
    CheckConstraint("stage IN ('probe', 'screen', 'final', 'import')", name="stage"),
)

batches = Table(
    "batches",
    metadata,
    _id(),
    Column("key", Text, unique=True),  # of a worker's report, so that a repeat is noticed
    _required("source", Text),
    _required("size", Integer),
    _required("stored_at", Double),
    Column("revision", BigInteger),  # given after the commit; see feed.py
    Index("batches_revision", "revision"),
)

# No foreign keys: on PostgreSQL each costs a trigger a row, and what these rows refer to is never deleted.
measurements = Table(
    "measurements",
    metadata,
    _id(),
    _required("batch_id", BigInteger),
    _required("problem_id", BigInteger),
    _required("instance_id", BigInteger),
    _required("origin_id", BigInteger),
    Column("time_us", Double),
    Column("measured_at", Double),
    Column("workspace_bytes", BigInteger),
    _required("noise", Double),
    Column("samples_us", LargeBinary),  # little-endian doubles
    Column("error", Double),
    _required("code_hash", Text),
    _required("detail", Text),
    _added("launch_hash"),
    _added("source_hash"),
    CheckConstraint("time_us BETWEEN 1e-6 AND 1e15", name="time"),
    Index("measurements_batch", "batch_id"),
    Index("measurements_problem", "problem_id"),
)

# What a source compiles to, where no measurement says so. Their batch holds no measurements.
builds = Table(
    "builds",
    metadata,
    _id(),
    _required("batch_id", BigInteger),
    _required("instance", Text),  # Instance.id
    _required("source_hash", Text),
    _required("toolchain", Text),
    _required("code_hash", Text),
    _required("node", Text),
    Index("builds_batch", "batch_id"),
)

# The ranges that have been tuned, each key with the sizes that were timed. Their batch holds no measurements.
ranges = Table(
    "ranges",
    metadata,
    _id(),
    _required("batch_id", BigInteger),
    _required("device", Text),
    _required("key", Text),
    Index("ranges_batch", "batch_id"),
)

# The fleet and its queue.

# What a worker builds its kernels with.
generations = Table(
    "generations",
    metadata,
    _id(),
    _required("device", Text),
    _required("toolchain", Text),
    _required("release", Text),
    UniqueConstraint("device", "toolchain", "release"),
)

devices = Table(
    "devices",
    metadata,
    Column("name", Text, primary_key=True),
    _required("generation_id", BigInteger, ForeignKey("generations.id")),  # the current one
)

workers = Table(
    "workers",
    metadata,
    Column("name", Text, primary_key=True),
    _required("node", Text),
    _required("generation_id", BigInteger, ForeignKey("generations.id")),
    _required("state", Text),
    _required("detail", Text),
    _required("seen_at", Double),
    _added("libraries"),  # JSON
)

# The version of each other library that each node last reported a result of.
library_versions = Table(
    "library_versions",
    metadata,
    Column("device", Text, primary_key=True),
    Column("library", Text, primary_key=True),
    Column("node", Text, primary_key=True),
    _required("version", Text),
    _required("since", Double),
)

# Queries use these very words, so that both planners see that the partial indexes apply.
QUEUED = "state = 'queued'"
RUNNING = "state = 'running'"
PARKED = "state = 'parked'"
FOLLOWED_UP = "state = 'done' AND followup <> ''"
# What a miss left behind, and no result depends on.
DISPOSABLE = "state <> 'running' AND NOT requested AND results = 0"

jobs = Table(
    "jobs",
    metadata,
    _id(),
    _required("device", Text),
    _required("key", Text),
    _required("toolchain", Text),  # empty: the device's current one
    _required("state", Text),
    _required("requested", Boolean),
    _required("exhaustive", Boolean),
    _required("rerun", Boolean),  # asked for exhaustively while a search was running
    _required("calls", Double),
    _required("stake_us", Double),
    _required("attempts", Integer),
    _required("unconfirmed", Integer),  # claims in a row after which the worker was not heard from
    _required("results", BigInteger),
    _required("worker", Text),
    _required("reason", Text),
    _required("queued_at", Double),
    Column("generation_id", BigInteger, ForeignKey("generations.id")),  # of the last worker to hold it
    Column("node", Text),
    Column("fence", Text),
    Column("expires_at", Double),  # null once the holder has ended the lease
    _added("libraries"),  # of the last worker to hold it
    _added("declined_by"),  # nodes, each between line ends
    _added("failed_by"),
    _added("followup"),  # what its results still need: "baseline" or "recheck"
    _added("compared", Boolean),  # its holder has the vendor's default
    _added("doubted", Boolean),  # its holder has reported something for another node to check
    _added("layer"),  # what the jobs of one layer's sizes and ranges share
    UniqueConstraint("device", "key", "toolchain"),
    Index("jobs_layer", "layer"),
    CheckConstraint("state IN ('queued', 'running', 'done', 'parked')", name="state"),
    CheckConstraint("state <> 'running' OR (fence IS NOT NULL AND expires_at IS NOT NULL)", name="lease"),
    _partial("jobs_urgent", "device", "toolchain", text("requested DESC"), text("stake_us DESC"), "id", where=QUEUED),
    _partial("jobs_leased", "expires_at", where=RUNNING),
    _partial("jobs_parked", "device", where=PARKED),
    _partial("jobs_followup", "device", "followup", where=FOLLOWED_UP),
    _partial("jobs_disposable", "state", "stake_us", where=DISPOSABLE),
    # Ids are handed to clients, so those of evicted jobs must not come back.
    sqlite_autoincrement=True,
)

# Operators' decisions.

tokens = Table(
    "tokens",
    metadata,
    Column("digest", Text, primary_key=True),
    _required("name", Text),
    _required("scope", Text),
    _required("created_at", Double),
    Column("revoked_at", Double),
    CheckConstraint("scope IN ('read', 'worker', 'admin')", name="scope"),
)

revocations = Table(
    "revocations",
    metadata,
    Column("kind", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    _required("reason", Text),
    _required("created_at", Double),
    CheckConstraint("kind IN ('instance', 'node')", name="kind"),
)

lifts = Table(
    "lifts",
    metadata,
    Column("claim", Text, primary_key=True),  # Claim.key
    _required("created_at", Double),
)

snapshots = Table(
    "snapshots",
    metadata,
    Column("name", Text, primary_key=True),
    _required("version", Text),
    _required("measurements", BigInteger),
    _required("created_at", Double),
    _required("content", LargeBinary),
)

# A stack: the last row is what is served, and a rollback removes it.
promotions = Table(
    "promotions",
    metadata,
    _id(),
    Column("snapshot", Text, ForeignKey("snapshots.name")),  # null: the live results
    _required("created_at", Double),
)

# What is worked out from the results, by one process at a time.

models = Table(
    "models",
    metadata,
    Column("device", Text, primary_key=True),
    Column("op", Text, primary_key=True),
    _required("digest", Text),
    _required("content", LargeBinary),
)

checkpoints = Table(
    "checkpoints",
    metadata,
    Column("revision", BigInteger, primary_key=True, autoincrement=False),
    _required("content", LargeBinary),
)

duties = Table(
    "duties",
    metadata,
    Column("name", Text, primary_key=True),
    _required("holder", Text),
    _required("expires_at", Double),
)
