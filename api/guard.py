"""Routers whose routes check the token and the body's size before anything is read or parsed."""

import logging
import time
from collections.abc import Callable, Coroutine, Mapping
from functools import lru_cache
from ipaddress import ip_address
from typing import Annotated, Any, get_args

import anyio
from fastapi import APIRouter, Depends, Request, Response
from fastapi.routing import APIRoute

from ..dispatcher.records import Scope
from ..dispatcher.refusals import Forbidden, Unauthorized
from ..tuning_db import tokens
from . import errors
from .bodies import LimitedRequest
from .service import Service

MAX_BODY_BYTES = 16 << 20
MAX_UPLOAD_BYTES = 1 << 30

_RANK = {scope: rank for rank, scope in enumerate(get_args(Scope))}
_PROXY_HEADERS = (b"forwarded", b"x-forwarded-", b"x-real-ip", b"via")

Handler = Callable[[Request], Coroutine[Any, Any, Response]]

log = logging.getLogger("tilepick.requests")


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


TheService = Annotated[Service, Depends(_service)]


def router(scope: Scope, tag: str, max_bytes: int = MAX_BODY_BYTES, *, bare: bool = False) -> APIRouter:
    """Its routes need a token of this scope or a wider one, but for reads on loopback.

    A `bare` router's endpoints take the request and return the response, with nothing of FastAPI's between.
    """

    class Guarded(APIRoute):
        def __init__(self, *arguments: Any, openapi_extra: dict[str, Any] | None = None, **options: Any) -> None:
            security: list[dict[str, Any]] = [{"token": []}, {}] if scope == "read" else [{"token": []}]
            extra = {**(openapi_extra or {}), "security": security, "x-scope": scope}
            super().__init__(*arguments, openapi_extra=extra, **options)

        def get_route_handler(self) -> Handler:
            return _guarded(self.endpoint if bare else super().get_route_handler(), self.path, scope, max_bytes)

    return APIRouter(route_class=Guarded, tags=[tag])


def _guarded(handler: Handler, path: str, scope: Scope, max_bytes: int) -> Handler:
    async def guarded(request: Request) -> Response:
        state = request.app.state
        began, headers, holder, status = time.perf_counter(), dict(request.scope["headers"]), None, 500
        try:
            if not (scope == "read" and state.open_reads and _is_direct(request, headers)):
                grant = await _grant(state.service, headers.get(b"authorization", b""))
                holder = grant.name
                if _RANK[grant.scope] < _RANK[scope]:
                    raise Forbidden(f"this needs a token of scope {scope}, and the one given has {grant.scope}")
            if request.method != "GET":
                request = LimitedRequest(request, int(headers.get(b"content-length", 0)), max_bytes)
            if headers.get(b"cache-control") == b"no-cache":
                await _catch_up(state.service)
            response = await handler(request)
            status = response.status_code
        except errors.EXPECTED as error:
            response = errors.respond(error)
            status = response.status_code
        finally:
            took_s = time.perf_counter() - began
            state.metrics.request(path, status, took_s)
            # Selections and workers' calls are too many to log. Queries and headers are left out: they hold secrets.
            if scope == "admin" or status in (401, 403, 413) or status >= 500:
                fields = {"method": request.method, "route": path, "status": status, "token_name": holder}
                log.info("request", extra={**fields, "ms": round(took_s * 1000, 1)})
        return response

    return guarded


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False


def _is_direct(request: Request, headers: Mapping[bytes, bytes]) -> bool:
    """Whether nothing shows a proxy. nginx by default adds no header and rewrites `Host`, but speaks HTTP/1.0."""
    proxied = request.scope["http_version"] == "1.0" or any(name.startswith(_PROXY_HEADERS) for name in headers)
    return not proxied and _names_loopback(headers.get(b"host", b""))


@lru_cache(maxsize=16)
def _names_loopback(header: bytes) -> bool:
    """A web page can reach a loopback port under a name of its own, and so can a proxy that faces the network."""
    host = header.decode("latin-1").lower()
    return is_loopback(host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0])


async def _catch_up(service: Service) -> None:
    for pause_s in service.replica.catching_up():
        await anyio.sleep(pause_s)


async def _grant(service: Service, header: bytes) -> tokens.Grant:
    kind, _, secret = header.decode("latin-1").partition(" ")
    if kind.lower() != "bearer" or not secret.strip():
        raise Unauthorized("this needs a token (TILEPICK_TOKEN, or the header `Authorization: Bearer TOKEN`)")
    digest = tokens.digest(secret.strip())
    if digest not in service.replica.grants:
        # It may have been made a moment ago, through another replica.
        await _catch_up(service)
    if (grant := service.replica.grants.get(digest)) is None:
        raise Unauthorized("the token is unknown or revoked")
    return grant
