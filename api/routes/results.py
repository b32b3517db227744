"""Devices and measurements, and whole files in and out."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Annotated

from fastapi import Query, Request
from fastapi.responses import StreamingResponse
from pydantic import Field
from starlette.concurrency import run_in_threadpool

from ...client import wire
from ...dispatcher.records import (
    MAX_BATCH,
    DeviceStatus,
    Imported,
    ImportOptions,
    MeasurementPage,
    MeasurementQuery,
    Name,
    Result,
    RowId,
    Stored,
)
from ..guard import MAX_UPLOAD_BYTES, TheService, router

reads, admin = router("read", "results"), router("admin", "results")
uploads = router("admin", "results", MAX_UPLOAD_BYTES)
ROUTERS = [reads, admin, uploads]


class PageQuery(MeasurementQuery):
    after: RowId = 0
    limit: Annotated[int, Field(ge=1, le=MAX_BATCH)] = 100


class Upload(ImportOptions):
    name: Annotated[Name, Field(description="The file's own, in which some tools put the GPU or the op")] = "upload"


@reads.get("/v1/devices")
def list_devices(service: TheService) -> list[DeviceStatus]:
    """Those that have results or workers."""
    return service.devices()


@reads.get("/v1/measurements")
def list_measurements(service: TheService, query: Annotated[PageQuery, Query()]) -> MeasurementPage:
    """Oldest first, failures included, without what is revoked."""
    page = service.measurement_page(query, query.after, query.limit)
    following = page[-1][0] if len(page) == query.limit else None
    return MeasurementPage(measurements=[Result.of(measurement) for _, measurement in page], next=following)


@admin.post("/v1/measurements")
def add_measurements(service: TheService, additions: wire.Additions) -> Stored:
    """Store results from outside the queue, leaving out those that are stored already."""
    return service.add_checked([result.plain() for result in additions.results], additions.source)


@uploads.post(
    "/v1/imports",
    openapi_extra={
        "requestBody": {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}
    },
)
async def import_file(request: Request, service: TheService, upload: Annotated[Upload, Query()]) -> Imported:
    """Import all of a file or none of it. The body is the file: another tool's results, or an exported database."""
    with tempfile.TemporaryFile() as file:
        async for block in request.stream():
            file.write(block)
        file.seek(0)
        return await run_in_threadpool(service.import_stream, file, upload.name, upload)


@admin.get("/v1/export", response_class=StreamingResponse, responses={200: {"content": {"application/gzip": {}}}})
def export_database(service: TheService) -> StreamingResponse:
    """The whole database as of one moment."""
    # Through a file, so that a slow reader holds no transaction open.
    with ExitStack() as stack:
        file = stack.enter_context(tempfile.TemporaryFile())
        service.export_database(file)
        opened = stack.pop_all()

    def blocks() -> Iterator[bytes]:
        with opened:
            file.seek(0)
            while block := file.read(1 << 20):
                yield block

    return StreamingResponse(blocks(), headers={"Content-Length": str(file.tell())}, media_type="application/gzip")
