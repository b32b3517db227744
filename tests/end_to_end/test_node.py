"""`tilepick tune` and `tilepick daemon` with real kernels on the cpu device."""

import json
import signal
from contextlib import closing

import pytest

from rigs.cli import tilepick
from rigs.postgres import free_port
from rigs.processes import Background, Server, wait_until
from tilepick.api.service import Service
from tilepick.api.settings import Settings
from tilepick.dispatcher.records import MeasurementQuery, Worker
from tilepick.kernels.cache import CodeCache
from tilepick.kernels.device import parse_device
from tilepick.kernels.instance import Instance
from tilepick.kernels.measurement import Measurement
from tilepick.kernels.problem import parse_key

HERE = ["--device", "cpu", "--library", "tilepick"]


@pytest.fixture
def service(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEPICK_DB", db := f"sqlite:///{tmp_path}/t.db")
    monkeypatch.setenv("TILEPICK_SPOOL", str(tmp_path / "spool"))
    monkeypatch.setenv("TILEPICK_REFIT", "0")
    with closing(Service.open(db, settings=Settings(refit=False))) as opened:
        yield opened


@pytest.mark.slow
def test_tune_here_names_what_it_could_not_tune_and_leaves_other_jobs(service):
    assert "1 problems are queued" in tilepick("tune", "--gemm", "1x8x8", "--no-wait", *HERE).out
    code, out, err = tilepick("tune", "--gemm", "2x8x8", "gemm:m=3,n=8,k=8,dtype=fp64", *HERE, check=False)
    assert code == 1
    assert out.splitlines()[1].startswith("gemm:m=2,n=8,k=8,dtype=bf16  gemm_bf16_")
    assert "gemm:m=3,n=8,k=8,dtype=fp64: no instance can run" in err
    assert {job.problem.m: job.state for job in service.list_jobs()} == {1: "queued", 2: "done", 3: "parked"}


def test_a_daemon_runs_only_its_own_instances_whatever_the_service_calls_best(service):
    device, problem = parse_device("cpu"), parse_key("gemm:m=2,n=8,k=8,dtype=bf16")
    toolchain = CodeCache().toolchain(device.target)
    real = problem.kernels(device.target)[0].instance
    forged = [
        Instance("../forged", real.name, "tilepick", "gemm", {**real.traits, "atom": "simd>;\n#error"}),
        Instance("forged", "os.system", "triton", "gemm", real.traits),
    ]
    service.announce(Worker(name="other", node="other", device=device.name, toolchain=toolchain, state="stopped"))
    service.add(
        Measurement(device.name, problem, each, "ok", "final", "p", 0.1, toolchain=toolchain) for each in forged
    )
    service.submit(device.name, {problem: 1})
    tilepick("tune", problem.key, "--node", "honest", *HERE)
    ran = list(service.measurements(MeasurementQuery(node="honest")))
    assert {result.outcome for result in ran} == {"ok"}
    assert {result.instance.id for result in ran} <= {kernel.id for kernel in problem.kernels(device.target)}


@pytest.mark.slow
def test_a_daemon_waits_for_its_service_stops_on_sigterm_and_a_second_finishes(service, tmp_path):
    tilepick("tune", *(f"--gemm={m}x512x512" for m in range(200, 204)), "--no-wait", *HERE)
    port, token = free_port(), service.create_token("node", "worker").secret
    remote = {"TILEPICK_URL": f"http://127.0.0.1:{port}", "TILEPICK_TOKEN": token}
    with Background(tmp_path / "daemon.log", "daemon", *HERE, **remote) as daemon:
        wait_until(lambda: "cannot reach the service" in daemon.log.read_text())
        with Server(tmp_path / "service.log", service.address, port):
            wait_until(lambda: next(service.measurements(MeasurementQuery()), None))
            assert daemon.stop(signal.SIGTERM) == 0
            assert {(job.state, job.attempts) for job in service.list_jobs()} - {("done", 0)} == {("queued", 0)}
            with Background(daemon.log, "daemon", "--exit-when-empty", *HERE, **remote) as second:
                assert second.process.wait(300) == 0
    assert {job.state for job in service.list_jobs()} == {"done"}
    assert {result.outcome for result in service.measurements(MeasurementQuery())} == {"ok"}
    assert all(json.loads(line)["message"] for line in daemon.log.read_text().splitlines())
    assert token not in daemon.log.read_text()
