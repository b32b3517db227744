"""tilepick tokens"""

import sys
from typing import Annotated

import typer

from ..client.backend import Backend
from ..dispatcher.records import Scope
from .connection import takes_service
from .listing import show
from .options import Json

app = typer.Typer(help="Create, list and revoke access tokens.", rich_markup_mode=None)


@app.command()
@takes_service
def create(
    service: Backend,
    name: str,
    scope: Annotated[Scope, typer.Option(help="A worker may also read, and an admin may do anything.")] = "read",
) -> None:
    """Print a new token. It cannot be shown again."""
    print(service.create_token(name, scope).secret)
    print(f"Created the {scope} token {name!r}. Give it to commands as TILEPICK_TOKEN.", file=sys.stderr)


@app.command("list")
@takes_service
def list_(service: Backend, as_json: Json = False) -> None:
    """List the tokens' names and scopes."""
    show(service.tokens(), ["name", "scope", "created", "revoked"], as_json, "There are no tokens.")


@app.command()
@takes_service
def revoke(service: Backend, name: str) -> None:
    """Stop a token from working, on all replicas within a second."""
    service.revoke_token(name)
    print(f"Revoked the token {name!r}.")
