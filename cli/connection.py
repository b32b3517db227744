"""Where a command's data is: behind a running service, or in a database that it opens itself."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import wraps
from importlib.util import find_spec
from typing import Any

from pydantic import ValidationError

from ..client.backend import Backend
from ..dispatcher.records import field_error
from .options import Command, Db, Token, Url, option_group


def chosen_url(url: str | None, db: str | None) -> str | None:
    """A service goes before a database, but --db on the command line goes before an exported TILEPICK_URL."""
    typed_db = db and db != os.environ.get("TILEPICK_DB")
    return None if typed_db and url == os.environ.get("TILEPICK_URL") else url


def has_results(url: str | None, db: str | None) -> bool:
    """Whether a service or a database is named, or the default database exists."""
    if url or db:
        return True
    if find_spec("sqlalchemy") is None:
        return False
    from ..tuning_db.database import default_path

    return default_path().exists()


def _open(url: str | None, token: str | None, db: str | None, timeout_s: float, background: bool) -> Backend:
    if url := chosen_url(url, db):
        from ..client.http import Client

        return Client(url, token, timeout_s)
    from ..api.service import Service, relax_collector

    relax_collector()
    return Service.open(db, background=background)


@contextmanager
def connect(
    url: str | None, token: str | None, db: str | None, *, timeout_s: float = 30, background: bool = False
) -> Iterator[Backend]:
    """`background` is for a command that keeps a database open for long; see `Service.open`."""
    try:
        with closing(_open(url, token, db, timeout_s, background)) as service:
            yield service
    except ValidationError as error:
        # A value from the command line or a file that one of the service's records refuses.
        raise field_error(error.errors()[0]) from None


def _connection(url: Url = None, token: Token = None, db: Db = None) -> AbstractContextManager[Backend]:
    return connect(url, token, db)


def takes_service(command: Callable[..., None]) -> Command:
    """Give a command --url, --token and --db in place of its parameter `service`, which is closed afterwards."""

    @wraps(command)
    def connected(*, service: AbstractContextManager[Backend], **values: Any) -> None:
        with service as opened:
            command(service=opened, **values)

    return option_group("service", _connection)(connected)
