"""Where a command's data is: behind a running service, or in a database that it opens itself."""

from collections.abc import Callable
from contextlib import closing
from functools import wraps
from typing import Any

from ..client.backend import Backend
from .options import Command, Db, Token, Url, option_group


def connect(url: Url = None, token: Token = None, db: Db = None) -> Backend:
    if url:
        from ..client.http import Client

        return Client(url, token)
    from ..api.service import Service

    return Service.open(db)


def takes_service(command: Callable[..., None]) -> Command:
    """Give a command --url, --token and --db in place of its parameter `service`, which is closed afterwards."""

    @wraps(command)
    def closed(*, service: Backend, **values: Any) -> None:
        with closing(service):
            command(service=service, **values)

    return option_group("service", connect)(closed)
