"""Everything that the service does, with no HTTP in it. The routes call this, and so do commands with no service."""

import gc

from .decisions import DecisionCalls
from .jobs import JobCalls
from .results import ResultCalls
from .selection import SelectionCalls


class Service(SelectionCalls, JobCalls, ResultCalls, DecisionCalls):
    """`client.backend.Backend` describes the calls."""


def relax_collector() -> None:
    """For a process that runs a Service. Collecting every 700 objects takes a sixth of an import's time."""
    gc.set_threshold(50_000)
