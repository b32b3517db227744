"""How each command's time and memory grow from a usual input to one ten times its size.

    python benchmarks/scaling.py GROUP... [--shapes N]

files     import and export in each format, on a local database
answers   select, coverage, evaluate and snapshots, on a local database
service   a choice of those through a service on loopback, whose own time is in the wall clock only
kernels   tune, bench, codegen, build and doctor on the cpu device
start     the median of 9 starts of the commands that should be instant
"""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path
from statistics import median
from typing import NamedTuple

from scaling_inputs import RESULTS, write_inputs

TILEPICK = [sys.executable, "-m", "tilepick.cli.main"]
GPU = "--device=gfx942-304"
IMPORTS = [f"import {kind.__name__} {GPU}" for kind in RESULTS]
EXPORTS = [
    f"export --format={name} --unmerged --out=out {GPU}" for name in ("timings", "aiter", "tunableop", "hipblaslt")
]
LISTS = [f"export --format={name}-untuned table --out=out {GPU}" for name in ("aiter", "tunableop")]
QUESTIONS = [
    f"select --gemm=8x8x8 {GPU}",
    f"select --gemm=9x24x40 {GPU}",  # which fits the predictor, where no service has
    f"select table {GPU}",
    f"select operations {GPU}",
    f"select table --explain {GPU}",
    f"coverage log --top=0 {GPU}",
    f"coverage {GPU}",
    "snapshots create named",
    "snapshots compare named",
    "status",
]


class Group(NamedTuple):
    commands: list[str]  # {count} is the number of shapes
    shapes: int  # at the usual size
    largest: int = 16384  # of a size
    served: bool = False


GROUPS = {
    "files": Group([*IMPORTS, *EXPORTS, "export --out=whole", "import whole --db=sqlite:///copy.db", *LISTS], 500),
    "answers": Group([IMPORTS[0], *QUESTIONS, "evaluate --folds=2", "instances table --target=gfx942 --json"], 200),
    "service": Group(
        [*IMPORTS[:2], *EXPORTS[:2], "export --out=whole", *QUESTIONS, f"tune operations --no-wait {GPU}"],
        300,
        served=True,
    ),
    "kernels": Group(
        [
            "tune table --device=cpu",
            "tune operations --device=cpu",
            "codegen --out=generated --device=cpu",
            "bench table --device=cpu",
            "build table --target=gfx942 --limit={count} --out=bundle",
            "doctor table --device=cpu",
        ],
        10,
        largest=128,
    ),
}


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mb: float

    def __str__(self):
        return f"{self.wall_s:6.2f} {self.cpu_s:6.2f} {self.peak_mb:4.0f}"


def run(command, folder, environment):
    with tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        child = subprocess.Popen(
            [*TILEPICK, *command.split()], cwd=folder, env=environment, stdout=subprocess.DEVNULL, stderr=errors
        )
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            errors.seek(0)
            raise SystemExit(f"{command} failed: {errors.read()[-2000:]}")
    return Cost(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


@contextmanager
def serving(environment):
    """The environment of a client. Nothing of tilepick is imported here: a child's peak memory starts from ours."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    create = [*TILEPICK, "tokens", "create", "scaling", "--scope=admin"]
    token = subprocess.run(create, env=environment, check=True, capture_output=True, text=True).stdout.strip()
    with subprocess.Popen(
        [*TILEPICK, "serve", f"--port={address[1]}"], env=environment, stderr=subprocess.DEVNULL
    ) as server:
        try:
            while not listens(address):
                if server.poll() is not None:
                    raise SystemExit("the service did not start")
                time.sleep(0.1)
            yield environment | {"TILEPICK_URL": f"http://127.0.0.1:{address[1]}", "TILEPICK_TOKEN": token}
        finally:
            server.terminate()


def listens(address):
    with socket.socket() as probe:
        return probe.connect_ex(address) == 0


@contextmanager
def workplace(count, largest, served):
    """A function that runs a command beside fresh inputs and an empty database."""
    with tempfile.TemporaryDirectory() as scratch:
        write_inputs(Path(scratch), count, largest)
        local = {name: value for name, value in os.environ.items() if not name.startswith("TILEPICK_")}
        local |= {"TILEPICK_DB": f"sqlite:///{scratch}/tuning.db", "TILEPICK_CACHE": f"{scratch}/code"}
        with serving(local) if served else nullcontext(local) as environment:
            yield lambda command: run(command.format(count=count), scratch, environment)


def scale(name, group, shapes):
    costs = []
    for count in (shapes, 10 * shapes):
        with workplace(count, group.largest, group.served) as tilepick:
            costs.append([tilepick(command) for command in group.commands])
    print(f"{name:58} {shapes:>11,} shapes {10 * shapes:>12,} shapes   growth")
    print(f"{'':58} {'s  CPU-s   MB':>18} {'s  CPU-s   MB':>19}   time  memory")
    for command, small, large in zip(group.commands, *costs, strict=True):
        growth = f"{large.wall_s / small.wall_s:4.1f}x  {large.peak_mb / small.peak_mb:4.1f}x"
        print(f"{command.replace(GPU, ''):58} {small}  {large}  {growth}", flush=True)


def start():
    with workplace(10, 128, served=True) as tilepick:
        tilepick(IMPORTS[0])
        for command in ("--help", QUESTIONS[0], f"{QUESTIONS[0]} --explain", "status", "status --db=sqlite:///own.db"):
            costs = [tilepick(command) for _ in range(9)]
            wall_s, cpu_s, _ = map(median, zip(*costs, strict=True))
            print(f"{command.replace(GPU, ''):58} {wall_s:5.2f} s {cpu_s:5.2f} CPU-s")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="+", choices=[*GROUPS, "start"], metavar="GROUP")
    parser.add_argument("--shapes", type=int, help="at the usual size; default: the group's own")
    arguments = parser.parse_args()
    for name in arguments.groups:
        if name == "start":
            start()
        else:
            scale(name, GROUPS[name], arguments.shapes or GROUPS[name].shapes)


if __name__ == "__main__":
    main()
