"""The fleet under faults, on loopback: seeded, bounded, and against a PostgreSQL cluster of its own.

Exits with 1 if anything was lost, doubled or stuck. Speeds are printed beside their targets.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import httpx
import psycopg

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from rigs import sqlite_faults
from rigs.postgres import Postgres, free_port
from rigs.processes import Server, wait_until
from rigs.replay_workers import DEVICE, INSTANCES, TOOLCHAIN, identity, problems
from rigs.storm import MUST_BE_ZERO, Plan, Storm
from tilepick.api.service import Service
from tilepick.client import wire
from tilepick.client.http import Client
from tilepick.dispatcher.records import Result
from tilepick.kernels.measurement import Measurement
from tilepick.tuning_db import schema

INGESTED = 100_000
SENDERS = 8
CLAIMS = 200


def show(title, figures, targets=()):
    print(f"\n{title}")
    for name, value in figures.items():
        text = f"{value:,.1f}" if isinstance(value, float) else value
        print(f"  {name:42} {text}" + (f"  (target: {targets[name]})" if name in targets else ""), flush=True)


def storm(cluster, folder, arguments):
    plan = Plan(arguments.jobs, workers=50, worker_faults=86, replica_faults=14, restarts=3, seed=arguments.seed)
    run = Storm(plan, cluster, folder)
    figures = run.run()
    title = f"{plan.jobs} jobs, {plan.workers} workers, {plan.replicas} replicas, seed {plan.seed}"
    show(title, figures, dict.fromkeys(MUST_BE_ZERO, 0))
    for line in run.failed_selects[:5] + run.stuck[:5]:
        print(f"  {line}")
    return not any(figures[name] for name in MUST_BE_ZERO)


@contextmanager
def replicas(cluster, folder, count):
    db = cluster.new_database()
    with ExitStack() as stack:
        service = stack.enter_context(closing(Service.open(db)))
        token = service.create_token("benchmark", "admin").secret
        settings = {"TILEPICK_LEASE_S": 3600}
        servers = [stack.enter_context(Server(folder / "log", db, free_port(), **settings)) for _ in range(count)]
        wait_until(lambda: all(server.ready() for server in servers), pause_s=0.2)
        yield db, service, servers, token


def ingest(cluster, folder, arguments):
    """The bodies are made beforehand, since a fleet's daemons do not share the service's cores."""
    figures = {}
    for size, total in ((100, INGESTED), (24, INGESTED // 4)):
        with replicas(cluster, folder, 2) as (db, service, servers, token):
            service.submit(DEVICE.name, Counter(problems(total // size)))
            leases = [service.claim(identity("node")) for _ in range(total // size)]
            requests = [(f"/v1/jobs/{lease.job.id}/results", _report(lease, size)) for lease in leases]
            started, used_s = time.perf_counter(), _cpu_s(servers)
            with ThreadPoolExecutor(SENDERS) as pool:
                shares = [(servers[index % 2].url, token, requests[index::SENDERS]) for index in range(SENDERS)]
                list(pool.map(lambda share: _send(*share), shares))
            seconds, used_s = time.perf_counter() - started, _cpu_s(servers) - used_s
            with psycopg.connect(db) as connection:
                (stored,) = connection.execute("SELECT count(*) FROM measurements").fetchone()
            assert stored == size * len(leases)
        figures[f"measurements/s, {size} a report"] = stored / seconds
        figures[f"replicas' CPU us each, {size} a report"] = 1e6 * used_s / stored
    show("Ingest over HTTP, 2 replicas, fsync on", figures, {name: "5,000" for name in figures if "/s" in name})
    return True


def _cpu_s(servers):
    stats = [Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split() for server in servers]
    return sum(int(stat[11]) + int(stat[12]) for stat in stats) / os.sysconf("SC_CLK_TCK")


def _report(lease, size):
    samples_us = tuple(10 + index / 7 for index in range(7))
    results = [
        Measurement(
            DEVICE.name,
            lease.job.problem,
            INSTANCES[index % len(INSTANCES)],
            "ok",
            "screen",
            "replay",
            10.0 + index,
            samples_us,
            toolchain=TOOLCHAIN,
        )
        for index in range(size)
    ]
    return wire.Report(fence=lease.fence, sequence=0, results=[Result.of(each) for each in results]).model_dump_json()


def _send(url, token, requests):
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
    with httpx.Client(base_url=url, headers=headers, timeout=60, verify=False) as http:
        for path, body in requests:
            http.post(path, content=body).raise_for_status()


def claims(cluster, folder, arguments):
    """Two databases, asked in turn, so that whatever else the machine does falls on both."""
    with ExitStack() as stack:
        clients = {}
        for count in (1_000, 1_000_000):
            db, service, (server,), token = stack.enter_context(replicas(cluster, folder, 1))
            _fill_queue(db, service, count + CLAIMS)
            clients[count] = stack.enter_context(Client(server.url, token))
        times_ms = {count: [] for count in clients}
        for _ in range(CLAIMS):
            for count, client in clients.items():
                started = time.perf_counter()
                lease = client.claim(identity("node"))
                times_ms[count].append(1000 * (time.perf_counter() - started))
                client.finish(lease)
    figures = {f"median ms, {count:,} queued": statistics.median(times) for count, times in times_ms.items()}
    small, large = figures.values()
    figures |= {f"95th percentile ms, {n:,} queued": statistics.quantiles(t, n=20)[-1] for n, t in times_ms.items()}
    show("Claims over HTTP", {**figures, "ratio of medians": f"{large / small:.2f}"}, {"ratio of medians": "flat"})
    return True


def _fill_queue(db, service, count):
    """Copies of one submitted job, each with its own size and stake."""
    service.submit(DEVICE.name, Counter(problems(1)))
    columns = {column.name: column.name for column in schema.jobs.columns if column.name != "id"}
    columns |= {"key": "replace(key, 'm=1,', 'm=' || i || ',')", "stake_us": "i::bigint * 7919 % 100003"}
    with psycopg.connect(db) as connection:
        connection.execute(
            f"INSERT INTO jobs ({', '.join(columns)}) "
            f"SELECT {', '.join(columns.values())} FROM jobs, generate_series(2, {count}) AS i"
        )


def sqlite(cluster, folder, arguments):
    whole = True
    for title, run in (
        ("SQLite, SIGKILL in mid-write", lambda place: sqlite_faults.kill_mid_write(place, 10, arguments.seed)),
        ("SQLite, full disk", sqlite_faults.fill_disk),
    ):
        figures = run(Path(tempfile.mkdtemp(dir=folder)))
        show(title, figures, {"batches lost": 0, "batches in part": 0, "opens whole": True})
        whole &= figures["opens whole"] and not figures["batches lost"] + figures["batches in part"]
    return whole


PARTS = {part.__name__: part for part in (storm, ingest, claims, sqlite)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=5000)
    parser.add_argument("--logs", type=Path, help="keep the logs under this folder")
    arguments = parser.parse_args()
    with Postgres() as cluster, tempfile.TemporaryDirectory() as scratch:
        passed = [
            PARTS[name](cluster, Path(tempfile.mkdtemp(prefix=name, dir=arguments.logs or scratch)), arguments)
            for name in arguments.only or PARTS
        ]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
