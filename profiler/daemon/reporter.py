"""The thread that talks to the service during a job, so that the device never waits for the network."""

import threading
from math import inf
from time import monotonic

from ...client.backend import Backend
from ...dispatcher.refusals import Conflict, Forbidden, TooLarge, Unavailable
from ...kernels.errors import FieldError, TilepickError
from .spool import Spool

# The service will never take these results. After any other refusal, such as of the token, they are worth keeping.
REJECTIONS = (FieldError, Forbidden, Conflict, TooLarge)


class Reporter:
    """Reports the spool's results and keeps its lease alive, until closed. Sets `abandon` if the service refuses."""

    def __init__(self, service: Backend, spool: Spool, abandon: threading.Event, gather_s: float) -> None:
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(service, spool, abandon, gather_s), daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def _run(self, service: Backend, spool: Spool, abandon: threading.Event, gather_s: float) -> None:
        lease = spool.lease
        assert lease is not None
        beat_s = lease.lease_s / 4
        # The first beat comes at once. It tells the service that the job arrived, and so counts as an attempt.
        renewed, pause_s = -inf, gather_s
        while not self._closing.wait(min(pause_s, beat_s)):
            try:
                if spool.send_results(service):
                    renewed = monotonic()
                elif monotonic() - renewed >= beat_s:
                    service.heartbeat(lease)
                    renewed = monotonic()
                pause_s = gather_s
            except Unavailable:
                pause_s = min(2 * pause_s, beat_s)
            except (TilepickError, OSError):
                # The worker meets the same trouble when it delivers, and deals with it there.
                abandon.set()
                return
