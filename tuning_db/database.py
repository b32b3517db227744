"""Connections and transactions, and all that differs between SQLite and PostgreSQL."""

import os
import sqlite3
import threading
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, TypeVar

from platformdirs import user_data_path
from sqlalchemy import (
    URL,
    Connection,
    Double,
    Executable,
    Table,
    create_engine,
    event,
    exc,
    func,
    inspect,
    make_url,
    select,
    text,
)
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

from ..dispatcher.refusals import Refused, Unavailable
from ..kernels.errors import FieldError, TilepickError
from . import schema

T = TypeVar("T")

WAIT_S = 20  # for another writer
# A frozen replica must not keep its locks: the server ends a transaction that stays idle this long.
IDLE_S = 5
LONG_WAIT_S, LONG_IDLE_S = 600, 300  # the same two for imports, exports and migrations
MAX_PARAMETERS = 10_000  # both databases take over 32,000
MOUNTS = Path("/proc/self/mounts")
_SHARED_FILE_SYSTEMS = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "glusterfs", "wekafs", "panfs", "cifs", "smb")


class Now(FunctionElement[float]):
    """Unix seconds on the database's clock, the only one that all replicas share."""

    type = Double()
    inherit_cache = True


@compiles(Now, "sqlite")
def _sqlite_now(*arguments: Any, **options: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"


@compiles(Now, "postgresql")
def _postgresql_now(*arguments: Any, **options: Any) -> str:
    return "date_part('epoch', statement_timestamp())"


class Database:
    """Opening one creates or upgrades its tables."""

    def __init__(self, url: str | None = None) -> None:
        self.url = _read_url(url or os.environ.get("TILEPICK_DB"))
        self.name = self.url.set(query={}).render_as_string(hide_password=True)
        self.write_failure = ""  # why the last write to fail did, until whoever watches this clears it
        self._sqlite = self.url.get_backend_name() == "sqlite"
        # SQLite's own waiting is a sleep and retry, under which a busy process starves some of its threads.
        self._writer = threading.Lock()
        arguments = {"timeout": WAIT_S} if self._sqlite else {"connect_timeout": 5, "tcp_user_timeout": 15_000}
        # Transactions are begun by hand: a lone read needs none, and SQLite's writers must lock at the start.
        try:
            self._engine = create_engine(
                self.url,
                connect_args={name: value for name, value in arguments.items() if name not in self.url.query},
                isolation_level="AUTOCOMMIT",
                pool_size=8,
                max_overflow=8,
                pool_timeout=WAIT_S,
                pool_pre_ping=not self._sqlite,
                hide_parameters=True,
            )
        except (exc.ArgumentError, ValueError) as error:
            raise FieldError("db", f"has an option that cannot be read: {error}") from None
        if self._sqlite:
            event.listen(self._engine, "connect", _configure_sqlite)
        else:
            from . import postgres  # its driver is an extra

            event.listen(self._engine, "do_connect", postgres.connect)
        try:
            self._upgrade()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """A connection on which each statement sees what is committed by then."""
        driver = self._engine.dialect.loaded_dbapi
        try:
            with self._engine.connect() as connection:
                yield connection
        except exc.TimeoutError:
            raise Unavailable(f"the database {self.name} is busy") from None
        except (exc.DBAPIError, driver.Error) as error:
            cause = error.orig if isinstance(error, exc.DBAPIError) else error
            reason = str(cause).strip().partition("\n")[0]
            if isinstance(cause, driver.DataError | driver.IntegrityError):
                raise Refused(f"the database refused a value: {reason}") from None
            raise Unavailable(f"cannot use the database {self.name}: {reason}") from None

    @contextmanager
    def write(self, *, long: bool = False) -> Iterator[Connection]:
        """A transaction. A `long` one may wait for others, and pause between its statements."""
        try:
            with self._turn(), self._transaction("BEGIN IMMEDIATE" if self._sqlite else "BEGIN", long) as connection:
                yield connection
        except Unavailable as error:
            self.write_failure = str(error)
            raise

    @contextmanager
    def _turn(self) -> Iterator[None]:
        if self._sqlite and not self._writer.acquire(timeout=WAIT_S):
            raise Unavailable(f"the database {self.name} is busy: another writer has held its lock for {WAIT_S} s")
        try:
            yield
        finally:
            if self._sqlite:
                self._writer.release()

    @contextmanager
    def still(self) -> Iterator[Connection]:
        """A connection that sees one moment throughout, and holds up no writer."""
        begin = "BEGIN" if self._sqlite else "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
        with self._transaction(begin, long=True) as connection:
            yield connection

    @contextmanager
    def _transaction(self, begin: str, long: bool) -> Iterator[Connection]:
        if not self._sqlite:
            # A setting of the session would pass to a pooler's other clients.
            wait_s, idle_s = (LONG_WAIT_S, LONG_IDLE_S) if long else (WAIT_S, IDLE_S)
            begin += f"; SET LOCAL lock_timeout = '{wait_s}s'"
            begin += f"; SET LOCAL idle_in_transaction_session_timeout = '{idle_s}s'"
        with self.read() as connection, _patient(connection) if long and not self._sqlite else nullcontext():
            connection.exec_driver_sql(begin)
            try:
                yield connection
                connection.exec_driver_sql("COMMIT")
            except BaseException:
                try:
                    connection.exec_driver_sql("ROLLBACK")
                except exc.SQLAlchemyError:
                    # A lost connection or a full disk has ended the transaction already.
                    connection.invalidate()
                raise

    def _upgrade(self) -> None:
        with self.read() as connection:
            if self._version(connection) == schema.VERSION:
                return
            if self._sqlite:
                _choose_journal(connection, Path(str(self.url.database)))
        # Alembic takes longer to import than most commands take to run.
        from alembic import command
        from alembic.config import Config

        with self.write(long=True) as connection:
            exclude_others(connection, "migration")
            self._version(connection)  # a newer release may have got there first
            config = Config(attributes={"connection": connection})
            config.set_main_option("script_location", f"{__package__}:migrations")
            command.upgrade(config, schema.VERSION)

    def _version(self, connection: Connection) -> str | None:
        if not inspect(connection).has_table(schema.VERSION_TABLE):
            return None
        version: str | None = connection.scalar(text(f"SELECT version_num FROM {schema.VERSION_TABLE}"))
        if version is not None and version > schema.VERSION:
            raise TilepickError(
                f"the database {self.name} is from a newer release (schema {version}, and this release knows "
                f"{schema.VERSION}). It has not been changed; upgrade tilepick"
            )
        return version


def _configure_sqlite(connection: sqlite3.Connection, record: object) -> None:
    connection.executescript(
        "PRAGMA foreign_keys = ON; PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 67108864"
    )


@contextmanager
def _patient(connection: Connection) -> Iterator[None]:
    """PostgreSQL says nothing while a long transaction waits for a lock."""
    driver: Any = connection.connection.driver_connection
    driver.silence_s += LONG_WAIT_S
    try:
        yield
    finally:
        del driver.silence_s


def _is_shared(path: Path) -> bool:
    """Whether other machines may open this file too, as in a cluster's home folders."""
    if not MOUNTS.exists():
        return False
    kinds = {fields[1]: fields[2] for fields in map(str.split, MOUNTS.read_text(errors="replace").splitlines())}
    kind = next((kinds[str(folder)] for folder in path.resolve().parents if str(folder) in kinds), "")
    return kind.removeprefix("fuse.").startswith(_SHARED_FILE_SYSTEMS)


def _choose_journal(connection: Connection, path: Path) -> None:
    """With a write-ahead log, readers and the writer leave each other alone. SQLite does not wait for its lock.

    That log is kept in order through shared memory, so two machines that used it at once would corrupt the file.
    """
    mode = "DELETE" if _is_shared(path) else "WAL"
    deadline = time.monotonic() + WAIT_S
    while True:
        try:
            connection.exec_driver_sql(f"PRAGMA journal_mode = {mode}").all()
            return
        except exc.OperationalError as error:
            if getattr(error.orig, "sqlite_errorcode", 0) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.02)


