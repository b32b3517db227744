"""Compiling what a search is likely to try, while the GPU times what is ready."""

import os
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from ..kernels.cache import CodeCache
from ..kernels.device import usable_cores
from ..kernels.targets import Target
from ..kernels.toolchain.program import Program

SPARED_CORES = 2  # for the search and its child: a host that is late to queue a launch would be timed with it


class Lookahead:
    """A failure is left for the search to meet, when it asks for that program itself."""

    def __init__(self, cache: CodeCache, target: Target) -> None:
        self._cache = cache
        # On the cpu device nothing may run beside a timing.
        self._cores = 0 if target.platform == "host" else usable_cores() - SPARED_CORES
        self._pool = ThreadPoolExecutor(max(self._cores, 1), "tilepick-lookahead", _give_way)
        self._asked: set[str] = set()

    def compile(self, programs: Iterable[Program]) -> None:
        """In this order, after what was asked before."""
        for program in programs if self._cores > 0 else ():
            if program.id not in self._asked:
                self._asked.add(program.id)
                self._pool.submit(self._cache.get, program)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)


def _give_way() -> None:
    os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)  # a thread's own, which its compilers inherit
