"""What a SIGKILL in mid-write and a full disk leave of a SQLite database. As a program, it is the writer."""

import itertools
import random
import resource
import signal
import sqlite3
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

from tilepick.api.service import Service
from tilepick.api.settings import Settings
from tilepick.dispatcher.records import MeasurementQuery
from tilepick.dispatcher.refusals import Unavailable
from tilepick.kernels.measurement import Measurement

from .replay_workers import DEVICE, INSTANCES, problems

BATCH = 400
MOST_BATCHES = 2000
DISK_BYTES = 3 << 20
WRITER = [sys.executable, "-m", __spec__.name]
TESTS = Path(__file__).parent.parent


def _open(folder):
    return closing(Service.open(f"sqlite:///{folder}/tilepick.db", settings=Settings(refit=False)))


def _batch(name):
    pairs = itertools.product(problems(BATCH // len(INSTANCES)), INSTANCES)
    draw = random.Random(name)
    return [
        Measurement(DEVICE.name, problem, instance, "ok", "screen", "replay", draw.uniform(1, 99), code_hash=name)
        for problem, instance in pairs
    ]


def kill_mid_write(folder, kills, seed=0):
    draw = random.Random(seed)
    acknowledged, hits = set(), 0
    for index in range(kills):
        with subprocess.Popen([*WRITER, folder, f"run{index}"], cwd=TESTS, stdout=subprocess.PIPE, text=True) as writer:
            acknowledged.add(writer.stdout.readline().strip())
            time.sleep(draw.uniform(0, 0.1))
            hits += _kill_while_writing(writer, folder, draw)
            acknowledged.update(writer.stdout.read().split())
    return {"kills inside a transaction": hits, **_audit(folder, acknowledged)}


def _kill_while_writing(writer, folder, draw):
    """Freeze it until it is caught holding the write lock."""
    try:
        for _ in range(1000):
            writer.send_signal(signal.SIGSTOP)
            time.sleep(0.005)
            try:
                with closing(sqlite3.connect(folder / "tilepick.db", timeout=0)) as probe:
                    probe.execute("BEGIN IMMEDIATE")
            except sqlite3.OperationalError:
                return True
            writer.send_signal(signal.SIGCONT)
            time.sleep(draw.uniform(0, 0.02))
        return False
    finally:
        writer.kill()


def fill_disk(folder):
    """On a small file system where the user may mount one, else under a limit on the size of files."""
    disk = folder / "disk"
    disk.mkdir()
    mount = ["unshare", "--map-root-user", "--mount", "sh", "-ec"]
    script = f'mount -t tmpfs -o size={DISK_BYTES} none "$0"'
    if subprocess.run([*mount, script, disk], capture_output=True).returncode == 0:
        # The file system goes with its namespace, so the files are copied out as they lie.
        kind, command = "tmpfs", [*mount, f'{script}; "$@"; cp "$0"/* "$0"/..', disk, *WRITER, disk, "run"]
    else:
        kind, command = "file size limit", [*WRITER, folder, "run", str(DISK_BYTES)]
    done = subprocess.run(command, cwd=TESTS, capture_output=True, text=True, check=True)
    return {"disk": kind, "error": done.stderr.strip(), **_audit(folder, set(done.stdout.split()))}


def _audit(folder, acknowledged):
    with _open(folder) as service:
        sizes = Counter(result.code_hash for result in service.measurements(MeasurementQuery()))
        (answer,) = service.select(DEVICE.name, problems(1))
        writable = service.add(_batch("after")).added == BATCH
    with closing(sqlite3.connect(folder / "tilepick.db")) as connection:
        sound = connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    return {
        "batches acknowledged": len(acknowledged),
        "batches lost": len(acknowledged - set(sizes)),
        "batches in part": sum(size != BATCH for size in sizes.values()),
        "opens whole": sound and writable and answer["source"] == "measured",
    }


def _write(folder, run, limit_bytes=None):
    if limit_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(limit_bytes), int(limit_bytes)))
    try:
        with _open(folder) as service:
            for index in range(MOST_BATCHES):
                service.add(_batch(f"{run}-{index}"))
                sys.stdout.write(f"{run}-{index}\n")
                sys.stdout.flush()
    except Unavailable as error:
        print(str(error).rpartition(": ")[2], file=sys.stderr)


if __name__ == "__main__":
    _write(*sys.argv[1:])
