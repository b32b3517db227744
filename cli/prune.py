"""tilepick prune"""

from typing import Annotated

import typer

from ..client.backend import Backend
from .connection import takes_service


@takes_service
def prune(
    service: Backend,
    other_toolchains: Annotated[
        bool,
        typer.Option("--other-toolchains", help="Also all of other toolchains, where the current one has results."),
    ] = False,
    delete: Annotated[bool, typer.Option("--delete", help="Delete them. Without this they are only counted.")] = False,
) -> None:
    """Count or delete the measurements that later ones have replaced. No answer changes, nor any named snapshot."""
    pruned = service.prune(other_toolchains=other_toolchains, delete=delete)
    if delete:
        print(f"Deleted {pruned.superseded:,} measurements, and kept {pruned.kept:,}.")
    else:
        total = pruned.superseded + pruned.kept
        print(f"{pruned.superseded:,} of {total:,} measurements are superseded. --delete deletes them.")
