"""A PostgreSQL connection that works behind a pooler, and gives up on a server that has fallen silent."""

import time
from typing import Any, TypeVar

import psycopg
from psycopg.abc import PQGen

T = TypeVar("T")

SILENCE_S = 45.0  # longer than a statement waits for a lock


class Connection(psycopg.Connection[Any]):
    silence_s = SILENCE_S

    def wait(self, gen: PQGen[T], *arguments: Any, **options: Any) -> T:
        return super().wait(self._impatient(gen), *arguments, **options)

    def _impatient(self, steps: PQGen[T]) -> PQGen[T]:
        """TCP's timeouts miss a frozen server or a stalled pooler, since its kernel still acknowledges packets."""
        heard_at = time.monotonic()
        try:
            wanted = next(steps)
            while True:
                if ready := (yield wanted):
                    heard_at = time.monotonic()
                elif time.monotonic() - heard_at > self.silence_s:
                    self.pgconn.finish()
                    raise psycopg.OperationalError(f"the server has not answered for {self.silence_s:g} s")
                wanted = steps.send(ready)
        except StopIteration as end:
            result: T = end.value
            return result


def connect(dialect: object, record: object, arguments: list[Any], options: dict[str, Any]) -> Connection:
    """For SQLAlchemy's `do_connect` event."""
    connection = Connection.connect(*arguments, **options, autocommit=True)
    # A pooler makes up the process id that it greets with. It may change the session at any commit, and with it
    # the statements that were prepared.
    if connection.execute("SELECT pg_backend_pid()").fetchone() != (connection.info.backend_pid,):
        connection.prepare_threshold = None
    return connection
