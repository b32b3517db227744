"""Every error leaves as application/problem+json (RFC 9457), with the field at fault where there is one."""

import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ..dispatcher.records import field_error
from ..dispatcher.refusals import Refused, Unavailable
from ..kernels.errors import FieldError, TilepickError

MEDIA_TYPE = "application/problem+json"
EXPECTED = (TilepickError, RequestValidationError, ValidationError, HTTPException, ClientDisconnect, OSError)

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class ErrorBody(BaseModel):
    title: str
    status: int
    detail: str
    field: str | None = None


def problem(status: int, detail: str, field: str | None = None, headers: Mapping[str, str] | None = None) -> Response:
    body: dict[str, Any] = {"title": HTTPStatus(status).phrase, "status": status, "detail": detail[:4000]}
    if field:
        body["field"] = field[:200]
    return Response(json.dumps(body), status, headers or _HEADERS.get(status), MEDIA_TYPE)


def respond(error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        if isinstance(first.get("input"), bytes):
            return problem(422, "body: must be sent with Content-Type: application/json", "body")
        # FastAPI puts "query" or "body" in front, and after it the place in the text where the JSON went wrong.
        error = field_error({**first, "loc": () if first["type"] == "json_invalid" else first["loc"][1:]})
    elif isinstance(error, ValidationError):
        error = field_error(error.errors()[0])
    match error:
        case FieldError():
            return problem(422, str(error), error.field)
        case Refused():
            return problem(error.status, str(error), error.field)
        case Unavailable():
            return problem(error.status, str(error))
        case TilepickError() | ClientDisconnect():
            return problem(400, str(error))
        case OSError():
            return problem(503, f"the service cannot use its disk: {error.strerror}")
        case HTTPException():
            return problem(error.status_code, error.detail, headers=error.headers)
    return problem(500, "the service has a bug; its log has the traceback")


def install(app: FastAPI) -> None:
    async def handle(request: Request, error: Exception) -> Response:
        return respond(error)

    for kind in (*EXPECTED, Exception):
        app.add_exception_handler(kind, handle)
