"""The service over HTTP. `Backend` describes the calls."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Self, TypeVar

import httpx
from pydantic import BaseModel, ValidationError

from ..dispatcher.comparisons import Comparison
from ..dispatcher.records import (
    DELTA_TYPE,
    MAX_BATCH,
    Bar,
    BuildRecord,
    Demand,
    DeviceStatus,
    Ending,
    Filters,
    Imported,
    ImportOptions,
    Job,
    JobState,
    Lease,
    MeasurementPage,
    MeasurementQuery,
    NewToken,
    Promoted,
    Pruned,
    QueueStatus,
    Result,
    Revocation,
    Scope,
    Served,
    SnapshotInfo,
    Stored,
    TokenInfo,
    Worker,
    WorkerStatus,
    field_error,
    write_problem,
)
from ..dispatcher.refusals import Refused, Unavailable
from ..kernels.device import parse_device
from ..kernels.errors import FieldError
from ..kernels.instance import Instance
from ..kernels.measurement import Measurement
from ..kernels.problem import Problem
from ..kernels.ranges import Tunable
from . import wire

T = TypeVar("T")

# How long a replica may take to learn of what was written through another.
LAG_S = 5
LONG_S = 1800  # for calls that go through a whole file or database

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
        # The resolver would wrap a larger one round, and the token would go to whatever listens there.
        if not 0 <= (self._http.base_url.port or 0) <= 65535:
            raise FieldError("url", "its port must be from 1 to 65535")
        self.address = self.url = str(self._http.base_url.copy_with(userinfo=b"")).rstrip("/")
        self._changed_at = -float("inf")

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def select(self, device: str, problems: Sequence[Problem], filters: Filters | None = None) -> list[dict[str, Any]]:
        options = filters.model_dump(exclude_defaults=True) if filters else {}
        headers = self._freshness()
        selections = []
        most = min(MAX_BATCH, wire.MAX_RANKED // (filters or Filters()).top)
        for part in _parts([write_problem(problem) for problem in problems], most):
            request = {"device": parse_device(device).name, **options, "problems": part}
            selections += self._send("POST", "/v1/select", json=request, headers=headers).json()["selections"]
        return selections

    def snapshot(
        self,
        device: str,
        name: str | None = None,
        etag: str | None = None,
        problem: Tunable | None = None,
        *,
        predicting: bool = True,
        since: str | None = None,
    ) -> Served | None:
        query = _given(device=parse_device(device).name, name=name, problem=problem and problem.key, since=since)
        headers = self._freshness() | ({"If-None-Match": etag} if etag else {})
        response = self._send("GET", "/v1/snapshot", params=query, headers=headers)
        if response.status_code == 304:
            return None
        is_delta = response.headers.get("Content-Type") == DELTA_TYPE
        return Served(etag=response.headers["ETag"], content=response.content, is_delta=is_delta)

    def report_misses(self, device: str, calls: Mapping[Problem, int], toolchain: str | None = None) -> None:
        for part in _demands(calls):
            misses = wire.Misses(device=device, toolchain=toolchain or None, demands=part)
            self._send("POST", "/v1/misses", json=misses.model_dump())

    def submit(
        self,
        device: str,
        calls: Mapping[Tunable, int],
        *,
        retune: bool = False,
        exhaustive: bool = False,
        toolchain: str | None = None,
    ) -> list[Job]:
        submissions = (
            wire.Submission(device=device, toolchain=toolchain, demands=part, retune=retune, exhaustive=exhaustive)
            for part in _demands(calls)
        )
        return [Job(**job) for submission in submissions for job in self._post("/v1/jobs", submission).json()]

    def jobs(self, ids: Sequence[int]) -> list[Job]:
        return [Job(**job) for part in _parts(ids) for job in self._post("/v1/jobs/find", wire.JobIds(ids=part)).json()]

    def list_jobs(
        self, device: str | None = None, state: JobState | None = None, offset: int = 0, limit: int = 100
    ) -> list[Job]:
        query = _given(device=device and parse_device(device).name, state=state, offset=offset, limit=limit)
        return [Job(**job) for job in self._send("GET", "/v1/jobs", params=query).json()]

    def cancel(self, ids: Sequence[int]) -> list[Job]:
        answers = (self._post("/v1/jobs/cancel", wire.JobIds(ids=part)) for part in _parts(ids))
        return [Job(**job) for answer in answers for job in answer.json()]

    def queue(self) -> list[QueueStatus]:
        return [QueueStatus(**status) for status in self._send("GET", "/v1/queue").json()]

    def check_writes(self) -> None:
        self._send("GET", "/v1/database")

    def announce(self, worker: Worker) -> None:
        self._post("/v1/workers", worker)

    def claim(self, worker: Worker, only: Sequence[int] | None = None) -> Lease | None:
        for part in [None] if only is None else _parts(only):
            while (response := self._post("/v1/jobs/claim", wire.Claim(worker=worker, only=part))).status_code != 204:
                try:
                    return Lease.model_validate_json(response.content)
                except ValidationError as error:
                    self._decline(response.json(), error)
        return None

    def _decline(self, lease: Mapping[str, Any], error: ValidationError) -> None:
        """Hand back a job whose operation or epilogue is not installed here."""
        first = error.errors()[0]
        if first["loc"][:2] != ("job", "problem"):
            raise Unavailable("the service has a job that this release cannot read") from None
        finish = wire.Finish(fence=lease["fence"], ending="declined", reason=str(field_error(first)))
        self._post(f"/v1/jobs/{lease['job']['id']}/finish", finish)

    def heartbeat(self, lease: Lease) -> None:
        self._post(f"/v1/jobs/{lease.job.id}/heartbeat", wire.Heartbeat(fence=lease.fence))

    def report(self, lease: Lease, sequence: int, measurements: Sequence[Measurement]) -> Stored:
        report = wire.Report(fence=lease.fence, sequence=sequence, results=[Result.of(m) for m in measurements])
        return Stored(**self._post(f"/v1/jobs/{lease.job.id}/results", report).json())

    def finish(self, lease: Lease, ending: Ending = "done", reason: str = "", tuned: str | None = None) -> None:
        finish = wire.Finish(fence=lease.fence, ending=ending, reason=reason, tuned=tuned)
        self._post(f"/v1/jobs/{lease.job.id}/finish", finish)

    def workers(self) -> list[WorkerStatus]:
        return [WorkerStatus(**status) for status in self._send("GET", "/v1/workers").json()]

    def devices(self) -> list[DeviceStatus]:
        return [DeviceStatus(**status) for status in self._send("GET", "/v1/devices").json()]

    def measurements(self, query: MeasurementQuery) -> Iterator[Measurement]:
        after: int | None = 0
        instances: dict[str, Instance] = {}  # shared, since copies of their traits would outweigh the results
        while after is not None:
            parameters = {**query.model_dump(exclude_none=True), "after": after, "limit": MAX_BATCH}
            page = MeasurementPage.model_validate_json(self._send("GET", "/v1/measurements", params=parameters).content)
            for result in page.measurements:
                yield result.plain(instance=instances.setdefault(result.instance.id, result.instance.plain()))
            after = page.next

    def add(self, measurements: Iterable[Measurement], source: str = "") -> Stored:
        parts = _parts([Result.of(measurement) for measurement in measurements])
        stored = [self._post("/v1/measurements", wire.Additions(source=source, results=part)).json() for part in parts]
        return Stored(added=sum(s["added"] for s in stored), duplicates=sum(s["duplicates"] for s in stored))

    def add_builds(self, builds: Sequence[BuildRecord]) -> Stored:
        added = sum(self._post("/v1/builds", wire.Builds(builds=part)).json()["added"] for part in _parts(builds))
        return Stored(added=added, duplicates=len(builds) - added)

    def import_file(
        self, path: Path, options: ImportOptions | None = None, progress: Callable[[int], None] | None = None
    ) -> Imported:
        def blocks(file: IO[bytes]) -> Iterator[bytes]:
            sent = 0
            while block := file.read(1 << 20):
                yield block
                sent += len(block)
                if progress:
                    progress(sent)

        query = {"name": path.name, **(options.model_dump(exclude_defaults=True) if options else {})}
        # With the length known, a file over the limit is refused before it is sent.
        headers = {"Content-Length": str(path.stat().st_size)} if path.is_file() else {}
        with path.open("rb") as file:
            response = self._send(
                "POST", "/v1/imports", params=query, content=blocks(file), headers=headers, timeout=LONG_S
            )
        self._changed_at = time.monotonic()
        return Imported(**response.json())

    def prune(self, *, other_toolchains: bool = False, delete: bool = False) -> Pruned:
        pruning = wire.Pruning(other_toolchains=other_toolchains, delete=delete)
        return Pruned(**self._send("POST", "/v1/prune", json=pruning.model_dump(), timeout=LONG_S).json())

    def export_database(self, out: IO[bytes]) -> None:
        with self._reaching(), self._http.stream("GET", "/v1/export", timeout=LONG_S) as response:
            self._check(response)
            out.writelines(response.iter_bytes())

    def create_token(self, name: str, scope: Scope) -> NewToken:
        return NewToken(**self._post("/v1/tokens", wire.TokenRequest(name=name, scope=scope)).json())

    def revoke_token(self, name: str) -> None:
        self._send("DELETE", "/v1/tokens", params={"name": name})

    def tokens(self) -> list[TokenInfo]:
        return [TokenInfo(**token) for token in self._send("GET", "/v1/tokens").json()]

    def revoke(self, revocation: Revocation) -> None:
        self._post("/v1/revocations", revocation)

    def reinstate(self, revocation: Revocation) -> None:
        self._send("DELETE", "/v1/revocations", params=revocation.model_dump(exclude={"reason"}))
        self._changed_at = time.monotonic()

    def revocations(self) -> list[Revocation]:
        return [Revocation(**revocation) for revocation in self._send("GET", "/v1/revocations").json()]

    def bars(self) -> list[Bar]:
        return [Bar(**bar) for bar in self._send("GET", "/v1/bars", headers=self._freshness()).json()]

    def lift(self, instance: str) -> None:
        self._send("DELETE", "/v1/bars", params={"instance": instance})
        self._changed_at = time.monotonic()

    def create_snapshot(self, name: str) -> SnapshotInfo:
        return SnapshotInfo(**self._post("/v1/snapshots", wire.SnapshotRequest(name=name)).json())

    def snapshots(self) -> list[SnapshotInfo]:
        return [SnapshotInfo(**snapshot) for snapshot in self._send("GET", "/v1/snapshots").json()]

    def delete_snapshot(self, name: str) -> None:
        self._send("DELETE", "/v1/snapshots", params={"name": name})

    def promote(self, name: str) -> Promoted:
        return Promoted(**self._post("/v1/promotion", Promoted(name=name)).json())

    def roll_back(self) -> Promoted:
        return Promoted(**self._post("/v1/promotion/rollback").json())

    def compare_snapshots(self, before: str, after: str, device: str | None = None, limit: int = 100) -> Comparison:
        return self._compare("snapshots", before, after, device, limit)

    def compare_toolchains(self, before: str, after: str, device: str | None = None, limit: int = 100) -> Comparison:
        return self._compare("toolchains", before, after, device, limit)

    def _compare(self, kind: str, before: str, after: str, device: str | None, limit: int) -> Comparison:
        query = _given(before=before, after=after, device=device and parse_device(device).name, limit=limit)
        response = self._send("GET", f"/v1/compare/{kind}", params=query, headers=self._freshness(), timeout=LONG_S)
        return Comparison(**response.json())

    def _freshness(self) -> dict[str, str]:
        """Just after it has changed something or seen a job end, a client has the replica catch up first."""
        return {"Cache-Control": "no-cache"} if time.monotonic() - self._changed_at < LAG_S else {}

    def _post(self, path: str, body: BaseModel | None = None) -> httpx.Response:
        content = body and body.model_dump_json()
        response = self._send("POST", path, content=content, headers={"Content-Type": "application/json"})
        self._changed_at = time.monotonic()
        return response

    def _send(self, method: str, path: str, **options: Any) -> httpx.Response:
        with self._reaching():
            response = self._http.request(method, path, **options)
        self._check(response)
        return response

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except httpx.RequestError as error:
            raise Unavailable(f"cannot reach the service at {self.url}: {str(error) or type(error).__name__}") from None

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
        if status == 422 and "field" in body:
            raise FieldError(body["field"], detail.removeprefix(f"{body['field']}: "))
        raise (_REFUSALS.get(status, Refused) if ours else Refused)(detail, field=body.get("field"))


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _parts(items: Sequence[T], most: int = MAX_BATCH) -> Iterator[list[T]]:
    return (list(items[start : start + most]) for start in range(0, len(items), most))


def _demands(calls: Mapping[Problem, int] | Mapping[Tunable, int]) -> Iterator[list[Demand]]:
    return _parts([Demand(problem=problem, calls=count) for problem, count in calls.items()])
