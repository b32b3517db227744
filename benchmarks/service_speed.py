"""The service's selection targets: GET beside an empty route, a POST of 10,000, and a million measurements.

python benchmarks/service_speed.py [--db URL] [--per-problem N]

Needs wrk, and Linux for the memory figure. The instances are our own for an H100, so the answers have their full size
with the launch block; the times stored for them are made up. --db must name an empty database.
"""

import argparse
import http.client
import json
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from statistics import median
from urllib.parse import urlencode

DEVICE = "sm90-132-h100"
HOT = 200  # distinct problems that wrk asks for, in turn
ROUNDS = 3

EMPTY_APP = """
import sys, uvicorn
from fastapi import FastAPI, Response
app = FastAPI()
@app.get("/healthz")
async def empty():
    return Response()
uvicorn.run(app, port=int(sys.argv[-1]), access_log=False, proxy_headers=False, log_level="warning")
"""


def fields(index):
    return {"m": 1 + index % 512, "n": 1024 + 64 * (index // 512), "k": 4096, "dtype": "bf16"}


def made_up(indices, per_problem):
    from tilepick.kernels.device import parse_device
    from tilepick.kernels.measurement import Measurement
    from tilepick.kernels.problem import make_problem

    draw = random.Random(0)
    for index in indices:
        problem = make_problem("gemm", fields(index))
        kernels = problem.kernels(parse_device(DEVICE).target)
        shuffled = (kernels[(index + step) % len(kernels)] for step in range(len(kernels)))
        for kernel in islice((kernel for kernel in shuffled if kernel.supports(problem)), per_problem):
            time_us = draw.uniform(10, 30)
            yield Measurement(DEVICE, problem, kernel.instance, "ok", "final", "made-up", time_us, toolchain="made-up")


def fill(url, indices, per_problem):
    return store(url, made_up(indices, per_problem))


def store(url, measurements):
    """As `tilepick import` leaves a database."""
    from tilepick.api.service import Service
    from tilepick.api.settings import Settings

    with closing(Service.open(url, settings=Settings(refit=False))) as service:
        return service.add_checked(measurements, "benchmark").added


def ask(port, path, body=None):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300)) as connection:
        connection.request("POST" if body else "GET", path, body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        content = response.read()
    assert response.status == 200, content
    return content


@contextmanager
def started(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    began = time.perf_counter()
    command = [sys.executable, *arguments, "--port", str(port)]
    # A refit is a child process, which would take a core from wrk.
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, env={**os.environ, "TILEPICK_REFIT": "0"}) as server:
        try:
            while True:
                assert server.poll() is None, "the server stopped"
                try:
                    ask(port, "/healthz")
                    break
                except ConnectionError:
                    time.sleep(0.02)
            server.port, server.ready_s, server.ready_cpu_s = port, time.perf_counter() - began, cpu_s(server)
            yield server
        finally:
            server.terminate()


def serve(url):
    return started("-m", "tilepick.cli.main", "serve", "--db", url)


def cpu_s(process):
    """From the clock that clock_getcpuclockid would name, since /proc counts in steps of 10 ms."""
    return time.clock_gettime(~process.pid << 3 | 2)


def wait_until_idle(process):
    before = -1
    while cpu_s(process) - before > 0.15:
        before = cpu_s(process)
        time.sleep(2)


def peak_mb(process):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024 / 1e6


def query(index):
    return "/v1/select/gemm?" + urlencode({"device": DEVICE, **fields(index)})


def load(server, paths, script):
    """Requests a second, and a second of the server's CPU time, which other work on the machine disturbs less."""
    listed = ", ".join(f'wrk.format("GET", "{path}")' for path in paths)
    script.write_text(
        f"function init() r = {{{listed}}}; i = 0 end\nfunction request() i = i % #r + 1; return r[i] end"
    )
    before = cpu_s(server)
    command = ["wrk", "-t1", "-c32", "-d3s", "-s", script, f"http://127.0.0.1:{server.port}"]
    report = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert "Non-2xx" not in report, report
    count = int(re.search(r"(\d+) requests in", report)[1])
    return float(re.search(r"Requests/sec:\s*([\d.]+)", report)[1]), count / (cpu_s(server) - before)


def timed_post(server, body):
    began, before = time.perf_counter(), cpu_s(server)
    content = ask(server.port, "/v1/select", body)
    return 1000 * (time.perf_counter() - began), 1000 * (cpu_s(server) - before), content


def show(what, value, target=""):
    print(f"{what:<60} {value:<44} {target and 'target ' + target}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--db", help="for the million; default: SQLite in a temporary folder")
    parser.add_argument("--per-problem", type=int, default=5, help="measurements a problem, at most 100")
    options = parser.parse_args()
    per_problem, problems = options.per_problem, 1_000_000 // options.per_problem
    with tempfile.TemporaryDirectory() as folder:
        small_url, large_url = f"sqlite:///{folder}/small.db", options.db or f"sqlite:///{folder}/large.db"
        fill(small_url, range(HOT), 1000 // HOT)
        print(f"{fill(large_url, range(problems), per_problem):,} measurements of {problems:,} problems", flush=True)
        with serve(large_url) as large, serve(small_url) as small, started("-c", EMPTY_APP) as empty:
            show("ready", f"{large.ready_s:.2f} s ({large.ready_cpu_s:.2f} s of CPU)", "5 s")
            show("peak memory when ready", f"{peak_mb(large):.0f} MB", "300 MB")

            wait_until_idle(large)
            hot = [query(index) for index in range(HOT)]
            for server in (small, large):
                assert all(json.loads(ask(server.port, path))["source"] == "measured" for path in hot)
            runs = {
                "an empty route": (empty, ["/healthz"]),
                "1,000 measurements": (small, hot),
                "a million": (large, hot),
            }
            rounds = [[load(*run, Path(folder, "wrk.lua")) for run in runs.values()] for _ in range(ROUNDS)]
            rates = [[median(each) for each in zip(*column, strict=True)] for column in zip(*rounds, strict=True)]
            for index, name in enumerate(runs):
                (wall, cpu), (base_wall, base_cpu) = rates[index], rates[0]
                ratios = f", {wall / base_wall:.2f}x ({cpu / base_cpu:.2f}x by CPU time)" if index else ""
                show(f"GET, {name}", f"{wall:,.0f}/s{ratios}", "0.7x" if index else "")

            chosen = [{"op": "gemm", **fields(index)} for index in random.Random(0).sample(range(problems), 10_000)]
            body = json.dumps({"device": DEVICE, "problems": chosen})
            wall, cpu, content = timed_post(large, body)
            assert content.count(b'"source":"measured"') == 10_000
            show("POST, 10,000 of the million's problems, never asked before", f"{wall:.0f} ms ({cpu:.0f} of CPU)")
            wall, cpu = map(median, zip(*(timed_post(large, body)[:2] for _ in range(7)), strict=True))
            show(f"POST, the same again ({len(content) / 1e6:.0f} MB)", f"{wall:.0f} ms ({cpu:.0f} of CPU)")

            delays = []
            for index in range(problems, problems + 5):
                assert json.loads(ask(large.port, query(index)))["source"] != "measured"
                began = time.perf_counter()
                fill(large_url, [index], 1)
                while json.loads(ask(large.port, query(index)))["source"] != "measured":
                    time.sleep(0.01)
                delays.append(time.perf_counter() - began)
            show("another process's new result is served, worst of 5", f"{max(delays):.2f} s", "2 s")
            wall, cpu, _ = timed_post(large, body)
            show("POST, the same after those results", f"{wall:.0f} ms ({cpu:.0f} of CPU)")
            show("peak memory after all this", f"{peak_mb(large):.0f} MB", "300 MB")
            brief = json.dumps({"device": DEVICE, "problems": chosen, "launch": False, "top": 1})
            wall, cpu, _ = timed_post(large, brief)
            show("POST, never asked before, with launch=false and top=1", f"{wall:.0f} ms ({cpu:.0f} of CPU)")


if __name__ == "__main__":
    main()
