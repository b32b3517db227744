"""The daemon's own worker and search, over made-up timings in place of a GPU."""

import itertools
import os
import time
import zlib
from dataclasses import replace

from tilepick.dispatcher import standing
from tilepick.dispatcher.records import Worker
from tilepick.dispatcher.snapshot import Snapshot
from tilepick.kernels.device import parse_device
from tilepick.kernels.instance import foreign_instance
from tilepick.kernels.measurement import Measurement
from tilepick.kernels.problem import make_problem
from tilepick.profiler import rechecks
from tilepick.profiler.replay import PROTOCOL, ReplayRunner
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


def true_times_us(problem):
    return {each.id: 10 + zlib.crc32(f"{problem}{each.id}".encode()) % 1000 / 100 for each in INSTANCES}


class ReplayStation:
    """Each result's `detail` is unique, so that it can be followed into the database."""

    def __init__(self, pause_s=0.0, node="node", toolchain=TOOLCHAIN):
        self.node, self.toolchain = node, toolchain
        self._pause_s = pause_s
        self._prefix = os.urandom(6).hex()
        self._serials = itertools.count()

    def check(self):
        pass

    def close(self):
        pass

    def times_us(self, problem):
        return true_times_us(problem)

    def tune(self, problem, snapshot, exhaustive, stop):
        snapshot = snapshot or Snapshot()
        barred = set(standing.barred(snapshot, self.toolchain))
        for claim, witness in standing.claims_near(snapshot, DEVICE.name, problem):
            right = self.result(witness, claim.run.instance, "ok", "probe")
            if rechecks.is_owed(snapshot, claim, right):
                barred.discard(right.instance.id)
                yield [right]
        runner = ReplayRunner(self.times_us(problem), noise=0.01)
        search(problem, DEVICE, INSTANCES, runner, snapshot, exhaustive, barred=barred)
        results = [
            replace(each, detail=self._tag()) for each in runner.measurements(DEVICE.name, problem, self.toolchain)
        ]
        for _, stage in itertools.groupby(results, key=lambda result: result.stage):
            yield list(stage)
            time.sleep(self._pause_s)

    def result(self, problem, instance, outcome, stage):
        fields = {
            "toolchain": self.toolchain,
            "node": self.node,
            "detail": self._tag(),
            "reproduced": outcome == "wrong",
        }
        return Measurement(DEVICE.name, problem, instance, outcome, stage, PROTOCOL, **fields)

    def _tag(self):
        return f"{self._prefix}-{next(self._serials)}"
