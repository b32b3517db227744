"""Tokens, health and metrics."""

import time

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel

from ...client import wire
from ...dispatcher.records import Name, NewToken, TokenInfo
from ...dispatcher.refusals import Unavailable
from ..guard import TheService, router

public, reads, admin = APIRouter(tags=["operations"]), router("read", "operations"), router("admin", "operations")
ROUTERS = [public, reads, admin]

HUNG_S = 30


class Health(BaseModel):
    database: bool
    snapshot_age_s: float


@public.get("/healthz")
async def health(service: TheService) -> Health:
    """200 once the service can select. It goes on doing so from memory while the database is away."""
    age_s = time.monotonic() - service.replica.refreshed_at
    return Health(database=service.replica.connected_at is not None and age_s < HUNG_S, snapshot_age_s=round(age_s, 3))


@public.get("/readyz")
async def readiness(service: TheService, writes: bool = False) -> Health:
    """Likewise, so that an outage takes no replica out of service. With `writes`, 503 while the database is away."""
    state = await health(service)
    if writes and not state.database:
        raise Unavailable("the database is away")
    return state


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
