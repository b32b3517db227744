"""Input that would take gigabytes or minutes gets a quick refusal, from a service whose memory is watched."""

import gzip
import re
import socket
from contextlib import closing, suppress
from pathlib import Path

import httpx
import pytest

from rigs.postgres import free_port
from rigs.processes import Server, wait_until
from rigs.service import DEVICE, SETTINGS, gemm
from tilepick.api.service import Service
from tilepick.client import wire
from tilepick.client.http import Client
from tilepick.dispatcher.records import Filters

MOST_MB = 250  # that one request may add


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    db = f"sqlite:///{folder}/tuning.db"
    with closing(Service.open(db, settings=SETTINGS)) as service:
        headers = {"Authorization": f"Bearer {service.create_token('tests', 'admin').secret}"}
    headers["Content-Type"] = "application/json"
    with (
        Server(folder / "log", db, free_port(), TILEPICK_REFIT=0) as server,
        httpx.Client(base_url=server.url, headers=headers, timeout=60) as server.web,
    ):
        wait_until(server.ready)
        server.idle_mb = peak_mb(server)
        yield server


def peak_mb(server):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) // 1024


def many(item, count):
    return ",".join([item] * count)


def unknown(count):
    return ",".join(f'"k{index}":1' for index in range(count))


def table(filler):
    return gzip.compress(b"m,n,k,dtype,instance,time_us\n1,1,1,bf16,a,1\n") + gzip.compress(filler * (1 << 20)) * 1000


KEY = f'"{gemm().key}"'
WIDE = "{" + unknown(130) + "}"
REQUESTS = {
    "unknown keys": ("select", lambda: f'{{"device":"cpu","problems":[],{unknown(1_000_000)}}}', 413),
    "unknown fields": ("select", lambda: f'{{"device":"cpu","problems":[{{"op":"gemm",{unknown(900_000)}}}]}}', 413),
    "empty problems": ("select", lambda: f'{{"device":"cpu","problems":[{many("{}", 5_000_000)}]}}', 413),
    "wrong demands": ("misses", lambda: f'{{"device":"cpu","demands":[{many(WIDE, 9000)}]}}', 422),
    "long rankings": ("select", lambda: f'{{"device":"cpu","top":1000,"problems":[{many(KEY, 10_000)}]}}', 422),
    "blank lines": (f"imports?device={DEVICE}", lambda: table(b"\n"), 400),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", REQUESTS)
def test_it_is_refused_in_little_memory(server, name):
    path, body, status = REQUESTS[name]
    assert server.web.post(f"/v1/{path}", content=body()).status_code == status
    assert peak_mb(server) - server.idle_mb < MOST_MB


def test_a_header_without_end_is_cut_off(server):
    sent_mib = 0
    with socket.create_connection(("127.0.0.1", server.web.base_url.port), timeout=60) as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\nCookie: ")
        with suppress(ConnectionError):
            while sent_mib < 64:
                connection.sendall(b"x" * (1 << 20))
                sent_mib += 1
    assert sent_mib < 64
    assert server.ready()


def test_the_client_splits_a_request_for_long_rankings(server):
    problems = [gemm(m) for m in range(1, wire.MAX_RANKED // 1000 + 3)]
    with Client(server.url) as client:
        answers = client.select(DEVICE, problems, Filters(top=1000, count_miss=False))
    assert [answer["problem"]["m"] for answer in answers] == [problem.m for problem in problems]
