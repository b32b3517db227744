"""Carrying results into a new release: compile the instances that have some, and say what came out."""

import logging
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import closing

from ..client.backend import Backend
from ..dispatcher.builds import code_hashes
from ..dispatcher.catalogue import catalogue
from ..dispatcher.records import LIVE, BuildRecord, read_key
from ..dispatcher.snapshot import Snapshot
from ..dispatcher.storage import load_snapshot
from ..kernels.cache import CodeCache
from ..kernels.device import Device, parse_device
from ..kernels.kernel import Kernel
from ..kernels.problem import Problem
from ..kernels.targets import Target
from ..kernels.toolchain.compiler import CompileError
from .errors import Stopped

log = logging.getLogger(__name__)

REPORTED_AT_ONCE = 50  # so that an interruption loses little


def unbuilt(
    service: Backend, target: Target, cache: CodeCache, problems: Collection[Problem] | None = None
) -> list[Kernel]:
    """The instances that have results, but whose source in this release no one has compiled; the finalists first.

    With `problems`, of other specialisations than theirs only the finalists, which is all that `measured` needs.
    """
    toolchain, finalists = cache.toolchain(target), set()
    kernels: dict[str, Kernel] = {}
    for status in service.devices():
        device = parse_device(status.name)
        if device.target == target and (served := service.snapshot(device.name, LIVE, predicting=False)):
            snapshot = load_snapshot(served.content)
            kernels |= {kernel.id: kernel for kernel in _unbuilt_on(snapshot, device, toolchain)}
            finalists |= {instance.id for instance, origin in snapshot.verdicts(device.name) if origin.stage == "final"}
    specs = None if problems is None else {problem.specialisation for problem in problems}
    wanted = [each for each in kernels.values() if specs is None or each.spec in specs or each.id in finalists]
    return sorted((each for each in wanted if cache.offers(each.program)), key=lambda each: each.id not in finalists)


def _unbuilt_on(snapshot: Snapshot, device: Device, toolchain: str) -> Iterator[Kernel]:
    # Results of another toolchain are stale whatever this one makes of their source.
    sought = {name for name, builds in snapshot.builds.items() if any(build.under(toolchain) for build in builds)}
    table, seen = snapshot.table(device.name), set()
    for key in [*table.probed, *table.records]:  # the probes name nearly every specialisation, and are few
        if not sought:
            return
        if (problem := read_key(key)) is None or problem.specialisation in seen:
            continue
        seen.add(problem.specialisation)
        for kernel in catalogue(problem, device).kernels:
            if kernel.id in sought:
                sought.remove(kernel.id)
                if not code_hashes(snapshot.builds[kernel.id], kernel.source_hash, toolchain):
                    yield kernel


def carry_over(
    service: Backend,
    kernels: Collection[Kernel],
    cache: CodeCache,
    node: str,
    *,
    jobs: int | None = None,
    stop: threading.Event | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> None:
    """Compile them, and tell the service their code hashes. It is each reader that compares those with a result's."""
    sharing: dict[str, list[Kernel]] = {}
    for kernel in kernels:
        sharing.setdefault(kernel.program.id, []).append(kernel)
    builds: list[BuildRecord] = []
    with closing(cache.build((kernel.program for kernel in kernels), jobs)) as compiled:
        for done, (program, code) in enumerate(compiled, 1):
            if isinstance(code, CompileError):
                log.warning("%s does not compile, so its results stay stale: %.400s", sharing[program.id][0].name, code)
            else:
                made = {"toolchain": code.toolchain, "code_hash": code.key, "node": node}
                builds += [BuildRecord(instance=k.id, source_hash=k.source_hash, **made) for k in sharing[program.id]]
            stopping = stop is not None and stop.is_set()
            if builds and (len(builds) >= REPORTED_AT_ONCE or done == len(sharing) or stopping):
                service.add_builds(builds)
                builds = []
            if stopping:
                raise Stopped
            progress(done, len(sharing))
