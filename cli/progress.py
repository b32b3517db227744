"""Following jobs until they end, and the table of what won."""

import sys
import threading
from collections.abc import Callable, Sequence
from time import monotonic, sleep

from ..client.backend import Backend
from ..dispatcher.records import Job
from ..dispatcher.refusals import Unavailable
from ..kernels.errors import TilepickError
from ..kernels.problem import Problem
from ..profiler.daemon.crew import Crew
from .answers import Answer, instance_label
from .terminal import print_table, progress_bar, tell

ENDED = ("done", "parked")
POLL_S = 0.2
POLL_S_PER_JOB = 0.001  # a long list costs the service more to look up
LOCAL_OUTAGE_S = 15
REMOTE_OUTAGE_S = 300  # a service has operators, and its daemons carry on when it is back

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


def follow(
    service: Backend, jobs: Sequence[Job], watch: Watch, stop: threading.Event, *, remote: bool = False
) -> list[Job]:
    """The jobs as they ended. An outage that lasts ends the wait, with its cause."""
    latest = {job.id: job for job in jobs}
    pending = [job.id for job in jobs if job.state not in ENDED]
    said, working_at = "", monotonic()
    on_terminal = sys.stderr.isatty()  # asked before the bar puts its own stream in place
    with progress_bar("", len(latest)) as advance:
        while pending:
            if stop.is_set():
                raise Interrupted(f"stopped with {len(pending)} problems still queued; the results so far are kept")
            try:
                service.check_writes()
                holdup = watch()
                sleep(POLL_S + POLL_S_PER_JOB * len(pending))
                found = service.jobs(pending)
                working_at = monotonic()
            except Unavailable as error:
                if monotonic() - working_at > (REMOTE_OUTAGE_S if remote else LOCAL_OUTAGE_S):
                    raise TilepickError(f"{error}. {len(pending)} problems stay queued; run this again") from None
                holdup, found = f"{error}; retrying", [latest[job] for job in pending]
                sleep(5 * POLL_S)
            if holdup and holdup != said:
                tell(holdup)
            said = holdup
            latest.update((job.id, job) for job in found)
            pending = [job.id for job in found if job.state not in ENDED]
            ended = [job for job in found if job.state in ENDED]
            if not on_terminal:
                for count, job in enumerate(ended, len(latest) - len(pending) - len(ended) + 1):
                    tell(f"[{count}/{len(latest)}] {job.problem} {job.state}")
            running = next((job.problem.key for job in found if job.state == "running"), "")
            advance(len(latest) - len(pending), doing=running)
    return list(latest.values())


def show_winners(device: str, problems: Sequence[Problem], answers: Sequence[Answer]) -> None:
    numbers = ["us", "TFLOP/s"]
    if any("gain_over_vendor" in answer.get("evidence", ()) for answer in answers):
        numbers.append("x vendor")
    rows = [[problem.key, *_winner(problem, answer)] for problem, answer in zip(problems, answers, strict=True)]
    if rows:
        print_table([f"problem on {device}", "measured winner", *numbers], rows, numbers)


def _winner(problem: Problem, answer: Answer) -> list[str]:
    if answer["source"] != "measured":
        return [f"none; the answer is {answer['source']}"]
    time_us = answer["time_us"]
    cells = [instance_label(answer["instance"]), f"{time_us:.2f}", f"{problem.flops / time_us / 1e6:.3f}"]
    if gain := answer["evidence"].get("gain_over_vendor"):
        cells.append(f"{gain:.2f}")
    return cells


def complain(jobs: Sequence[Job]) -> None:
    failed = [job for job in jobs if job.state != "done"]
    for job in failed:
        tell(f"{job.problem}: {job.reason}")
    if failed:
        raise TilepickError(f"{len(failed)} of {len(jobs)} problems could not be tuned")
