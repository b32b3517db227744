import gzip
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psycopg
import pytest
from alembic.config import Config
from alembic.script import ScriptDirectory
from sqlalchemy import create_engine, inspect, text

from rigs.postgres import Postgres, require_postgres
from rigs.service import DEVICE, SETTINGS, gemm, result, tune, worker
from tilepick.api.service import Service
from tilepick.dispatcher.records import MeasurementQuery
from tilepick.dispatcher.refusals import Unavailable
from tilepick.kernels.errors import FieldError, TilepickError
from tilepick.tuning_db import postgres, schema
from tilepick.tuning_db.database import Database

SAVED = Path(__file__).parent / "saved"


def versions():
    config = Config()
    config.set_main_option("script_location", "tilepick.tuning_db:migrations")
    return sorted(script.revision for script in ScriptDirectory.from_config(config).walk_revisions())


def described(connection):
    inspector = inspect(connection)
    indexes = "SELECT sql FROM sqlite_master WHERE type = 'index' AND sql IS NOT NULL"
    if connection.dialect.name == "postgresql":
        indexes = "SELECT indexdef FROM pg_indexes WHERE schemaname = 'public' AND tablename <> 'tilepick_version'"
    kinds = ("columns", "pk_constraint", "foreign_keys", "unique_constraints", "check_constraints")
    return sorted(connection.scalars(text(indexes))), {
        (table, kind): sorted(map(repr, found)) if isinstance(found, list) else found
        for kind in kinds
        for (_, table), found in getattr(inspector, f"get_multi_{kind}")().items()
        if table != schema.VERSION_TABLE
    }


def test_the_migrations_build_the_schema(url, new_database):
    assert versions()[-1] == schema.VERSION
    with closing(Database(url)) as database, database.read() as migrated:
        other = new_database(migrated.dialect.name).replace("postgresql:", "postgresql+psycopg:")
        engine = create_engine(other)
        with engine.begin() as declared:
            schema.metadata.create_all(declared)
            assert described(migrated) == described(declared)
        engine.dispose()


@pytest.mark.parametrize("version", versions())
def test_a_saved_database_of_each_version_opens(version, tmp_path, service):
    path = tmp_path / "saved.db"
    path.write_bytes(gzip.decompress((SAVED / f"{version}.db.gz").read_bytes()))
    service.import_file(SAVED / f"{version}.export.gz")
    with closing(Service.open(f"sqlite:///{path}", settings=SETTINGS)) as opened:
        for each in (opened, service):
            known, unknown = each.select(DEVICE, [gemm(), gemm(24)])
            assert (known["source"], known["instance"]["name"], unknown["source"]) == ("measured", "a", "predicted")
            assert [(s.name, s.promoted) for s in each.snapshots()] == [("first", True)]
            assert [job.problem for job in each.list_jobs(state="parked")] == [gemm(7)]


def test_a_newer_database_is_refused_untouched(url):
    with closing(Database(url)) as database:
        with database.write() as connection:
            connection.execute(text(f"UPDATE {schema.VERSION_TABLE} SET version_num = '9000'"))
            connection.execute(text("DROP TABLE duties"))
        with pytest.raises(TilepickError, match="newer release"):
            Database(url)
        with database.read() as connection:
            assert connection.scalar(text(f"SELECT version_num FROM {schema.VERSION_TABLE}")) == "9000"
            assert not inspect(connection).has_table("duties")


@pytest.mark.slow
def test_replicas_may_start_together(url):
    # Each waits, with everything imported, for the word to go.
    code = "import alembic.command, psycopg, sys; from tilepick.tuning_db.database import Database;"
    code += "print(flush=True); input(); Database(sys.argv[1])"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    replicas = [subprocess.Popen([sys.executable, "-c", code, url], **pipes) for _ in range(4)]
    for replica in replicas:
        replica.stdout.readline()
    for replica in replicas:
        replica.stdin.write(b"\n")
    for replica in replicas:
        replica.communicate()
    assert [replica.returncode for replica in replicas] == [0] * 4


@pytest.mark.parametrize("given", ["tuning.db", "mysql://u:secret@h/d", "sqlite://", "postgresql://u:secret@h:port/d"])
def test_a_bad_url_is_explained_without_its_password(given):
    with pytest.raises(FieldError, match="sqlite:///FILE") as raised:
        Database(given)
    assert "secret" not in str(raised.value)