def default_path() -> Path:
    return user_data_path("tilepick") / "tilepick.db"


def _read_url(given: str | None) -> URL:
    url = URL.create("sqlite", database=str(default_path()))
    if given:
        try:
            url = make_url(given)
        except (exc.ArgumentError, ValueError):
            url = URL.create("unreadable")
    if url.drivername in ("postgres", "postgresql", "postgresql+psycopg"):
        return url.set(drivername="postgresql+psycopg")
    if url.drivername not in ("sqlite", "sqlite+pysqlite") or url.host or url.database in (None, "", ":memory:"):
        raise FieldError("db", "must be sqlite:///FILE or postgresql://USER:PASSWORD@HOST/DATABASE")
    path = Path(str(url.database)).expanduser().absolute()
    with suppress(FileExistsError):
        path.parent.mkdir(parents=True)
    return url.set(database=str(path))


def upsert(connection: Connection, table: Table) -> postgresql.Insert | sqlite.Insert:
    """An INSERT that takes ON CONFLICT clauses."""
    return sqlite.insert(table) if connection.dialect.name == "sqlite" else postgresql.insert(table)


def exclude_others(connection: Connection, task: str) -> None:
    """Wait until no other transaction is at this task. SQLite has one writer anyway."""
    if connection.dialect.name == "postgresql":
        connection.execute(select(func.pg_advisory_xact_lock(zlib.crc32(f"tilepick {task}".encode()))))


def plain_rows(connection: Connection, query: Executable, parameters: Mapping[str, Any]) -> list[Any]:
    """The driver's own tuples, which cost half of what SQLAlchemy's rows do. Only for numbers and text."""
    with connection.execute(query, parameters) as result:
        return list(result.cursor.fetchall())


def copy_in(connection: Connection, table: Table, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Insert plain rows by the driver's fastest way."""
    driver: Any = connection.connection.driver_connection
    target = f"{table.name} ({', '.join(map(connection.dialect.identifier_preparer.quote, columns))})"
    if connection.dialect.name == "sqlite":
        driver.executemany(f"INSERT INTO {target} VALUES ({', '.join('?' * len(columns))})", rows)
        return
    with driver.cursor() as cursor, cursor.copy(f"COPY {target} FROM STDIN") as copy:
        for row in rows:
            copy.write_row(row)


def continue_ids(connection: Connection, table: Table) -> None:
    """After rows came with their own ids, have new rows numbered from there on."""
    if connection.dialect.name == "postgresql" and table.autoincrement_column is not None:
        sequence = func.pg_get_serial_sequence(table.name, "id")
        connection.execute(select(func.setval(sequence, func.coalesce(func.max(table.c.id), 0) + 1, False)))


def parts(items: Sequence[T], size: int = MAX_PARAMETERS) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))
