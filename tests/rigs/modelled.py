"""A device that tunes our own kernels for any problem or range, with times from a formula in place of a GPU."""

import zlib
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from tilepick.dispatcher.predictor import cost_model
from tilepick.dispatcher.records import Worker
from tilepick.dispatcher.snapshot import Snapshot
from tilepick.kernels.device import parse_device
from tilepick.kernels.instance import foreign_instance
from tilepick.kernels.measurement import Measurement
from tilepick.kernels.ranges import ProblemRange, largest
from tilepick.profiler.daemon.spool import Spool
from tilepick.profiler.daemon.worker import DeviceWorker, Pace
from tilepick.profiler.range_search import search_range
from tilepick.profiler.replay import PROTOCOL, ReplayRunner
from tilepick.profiler.search import search
from tilepick.profiler.surrogate import Prior

DEVICE = parse_device("gfx942-304-mi300x")


def vendor(op="gemm"):
    return foreign_instance("vendor", op, f"pytorch_{op}", multiples={})


class ModelledStation:
    """`vendor_us` gives the vendor's time from the problem and our best. It tries every `thinning`th kernel."""

    def __init__(self, vendor_us=lambda problem, best_us: 3 * best_us, toolchain="one", device=DEVICE, thinning=5):
        self.vendor_us, self.toolchain, self.device, self._thinning = vendor_us, toolchain, device, thinning
        self.tuned = []
        self._probed = set()
        self._space = cache(self._space)

    def check(self):
        pass

    def close(self):
        pass

    def _space(self, spec):
        kernels = spec.kernels(self.device.target)[:: self._thinning]
        instances = [kernel.instance for kernel in kernels]
        prior = Prior(Snapshot(), self.device, spec, [*instances, vendor(spec.op)])
        return kernels, cost_model.stepped(instances, spec, self.device), prior

    def times_us(self, problem):
        """By id. Each kernel is off the analytical cost by a factor of its own."""
        kernels, model, _ = self._space(problem.specialisation)
        times_us = {
            kernel.id: time_us * (1 + zlib.crc32(kernel.name.encode()) % 100 / 400)
            for kernel, time_us in zip(kernels, model([problem])[0].tolist(), strict=True)
            if kernel.supports(problem)
        }
        return times_us | {vendor(problem.op).id: self.vendor_us(problem, min(times_us.values()))}

    def tune(self, wanted, snapshot, exhaustive, stop):
        self.tuned.append(wanted)
        kernels, _, prior = self._space(largest(wanted).specialisation)
        instances, groups = [*(kernel.instance for kernel in kernels), vendor(wanted.op)], []

        def search_at(problem, first=(), brief=False):
            times_us = self.times_us(problem)
            runner, able = ReplayRunner(times_us), [each for each in instances if each.id in times_us]
            found = search(problem, self.device, able, runner, snapshot, first=first, brief=brief, prior=prior)
            results = list(runner.measurements(self.device.name, problem, self.toolchain))
            groups.append(
                [*self._probes(problem, found.timed), *(replace(each, workspace_bytes=0) for each in results)]
            )
            return found

        if isinstance(wanted, ProblemRange):
            search_range(wanted, search_at, prior.times_us)
        else:
            search_at(wanted)
        yield from groups

    def _probes(self, problem, instances):
        for each in instances:
            if each.library != "vendor" and each.id not in self._probed:
                self._probed.add(each.id)
                yield Measurement(
                    self.device.name, problem.probes()[0], each, "ok", "probe", PROTOCOL, toolchain=self.toolchain
                )


def drain(backend, station, node="node"):
    """Run the daemon's own worker until the queue is empty."""
    identity = Worker(name=node, node=node, device=station.device.name, toolchain=station.toolchain)
    with TemporaryDirectory() as folder:
        spool = Spool(Path(folder, "spool"))
        DeviceWorker(backend, station, identity, spool, Pace()).run(exit_when_empty=True)
        spool.close()
