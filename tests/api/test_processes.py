"""The service as it is really run: its own processes, replicas, and a database that goes away."""

import json
import signal
import subprocess
import sys
from contextlib import closing, contextmanager

import httpx
import pytest

from rigs.cli import tilepick
from rigs.postgres import Postgres, free_port, require_postgres
from rigs.service import DEVICE, SETTINGS, eventually, gemm, instance, result, serving, tune, worker
from tilepick.api.service import Service
from tilepick.client.http import Client
from tilepick.dispatcher.records import Filters
from tilepick.dispatcher.refusals import Unavailable
from tilepick.tuning_db import leader


@contextmanager
def served(url, log, *options):
    port = free_port()
    address = f"http://127.0.0.1:{port}"

    def healthy():
        assert process.poll() is None, log.read_text()
        try:
            return httpx.get(f"{address}/healthz", verify=False).is_success
        except httpx.TransportError:
            return False

    command = [sys.executable, "-m", "tilepick.cli.main", "serve", "--db", url, "--port", str(port), *options]
    with log.open("w") as errors, subprocess.Popen(command, stderr=errors) as process:
        try:
            eventually(healthy, 120)
            yield address
        finally:
            process.send_signal(signal.SIGTERM)


def test_selection_goes_on_while_the_database_is_down():
    require_postgres()
    with Postgres(durable=False) as cluster:
        service = Service.open(cluster.new_database(), settings=SETTINGS)
        secret = service.create_token("tests", "admin").secret
        tune(service, gemm(), {"a": 1.0})
        with serving(service, open_reads=False) as address, Client(address, secret) as client:
            cluster.stop()
            eventually(lambda: httpx.get(f"{address}/readyz?writes=true", verify=False).status_code == 503)
            assert httpx.get(f"{address}/readyz", verify=False).json()["database"] is False
            with pytest.raises(Unavailable):
                client.claim(worker())
            assert [each["source"] for each in client.select(DEVICE, [gemm(), gemm(2)])] == ["measured", "none"]
            assert client.snapshot(DEVICE).content
            cluster.start()
            eventually(lambda: service.replica.connected_at)
            assert eventually(lambda: client.list_jobs(state="queued"))[0].problem == gemm(2)


def test_a_silent_workers_job_passes_to_another(url):
    with closing(Service.open(url, background=True, settings=SETTINGS.model_copy(update={"lease_s": 0.1}))) as service:
        service.submit(DEVICE, {gemm(): 1})
        first = service.claim(worker())
        second = eventually(lambda: service.claim(worker("w2")))
        assert (second.job.id, second.job.reason) == (first.job.id, "the lease ran out on w1")


def test_a_leader_lease_has_one_holder_until_it_runs_out(service):
    with service.database.write() as connection:
        assert leader.take(connection, "refit", "a", 1000)
        assert not leader.take(connection, "refit", "b", 1000)
        assert leader.take(connection, "refit", "a", -1)
        assert leader.take(connection, "refit", "b", 1000)


@pytest.mark.slow
@pytest.mark.sampled(1)
def test_replicas_agree_on_predictions_and_share_their_counters(url, tmp_path):
    logs = tmp_path / "first.log", tmp_path / "second.log"
    with served(url, logs[0]) as first, served(url, logs[1], "--workers", "2") as second:
        secret = tilepick("tokens", "create", "tests", "--scope", "admin", "--db", url).out.strip()
        with Client(first, secret) as one, Client(second, secret) as two:
            one.add([result(name, m * us, gemm(m)) for m in (16, 32, 64) for name, us in (("a", 1.0), ("bb", 2.0))])
            for client in (one, two):
                eventually(lambda client=client: client.select(DEVICE, [gemm(48)])[0]["source"] == "predicted", 120)
            assert one.select(DEVICE, [gemm(48)]) == two.select(DEVICE, [gemm(48)])
            assert one.snapshot(DEVICE) == two.snapshot(DEVICE)
        for _ in range(20):
            httpx.get(f"{second}/v1/select/gemm", params={"device": DEVICE, **gemm().fields}, verify=False)
        assert 'tilepick_answers_total{op="gemm",source="measured"} 20.0' in httpx.get(f"{second}/metrics").text
    for log in logs:
        assert secret not in log.read_text()
        assert {json.loads(line)["level"] for line in log.read_text().splitlines()} <= {"info", "warning"}


@pytest.mark.slow
@pytest.mark.sampled(1)
def test_schemathesis_finds_no_server_error(url, tmp_path):
    with closing(Service.open(url, settings=SETTINGS)) as service:
        tune(service, gemm(), {"a": 1.0})
        secret = service.create_token("the fuzzer's own", "admin").secret
    with served(url, tmp_path / "log") as address:
        command = [sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()", "run"]
        command += [f"{address}/openapi.json", "--header", f"Authorization: Bearer {secret}", "--seed", "1"]
        command += ["--checks", "not_a_server_error,response_schema_conformance,content_type_conformance"]
        command += ["--phases", "examples,fuzzing", "--max-examples", "25", "--suppress-health-check", "all"]
        # It would find its own token in the list, and revoke it.
        command += ["--exclude-name", "GET /v1/tokens", "--request-timeout", "120"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr + (tmp_path / "log").read_text()[-3000:]


def test_the_operators_commands(new_database, tmp_path):
    url = new_database("sqlite")
    with closing(Service.open(url, settings=SETTINGS)) as service:

        def run(*words, **options):
            return tilepick(*words, "--db", url, **options)

        tune(service, gemm(), {"a": 10.0})
        run("snapshots", "create", "monday")
        tune(service, gemm(), {"[bold]b": 20.0}, by=worker(toolchain="new"))
        compared = run("snapshots", "compare", "monday").out
        assert "[bold]b" in compared
        assert "1 slower" in compared
        assert run("regressions", "old", "new", "--check", check=False).code == 1
        assert json.loads(run("regressions", "new", "old", "--check", "--json").out)["speedup"] == 2
        run("snapshots", "promote", "monday")
        assert json.loads(run("snapshots", "list", "--json").out)[0]["promoted"]
        run("snapshots", "save", str(tmp_path / "saved"), "--device", DEVICE)
        assert (tmp_path / "saved").read_bytes() == service.snapshot(DEVICE, "monday").content
        assert run("snapshots", "rollback").out == "Serving live.\n"
        assert "name" in run("snapshots", "create", "no spaces", check=False).err
        run("revoke", "--instance", instance("a").id, "--reason", "hangs")
        assert "hangs" in run("revoke").out
        assert service.select(DEVICE, [gemm()], Filters(snapshot="monday"))[0]["source"] == "none"
        run("revoke", "--instance", instance("a").id, "--undo")
        secret = run("tokens", "create", "ci").out.strip()
        run("tokens", "revoke", "ci")
        assert secret not in run("tokens", "list").out
        assert json.loads(run("status", "--json").out)["devices"][0]["toolchain"] == "new"
        assert "w1" in run("status").out
