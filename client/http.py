"""The service over HTTP. `Backend` describes the calls."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

import httpx
from pydantic import BaseModel

from ..dispatcher.records import (
    MAX_BATCH,
    Demand,
    DeviceStatus,
    Ending,
    Filters,
    Job,
    Lease,
    MeasurementPage,
    MeasurementQuery,
    QueueStatus,
    Result,
    Served,
    Stored,
    Worker,
    WorkerStatus,
    write_problem,
)
from ..dispatcher.refusals import Refused, Unavailable
from ..kernels.device import parse_device
from ..kernels.errors import FieldError
from ..kernels.measurement import Measurement
from ..kernels.problem import Problem
from . import wire

T = TypeVar("T")

_REFUSALS = {kind.status: kind for kind in Refused.__subclasses__()}


class Client:
    def __init__(self, url: str, token: str | None = None, timeout_s: float = 30) -> None:
        if not url.startswith(("http://", "https://")):
            raise FieldError("url", "must start with http:// or https://")
        if token and not (token.isascii() and token.strip().isprintable()):
            raise FieldError("token", "has characters that no token has")
        headers = {"Authorization": f"Bearer {token.strip()}"} if token else {}
        try:
            # Loading the certificates takes longer than the request, and plain HTTP has no use for them.
            self._http = httpx.Client(base_url=url, headers=headers, timeout=timeout_s, verify=url.startswith("https"))
        except httpx.InvalidURL as error:
            raise FieldError("url", str(error)) from None
        self.url = str(self._http.base_url.copy_with(userinfo=b"")).rstrip("/")

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def select(self, device: str, problems: Sequence[Problem], filters: Filters | None = None) -> list[dict[str, Any]]:
        request = {
            "device": parse_device(device).name,
            **(filters.model_dump(exclude_defaults=True) if filters else {}),
        }
        return [
            selection
            for part in _parts([write_problem(problem) for problem in problems])
            for selection in self._send("POST", "/v1/select", json={**request, "problems": part}).json()["selections"]
        ]

    def snapshot(self, device: str, name: str | None = None, etag: str | None = None) -> Served | None:
        query = {"device": parse_device(device).name} | ({"name": name} if name else {})
        response = self._send("GET", "/v1/snapshot", params=query, headers={"If-None-Match": etag} if etag else {})
        return None if response.status_code == 304 else Served(etag=response.headers["ETag"], content=response.content)

    def report_misses(self, device: str, calls: Mapping[Problem, int], toolchain: str | None = None) -> None:
        for part in _demands(calls):
            self._post("/v1/misses", wire.Misses(device=parse_device(device).name, toolchain=toolchain, demands=part))

    def submit(
        self,
        device: str,
        calls: Mapping[Problem, int],
        *,
        retune: bool = False,
        exhaustive: bool = False,
        toolchain: str | None = None,
    ) -> list[Job]:
        device = parse_device(device).name
        submissions = (
            wire.Submission(device=device, toolchain=toolchain, demands=part, retune=retune, exhaustive=exhaustive)
            for part in _demands(calls)
        )
        return [Job(**job) for submission in submissions for job in self._post("/v1/jobs", submission).json()]

    def jobs(self, ids: Sequence[int]) -> list[Job]:
        return [Job(**job) for part in _parts(ids) for job in self._post("/v1/jobs/find", wire.JobIds(ids=part)).json()]

    def queue(self) -> list[QueueStatus]:
        return [QueueStatus(**status) for status in self._send("GET", "/v1/queue").json()]

    def announce(self, worker: Worker) -> None:
        self._post("/v1/workers", worker)

    def claim(self, worker: Worker, only: Sequence[int] | None = None) -> Lease | None:
        for part in [None] if only is None else _parts(only):
            response = self._post("/v1/jobs/claim", wire.Claim(worker=worker, only=part))
            if response.status_code != 204:
                return Lease.model_validate_json(response.content)
        return None

    def heartbeat(self, lease: Lease) -> None:
        self._post(f"/v1/jobs/{lease.job.id}/heartbeat", wire.Heartbeat(fence=lease.fence))

    def report(self, lease: Lease, sequence: int, measurements: Sequence[Measurement]) -> Stored:
        report = wire.Report(fence=lease.fence, sequence=sequence, results=[Result.of(m) for m in measurements])
        return Stored(**self._post(f"/v1/jobs/{lease.job.id}/results", report).json())

    def finish(self, lease: Lease, ending: Ending = "done", reason: str = "") -> None:
        self._post(f"/v1/jobs/{lease.job.id}/finish", wire.Finish(fence=lease.fence, ending=ending, reason=reason))

    def workers(self) -> list[WorkerStatus]:
        return [WorkerStatus(**status) for status in self._send("GET", "/v1/workers").json()]

    def devices(self) -> list[DeviceStatus]:
        return [DeviceStatus(**status) for status in self._send("GET", "/v1/devices").json()]

    def measurements(self, query: MeasurementQuery) -> Iterator[Measurement]:
        after: int | None = 0
        while after is not None:
            parameters = {**query.model_dump(exclude_none=True), "after": after, "limit": MAX_BATCH}
            page = MeasurementPage.model_validate_json(self._send("GET", "/v1/measurements", params=parameters).content)
            yield from (result.plain() for result in page.measurements)
            after = page.next

    def add(self, measurements: Iterable[Measurement], source: str = "") -> Stored:
        parts = _parts([Result.of(measurement) for measurement in measurements])
        stored = [self._post("/v1/measurements", wire.Additions(source=source, results=part)).json() for part in parts]
        return Stored(added=sum(s["added"] for s in stored), duplicates=sum(s["duplicates"] for s in stored))

    def _post(self, path: str, body: BaseModel) -> httpx.Response:
        return self._send("POST", path, content=body.model_dump_json(), headers={"Content-Type": "application/json"})

    def _send(self, method: str, path: str, **options: Any) -> httpx.Response:
        try:
            response = self._http.request(method, path, **options)
        except httpx.RequestError as error:
            raise self._unreachable(error) from None
        self._check(response)
        return response

    def _unreachable(self, error: httpx.RequestError) -> Unavailable:
        return Unavailable(f"cannot reach the service at {self.url}: {error or type(error).__name__}")

    def _check(self, response: httpx.Response) -> None:
        status = response.status_code
        if response.is_success or status == 304:
            return
        response.read()
        ours = response.headers.get("Content-Type") == "application/problem+json"
        body = response.json() if ours else {}
        detail = body.get("detail", f"{self.url} answered {status} {response.reason_phrase}")
        if status >= 500 or status in (408, 429):
            raise Unavailable(detail)
        if "field" in body:
            raise FieldError(body["field"], detail.removeprefix(f"{body['field']}: "))
        raise (_REFUSALS.get(status, Refused) if ours else Refused)(detail)


def _parts(items: Sequence[T]) -> Iterator[list[T]]:
    return (list(items[start : start + MAX_BATCH]) for start in range(0, len(items), MAX_BATCH))


def _demands(calls: Mapping[Problem, int]) -> Iterator[list[Demand]]:
    return _parts([Demand(problem=problem, calls=count) for problem, count in calls.items()])
