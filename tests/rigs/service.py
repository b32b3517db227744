"""Databases, services and made-up results for the tests of the service."""

import atexit
import threading
import time
from contextlib import ExitStack, contextmanager
from functools import cache

import pytest
import uvicorn

from rigs.postgres import Postgres, require_postgres
from tilepick.api.app import create_app
from tilepick.api.bodies import LimitedProtocol
from tilepick.api.service import Service
from tilepick.api.settings import Settings
from tilepick.client.http import Client
from tilepick.dispatcher.records import Worker
from tilepick.kernels.instance import foreign_instance
from tilepick.kernels.measurement import Measurement
from tilepick.kernels.problem import make_problem

DEVICE = "gfx942-304-mi300x"
SETTINGS = Settings(refit=False)


def gemm(m=16, **fields):
    """Of a type that only other libraries have kernels for, so that the answers depend on the test's results alone."""
    return make_problem("gemm", {"m": m, "n": 512, "k": 256, "dtype": "fp64", **fields})


def instance(name):
    return foreign_instance("ck", "gemm", name, {"block_m": 32 * len(name)}, multiples={})


def result(name, time_us, problem=None, **fields):
    defaults = {"device": DEVICE, "outcome": "ok", "stage": "final", "protocol": "p", "toolchain": "old"}
    return Measurement(problem=problem or gemm(), instance=instance(name), time_us=time_us, **defaults | fields)


def worker(name="w1", **fields):
    return Worker(name=name, **{"node": f"node-{name}", "device": DEVICE, "toolchain": "old", **fields})


def tune(backend, problem, times_us, by=None):
    """One job from start to finish."""
    by = by or worker()
    backend.announce(by)
    (job,) = backend.submit(by.device, {problem: 1}, retune=True, toolchain=by.toolchain)
    lease = backend.claim(by, [job.id])
    results = [result(name, us, problem, toolchain=by.toolchain, device=by.device) for name, us in times_us.items()]
    backend.report(lease, 0, results)
    backend.finish(lease)
    return job


def eventually(check, limit_s=60):
    deadline = time.monotonic() + limit_s
    while not (value := check()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.05)
    return value


@cache
def _cluster():
    stack = ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(Postgres(durable=False))


@pytest.fixture
def new_database(tmp_path_factory):
    def make(kind):
        if kind == "sqlite":
            return f"sqlite:///{tmp_path_factory.mktemp('database')}/tuning.db"
        require_postgres()
        return _cluster().new_database()

    return make


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request, new_database):
    return new_database(request.param)


@pytest.fixture
def service(url):
    service = Service.open(url, settings=SETTINGS)
    yield service
    service.close()


@contextmanager
def serving(service, open_reads=True):
    """The service under uvicorn on a free loopback port. Yields its URL."""
    app = create_app(service, open_reads=open_reads)
    config = uvicorn.Config(app, port=0, http=LimitedProtocol, log_config=None, access_log=False)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        eventually(lambda: server.started or not thread.is_alive())
        yield f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join()


@pytest.fixture(
    params=[
        "sqlite-local",
        "postgresql-http",
        pytest.param("sqlite-http", marks=pytest.mark.slow),
        pytest.param("postgresql-local", marks=pytest.mark.slow),
    ]
)
def backend(request, new_database):
    """A Backend of each kind. Its `behind` is the Service that does the work."""
    kind, way = request.param.split("-")
    service = Service.open(new_database(kind), settings=SETTINGS)
    with ExitStack() as stack:
        backend = service
        if way == "http":
            secret = service.create_token("tests", "admin").secret
            backend = Client(stack.enter_context(serving(service)), secret)
        stack.callback(backend.close)
        backend.behind = service
        yield backend
