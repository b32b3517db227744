"""Access tokens. Only their hashes are stored; a secret is 256 random bits, so a fast hash is enough."""

import hashlib
import secrets
from typing import NamedTuple

from sqlalchemy import Connection, insert, select, update

from ..dispatcher.records import NewToken, Scope, TokenInfo
from ..dispatcher.refusals import Conflict, NotFound
from .database import Now, exclude_others
from .results import read_date
from .schema import tokens

_VALID = tokens.c.revoked_at.is_(None)
_GRANTS = select(tokens).where(_VALID)


class Grant(NamedTuple):
    name: str
    scope: Scope


def digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def create(connection: Connection, name: str, scope: Scope) -> NewToken:
    exclude_others(connection, "tokens")
    if connection.scalar(select(tokens.c.name).where(_VALID, tokens.c.name == name)) is not None:
        raise Conflict(f"a token is already named {name!r}; revoke it first, or choose another name")
    secret = f"tp_{secrets.token_urlsafe(32)}"
    connection.execute(insert(tokens).values(digest=digest(secret), name=name, scope=scope, created_at=Now()))
    return NewToken(name=name, scope=scope, secret=secret)


def revoke(connection: Connection, name: str) -> None:
    if connection.scalar(select(tokens.c.name).where(tokens.c.name == name).limit(1)) is None:
        raise NotFound(f"no token is named {name!r}")
    connection.execute(update(tokens).where(_VALID, tokens.c.name == name).values(revoked_at=Now()))


def grants(connection: Connection) -> dict[str, Grant]:
    """Of the valid tokens, by digest."""
    return {row.digest: Grant(row.name, row.scope) for row in connection.execute(_GRANTS)}


def listing(connection: Connection) -> list[TokenInfo]:
    return [
        TokenInfo(
            name=row.name,
            scope=row.scope,
            created=read_date(row.created_at),
            revoked=row.revoked_at and read_date(row.revoked_at),
        )
        for row in connection.execute(select(tokens).order_by(tokens.c.created_at))
    ]
