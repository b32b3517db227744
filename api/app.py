"""The ASGI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache
from typing import Any

from anyio import CapacityLimiter
from fastapi import FastAPI

from . import errors, openapi
from .dashboard import pages
from .metrics import Metrics
from .routes import changes, instances, jobs, operations, results, selection
from .service import Service

# Routes are tried in order, so the busiest come first.
MODULES = (selection, jobs, results, instances, changes, operations)


def create_app(service: Service, *, open_reads: bool = False) -> FastAPI:
    """It starts the service and closes it. `open_reads`, for loopback only, lets reads through with no token."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        app.state.selection_threads = CapacityLimiter(8)
        service.start()
        try:
            yield
        finally:
            service.close()

    app = FastAPI(title="tilepick", version="1", lifespan=lifespan, docs_url=None, redoc_url=None)
    app.state.service, app.state.open_reads, app.state.metrics = service, open_reads, Metrics(service)
    errors.install(app)
    for module in MODULES:
        for router in module.ROUTERS:
            app.include_router(router)
    pages.install(app)
    plain = app.openapi

    @cache
    def description() -> dict[str, Any]:
        return openapi.complete(plain())

    app.openapi = description  # type: ignore[method-assign]
    return app
