"""Verifying, timing and searching instances; the daemon."""
