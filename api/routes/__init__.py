"""One module a subject. Each lists its `ROUTERS`, and calls `Service` for the work."""

from ...client import wire  # noqa: F401 (its records are built too)
from ...dispatcher.records import Record

Record.build_all()
