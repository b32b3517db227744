"""The dashboard's routes."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, get_args
from urllib.parse import parse_qsl

from fastapi import Depends, FastAPI, Query, Request, Response
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel, BeforeValidator, Field

from ...dispatcher.coverage import shares, standings
from ...dispatcher.intervals import tuned_ranges
from ...dispatcher.ranking import rankings
from ...dispatcher.records import (
    LIVE,
    DeviceName,
    JobState,
    MeasurementQuery,
    ProblemKey,
    QueueStatus,
    SnapshotName,
    Toolchain,
    read_key,
)
from ...dispatcher.refusals import NotFound
from ...dispatcher.snapshot import Snapshot
from ...dispatcher.standing import barred
from ...formats.huggingface import ENGINES
from ...formats.options import Options, parse_tokens
from ...kernels.device import parse_device
from ...kernels.errors import TilepickError
from ...kernels.problem import parse_key
from ...kernels.ranges import Tunable
from ...tuning_db import decisions, queue
from ..guard import TheService
from ..service import Service
from ..tuned import tuned_keys
from . import evidence, problems, searching, sweeps, workloads
from .comparisons import Comparisons, Kind, Order, Question, histogram, in_order
from .rendering import Links, Part, not_found, page_router, render
from .rooflines import roofline

ROWS = 50
MISSES = 10
WEIGHED_JOBS = 500  # the heaviest of a device, which its coverage is worked out from
SAMPLED_PROBLEMS = 128
GLIMPSED_SIZES, SWEPT_SIZES = 32, 2048
WIDE = 1240  # of a chart across the page

# Swagger UI is a script, and styles its elements itself.
REFERENCE_POLICY = "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; base-uri 'none'"

PageNumber = Annotated[int, Query(ge=1, le=10**6)]
AnyDevice = Annotated[DeviceName | None, BeforeValidator(lambda name: name or None)]  # a form sends "" for all

router = page_router()


@dataclass(frozen=True)
class View:
    """The results that a page answers from: those that are served, unless it is asked for others."""

    name: str
    served: str
    results: Snapshot


def _view(service: TheService, snapshot: SnapshotName | None = None) -> View:
    with service.database.read() as connection:
        served = decisions.promoted(connection)
    return View(snapshot or served, served, service.replica.snapshot(snapshot or served))


TheView = Annotated[View, Depends(_view)]


@router.get("/")
def overview(request: Request, service: TheService, view: TheView) -> Response:
    results = view.results
    queues = {status.device: status for status in service.queue()}
    devices = [
        {
            "name": name,
            "toolchain": results.toolchain(name),
            "problems": len(tuned_keys(results, name)),
            "counts": results.tables[name].counts if name in results.tables else {},
            "queue": queues.get(name) or QueueStatus(device=name),
        }
        for name in sorted({*results.devices, *queues})
    ]
    with service.database.read() as connection:
        misses = queue.heaviest(connection, None, MISSES, waiting=True)
    fleet: dict[str, Any] = {"workers": service.workers(), "bars": service.bars()[:ROWS]}
    return render(request, "overview", view=view, devices=devices, misses=misses, **fleet)


@router.get("/queue")
def jobs(
    request: Request, service: TheService, device: AnyDevice = None, state: JobState = "queued", page: PageNumber = 1
) -> Response:
    queues = service.queue()
    chosen = [status for status in queues if device in (None, status.device)]
    counts = {name: sum(getattr(status, name) for status in chosen) for name in get_args(JobState)}
    part = Part(service.list_jobs(device, state, (page - 1) * ROWS, ROWS), page, ROWS, counts[state])
    return render(request, "queue", queues=queues, counts=counts, part=part, device=device, state=state)


@router.get("/device")
def device_page(
    request: Request,
    service: TheService,
    view: TheView,
    device: DeviceName,
    search: Annotated[str, Query(max_length=500)] = "",
    page: PageNumber = 1,
) -> Response:
    known, results = parse_device(device), view.results
    calls = _submitted(service, device)
    ranked = standings(results, known, calls)
    keys, asked = problems.served_keys(results, known), searching.described(search)
    matching = searching.matching(keys, search)
    if not matching and asked and asked.key in keys:  # it was spelt with a shorthand
        matching = [asked.key]
    part = Part.of(matching, page, ROWS)

    def answered(chosen: Iterable[str]) -> list[problems.Answered]:
        return [problems.answer(results, known, problem) for problem in filter(None, map(read_key, chosen))]

    answers, sample = answered(part.rows), answered(problems.sample(matching, SAMPLED_PROBLEMS))
    values: dict[str, Any] = {
        "total": len(keys),
        "shares": shares(ranked),
        "weighed": len(ranked),
        "cut_short": len(calls) >= WEIGHED_JOBS,
        "misses": [standing for standing in ranked if standing.is_miss][:MISSES],
        "mean_gain": problems.mean_gain(sample),
        "roofline": roofline(known, sample, Links(request)),
        "sampled": len(sample),
        "asked": asked,
        "ranges": searching.matching([each.bounds.key for each in tuned_ranges(results, known)], search),
    }
    return render(request, "device", view=view, device=known, search=search, part=part, answers=answers, **values)


@router.get("/problem")
def problem_page(
    request: Request, service: TheService, view: TheView, device: DeviceName, key: ProblemKey, whole: bool = False
) -> Response:
    known, problem, results, link = parse_device(device), parse_key(key), view.results, Links(request)
    answered = problems.answer(results, known, problem, top=evidence.SHOWN)
    history = [
        measurement
        for table in results.tables_of(known)
        for measurement in service.measurements(MeasurementQuery(device=table, problem=key))
    ]
    with service.database.read() as connection:
        waiting = [job for job in queue.of_problem(connection, device, key) if job.state != "done"]
    sweep = None
    for field, sizes in list(sweeps.sizes_beside(results, known, problem).items())[:1]:
        sweep = sweeps.sweep(results, known, problem, field, sizes, GLIMPSED_SIZES)
    neighbours = [point.answered for point in sweep.points if point.answered.problem != problem] if sweep else []
    values: dict[str, Any] = {
        "leagues": evidence.leagues(rankings(results, known, problem), history, answered.selection, whole),
        "failures": evidence.failures(history, whole),
        "jobs": waiting,
        "barred": barred(results, results.toolchain(known.name)),
        "roofline": roofline(known, neighbours, link, focus=answered),
        "elsewhere": [name for name in results.devices if name != device and results.records(name, key)],
    }
    return render(request, "problem", view=view, device=known, answered=answered, sweep=sweep, **values)


@router.get("/across")
def across(request: Request, view: TheView, device: DeviceName, key: ProblemKey, field: str = "") -> Response:
    known, problem = parse_device(device), parse_key(key)
    sizes = sweeps.sizes_beside(view.results, known, problem)
    field = field or next(iter(sizes), "one size")
    sweep = sweeps.sweep(view.results, known, problem, field, sizes.get(field, []), SWEPT_SIZES)
    if sweep is None:
        raise NotFound(f"{device} has no two timed problems like {key} that differ only in {field}")
    chart, columns = sweep.chart(Links(request), WIDE), sweep.slowdowns(view.results)
    values: dict[str, Any] = {"fields": list(sizes), "sweep": sweep, "chart": chart, "columns": columns}
    return render(request, "across", view=view, device=known, problem=problem, **values)


class WorkloadQuestion(BaseModel):
    device: AnyDevice = None
    text: str = ""
    tokens: Annotated[str, Field(max_length=100)] = ""
    tensor_parallel: Annotated[int, Field(ge=1, le=4096)] = 1
    expert_parallel: bool = False
    engine: str = "plain"


async def _workload_question(request: Request) -> WorkloadQuestion:
    """A form is posted, since a config is too long for an address. It changes nothing."""
    posted = parse_qsl((await request.body()).decode(errors="replace")) if request.method == "POST" else []
    return WorkloadQuestion.model_validate({**request.query_params, **dict(posted)})


@router.api_route("/workload", methods=["GET", "POST"])
def workload_page(
    request: Request,
    service: TheService,
    view: TheView,
    asked: Annotated[WorkloadQuestion, Depends(_workload_question)],
) -> Response:
    name = asked.device or next(iter(view.results.devices), None)
    known = parse_device(name) if name else None
    values: dict[str, Any] = {"view": view, "asked": asked, "device": known, "devices": view.results.devices}
    values |= {"engines": ENGINES, "report": None, "refusal": "", "layers": []}
    calls: Counter[Tunable] = Counter()
    if known and asked.text.strip():
        try:
            tokens = parse_tokens(asked.tokens.strip() or None)
            options = asked.model_dump(include={"tensor_parallel", "expert_parallel", "engine"})
            calls, values["report"] = workloads.read_text(
                asked.text, Options(name, tokens=tokens, untrusted=True, **options)
            )
        except TilepickError as error:  # the form is shown again, so that the text is not lost
            return render(request, "workload", 422, **values | {"refusal": str(error)})
    elif asked.device:
        calls = _submitted(service, asked.device)
    if known and calls:
        values |= workloads.summary(view.results, known, calls)
    return render(request, "workload", **values)


def _submitted(service: Service, device: str) -> Counter[Tunable]:
    calls: Counter[Tunable] = Counter()
    with service.database.read() as connection:
        for job in queue.heaviest(connection, device, WEIGHED_JOBS):
            calls[job.problem] += job.calls
    return calls


@router.get("/compare")
def compare(
    request: Request,
    service: TheService,
    kind: Kind = "snapshots",
    before: Toolchain = "",
    after: Toolchain = "",
    device: AnyDevice = None,
    order: Order = "worst",
    page: PageNumber = 1,
) -> Response:
    devices, snapshots = service.devices(), service.snapshots()
    choices = [*(snapshot.name for snapshot in snapshots), LIVE]
    if kind == "toolchains":
        choices = sorted({toolchain for each in devices for toolchain in each.toolchains})
    question = Question(kind, before, after, device)
    values: dict[str, Any] = {"devices": devices, "snapshots": snapshots, "choices": choices, "question": question}
    run = request.app.state.comparisons.ask(question) if before and after else None
    if run is None:
        return render(request, "compare", run=None, waiting=bool(before and after), **values)
    comparison = run.outcome.result()
    values |= {"comparison": comparison, "chart": histogram(comparison, WIDE)}
    changes, values["order"] = in_order(comparison, order), order
    return render(request, "compare", run=run, waiting=False, part=Part.of(changes, page, ROWS), **values)


async def reference(request: Request) -> Response:
    """Open to all, as /openapi.json is: it holds no data, and its own requests need a token like any other."""
    return render(request, "reference", policy=REFERENCE_POLICY)


def install(app: FastAPI) -> None:
    app.state.comparisons = Comparisons(app.state.service)
    app.include_router(router)
    app.add_exception_handler(404, not_found)
    app.add_route("/docs", reference, include_in_schema=False)
    app.mount("/static", StaticFiles(packages=[(__package__, "static")]))
    app.mount("/swagger", StaticFiles(packages=[("fastapi_swagger", "resources")]))
