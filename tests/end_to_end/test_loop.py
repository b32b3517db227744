"""A user's commands against one `tilepick up`, with real kernels on the cpu device."""

import json
import re
import shlex
import signal
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from rigs.cli import tilepick
from rigs.processes import Background, wait_until
from tilepick.client import Dispatcher


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    folder = tmp_path_factory.mktemp("up")
    db = f"sqlite:///{folder}/t.db"
    places = {"XDG_STATE_HOME": folder, "TILEPICK_DB": db, "TILEPICK_SPOOL": folder / "spool"}
    with Background(folder / "log", "up", "--port", 0, "--device", "cpu", "--library", "tilepick", **places) as process:
        wait_until(lambda: "Ctrl-C" in process.log.read_text() or process.process.poll() is not None, limit_s=400)
        printed = process.log.read_text()
        assert "Ctrl-C" in printed, printed
        url, token_file = re.search(r"TILEPICK_URL=(\S+) TILEPICK_TOKEN=\$\(cat (.*)\)", printed).groups()
        token_file = Path(shlex.split(token_file)[0])
        token = token_file.read_text()
        with httpx.Client(base_url=url, timeout=60, verify=False) as http:
            remote = ["--url", url, "--token", token, "--device", "cpu"]
            yield SimpleNamespace(**locals())
        assert process.stop(signal.SIGINT) == 0
        assert "Traceback" not in process.log.read_text()
        assert token not in process.log.read_text()


def get(up, **fields):
    return up.http.get("/v1/select/gemm", params={"device": "cpu", **fields}).raise_for_status().json()


def test_the_printed_query_is_measured(up):
    answer = up.http.get(re.search(r"curl '(.*)'", up.printed)[1]).json()
    assert (answer["source"], answer["verified"], answer["instance"]["library"]) == ("measured", True, "tilepick")
    assert answer["instance"]["name"] in up.printed
    assert up.token_file.stat().st_mode & 0o077 == 0


def test_a_miss_is_answered_at_once_then_tuned_and_every_spelling_meets_it(up, tmp_path):
    shape = {"m": 7, "n": 48, "k": 40, "dtype": "bf16"}
    first = get(up, **shape)
    assert first["source"] in ("predicted", "default")
    assert first["launch"]

    def job():
        return next((job for job in up.http.get("/v1/jobs").json() if job["problem"] == {"op": "gemm", **shape}), {})

    wait_until(lambda: job().get("state") == "done")
    tilepick("select", "--gemm", "7x48x40", *up.remote)
    jobs = len(up.http.get("/v1/jobs").json())
    answer = wait_until(lambda: (found := get(up, **shape))["evidence"].get("stage") == "final" and found)
    assert answer["source"] == "measured"

    spelled_out = {**shape, "layout": "rcr", "batch": 1, "lda": 40, "ldc": 48, "out_dtype": "bf16", "align": 256}
    body = {"device": answer["device"].upper(), "problems": [{"op": "gemm", **dict(reversed(spelled_out.items()))}]}
    table = tmp_path / "shapes.csv"
    table.write_text("K,N,M\n40,48,7\n")
    commands = [["--gemm", "7x48x40"], ["gemm:k=40,n=48,m=7,ldb=40"], [table, "--dtype", "bf16"]]
    spellings = [
        get(up, **spelled_out),
        *up.http.post("/v1/select", json=body).json()["selections"],
        *(json.loads(tilepick("select", *command, "--json", *up.remote).out) for command in commands),
        json.loads(tilepick("select", *commands[0], "--json", "--db", up.db, "--device", "cpu").out),
    ]
    assert spellings == [answer] * 6
    with Dispatcher.connect(up.url, device="cpu") as dispatcher:
        selection = dispatcher.gemm(7, 48, 40, dtype="bf16")
    assert (selection.instance.id, selection.source) == (answer["instance"]["id"], "measured")

    table.write_text("m,n,k,dtype,instance,time_us,library\n7,48,40,bf16,[red]theirs,3.5,triton\n")
    tilepick("import", table, *up.remote)
    explained = tilepick("select", *commands[0], "--explain", *up.remote).out
    assert "triton/[red]theirs" in explained
    assert re.search(rf"{answer['instance']['name']} .* 1\.00 .*-.* final", explained)
    assert len(up.http.get("/v1/jobs").json()) == jobs


def test_tune_through_the_service_ends_with_the_winners(up):
    shapes = ["--gemm", "3x32x32", "--gemm", "5x32x32"]
    _, out, err = tilepick("tune", *shapes, *up.remote)
    assert "[2/2]" in err
    for m, row in zip((3, 5), out.splitlines()[1:], strict=True):
        assert row.split()[:2] == [
            f"gemm:m={m},n=32,k=32,dtype=bf16",
            get(up, m=m, n=32, k=32, dtype="bf16")["instance"]["name"],
        ]
    assert "2 of 2 problems are tuned already" in tilepick("tune", *shapes, *up.remote).err


def test_tune_needs_a_token(up):
    code, _, err = tilepick("tune", "--gemm", "3x3x3", "--url", up.url, "--device", "cpu", check=False)
    assert code == 1
    assert "TILEPICK_TOKEN" in err


def test_tune_says_so_when_no_daemon_has_the_device(up, monkeypatch):
    monkeypatch.setattr("tilepick.cli.tune.DAEMON_WAIT_S", 0)
    monkeypatch.setattr("tilepick.cli.tune.QUEUE_POLL_S", 0)
    code, _, err = tilepick("tune", "--gemm", "3x3x3", *up.remote, "--device", "gfx942-304-mi300x", check=False)
    assert code == 1
    assert "no daemon is running for gfx942-304-mi300x; there are daemons for" in err


def test_a_local_tune_leaves_the_device_to_the_daemon_that_has_it(up):
    here = ["--db", up.db, "--device", "cpu", "--spool", up.folder / "spool"]
    _, out, err = tilepick("tune", "--gemm", "9x32x32", "--json", *here)
    assert "another tilepick process is tuning on this device" in err
    assert json.loads(out)["source"] == "measured"


def test_a_port_in_use_is_named(up):
    code, _, err = tilepick("up", "--port", up.url.rpartition(":")[2], "--db", up.db, "--device", "cpu", check=False)
    assert code == 1
    assert "choose another with --port" in err
