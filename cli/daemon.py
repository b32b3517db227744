"""tilepick daemon."""

import logging.config
from typing import Annotated

import typer

from ..client import logs
from ..kernels.runtimes import local_devices
from ..profiler.daemon.crew import Crew
from ..profiler.daemon.node import Node
from ..profiler.daemon.worker import Pace
from .connection import connect
from .node import device_label, stop_requests, takes_node
from .options import Db, DevicesHere, Token, Url

log = logging.getLogger(__name__)

# Short, so that a service that hangs cannot hold up a stop past the usual 30 s of grace.
TIMEOUT_S = 10


@takes_node
def daemon(
    node: Node,
    device: DevicesHere = None,
    exit_when_empty: Annotated[
        bool, typer.Option("--exit-when-empty", help="Exit once no job is queued for these devices.")
    ] = False,
    url: Url = None,
    token: Token = None,
    db: Db = None,
) -> None:
    """Profile queued problems, one worker a device, until SIGTERM or Ctrl-C.

    HIP_VISIBLE_DEVICES, ROCR_VISIBLE_DEVICES and CUDA_VISIBLE_DEVICES choose among the GPUs.
    """
    logging.config.dictConfig(logs.CONFIG)
    devices = local_devices(device)
    with (
        stop_requests() as stop,
        connect(url, token, db, timeout_s=TIMEOUT_S, background=True) as service,
        node.workers(service, devices, Pace(), carrying=True) as workers,
        Crew(workers, exit_when_empty=exit_when_empty) as crew,
    ):
        for worker in workers:
            identity = worker.identity
            log.info("%s: %s on %s", identity.name, identity.toolchain, device_label(identity.device, device))
        while not stop.is_set() and not crew.wait(0.2):
            pass
