"""Following jobs until they end, and the table of what won."""

import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from time import sleep

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

from ..client.backend import Backend
from ..dispatcher.records import Job
from ..dispatcher.refusals import Unavailable
from ..kernels.errors import TilepickError
from ..kernels.problem import Problem
from ..profiler.daemon.crew import Crew
from .answers import Answer, instance_label, printable
from .terminal import plain_console

ENDED = ("done", "parked")
POLL_S = 0.2
POLL_S_PER_JOB = 0.001  # a long list costs the service more to look up

# Says what is holding the jobs up, if anything, or raises if they will never end.
Watch = Callable[[], str]


class Interrupted(TilepickError):
    """The user asked to stop before the jobs had ended."""


def watch_crew(crew: Crew) -> str:
    identities = [worker.identity for worker in crew.workers]
    troubles = "; ".join(f"{each.name} is {each.state}: {each.detail}" for each in identities if each.detail)
    if crew.wait(0) or all(each.state == "faulted" for each in identities):
        crew.finish()
        raise TilepickError(troubles)
    return troubles


def follow(service: Backend, jobs: Sequence[Job], watch: Watch, stop: threading.Event) -> list[Job]:
    """The jobs as they ended."""
    latest = {job.id: job for job in jobs}
    pending = [job.id for job in jobs if job.state not in ENDED]
    console = plain_console(stderr=True)
    doing = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1))
    columns = (BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), doing)
    # The bar shares the cores with what is being timed, so it is drawn seldom.
    bar = Progress(*columns, console=console, transient=True, refresh_per_second=2, expand=True)
    task = bar.add_task("", total=len(latest), completed=len(latest) - len(pending))
    said = ""
    with bar if console.is_terminal else nullcontext():
        while pending:
            if stop.is_set():
                raise Interrupted(f"stopped with {len(pending)} problems still queued; the results so far are kept")
            try:
                holdup = watch()
                sleep(POLL_S + POLL_S_PER_JOB * len(pending))
                found = service.jobs(pending)
            except Unavailable as error:
                holdup, found = f"{error}; retrying", [latest[job] for job in pending]
                sleep(5 * POLL_S)
            if holdup and holdup != said:
                console.print(printable(holdup), style="yellow")
            said = holdup
            latest.update((job.id, job) for job in found)
            pending = [job.id for job in found if job.state not in ENDED]
            ended = [job for job in found if job.state in ENDED]
            if not console.is_terminal:
                for count, job in enumerate(ended, len(latest) - len(pending) - len(ended) + 1):
                    console.print(f"[{count}/{len(latest)}] {job.problem} {job.state}")
            running = next((job.problem.key for job in found if job.state == "running"), "")
            bar.update(task, completed=len(latest) - len(pending), description=running)
    return list(latest.values())


def show_winners(device: str, problems: Sequence[Problem], answers: Sequence[Answer]) -> None:
    table = Table(box=None, pad_edge=False)
    table.add_column(f"problem on {device}", overflow="fold")
    table.add_column("measured winner", overflow="fold")
    compared = any("gain_over_vendor" in answer.get("evidence", ()) for answer in answers)
    for title in ["us", "TFLOP/s", "x vendor"] if compared else ["us", "TFLOP/s"]:
        table.add_column(title, justify="right", no_wrap=True)
    for problem, answer in zip(problems, answers, strict=True):
        if answer["source"] != "measured":
            table.add_row(problem.key, f"none; the answer is {answer['source']}")
            continue
        numbers = [f"{answer['time_us']:.2f}", f"{problem.flops / answer['time_us'] / 1e6:.3f}"]
        if gain := answer["evidence"].get("gain_over_vendor"):
            numbers.append(f"{gain:.2f}")
        table.add_row(problem.key, instance_label(answer["instance"]), *numbers)
    if problems:
        plain_console().print(table)


def complain(jobs: Sequence[Job]) -> None:
    failed = [job for job in jobs if job.state != "done"]
    for job in failed:
        print(printable(f"{job.problem}: {job.reason}"), file=sys.stderr)
    if failed:
        raise TilepickError(f"{len(failed)} of {len(jobs)} problems could not be tuned")
