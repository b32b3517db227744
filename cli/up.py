"""tilepick up: everything on one machine."""

import logging
import os
import shlex
import socket
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from pathlib import Path
from time import sleep
from typing import Annotated
from urllib.parse import urlencode

import typer
import uvicorn
from platformdirs import user_state_path

from ..api.app import create_app
from ..api.bodies import LimitedProtocol
from ..api.service import Service
from ..dispatcher.records import Filters
from ..dispatcher.refusals import NotFound
from ..kernels.cache import CodeCache
from ..kernels.errors import FieldError, TilepickError
from ..kernels.instance import content_id
from ..kernels.problem import Problem, parse_key
from ..kernels.runtimes import LocalDevice, local_devices
from ..profiler.daemon.crew import Crew
from ..profiler.daemon.node import Node
from ..profiler.daemon.worker import DeviceWorker, Pace
from ..tuning_db import tokens
from .carrying import carry_results
from .node import device_label, stop_requests, takes_node
from .options import Db, DevicesHere
from .progress import Interrupted, complain, follow, show_winners, watch_crew

HOST = "127.0.0.1"
TOKEN_NAME = "up"

# Few and of one specialisation, since compiling is most of the wait for the first answer.
CPU_STARTER = ("gemm:m=16,n=512,k=512,dtype=bf16", "gemm:m=128,n=512,k=512,dtype=bf16")
GPU_STARTER = ("gemm:m=16,n=4096,k=4096,dtype=bf16", "gemm:m=1024,n=4096,k=4096,dtype=bf16")


@takes_node
def up(
    node: Node,
    port: Annotated[int, typer.Option(min=0, max=65535, help="On 127.0.0.1; 0 takes a free one.")] = 8000,
    device: DevicesHere = None,
    db: Db = None,
) -> None:
    """Run the service and a daemon for this machine, tune a starter workload, and print a query to try."""
    devices = local_devices(device)
    first = devices[0].device
    starter = [parse_key(key) for key in (CPU_STARTER if first.target.platform == "host" else GPU_STARTER)]
    logging.basicConfig(format="%(message)s")
    with (
        _listen(port) as listener,
        closing(Service.open(db, background=True)) as service,
        _workers(service, node, devices) as workers,
        stop_requests() as stop,
        _serving(service, listener) as url,
        Crew(workers) as crew,
        suppress(Interrupted),
    ):
        token_file = _arrange_token(service)
        print(f"Serving {url} from {service.address}")
        print(
            f"Compiling and timing instances for a starter workload on {device_label(first.name, device)}", flush=True
        )
        identity = workers[0].identity
        service.announce(identity)
        jobs = service.submit(first.name, Counter(starter), toolchain=identity.toolchain)
        complain(follow(service, jobs, lambda: watch_crew(crew), stop))
        print()
        show_winners(
            first.name, starter, service.select(first.name, starter, Filters(snapshot="live", count_miss=False))
        )
        print(_invitation(url, first.name, starter[0], token_file), flush=True)
        logging.getLogger("tilepick.profiler.daemon").setLevel(logging.INFO)
        while not stop.is_set() and not crew.wait(0.2):
            pass


def _workers(
    service: Service, node: Node, devices: Sequence[LocalDevice]
) -> AbstractContextManager[list[DeviceWorker]]:
    for target in dict.fromkeys(local.device.target for local in devices):
        carry_results(service, target, CodeCache(node.bundles), node=node.name)
    return node.workers(service, devices, Pace(idle_s=0.5))


def _invitation(url: str, device: str, problem: Problem, token_file: Path) -> str:
    query = f"{url}/v1/select/{problem.op}?{urlencode({'device': device, **problem.fields})}"
    return f"""
Ask for a winner:

  curl {shlex.quote(query)}

Change a size, and the answer is a prediction until the daemon has tuned it, which takes a few seconds.
The dashboard is at {url}/. To point commands at this service:

  export TILEPICK_URL={url} TILEPICK_TOKEN=$(cat {shlex.quote(str(token_file))})

Ctrl-C stops it.
"""


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server((HOST, port), backlog=2048)
    except OSError as error:
        raise FieldError("port", f"{port}: {os.strerror(error.errno or 0)}; choose another with --port") from None


@contextmanager
def _serving(service: Service, listener: socket.socket) -> Iterator[str]:
    app = create_app(service, open_reads=True)
    config = uvicorn.Config(app, http=LimitedProtocol, log_config=None, access_log=False, timeout_graceful_shutdown=3)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="http")
    url = f"http://{HOST}:{listener.getsockname()[1]}"
    thread.start()
    try:
        while not server.started:
            if not thread.is_alive():
                raise TilepickError("the service did not start")
            sleep(0.01)
        yield url
    finally:
        server.should_exit = True
        thread.join()


def _arrange_token(service: Service) -> Path:
    """A file that only this user can read, with an admin's token for this database."""
    path = user_state_path("tilepick", ensure_exists=True) / f"{content_id(service.address)}.token"
    if path.exists() and tokens.digest(path.read_text().strip()) in service.replica.grants:
        return path
    with suppress(NotFound):
        service.revoke_token(TOKEN_NAME)
    path.touch(0o600)
    path.write_text(service.create_token(TOKEN_NAME, "admin").secret)
    return path
