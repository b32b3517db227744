"""Readiness, the alert and `tune` all say so while the database takes no writes."""

import sqlite3
from contextlib import closing, contextmanager

import httpx
import pytest
from sqlalchemy import event

from rigs.cli import tilepick
from rigs.postgres import Postgres, require_postgres
from rigs.service import DEVICE, SETTINGS, eventually, gemm, result, serving
from tilepick.api import health, metrics
from tilepick.api.service import Service
from tilepick.cli import progress
from tilepick.client.http import Client
from tilepick.dispatcher.refusals import Unavailable


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(health, "TICK_S", 0.02)
    monkeypatch.setattr(health, "PROBE_S", 0.05)
    monkeypatch.setattr(health, "HUNG_S", 0.5)


@contextmanager
def watched(url):
    service = Service.open(url, settings=SETTINGS)
    with serving(service) as address, httpx.Client(base_url=address, verify=False, timeout=30) as web:
        yield service, web


def is_green(web):
    """What the probe and the alert say, or None if they differ."""
    ready = web.get("/readyz?writes=true").status_code == 200
    return ready if f"tilepick_database_up {float(ready)}" in web.get("/metrics").text else None


def limit_pages(database, pages):
    """SQLite then fails as on a full disk. It takes a limit below the file's size to mean that size."""

    def limit(connection, *_):
        connection.execute(f"PRAGMA max_page_count = {pages}")

    event.listen(database._engine, "checkout", limit)


def test_a_full_disk_shows_until_there_is_room_again(new_database):
    with watched(new_database("sqlite")) as (service, web):
        limit_pages(service.database, 1)
        with pytest.raises(Unavailable):
            service.add(result("a", 1.0, gemm(m), detail="x" * 3000) for m in range(1, 20))
        # Small writes still fit, and must not end the alert.
        for m in range(1, 10):
            service.submit(DEVICE, {gemm(m): 1})
            assert is_green(web) is False
        with Client(str(web.base_url)) as client, pytest.raises(Unavailable, match="disk is full"):
            client.check_writes()
        assert web.get("/readyz").status_code == 200
        assert service.address not in web.get("/readyz?writes=true").text
        limit_pages(service.database, 1 << 20)
        eventually(lambda: is_green(web))


def test_a_frozen_writer_shows_on_an_idle_service(new_database):
    with watched(new_database("sqlite")) as (service, web):
        with closing(sqlite3.connect(service.database.url.database)) as frozen:
            frozen.execute("BEGIN IMMEDIATE")
            eventually(lambda: is_green(web) is False, 15)
            assert "lock" in web.get("/v1/database").json()["detail"]
        eventually(lambda: is_green(web))


def test_a_frozen_server_shows_and_does_not_hang_the_scrape(monkeypatch):
    require_postgres()
    monkeypatch.setattr(metrics, "ANSWERING_S", 0.3)
    with Postgres(durable=False) as cluster, watched(cluster.new_database()) as (_, web):
        with cluster.frozen():
            eventually(lambda: web.get("/readyz?writes=true").status_code == 503, 15)
            assert is_green(web) is False
        eventually(lambda: is_green(web))


@pytest.mark.slow
def test_tune_ends_with_the_cause(new_database, monkeypatch):
    def submit(service, *arguments, real=Service.submit, **options):
        jobs = real(service, *arguments, **options)
        limit_pages(service.database, 1)
        return jobs

    monkeypatch.setattr(Service, "submit", submit)
    monkeypatch.setattr(progress, "LOCAL_OUTAGE_S", 0.5)
    here = ["--db", new_database("sqlite"), "--device", "cpu", "--library", "tilepick"]
    code, _, err = tilepick("tune", *[f"gemm:m={m},n=32,k=32,dtype=bf16" for m in range(1, 30)], *here, check=False)
    assert code == 1
    assert "disk is full" in err.splitlines()[-1]
