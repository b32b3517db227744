"""Selection. These routes parse their own input, since FastAPI's parsing would cost more than the answer."""

from collections import Counter
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Annotated, Any, Literal, TypeVar
from urllib.parse import parse_qsl

from anyio import to_thread
from fastapi import Header, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field
from pydantic_core import from_json

from ...client import wire
from ...dispatcher.deltas import SINCE
from ...dispatcher.ranking import Source
from ...dispatcher.records import DELTA_TYPE, MAX_BATCH, AnyProblem, DeviceName, Filters, SnapshotName, TunableKey
from ...kernels.device import parse_device
from ...kernels.errors import FieldError
from ...kernels.instance import Trait
from ...kernels.problem import Problem, make_problem, operations, unknown_operation
from .. import errors
from ..answers import Answer
from ..bodies import parse_json
from ..guard import Handler, TheService, router
from ..openapi import EXAMPLE_PROBLEM, body_of, parameters_of

T = TypeVar("T")
JSON = "application/json"
EXAMPLE = {"device": "sm90-132-h100", "count_miss": False}  # trying it queues no job
SENT_PARTS = 512  # answers and their commas: about a megabyte

selecting, reads = router("read", "selection", bare=True), router("read", "selection")
ROUTERS = [selecting, reads]


class Question(Filters):
    device: DeviceName


class Questions(Question):
    # Each is checked only if its answer is not remembered.
    problems: Annotated[list[Any], Field(max_length=MAX_BATCH, json_schema_extra={"items": {"x-problem": True}})]


# These describe the answers in OpenAPI. The answers themselves come from `Selection.to_json`.


class SelectedInstance(BaseModel):
    id: str
    name: str
    library: str
    traits: dict[str, Trait]


class Alternative(BaseModel):
    instance: SelectedInstance
    time_us: float


class Selection(Alternative):
    device: str
    problem: AnyProblem
    source: Source
    verified: Annotated[bool, Field(description="Checked on this device and toolchain")]
    evidence: dict[str, Any]
    launch: Annotated[dict[str, Any] | None, Field(description="For tilepick's own instances")]
    alternatives: list[Alternative]


class NoSelection(BaseModel):
    device: str
    problem: AnyProblem
    instance: None
    source: Literal["none"]
    detail: str
    retry: Annotated[bool, Field(description="A fit is under way that may bring an answer")] = False


class Selections(BaseModel):
    selections: list[Selection | NoSelection]


async def _in_thread(request: Request, work: Callable[[], T]) -> T:
    # Threads of its own, since the shared ones may all be waiting for a database that hangs.
    return await to_thread.run_sync(work, limiter=request.app.state.selection_threads)


def _read_query(query: bytes) -> tuple[Question, dict[str, str]]:
    fields: dict[str, Any] = {}
    for name, value in parse_qsl(query.decode(errors="replace"), keep_blank_values=True):
        if name == "library":
            fields.setdefault(name, []).append(value)
        elif fields.setdefault(name, value) != value:
            raise FieldError(name, "is given twice")
    return Question.model_validate({name: fields.pop(name) for name in Question.model_fields if name in fields}), fields


def _selector(op: str) -> Handler:
    async def select(request: Request) -> Response:
        state = request.app.state
        spelling = op, request.scope["query_string"]
        answer: Answer | None = state.service.answers.recall(spelling)
        if answer is None:
            question, fields = _read_query(spelling[1])
            device, problem = parse_device(question.device), make_problem(op, fields)
            work = partial(state.service.answers.one, spelling, device, problem, question)
            answer = work() if question.snapshot is None else await _in_thread(request, work)
        state.metrics.answers(op, answer.source).inc()
        if answer.source == "none":
            refusal = from_json(answer.body)
            return errors.problem(503 if refusal.get("retry") else 404, refusal["detail"])
        return Response(answer.body, media_type=JSON)

    return select


def _importance(parameter: dict[str, Any]) -> tuple[bool, bool]:
    return parameter["name"] != "device", not parameter["required"]


