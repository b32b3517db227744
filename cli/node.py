"""What the commands that tune on this machine share."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from ..profiler.daemon.node import Node
from .options import Bundles, option_group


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
    return Node(node_name, bundles or (), library or (), spool)


takes_node = option_group("node", read_node)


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
