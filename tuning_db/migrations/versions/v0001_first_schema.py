"""The first schema."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "batches",
        sa.Column("id", ID, nullable=False),
        sa.Column("key", sa.Text(), nullable=True),
        sa.Column("source", sa.Text(), nullable=False),
        sa.Column("size", sa.Integer(), nullable=False),
        sa.Column("stored_at", sa.Double(), nullable=False),
        sa.Column("revision", sa.BigInteger(), nullable=True),
        sa.PrimaryKeyConstraint("id", name="batches_pk"),
        sa.UniqueConstraint("key", name="batches_key_uq"),
    )
    op.create_index("batches_revision", "batches", ["revision"])
    op.create_table(
        "checkpoints",
        sa.Column("revision", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("content", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("revision", name="checkpoints_pk"),
    )
    op.create_table(
        "duties",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("holder", sa.Text(), nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("name", name="duties_pk"),
    )
    op.create_table(
        "generations",
        sa.Column("id", ID, nullable=False),
        sa.Column("device", sa.Text(), nullable=False),
        sa.Column("toolchain", sa.Text(), nullable=False),
        sa.Column("release", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="generations_pk"),
        sa.UniqueConstraint("device", "toolchain", "release", name="generations_device_toolchain_release_uq"),
    )
    op.create_table(
        "instances",
        sa.Column("id", ID, nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("library", sa.Text(), nullable=False),
        sa.Column("op", sa.Text(), nullable=False),
        sa.Column("description", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="instances_pk"),
        sa.UniqueConstraint("key", name="instances_key_uq"),
    )
    op.create_table(
        "measurements",
        sa.Column("id", ID, nullable=False),
        sa.Column("batch_id", sa.BigInteger(), nullable=False),
        sa.Column("problem_id", sa.BigInteger(), nullable=False),
        sa.Column("instance_id", sa.BigInteger(), nullable=False),
        sa.Column("origin_id", sa.BigInteger(), nullable=False),
        sa.Column("time_us", sa.Double(), nullable=True),
        sa.Column("measured_at", sa.Double(), nullable=True),
        sa.Column("workspace_bytes", sa.BigInteger(), nullable=True),
        sa.Column("noise", sa.Double(), nullable=False),
        sa.Column("samples_us", sa.LargeBinary(), nullable=True),
        sa.Column("error", sa.Double(), nullable=True),
        sa.Column("code_hash", sa.Text(), nullable=False),
        sa.Column("detail", sa.Text(), nullable=False),
        sa.CheckConstraint("time_us BETWEEN 1e-6 AND 1e15", name="measurements_time_ck"),
        sa.PrimaryKeyConstraint("id", name="measurements_pk"),
    )
    op.create_index("measurements_batch", "measurements", ["batch_id"])
    op.create_index("measurements_problem", "measurements", ["problem_id"])
    op.create_table(
        "models",
        sa.Column("device", sa.Text(), nullable=False),
        sa.Column("op", sa.Text(), nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("content", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("device", "op", name="models_pk"),
    )
    op.create_table(
        "origins",
        sa.Column("id", ID, nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("outcome", sa.Text(), nullable=False),
        sa.Column("stage", sa.Text(), nullable=False),
        sa.Column("protocol", sa.Text(), nullable=False),
        sa.Column("toolchain", sa.Text(), nullable=False),
        sa.Column("node", sa.Text(), nullable=False),
        sa.Column("reproduced", sa.Boolean(), nullable=False),
        sa.CheckConstraint(
            "outcome IN ('ok', 'wrong', 'unsupported', 'crashed', 'timed_out')", name="origins_outcome_ck"
        ),
        sa.CheckConstraint("stage IN ('probe', 'screen', 'final', 'import')", name="origins_stage_ck"),
        sa.PrimaryKeyConstraint("id", name="origins_pk"),
        sa.UniqueConstraint("key", name="origins_key_uq"),
    )
    op.create_table(
        "problems",
        sa.Column("id", ID, nullable=False),
        sa.Column("device", sa.Text(), nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="problems_pk"),
        sa.UniqueConstraint("device", "key", name="problems_device_key_uq"),
    )
    op.create_table(
        "revocations",
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.CheckConstraint("kind IN ('instance', 'node')", name="revocations_kind_ck"),
        sa.PrimaryKeyConstraint("kind", "name", name="revocations_pk"),
    )
    op.create_table(
        "snapshots",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("version", sa.Text(), nullable=False),
        sa.Column("measurements", sa.BigInteger(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("content", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("name", name="snapshots_pk"),
    )
    op.create_table(
        "tokens",
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("scope", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("revoked_at", sa.Double(), nullable=True),
        sa.CheckConstraint("scope IN ('read', 'worker', 'admin')", name="tokens_scope_ck"),
        sa.PrimaryKeyConstraint("digest", name="tokens_pk"),
    )
    op.create_table(
        "devices",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("generation_id", sa.BigInteger(), nullable=False),
        sa.ForeignKeyConstraint(["generation_id"], ["generations.id"], name="devices_generation_id_fk"),
        sa.PrimaryKeyConstraint("name", name="devices_pk"),
    )
    op.create_table(
        "jobs",
        sa.Column("id", ID, nullable=False),
        sa.Column("device", sa.Text(), nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("toolchain", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("requested", sa.Boolean(), nullable=False),
        sa.Column("exhaustive", sa.Boolean(), nullable=False),
        sa.Column("rerun", sa.Boolean(), nullable=False),
        sa.Column("calls", sa.Double(), nullable=False),
        sa.Column("stake_us", sa.Double(), nullable=False),
        sa.Column("attempts", sa.Integer(), nullable=False),
        sa.Column("unconfirmed", sa.Integer(), nullable=False),
        sa.Column("results", sa.BigInteger(), nullable=False),
        sa.Column("worker", sa.Text(), nullable=False),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.Column("queued_at", sa.Double(), nullable=False),
        sa.Column("generation_id", sa.BigInteger(), nullable=True),
        sa.Column("node", sa.Text(), nullable=True),
        sa.Column("fence", sa.Text(), nullable=True),
        sa.Column("expires_at", sa.Double(), nullable=True),
        sa.CheckConstraint(
            "state <> 'running' OR (fence IS NOT NULL AND expires_at IS NOT NULL)", name="jobs_lease_ck"
        ),
        sa.CheckConstraint("state IN ('queued', 'running', 'done', 'parked')", name="jobs_state_ck"),
        sa.ForeignKeyConstraint(["generation_id"], ["generations.id"], name="jobs_generation_id_fk"),
        sa.PrimaryKeyConstraint("id", name="jobs_pk"),
        sa.UniqueConstraint("device", "key", "toolchain", name="jobs_device_key_toolchain_uq"),
        sqlite_autoincrement=True,
    )
    op.create_index(
        "jobs_disposable",
        "jobs",
        ["state", "stake_us"],
        sqlite_where=sa.text("state <> 'running' AND NOT requested AND results = 0"),
        postgresql_where=sa.text("state <> 'running' AND NOT requested AND results = 0"),
    )
    op.create_index(
        "jobs_urgent",
        "jobs",
        ["device", "toolchain", sa.text("requested DESC"), sa.text("stake_us DESC"), "id"],
        sqlite_where=sa.text("state = 'queued'"),
        postgresql_where=sa.text("state = 'queued'"),
    )
    op.create_index(
        "jobs_leased",
        "jobs",
        ["expires_at"],
        sqlite_where=sa.text("state = 'running'"),
        postgresql_where=sa.text("state = 'running'"),
    )
    op.create_table(
        "promotions",
        sa.Column("id", ID, nullable=False),
        sa.Column("snapshot", sa.Text(), nullable=True),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["snapshot"], ["snapshots.name"], name="promotions_snapshot_fk"),
        sa.PrimaryKeyConstraint("id", name="promotions_pk"),
    )
    op.create_table(
        "workers",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("node", sa.Text(), nullable=False),
        sa.Column("generation_id", sa.BigInteger(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("detail", sa.Text(), nullable=False),
        sa.Column("seen_at", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["generation_id"], ["generations.id"], name="workers_generation_id_fk"),
        sa.PrimaryKeyConstraint("name", name="workers_pk"),
    )
