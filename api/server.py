"""Running the application under uvicorn."""

import gc
import logging
import logging.config
import os
import tempfile
import time
from contextlib import ExitStack

import uvicorn
from fastapi import FastAPI

from ..client import logs
from ..dispatcher.refusals import Unavailable
from .app import create_app
from .bodies import LimitedProtocol
from .guard import is_loopback
from .metrics import SHARED_FOLDER
from .service import Service, relax_collector

PATIENCE_S = 30  # for a database server that is starting too
_OPEN_READS = "TILEPICK_SERVING_LOOPBACK"

log = logging.getLogger("tilepick.service")


def serve(db: str | None, host: str, port: int, workers: int = 1, *, private: bool = False) -> None:
    """Reads need a token off loopback, or if `private`."""
    logging.config.dictConfig(logs.CONFIG)
    service = _open(db)
    open_reads = is_loopback(host) and not private
    log.info("starting", extra={"database": service.database.name, "reads_need_token": not open_reads})
    if not any(token.revoked is None for token in service.tokens()):
        log.warning("there is no token yet; make one with: tilepick tokens create NAME --scope admin")
    with ExitStack() as stack:
        app: FastAPI | str = f"{__name__}:worker_app"
        if workers == 1:
            app = _app(service, open_reads)
        else:
            # The workers are new processes, which learn all this from their environment.
            os.environ["TILEPICK_DB"] = service.database.url.render_as_string(hide_password=False)
            os.environ[_OPEN_READS] = str(open_reads)
            os.environ[SHARED_FOLDER] = stack.enter_context(tempfile.TemporaryDirectory(prefix="tilepick-metrics-"))
            service.close()
        uvicorn.run(
            app,
            factory=workers > 1,
            host=host,
            port=port,
            workers=workers,
            http=LimitedProtocol,
            log_config=logs.CONFIG,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=75,  # longer than a client keeps an idle connection
            timeout_graceful_shutdown=10,
        )


def worker_app() -> FastAPI:
    return _app(_open(os.environ["TILEPICK_DB"]), os.environ[_OPEN_READS] == "True")


def _app(service: Service, open_reads: bool) -> FastAPI:
    app = create_app(service, open_reads=open_reads)
    # The modules' objects never become garbage, and a full collection that walks them stalls every request.
    gc.freeze()
    relax_collector()
    return app


def _open(db: str | None) -> Service:
    deadline = time.monotonic() + PATIENCE_S
    while True:
        try:
            return Service.open(db)
        except Unavailable as error:
            if time.monotonic() > deadline or not (db or "").startswith("postgres"):
                raise
            log.warning("waiting: %s", error)
            time.sleep(1)
