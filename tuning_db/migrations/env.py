"""Run by Alembic, inside the transaction that `Database` holds while it upgrades."""

from alembic import context

from tilepick.tuning_db.schema import VERSION_TABLE

context.configure(context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
