"""Reports and claims at speed, against replicas on PostgreSQL. `spoil` is SQL that breaks the database on purpose."""

import os
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from math import inf
from pathlib import Path
from typing import NamedTuple

import httpx
import psycopg

from tilepick.api.service import Service
from tilepick.client import wire
from tilepick.client.http import Client
from tilepick.dispatcher.records import Result
from tilepick.kernels.measurement import Measurement
from tilepick.tuning_db import schema

from .postgres import free_port
from .processes import Server, wait_until
from .replay_workers import DEVICE, INSTANCES, TOOLCHAIN, identity, problems

SENDERS = 8


class Target(NamedTuple):
    least: float = -inf
    most: float = inf

    def __str__(self):
        return f"at least {self.least:,}" if self.most == inf else f"at most {self.most:,}"


INGEST_TARGETS = {"results lost": Target(most=0), "results doubled": Target(most=0), "results/s": Target(least=5000)}
CLAIM_TARGETS = {"claims out of order or repeated": Target(most=0), "ratio of medians": Target(most=2)}


def missed(figures, targets):
    return [name for name, (least, most) in targets.items() if not least <= figures[name] <= most]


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


def ingest(cluster, folder, size, total, spoil=None):
    """The bodies are made beforehand, since a fleet's daemons do not share the service's cores."""
    with replicas(cluster, folder, 2) as (db, service, servers, token):
        _execute(db, spoil)
        service.submit(DEVICE.name, Counter(problems(total // size)))
        leases = [service.claim(identity("node")) for _ in range(total // size)]
        requests = [(f"/v1/jobs/{lease.job.id}/results", _report(lease, size)) for lease in leases]
        started, used_s = time.perf_counter(), _cpu_s(servers)
        with ThreadPoolExecutor(SENDERS) as pool:
            shares = [(servers[index % 2].url, token, requests[index::SENDERS]) for index in range(SENDERS)]
            list(pool.map(lambda share: _send(*share), shares))
        seconds, used_s = time.perf_counter() - started, _cpu_s(servers) - used_s
        _send(servers[0].url, token, requests[:: SENDERS + 1])  # as after answers that were lost
        ((stored, distinct),) = _execute(db, "SELECT count(*), count(DISTINCT (problem_id, time_us)) FROM measurements")
    sent = size * len(leases)
    figures = {"results lost": sent - distinct, "results doubled": stored - distinct, "results/s": sent / seconds}
    return figures | {"replicas' CPU us each": 1e6 * used_s / sent}


def _execute(db, sql):
    with psycopg.connect(db) as connection:
        if sql and (cursor := connection.execute(sql)).description:
            return cursor.fetchall()
    return None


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


def claims(cluster, folder, short, long, count, spoil=None):
    """Two queues, asked in turn, so that whatever else the machine does falls on both."""
    with ExitStack() as stack:
        clients, due = {}, {}
        for length in (short, long):
            db, service, (server,), token = stack.enter_context(replicas(cluster, folder, 1))
            _fill_queue(db, service, length + count)
            _execute(db, spoil)
            due[length] = _execute(db, f"SELECT id FROM jobs ORDER BY stake_us DESC, id LIMIT {count}")
            clients[length] = stack.enter_context(Client(server.url, token))
        times_ms, misplaced = {length: [] for length in clients}, 0
        for turn in range(count):
            for length, client in clients.items():
                started = time.perf_counter()
                lease = client.claim(identity("node"))
                times_ms[length].append(1000 * (time.perf_counter() - started))
                misplaced += (lease.job.id,) != due[length][turn]
                client.finish(lease)
    figures = {f"median ms, {length:,} queued": statistics.median(times) for length, times in times_ms.items()}
    small, large = figures.values()
    figures |= {f"95th percentile ms, {n:,} queued": statistics.quantiles(t, n=20)[-1] for n, t in times_ms.items()}
    return figures | {"ratio of medians": large / small, "claims out of order or repeated": misplaced}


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
