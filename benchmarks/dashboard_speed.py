"""How long each page of the dashboard takes with a million measurements and a full queue.

python benchmarks/dashboard_speed.py [--per-problem N]

The instances are our own for an H100, and the times stored for them are made up. Needs Linux for the CPU time.
"""

import argparse
import tempfile
import time
from contextlib import closing
from statistics import median

from service_speed import DEVICE, ask, cpu_s, fields, fill, serve, wait_until_idle

from tilepick.api.service import Service
from tilepick.api.settings import Settings
from tilepick.kernels.problem import make_problem

MEASUREMENTS = 1_000_000
MISSES = 10_000
VISITS = 5
TARGET_MS = 500


def prepare(url, per_problem):
    problems = MEASUREMENTS // per_problem
    print(f"{fill(url, range(problems), per_problem):,} measurements of {problems:,} problems", flush=True)
    with closing(Service.open(url, settings=Settings(refit=False))) as service:
        service.create_snapshot("before")
        missed = range(problems, problems + MISSES)
        service.report_misses(DEVICE, {make_problem("gemm", fields(index)): 1 + index % 100 for index in missed})


def visit(server, path):
    began, began_cpu_s = time.perf_counter(), cpu_s(server)
    content = ask(server.port, path)
    return 1000 * (time.perf_counter() - began), 1000 * (cpu_s(server) - began_cpu_s), content


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--per-problem", type=int, default=100)
    with tempfile.TemporaryDirectory() as folder:
        prepare(url := f"sqlite:///{folder}/tuning.db", parser.parse_args().per_problem)
        problem = f"device={DEVICE}&key={make_problem('gemm', fields(15)).key}"
        pages = {
            "devices": "/",
            "queue": "/queue",
            "a device": f"/device?device={DEVICE}",
            "a search": f"/device?device={DEVICE}&search=m=16",
            "a workload": f"/workload?device={DEVICE}",
            "a problem": f"/problem?{problem}",
            "across M": f"/across?{problem}",
        }
        with serve(url) as server:
            wait_until_idle(server)
            print(f"ms (the service's CPU ms); target: {TARGET_MS}")
            for name, path in pages.items():
                first_ms, first_cpu_ms, _ = visit(server, path)
                wall, cpu, _ = zip(*(visit(server, path) for _ in range(VISITS)), strict=True)
                print(f"{name:10} first {first_ms:5.0f} ({first_cpu_ms:4.0f})", end="")
                print(f"   then {median(wall):5.0f} ({median(cpu):4.0f})", flush=True)
            began, began_cpu_s = time.perf_counter(), cpu_s(server)
            while b'id="changes"' not in ask(server.port, path := "/compare?before=before&after=live"):
                pass
            print(f"a comparison, behind a page that reloads: {time.perf_counter() - began:.1f} s", end="")
            print(f" ({cpu_s(server) - began_cpu_s:.1f} CPU s); then {visit(server, path)[0]:.0f} ms")


if __name__ == "__main__":
    main()
