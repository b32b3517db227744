import subprocess
import sys
from contextlib import closing
from itertools import cycle
from statistics import median
from types import SimpleNamespace

import pytest

from rigs.checking import runtime
from tilepick.kernels.cache import CodeCache
from tilepick.kernels.ops.gemm import Gemm
from tilepick.kernels.runtimes.host import HostRuntime
from tilepick.kernels.targets import TARGETS
from tilepick.profiler.errors import DeviceBusy
from tilepick.profiler.timing import Stopwatch, flush_bytes, launches_per_sample, rotate
from tilepick.profiler.verify import Verdict, Verifier
from tilepick.profiler.workbench import Workbench


class ModelledGpu(HostRuntime):
    """A clock on which a graph takes 4 us to start, the spacer 1 us and the flush 50 us."""

    COSTS_US = {"spacer": 1, "flush": 50}  # noqa: RUF012

    def __init__(self):
        super().__init__(0, CodeCache())
        self.cache_bytes, self.now_us, self.log, self.heat = 1024, 0, [], None
        self.neighbour_from_us = float("inf")

    def launcher(self, code, step, arguments):
        return lambda stream: self.spend(step.entry, self.COSTS_US.get(step.entry, 0))

    def spend(self, name, cost_us):
        self.log.append(name)
        slices = self.now_us // 2000
        self.now_us += cost_us
        if self.now_us > self.neighbour_from_us and self.now_us // 2000 > slices:
            self.now_us += 2000

    def time(self, works, before):
        spans_us = []
        for work in works:
            before()
            start_us = self.now_us
            work()
            spans_us.append(4 + self.now_us - start_us)
        return spans_us

    def throttled(self):
        return self.heat


@pytest.fixture
def gpu():
    gpu = ModelledGpu()
    gpu.stopwatch = Stopwatch(gpu)
    gpu.stopwatch.on_host = False
    gpu.graph = lambda name, cost_us: gpu.stopwatch.record([lambda: gpu.spend(name, cost_us)] * 2, gpu.capture)
    return gpu


def test_samples_leave_out_the_spacers_and_start_from_a_flush(gpu):
    graphs = [gpu.graph("x", 20), gpu.graph("y", 30)]
    assert gpu.stopwatch.sample(graphs, 2, rounds=2) == [[20, 20], [30, 30]]
    runs = (
        " ".join(gpu.log).replace("flush spacer x spacer x spacer", "X").replace("flush spacer y spacer y spacer", "Y")
    )
    assert "X Y Y X" in runs


@pytest.mark.parametrize("cost_us", [100, 20_000])
def test_a_neighbour_that_arrives_midway_voids_the_samples(gpu, cost_us):
    graph = gpu.graph("x", cost_us)
    gpu.stopwatch.sample([graph], 2, rounds=1)
    gpu.neighbour_from_us = gpu.now_us
    with pytest.raises(DeviceBusy, match="in use by another process"):
        gpu.stopwatch.sample([graph], 2, rounds=21)


def test_on_the_host_samples_that_waited_for_a_core_are_taken_again(gpu):
    graph = gpu.graph("x", 600)
    gpu.stopwatch.on_host = True
    gpu.stopwatch.sample([graph], 2, rounds=1)
    gpu.neighbour_from_us = gpu.now_us
    (samples_us,) = gpu.stopwatch.sample([graph], 2, rounds=21)
    assert len(samples_us) == 21 and median(samples_us) == 600  # most first tries are interrupted


@pytest.mark.parametrize(("costs_us", "samples"), [([20], 7), ([20, 20.4, 19.6], 21)])
def test_finalists_get_more_samples_only_while_they_are_noisy(gpu, costs_us, samples):
    bench, costs = Workbench(SimpleNamespace(target=TARGETS["sm90"])), cycle(costs_us)
    graphs = [gpu.graph("x", 20), gpu.stopwatch.record([lambda: gpu.spend("y", next(costs))] * 2, gpu.capture)]
    bench.stopwatch, bench.record = gpu.stopwatch, lambda *_: (graphs, 2)
    bench._verifiers["key"] = SimpleNamespace(reset=lambda: None, recheck=lambda _: Verdict("ok"))
    assert [len(timing.samples_us) for timing in bench.final("key", "xy")] == [samples] * 2


def test_a_throttled_gpu_is_not_timed(gpu):
    gpu.heat = "throttled by heat"
    with pytest.raises(DeviceBusy, match="heat"):
        gpu.stopwatch.sample([gpu.graph("x", 20)], 2, rounds=1)


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_the_flush_covers_the_largest_cache_sold_with_each_target(target):
    assert flush_bytes(SimpleNamespace(target=target, cache_bytes=target.cache_bytes)) >= 2 * target.cache_bytes


def test_each_launch_of_a_sample_has_operands_of_its_own():
    problem = Gemm(m=4, n=8, k=8, dtype="bf16", align=4)
    launches = launches_per_sample(problem, runtime().target)
    with closing(Verifier(runtime(), problem, problem.reference(runtime().target))) as verifier:
        sets = rotate(verifier.memory, verifier.trials[0], launches)
        addresses = [address for operands in sets for address in operands.values()]
        assert len(set(addresses)) == 3 * launches > 3 and {address % 8 for address in addresses} == {4}
        (contents,) = {runtime().read(operands["b"], 128) for operands in sets}
        assert len(set(contents)) > 16


NEIGHBOUR = """
from tilepick.kernels.cache import CodeCache
from tilepick.kernels.runtimes import local_gpus
from tilepick.profiler.timing import Stopwatch
watch = Stopwatch(local_gpus()[0].open(CodeCache()))
print(flush=True)
for _ in range(1_000_000):
    watch.flush()
"""


@pytest.mark.gpu
def test_another_process_on_the_gpu_is_noticed():
    stopwatch = Stopwatch(runtime("gpu"))
    for _ in range(20):
        stopwatch.check_calm()
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR], stdout=subprocess.PIPE) as neighbour:
        try:
            neighbour.stdout.readline()
            for _ in range(5):
                with pytest.raises(DeviceBusy):
                    stopwatch.check_calm()
        finally:
            neighbour.kill()
    stopwatch.memory.close()
