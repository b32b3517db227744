"""Alembic's scripts. Versions are numbered 0001, 0002, ..., so that an older release can tell a newer database."""
