"""tilepick serve"""

from typing import Annotated

import typer

from ..api import server
from .options import Db


def serve(
    host: Annotated[str, typer.Option(help="Off loopback, reads need a token too.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535)] = 8000,
    workers: Annotated[int, typer.Option(min=1, max=256, help="Processes.")] = 1,
    private: Annotated[bool, typer.Option("--private", help="Ask for a token for reads on loopback too.")] = False,
    db: Db = None,
) -> None:
    """Run the service alone. It logs JSON lines to standard error."""
    server.serve(db, host, port, workers, private=private)
