"""A throw-away PostgreSQL cluster on loopback."""

import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg
import pytest

from rigs.processes import wait_until


def find_binaries():
    """The folder of initdb and pg_ctl. Debian keeps them off the PATH."""
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return Path(found).resolve().parent if found else None


def require_postgres():
    if find_binaries() is None:
        pytest.skip("PostgreSQL's server is not installed")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Postgres:
    """`with Postgres() as cluster: url = cluster.new_database()`. `durable=False` trades fsync for speed."""

    def __init__(self, durable=True):
        self.binaries = find_binaries()
        self.port = free_port()
        self.durable = durable
        self._names = itertools.count()
        # PostgreSQL refuses to run as root.
        self._user = "nobody" if os.geteuid() == 0 else None

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="tilepick-postgres-"))
        if self._user:
            shutil.chown(self.folder, self._user)
        self._run("initdb", "--username=tilepick", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync")
        self.start()
        return self

    def __exit__(self, *exception):
        if (self.folder / "data" / "postmaster.pid").exists():
            self.stop()
        shutil.rmtree(self.folder)

    def start(self):
        settings = f"-p {self.port} -h 127.0.0.1 -k {self.folder} -c fsync={'on' if self.durable else 'off'}"
        self._run("pg_ctl", "start", "--wait", "--log", str(self.folder / "log"), "--options", settings)

    def stop(self, mode="immediate"):
        """`immediate` is a crash: the next start has to recover from the log."""
        self._run("pg_ctl", "stop", "--wait", "--mode", mode)

    def restart(self, mode="immediate"):
        self.stop(mode)
        self.start()

    @contextmanager
    def frozen(self):
        """Its processes stop, and their sockets stay open."""
        parent = int((self.folder / "data" / "postmaster.pid").read_text().split()[0])
        os.kill(parent, signal.SIGSTOP)
        children = [int(pid) for pid in Path(f"/proc/{parent}/task/{parent}/children").read_text().split()]
        try:
            for pid in children:
                os.kill(pid, signal.SIGSTOP)
            yield
        finally:
            for pid in (*children, parent):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGCONT)

    @contextmanager
    def pooled(self, url):
        """The URL of the same database behind PgBouncer in transaction mode, with one session for all its clients."""
        program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
        if program is None:
            pytest.skip("PgBouncer is not installed")
        port, settings, users = free_port(), self.folder / "pgbouncer.ini", self.folder / "users"
        users.write_text('"tilepick" ""\n')
        settings.write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = trust\nauth_file = {users}\npool_mode = transaction\ndefault_pool_size = 1\n"
        )

        def listening():
            assert pooler.poll() is None, "PgBouncer did not start"
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        with subprocess.Popen([program, "--quiet", settings], user=self._user) as pooler:
            try:
                wait_until(listening)
                yield url.replace(f":{self.port}/", f":{port}/")
            finally:
                pooler.kill()

    def new_database(self):
        name = f"tilepick{next(self._names)}"
        with psycopg.connect(
            host="127.0.0.1", port=self.port, user="tilepick", dbname="postgres", autocommit=True
        ) as c:
            c.execute(f"CREATE DATABASE {name}")
        return f"postgresql://tilepick@127.0.0.1:{self.port}/{name}"

    def _run(self, program, *arguments):
        command = [self.binaries / program, "--pgdata", self.folder / "data", *arguments]
        done = subprocess.run(command, user=self._user, cwd=self.folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
