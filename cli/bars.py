"""tilepick bars"""

from typing import Annotated

import typer

from ..client.backend import Backend
from .connection import takes_service
from .listing import show
from .options import Json

FIELDS = ["instance", "name", "effect", "outcome", "node", "confirmed", "device", "problem", "date", "detail"]


@takes_service
def bars(
    service: Backend,
    lift: Annotated[str | None, typer.Option(metavar="ID", help="Set aside the claims against this instance.")] = None,
    as_json: Json = False,
) -> None:
    """List what nodes have claimed against instances: wrong results, and failures on probes.

    A claim is on that code, so it has no effect once the kernel is fixed. It also falls if another node finds the
    instance right on the same problem.
    """
    if lift is None:
        show(service.bars(), FIELDS, as_json, "No node has a claim against any instance.")
    else:
        service.lift(lift)
        print(f"Lifted the claims against {lift}.")
