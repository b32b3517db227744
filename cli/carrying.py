"""Carrying earlier results into this release, with a progress bar."""

import socket
from collections.abc import Collection

from ..client.backend import Backend
from ..kernels.cache import CodeCache
from ..kernels.problem import Problem
from ..kernels.targets import Target
from ..profiler.carry_over import carry_over, unbuilt
from .terminal import progress_bar, tell


def carry_results(
    service: Backend,
    target: Target,
    cache: CodeCache,
    *,
    node: str | None = None,
    problems: Collection[Problem] | None = None,
    jobs: int | None = None,
) -> int:
    """Returns how many instances it compiled."""
    if kernels := unbuilt(service, target, cache, problems):
        tell(f"Compiling {len(kernels):,} instances whose source has changed, to see whether their code has")
        with progress_bar("compiling") as advance:
            carry_over(service, kernels, cache, node or socket.gethostname(), jobs=jobs, progress=advance)
    return len(kernels)
