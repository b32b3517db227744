"""What several commands read from a service before they do their own work on it."""

from collections import Counter

from ..client.backend import Backend
from ..dispatcher.records import LIVE, MAX_BATCH
from ..dispatcher.snapshot import Snapshot
from ..dispatcher.storage import load_snapshot
from ..kernels.errors import TilepickError
from ..kernels.ranges import Tunable


def fetch_snapshot(service: Backend, device: str, name: str | None = LIVE, *, predicting: bool = True) -> Snapshot:
    served = service.snapshot(device, name, predicting=predicting)
    assert served is not None, "no ETag was sent"
    return load_snapshot(served.content)


def fetch_misses(service: Backend, device: str) -> Counter[Tunable]:
    """The problems that wait to be tuned, with their calls."""
    calls: Counter[Tunable] = Counter()
    for status in service.queue():
        if status.device != device:
            continue
        for state in ("queued", "running", "parked"):
            for offset in range(0, getattr(status, state), MAX_BATCH):
                jobs = service.list_jobs(device, state, offset, MAX_BATCH)
                calls.update({job.problem: max(job.calls, 1) for job in jobs})
    if not calls:
        raise TilepickError(
            f"no problem given, and no miss on {device} is queued: name a workload file, or --gemm MxNxK"
        )
    return calls