for _op, _kind in operations().items():
    _example = next((each.fields for each in _kind.examples()), {})
    _parameters = parameters_of(_kind, _example) + parameters_of(Question, EXAMPLE)
    selecting.add_api_route(
        f"/v1/select/{_op}",
        _selector(_op),
        name=f"select_{_op}",
        summary=f"The best instance for one {_op} problem",
        response_model=Selection,
        openapi_extra={"parameters": sorted(_parameters, key=_importance)},
    )


@selecting.get("/v1/select/{op}", include_in_schema=False)
async def select_unknown(request: Request) -> Response:
    raise unknown_operation(request.path_params["op"])


@selecting.post(
    "/v1/select", response_model=Selections, openapi_extra=body_of(Questions, EXAMPLE | {"problems": [EXAMPLE_PROBLEM]})
)
async def select_many(request: Request) -> Response:
    """The best instance for each of many problems, in order and from one snapshot."""
    state, body = request.app.state, await request.body()

    def work() -> list[bytes]:
        try:
            given = parse_json(body)
        except (ValueError, RecursionError) as error:
            raise FieldError("body", f"is not JSON: {error}") from None
        questions = Questions.model_validate(given)
        if len(questions.problems) * questions.top > wire.MAX_RANKED:
            raise FieldError("top", f"times the number of problems must be at most {wire.MAX_RANKED:,}: send fewer")
        answers = state.service.answers.many(parse_device(questions.device), questions.problems, questions)
        for labels, count in Counter([(answer.op, answer.source) for answer in answers]).items():
            state.metrics.answers(*labels).inc(count)
        parts = [b","] * (2 * len(answers) - 1)
        parts[::2] = [answer.body for answer in answers]
        return [b'{"selections":[', *parts, b"]}"]

    parts = await _in_thread(request, work)
    if len(parts) <= SENT_PARTS:
        return Response(b"".join(parts), media_type=JSON)

    # Joined as they are sent, since a copy of 10,000 answers is 40 MB for each caller.
    async def pieces() -> AsyncIterator[bytes]:
        for start in range(0, len(parts), SENT_PARTS):
            yield b"".join(parts[start : start + SENT_PARTS])

    return StreamingResponse(pieces(), headers={"Content-Length": str(sum(map(len, parts)))}, media_type=JSON)


@reads.get(
    "/v1/snapshot",
    response_class=Response,
    responses={
        200: {"content": {"application/octet-stream": {}, DELTA_TYPE: {}}},
        304: {"description": "The ETag is still current"},
    },
)
async def snapshot(
    request: Request,
    service: TheService,
    device: Annotated[DeviceName, Query()],
    name: Annotated[SnapshotName | None, Query(description="Default: the promoted one, else `live`")] = None,
    problem: Annotated[TunableKey | None, Query(description="Leave out all other problems' results")] = None,
    since: Annotated[str | None, Query(pattern=SINCE, description="What a dispatcher holds, for a delta")] = None,
    if_none_match: Annotated[str | None, Header()] = None,
) -> Response:
    """All that selection on one device needs, as data, for `Dispatcher.load`."""
    tag, served = await _in_thread(request, partial(service.copies.get, device, name, if_none_match, problem, since))
    if served is None:
        return Response(status_code=304, headers={"ETag": tag})
    media_type = DELTA_TYPE if served.is_delta else "application/octet-stream"
    return Response(served.content, headers={"ETag": tag}, media_type=media_type)


@reads.post("/v1/misses", status_code=204)
async def report_misses(service: TheService, misses: wire.Misses) -> None:
    """Count calls that a dispatcher answered without a measurement."""
    calls = {problem: count for problem, count in misses.calls.items() if isinstance(problem, Problem)}
    if len(calls) < len(misses.calls):
        raise FieldError("demands", "a miss is of one problem; a range is submitted to /v1/jobs")
    service.report_misses(misses.device, calls, misses.toolchain)
