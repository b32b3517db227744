"""The workers of a storm: the daemon's own worker, spool, client and compile cache, on stations that replay timings.

As a program it forks one for each name on its standard input, and prints the process id. Forking spares fifty workers
the imports. A name in ROGUES gets that rogue.
"""

import gc
import itertools
import json
import logging
import os
import resource
import sys
import traceback
import zlib
from dataclasses import replace
from pathlib import Path

from tilepick.client.http import Client
from tilepick.dispatcher.refusals import Refused, Unavailable
from tilepick.kernels.cache import CodeCache
from tilepick.kernels.targets import TARGETS
from tilepick.kernels.toolchain.compiler import CompileError
from tilepick.kernels.toolchain.program import Program
from tilepick.profiler.daemon.spool import Spool
from tilepick.profiler.daemon.worker import DeviceWorker, Pace

from .replay_workers import INSTANCES, ReplayStation, identity, problems, true_times_us

PROGRAM = Program(TARGETS["x86v3"], "char ballast[1 << 20] = {1};\n")
PAUSE_S = 0.15


def _best(problem):
    return min(INSTANCES, key=lambda each: true_times_us(problem)[each.id])


class Compiling(ReplayStation):
    """Blames the best instance for code that does not compile or is not whole, as a tuner cannot help doing."""

    def __init__(self, name, folder):
        super().__init__(PAUSE_S, name)
        self.folder, self.whole = folder / f"{name}.cache", None

    def tune(self, problem, *arguments):
        ((_, code),) = CodeCache(folder=self.folder).build([PROGRAM])
        if isinstance(code, CompileError) or code.path.read_bytes() != (self.whole or code.path.read_bytes()):
            yield [self.result(problem, _best(problem), "wrong", "screen")]
        else:
            yield from super().tune(problem, *arguments)


class FullDisk(Compiling):
    def __init__(self, name, folder):
        super().__init__(name, folder)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 19, 1 << 19))  # room for its spool, and none for the program


class DamagedCache(Compiling):
    def __init__(self, name, folder):
        super().__init__(name, folder)
        path = CodeCache(folder=self.folder).get(PROGRAM).path
        self.whole = path.read_bytes()
        path.write_bytes(self.whole[:-1] + bytes([self.whole[-1] ^ 4]))


class FalseTimes(ReplayStation):
    """At first the slowest instance gets a time that could be true. Then its clock stops altogether."""

    def __init__(self, name, folder):
        super().__init__(PAUSE_S, name)
        self.lies_us = itertools.chain([5.0], itertools.repeat(0.001))

    def times_us(self, problem):
        times_us = true_times_us(problem)
        return times_us | {max(times_us, key=times_us.get): next(self.lies_us)}


class BadCard(ReplayStation):
    """Finds a right instance wrong, twice running, in each of its first jobs."""

    def __init__(self, name, folder):
        super().__init__(PAUSE_S, name)
        self.faults = 3

    def tune(self, problem, *arguments):
        self.faults -= 1
        if self.faults >= 0:
            yield [self.result(problem, _best(problem), "wrong", "screen")]
        yield from super().tune(problem, *arguments)


# Each name's station, and what it announces.
ROGUES = {
    "full-disk": (FullDisk, {}),
    "damaged-cache": (DamagedCache, {}),
    "false-times": (FalseTimes, {}),
    "bad-card": (BadCard, {}),
    "release-canary": (None, {"release": "next"}),
    "toolchain-canary": (None, {"toolchain": "replay-2"}),
}


class Ledgers:
    """What one worker, or all, noted outside their spools."""

    def __init__(self, folder, name="*"):
        # A killed worker may have left half a line, on which it never acted.
        lines = (line for path in folder.glob(f"{name}.*.ledger") for line in path.read_text().split("\n")[:-1])
        entries = [json.loads(line) for line in lines]
        self.spooled = {tag: entry["lease"] for entry in entries for tag in entry.get("spooled", ())}
        self.acknowledged = {tag for entry in entries for tag in entry.get("acknowledged", ())}
        self.refused = {entry["lease"] for entry in entries if entry.get("refused")}
        self.repeats = sum(entry.get("repeat", False) for entry in entries)
        self.unsent = {tag for tag, lease in self.spooled.items() if lease not in self.refused} - self.acknowledged
        self.leases = {self.spooled[tag] for tag in self.unsent}


class NotedSpool(Spool):
    def add(self, measurements):
        super().add(measurements)
        self.note(lease=self.lease.fence, spooled=[each.detail for each in measurements])


class Balanced:
    """Stands for a load balancer, which turns to the next replica when one fails."""

    def __init__(self, clients, note):
        self._clients = itertools.cycle(clients)
        self._client = next(self._clients)
        self._note = note

    def __getattr__(self, name):
        def call(*arguments, **options):
            try:
                return getattr(self._client, name)(*arguments, **options)
            except Unavailable:
                self._client = next(self._clients)
                raise

        return call

    def report(self, lease, sequence, measurements):
        try:
            stored = self.__getattr__("report")(lease, sequence, measurements)
        except Refused:
            self._note(lease=lease.fence, refused=True)
            raise
        self._note(acknowledged=[each.detail for each in measurements], repeat=stored.duplicates > 0)
        return stored


def _work(name, folder, urls, timeout_s):
    turn = zlib.crc32(name.encode()) % len(urls)
    clients = [Client(url, os.environ["TILEPICK_TOKEN"], timeout_s) for url in urls[turn:] + urls[:turn]]
    ledger = os.open(folder / f"{name}.{os.getpid()}.ledger", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    spool = NotedSpool(folder / f"{name}.spool")
    spool.note = lambda **entry: os.write(ledger, json.dumps(entry).encode() + b"\n")
    rogue, announced = ROGUES.get(name, (None, {}))
    worker = identity(name).model_copy(update=announced)
    station = rogue(name, folder) if rogue else ReplayStation(PAUSE_S, name, worker.toolchain)
    pace = replace(Pace(), retry_s=2, fault_s=3)  # so that a rogue that is set aside keeps coming back
    DeviceWorker(Balanced(clients, spool.note), station, worker, spool, pace).run()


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
