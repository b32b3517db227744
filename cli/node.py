"""What the commands that tune on this machine share."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from ..kernels.device import parse_device
from ..kernels.errors import FieldError
from ..profiler.daemon.node import Node
from ..profiler.providers import installed_providers
from .options import Bundles, option_group

MAX_NODE_NAME = 160  # leaves room for the bus address in a worker's name


def read_node(
    bundles: Bundles = None,
    library: Annotated[
        list[str] | None, typer.Option(help="Profile only this library's instances; may be repeated.")
    ] = None,
    node_name: Annotated[
        str | None, typer.Option("--node", envvar="TILEPICK_NODE", help="This node's name. Default: the host's.")
    ] = None,
    spool: Annotated[
        Path | None,
        typer.Option(envvar="TILEPICK_SPOOL", file_okay=False, help="Where results wait until the service has them."),
    ] = None,
) -> Node:
    if node_name and not (len(node_name) <= MAX_NODE_NAME and node_name.isprintable()):
        raise FieldError("node", f"must be at most {MAX_NODE_NAME} printable characters")
    if library:
        installed_providers(library)  # refuses an unknown one before anything is queued
    return Node(node_name, bundles or (), library or (), spool)


takes_node = option_group("node", read_node)


def device_label(device: str, asked: str | None) -> str:
    """Falling back on the cpu must not hide a GPU whose driver or bindings are missing."""
    fallback = asked is None and parse_device(device).target.platform == "host"
    return f"{device}, the cpu (found no GPU; tilepick doctor says why)" if fallback else device


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """An event that SIGTERM and Ctrl-C set. Poll it with `is_set`. A second signal ends the process at once."""
    requested = threading.Event()

    def request(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        requested.set()

    before = {number: signal.signal(number, request) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield requested
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