def test_a_file_that_is_no_database_is_left_alone(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("some notes\n" * 50)
    with pytest.raises(TilepickError, match="not a database"):
        Database(f"sqlite:///{path}")
    assert path.read_text() == "some notes\n" * 50


def test_a_full_disk_loses_only_the_write_that_met_it(new_database):
    with closing(Service.open(new_database("sqlite"), settings=SETTINGS)) as service:
        service.add([result("a", 1.0)])
        with service.database.read() as connection:
            connection.exec_driver_sql("PRAGMA max_page_count = 1")  # no more than it has
        with pytest.raises(Unavailable, match="full"):
            service.add(result("b", 1.0, gemm(m), detail="x" * 3000) for m in range(1, 100))
        assert len(list(service.measurements(MeasurementQuery()))) == 1


def test_with_no_url_the_one_in_the_environment_is_opened(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setenv("TILEPICK_DB", f"sqlite:///{tmp_path}/named.db")
    with closing(Service.open()) as service:
        assert service.address == f"sqlite:///{tmp_path}/named.db"


def test_an_unreadable_option_in_the_url_names_the_field(tmp_path):
    with pytest.raises(FieldError, match="db: has an option"):
        Database(f"sqlite:///{tmp_path}/tuning.db?timeout=soon")


@pytest.fixture(scope="module")
def cluster():
    require_postgres()
    with Postgres(durable=False) as cluster:
        yield cluster


def test_it_works_behind_a_pooler_and_leaves_nothing_in_its_session(cluster):
    def work(number):
        with closing(Service.open(url, background=True, settings=SETTINGS)) as service:
            problems = [gemm(10 * number + m) for m in range(1, 8)]  # the driver prepares what it has run five times
            for problem in problems:
                tune(service, problem, {"a": 1.0}, by=worker(f"w{number}"))
            return {answer["source"] for answer in service.select(DEVICE, problems)}

    with cluster.pooled(cluster.new_database()) as url:
        with ThreadPoolExecutor() as threads:
            assert list(threads.map(work, range(3))) == [{"measured"}] * 3
        with psycopg.connect(url) as neighbour:
            assert neighbour.execute("SELECT name FROM pg_settings WHERE source = 'session'").fetchall() == []
            assert neighbour.execute("SELECT name FROM pg_prepared_statements").fetchall() == []


def test_a_direct_connection_prepares_what_it_repeats(cluster):
    with closing(Database(cluster.new_database())) as database, database.read() as connection:
        counts = [connection.scalar(text("SELECT count(*) FROM pg_prepared_statements")) for _ in range(8)]
    assert counts[0] < counts[-1]


def test_a_writer_that_freezes_loses_its_locks(cluster, monkeypatch):
    monkeypatch.setattr("tilepick.tuning_db.database.IDLE_S", 0.2)
    url = cluster.new_database()
    with closing(Database(url)) as database, pytest.raises(Unavailable), database.write() as frozen:
        frozen.execute(text("LOCK TABLE jobs"))
        with psycopg.connect(url, options="-c lock_timeout=10s") as other:
            other.execute("LOCK TABLE jobs")


def test_a_frozen_server_is_not_waited_for(cluster, monkeypatch):
    with closing(Database(cluster.new_database())) as database:
        with monkeypatch.context() as patch, pytest.raises(Unavailable, match="has not answered"):
            patch.setattr(postgres.Connection, "silence_s", 0.2)
            with database.write() as connection, cluster.frozen():
                connection.execute(text("SELECT 1"))
        with database.write() as connection:
            assert connection.scalar(text("SELECT 1")) == 1


@pytest.mark.parametrize(("kind", "journal"), [("nfs4", "delete"), ("lustre", "delete"), ("ext4", "wal")])
def test_a_file_that_machines_may_share_gets_no_write_ahead_log(tmp_path, monkeypatch, kind, journal):
    (mounts := tmp_path / "mounts").write_text(f"/dev/a / ext4 rw 0 0\nserver:/home {tmp_path} {kind} rw 0 0\n")
    monkeypatch.setattr("tilepick.tuning_db.database.MOUNTS", mounts)
    with closing(Service.open(f"sqlite:///{tmp_path}/data/tuning.db", settings=SETTINGS)) as service:
        assert service.add([result("a", 1.0)]).added == 1
        with service.database.read() as connection:
            assert connection.exec_driver_sql("PRAGMA journal_mode").scalar() == journal
