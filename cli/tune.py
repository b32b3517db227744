"""tilepick tune."""

import json
import logging
from collections.abc import Sequence
from contextlib import ExitStack
from time import monotonic
from typing import Annotated

import typer

from ..client.backend import Backend
from ..dispatcher.records import Filters, Job
from ..dispatcher.selection import Constraints
from ..kernels.cache import CodeCache
from ..kernels.errors import MissingDevice, TilepickError
from ..kernels.problem import Problem
from ..kernels.ranges import ProblemRange, largest
from ..kernels.runtimes import LocalDevice, local_devices
from ..profiler.daemon.crew import Crew
from ..profiler.daemon.node import Node
from ..profiler.daemon.spool import SpoolTaken
from ..profiler.daemon.worker import Pace
from .answers import choose_device
from .carrying import carry_results
from .connection import chosen_url, connect
from .node import device_label, stop_requests, takes_node
from .options import Db, DeviceName, Json, Token, Url
from .progress import Watch, complain, follow, show_winners, watch_crew
from .ranges import fetch_tables, show_tables
from .terminal import tell
from .workload import Tunables, require_problems, takes_tunables

DAEMON_WAIT_S = 15
QUEUE_POLL_S = 2


@takes_tunables
@takes_node
def tune(
    workload: Tunables,
    node: Node,
    device: DeviceName = None,
    exhaustive: Annotated[bool, typer.Option("--exhaustive", help="Time every instance; do not search.")] = False,
    retune: Annotated[bool, typer.Option("--retune", help="Also the problems that are tuned already.")] = False,
    here: Annotated[bool, typer.Option("--here", help="With --url: use this machine's devices too.")] = False,
    wait: Annotated[bool, typer.Option(help="--no-wait only queues the problems, for daemons to take.")] = True,
    as_json: Json = False,
    url: Url = None,
    token: Token = None,
    db: Db = None,
) -> None:
    """Tune a workload, and print the winners. Run it again to go on after an interruption.

    With --url the service's daemons do the work. Otherwise this machine does, on every visible device of that name.
    """
    require_problems(workload)
    asked, device, url = device, choose_device(device), chosen_url(url, db)
    devices = _devices_here(device) if wait and (here or not url) else []
    with connect(url, token, db, background=wait) as service:
        toolchain = None
        if devices:
            # The service decides which jobs are out of date from the toolchain of the workers that it knows.
            identity = node.identities(devices)[0]
            device, toolchain = identity.device, identity.toolchain
            cache = CodeCache(node.bundles)
            carry_results(
                service, devices[0].device.target, cache, node=identity.node, problems=list(map(largest, workload))
            )
            service.announce(identity)
        jobs = service.submit(device, workload, retune=retune, exhaustive=exhaustive, toolchain=toolchain)
        if tuned := sum(job.state == "done" for job in jobs):
            tell(f"{tuned} of {len(jobs)} problems are tuned already; --retune does them again")
        if not wait:
            print(f"{len(jobs) - tuned} problems are queued for {device}")
            return
        if tuned < len(jobs):
            tell(f"Tuning on {device_label(device, asked)}")
        with stop_requests() as stop, ExitStack() as stack:
            watch = _work_here(service, node, devices, jobs, stack) if devices else _watch_fleet(service, device)
            jobs = follow(service, jobs, watch, stop, remote=bool(url))
        done = [job.problem for job in jobs if job.state == "done" and isinstance(job.problem, Problem)]
        ranges = [job.problem for job in jobs if job.state == "done" and isinstance(job.problem, ProblemRange)]
        tables = fetch_tables(service, device, ranges, Constraints(toolchain=toolchain))
        answers = service.select(device, done, Filters(snapshot="live", toolchain=toolchain, count_miss=False))
    if as_json:
        for answer in [*answers, *tables]:
            print(json.dumps(answer))
    else:
        show_winners(device, done, answers)
        show_tables(tables)
    judged = [*answers, *(interval for table in tables for interval in table["intervals"])]
    alone = sum("evidence" in answer and "vendor_time_us" not in answer["evidence"] for answer in judged)
    if alone and any(type(largest(each)).vendor is not Problem.vendor for each in workload):
        tell(f"Winners that were not timed beside PyTorch's default, and so are not launched from PyTorch yet: {alone}")
    complain(jobs)


def _devices_here(name: str) -> list[LocalDevice]:
    try:
        return local_devices(name)
    except MissingDevice as error:
        raise MissingDevice(f"{error}. For another machine's device, name a service with --url") from None


def _work_here(
    service: Backend, node: Node, devices: Sequence[LocalDevice], jobs: Sequence[Job], stack: ExitStack
) -> Watch:
    """Two processes timing on one device would spoil each other's results, so one that is at it already goes first."""
    crew: Crew | None = None
    urgent_first = [job.id for job in sorted(jobs, key=lambda job: -job.stake_us) if job.state != "done"]
    # What the workers would warn of is in the progress and the summary.
    logging.getLogger("tilepick.profiler.daemon").setLevel(logging.ERROR)

    def watch() -> str:
        nonlocal crew
        if crew is None:
            try:
                workers = stack.enter_context(node.workers(service, devices, Pace(idle_s=0.5)))
            except SpoolTaken:
                return "another tilepick process is tuning on this device; waiting for it"
            crew = stack.enter_context(Crew(workers, only=urgent_first))
        return watch_crew(crew)

    watch()  # even with nothing to do, so that the worker that was announced also signs off
    return watch


def _watch_fleet(service: Backend, device: str) -> Watch:
    attended = looked = monotonic()
    holdup = ""

    def watch() -> str:
        nonlocal attended, looked, holdup
        if monotonic() - looked < QUEUE_POLL_S:
            return holdup
        absent_s = looked - attended
        served = {worker.device for worker in service.workers() if worker.alive}
        holdup = "".join(status.starved for status in service.queue() if status.device == device)
        looked = monotonic()
        if device in served:
            attended = looked
        elif absent_s > DAEMON_WAIT_S:
            others = f"; there are daemons for {', '.join(sorted(served))} (--device)" if served else ""
            raise TilepickError(f"the problems stay queued, but no daemon is running for {device}{others}")
        return holdup

    return watch
