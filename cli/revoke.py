"""tilepick revoke"""

from typing import Annotated

import typer

from ..client.backend import Backend
from ..dispatcher.records import Revocation
from ..kernels.errors import TilepickError
from .connection import takes_service
from .listing import show
from .options import Json


@takes_service
def revoke(
    service: Backend,
    instance: Annotated[str | None, typer.Option(help="An instance's id.")] = None,
    node: Annotated[str | None, typer.Option(help="All that this node reported; its jobs are queued again.")] = None,
    reason: str = "",
    undo: Annotated[bool, typer.Option("--undo", help="Take the revocation back.")] = False,
    as_json: Json = False,
) -> None:
    """Stop serving an instance or a node's results, in named snapshots too. With neither, list what is revoked."""
    named = {kind: name for kind, name in (("instance", instance), ("node", node)) if name is not None}
    if not named:
        if undo or reason:
            raise TilepickError("say which, with --instance or --node")
        show(service.revocations(), ["kind", "name", "reason"], as_json, "Nothing is revoked.")
    for kind, name in named.items():
        revocation = Revocation.model_validate({"kind": kind, "name": name, "reason": reason})
        (service.reinstate if undo else service.revoke)(revocation)
        print(f"{'Reinstated' if undo else 'Revoked'} the {kind} {name}.")
