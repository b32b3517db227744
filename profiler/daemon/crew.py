"""A node's workers, each on a thread. The devices themselves are driven by child processes."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Self

from ..errors import NodeFault
from .worker import DeviceWorker


class Crew:
    """Entering starts the workers. Leaving finishes them."""

    def __init__(
        self, workers: Sequence[DeviceWorker], *, exit_when_empty: bool = False, only: Sequence[int] | None = None
    ) -> None:
        self.workers = workers
        self._exit_when_empty = exit_when_empty
        self._only = only

    def __enter__(self) -> Self:
        self._threads = ThreadPoolExecutor(len(self.workers), "worker")
        self._runs = [self._threads.submit(self._run, worker) for worker in self.workers]
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.stop()
        self._threads.shutdown()
        if kind is None:
            self.finish()

    def finish(self) -> None:
        """Stop the workers, wait for them, and raise what any of them raised."""
        self.stop()
        for run in self._runs:
            run.result()

    def stop(self) -> None:
        for worker in self.workers:
            worker.stop()

    def wait(self, timeout_s: float | None = None) -> bool:
        """Whether every worker has ended."""
        return not wait(self._runs, timeout_s).not_done

    def _run(self, worker: DeviceWorker) -> None:
        try:
            worker.run(exit_when_empty=self._exit_when_empty, only=self._only)
        except NodeFault:
            raise  # the other devices go on
        except BaseException:
            self.stop()
            raise
