"""The daemon's own worker, spool, client and search, over made-up timings in place of a GPU.

As a program it forks one such worker for each name on its standard input, and prints the process id. Forking spares
fifty workers the imports.
"""

import gc
import itertools
import json
import logging
import os
import sys
import time
import traceback
import zlib
from dataclasses import replace
from pathlib import Path

from tilepick.client.http import Client
from tilepick.dispatcher.records import Worker
from tilepick.dispatcher.refusals import Unavailable
from tilepick.kernels.device import parse_device
from tilepick.kernels.instance import foreign_instance
from tilepick.kernels.problem import make_problem
from tilepick.profiler.daemon.spool import Spool
from tilepick.profiler.daemon.worker import DeviceWorker, Pace
from tilepick.profiler.replay import ReplayRunner
from tilepick.profiler.search import search

DEVICE = parse_device("gfx942-304-mi300x")
TOOLCHAIN = "replay-1"
LIBRARY = "replayed"
INSTANCES = [
    foreign_instance(LIBRARY, "gemm", f"tile_{m}x{n}", {"block_m": m, "block_n": n, "block_k": 64}, multiples={})
    for m, n in itertools.product((32, 64, 128, 256), (64, 128))
]


def problems(count):
    return [
        make_problem("gemm", {"m": 1 + i % 1000, "n": 256 * (1 + i // 1000), "k": 512, "dtype": "bf16"})
        for i in range(count)
    ]


def identity(name):
    return Worker(name=name, node=name, device=DEVICE.name, toolchain=TOOLCHAIN)


class ReplayStation:
    """Each result's `detail` is unique, so that it can be followed into the database."""

    def __init__(self, pause_s=0.0):
        self._pause_s = pause_s
        self._prefix = os.urandom(6).hex()
        self._serials = itertools.count()

    def check(self):
        pass

    def close(self):
        pass

    def tune(self, problem, snapshot, exhaustive, stop):
        times_us = {each.id: 10 + zlib.crc32(f"{problem}{each.id}".encode()) % 1000 / 100 for each in INSTANCES}
        runner = ReplayRunner(times_us, noise=0.01)
        search(problem, DEVICE, INSTANCES, runner, snapshot, exhaustive)
        results = [
            replace(result, detail=f"{self._prefix}-{next(self._serials)}")
            for result in runner.measurements(DEVICE.name, problem, TOOLCHAIN)
        ]
        for _, stage in itertools.groupby(results, key=lambda result: result.stage):
            yield list(stage)
            time.sleep(self._pause_s)


class Balanced:
    """Stands for a load balancer, which turns to the next replica when one fails. It notes what was acknowledged."""

    def __init__(self, clients, ledger):
        self._clients = itertools.cycle(clients)
        self._client = next(self._clients)
        self._ledger = ledger

    def __getattr__(self, name):
        def call(*arguments, **options):
            try:
                return getattr(self._client, name)(*arguments, **options)
            except Unavailable:
                self._client = next(self._clients)
                raise

        return call

    def report(self, lease, sequence, measurements):
        stored = self.__getattr__("report")(lease, sequence, measurements)
        entry = {"results": [each.detail for each in measurements], "repeat": stored.duplicates > 0}
        os.write(self._ledger, json.dumps(entry).encode() + b"\n")
        return stored


def _work(name, folder, urls, timeout_s):
    turn = zlib.crc32(name.encode()) % len(urls)
    clients = [Client(url, os.environ["TILEPICK_TOKEN"], timeout_s) for url in urls[turn:] + urls[:turn]]
    ledger = os.open(folder / f"{name}.{os.getpid()}.ledger", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    spool = Spool(folder / f"{name}.spool")
    DeviceWorker(Balanced(clients, ledger), ReplayStation(0.15), identity(name), spool, Pace(retry_s=2)).run()


def main(folder, timeout_s, *urls):
    logging.basicConfig(format="%(asctime)s %(message)s")
    # Once here, so that each worker does not pay for the first use.
    list(ReplayStation().tune(problems(1)[0], None, False, None))
    identity("first")
    gc.freeze()
    # The children are never waited for, so that their ids are not given to other processes while this one lives.
    for name in sys.stdin:
        if child := os.fork():
            print(child, flush=True)
            continue
        try:
            _work(name.strip(), Path(folder), list(urls), float(timeout_s))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
