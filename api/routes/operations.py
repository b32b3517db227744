"""Tokens, health and metrics."""

import time
from typing import Annotated

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, Field

from ...client import wire
from ...dispatcher.records import Name, NewToken, TokenInfo
from ...dispatcher.refusals import Unavailable
from ..guard import TheService, router

public, reads, admin = APIRouter(tags=["operations"]), router("read", "operations"), router("admin", "operations")
ROUTERS = [public, reads, admin]


class Health(BaseModel):
    database: Annotated[bool, Field(description="Whether it can be read and written")]
    snapshot_age_s: float


@public.get("/healthz")
async def health(service: TheService) -> Health:
    """200 once the service can select. It goes on doing so from memory while the database is away."""
    age_s = time.monotonic() - service.replica.refreshed_at
    return Health(database=not service.database_trouble, snapshot_age_s=round(age_s, 3))


@public.get("/readyz")
async def readiness(service: TheService, writes: bool = False) -> Health:
    """Likewise, so that an outage takes no replica out of service. With `writes`, 503 while writes would fail."""
    if writes and service.database_trouble:
        # The cause may say where the database is, and this route needs no token.
        raise Unavailable("the database takes no writes; /v1/database and the log say why")
    return await health(service)


@reads.get("/v1/database", status_code=204)
async def check_writes(service: TheService) -> None:
    """503, with the cause, while writes would fail."""
    service.check_writes()


@reads.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
def metrics(request: Request) -> Response:
    return Response(request.app.state.metrics.text(), media_type=CONTENT_TYPE_LATEST)


@admin.get("/v1/tokens")
def list_tokens(service: TheService) -> list[TokenInfo]:
    return service.tokens()


@admin.post("/v1/tokens")
def create_token(service: TheService, token: wire.TokenRequest) -> NewToken:
    return service.create_token(token.name, token.scope)


@admin.delete("/v1/tokens", status_code=204)
def revoke_token(service: TheService, name: Name) -> None:
    service.revoke_token(name)
