"""Logical ids and evidence keys; which nodes have tried a job, and what they have installed; ranges."""

import sqlalchemy as sa
from alembic import op

from tilepick.tuning_db import first_release

revision = "0002"
down_revision = "0001"

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    for table, names in (
        ("measurements", ("launch_hash", "source_hash")),
        ("workers", ("libraries",)),
        ("jobs", ("libraries", "declined_by", "failed_by", "followup")),
    ):
        for name in names:
            op.add_column(table, sa.Column(name, sa.Text(), nullable=False, server_default=""))
    for name in ("compared", "doubted"):
        op.add_column("jobs", sa.Column(name, sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("jobs", sa.Column("layer", sa.Text(), nullable=False, server_default=""))
    op.create_index("jobs_layer", "jobs", ["layer"])
    for name, columns, where in (
        ("jobs_parked", ["device"], "state = 'parked'"),
        ("jobs_followup", ["device", "followup"], "state = 'done' AND followup <> ''"),
    ):
        op.create_index(name, "jobs", columns, sqlite_where=sa.text(where), postgresql_where=sa.text(where))
    op.create_table(
        "builds",
        sa.Column("id", ID, nullable=False),
        sa.Column("batch_id", sa.BigInteger(), nullable=False),
        sa.Column("instance", sa.Text(), nullable=False),
        sa.Column("source_hash", sa.Text(), nullable=False),
        sa.Column("toolchain", sa.Text(), nullable=False),
        sa.Column("code_hash", sa.Text(), nullable=False),
        sa.Column("node", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="builds_pk"),
    )
    op.create_index("builds_batch", "builds", ["batch_id"])
    op.create_table(
        "ranges",
        sa.Column("id", ID, nullable=False),
        sa.Column("batch_id", sa.BigInteger(), nullable=False),
        sa.Column("device", sa.Text(), nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="ranges_pk"),
    )
    op.create_index("ranges_batch", "ranges", ["batch_id"])
    op.create_table(
        "library_versions",
        sa.Column("device", sa.Text(), nullable=False),
        sa.Column("library", sa.Text(), nullable=False),
        sa.Column("node", sa.Text(), nullable=False),
        sa.Column("version", sa.Text(), nullable=False),
        sa.Column("since", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("device", "library", "node", name="library_versions_pk"),
    )
    op.create_table(
        "lifts",
        sa.Column("claim", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("claim", name="lifts_pk"),
    )
    first_release.adopt(op.get_bind())
