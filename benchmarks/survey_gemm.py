"""Time the plausible GEMM instances and the vendor's default on many problems, for `fit_prior.py`.

python benchmarks/survey_gemm.py times.csv --seconds 40

Nothing is verified: the times only teach a model. Each process prepares its graphs while another has the GPU.
"""

import argparse
import csv
import multiprocessing
import random
import time
from functools import partial
from pathlib import Path
from statistics import median

from tilepick.dispatcher.predictor.scoring import Scorer
from tilepick.kernels.cache import CodeCache
from tilepick.kernels.launch import WORKSPACE, round_up
from tilepick.kernels.problem import make_problem
from tilepick.kernels.runtimes import local_devices
from tilepick.kernels.support import Draw, checking_programs
from tilepick.kernels.tensor import Tensor
from tilepick.profiler.memory import Memory
from tilepick.profiler.providers import Site
from tilepick.profiler.providers.pytorch import VendorProvider
from tilepick.profiler.timing import Stopwatch, launches_per_sample

# Layers that are timed at every step of M, and at drawn sizes between the steps.
DENSE = ((4096, 4096), (1280, 8192), (11008, 2048))
STEPS = (1, 2, 4, *range(8, 128, 8), *range(128, 256, 16), *range(256, 512, 32), *range(512, 1536, 64))
STEPS += tuple(range(1536, 8193, 128))
MOST_FLOPS = 3e11
POOL_BYTES = 2 << 30
# How many of the fastest so far are timed in each further round, and how often.
ROUNDS = ((20, 2), (8, 3))


def gemm(m, n, k):
    return make_problem("gemm", {"m": m, "n": n, "k": k, "dtype": "bf16"})


def problems(drawn):
    chance, found = random.Random(0), []
    for n, k in DENSE:
        between = [chance.randint(1, 8192) for _ in range(36)] + [round(2048 ** chance.random()) for _ in range(24)]
        found += [gemm(m, n, k) for m in sorted({*STEPS, *between})]
    wanted = len(found) + drawn
    while len(found) < wanted:
        grain = chance.choice((256, 256, 256, 128, 128, 128, 64, 64, 8, 1))
        n, k = (round_up(round(low * (high / low) ** chance.random()), grain) for low, high in ((128, 1e5), (256, 3e4)))
        problem = gemm(round(16384 ** chance.random()), n, k)
        if problem.flops < MOST_FLOPS and problem.traffic_bytes < POOL_BYTES / 2:
            found.append(problem)
    return found


class Survey:
    def __init__(self, device, gpu):
        self.local, self.gpu, cache = local_devices(device)[0], gpu, CodeCache()
        self.runtime = self.local.open(cache)
        self.vendor = VendorProvider().candidates(gemm(1, 1, 1), Site(self.local, cache))[0]
        self.kernels = gemm(1, 1, 1).kernels(self.runtime.target)
        self.scorer = Scorer([k.instance for k in self.kernels], gemm(1, 1, 1).specialisation, self.local.device)
        self.stopwatch, memory = Stopwatch(self.runtime), Memory(self.runtime)
        self.stopwatch.check_calm = lambda *_: None  # the other processes are ours, and take turns
        self.inputs, self.outputs, self.workspace = (memory.allocate(POOL_BYTES) for _ in range(3))
        everything = Tensor.packed("inputs", "bf16", (POOL_BYTES // 2,))
        memory.bind(memory.support.fill(everything, Draw.UNIFORM, 0), data=self.inputs)()
        small = gemm(64, 64, 64)
        self.vendor.run(self.runtime, small, self.operands(small)[0])
        self.runtime.synchronize()

    def plausible(self, problem):
        """Those with the least analytical cost, and a few of the rest, so that a model learns of those too."""
        costs = self.scorer(problem)
        able = [at for at in costs.argsort().tolist() if self.kernels[at].supports(problem)]
        able = [
            at for at in able if self.kernels[at].workspace(problem) < POOL_BYTES and costs[at] < costs[able[0]] + 1.2
        ]
        count = 56 if problem.flops > 3e10 else 100
        others = random.Random(problem.key).sample(able[count:], min(len(able[count:]), count // 10))
        return [self.kernels[at] for at in able[:count] + others]

    def operands(self, problem):
        sets, ends = [], {False: self.inputs, True: self.outputs}
        for _ in range(launches_per_sample(problem, self.runtime.target)):
            sets.append({WORKSPACE: self.workspace})
            for tensor in problem.tensors():
                sets[-1][tensor.name] = ends[tensor.written]
                ends[tensor.written] += round_up(tensor.span_bytes, 256)
        return sets

    def works(self, kernel, problem, sets):
        steps = kernel.steps(problem, self.runtime.device)
        launches = self.runtime.bind(self.runtime.cache.get(kernel.program), steps, sets[0])

        def run(addresses):
            for launch in launches:
                launch.point(addresses)
                launch()

        return [partial(run, addresses) for addresses in sets]

    def times_us(self, problem):
        runtime, stopwatch, sets = self.runtime, self.stopwatch, self.operands(problem)
        graphs = {
            kernel.configuration: stopwatch.graph(self.works(kernel, problem, sets), runtime.capture)
            for kernel in self.plausible(problem)
        }
        with self.gpu:
            for graph in graphs.values():
                graph.replay()  # which uploads it
            works = [self.vendor.bind(runtime, problem, addresses) for addresses in sets]
            works[0]()
            graphs["vendor"] = stopwatch.record(works, partial(self.vendor.capture, runtime))
            samples = dict(zip(graphs, stopwatch.sample(list(graphs.values()), len(sets), 1), strict=True))
            for count, rounds in ROUNDS:
                names = list({*sorted(samples, key=lambda name: min(samples[name]))[:count], "vendor"})
                for name, more in zip(
                    names, stopwatch.sample([graphs[n] for n in names], len(sets), rounds), strict=True
                ):
                    samples[name] += more
        return {name: (median(each), len(each)) for name, each in samples.items()}


def work(options, share, gpu, ready, results):
    try:
        survey = Survey(options.device, gpu)
        ready.wait(60)
        end = time.monotonic() + options.seconds
        for problem in share:
            if time.monotonic() < end:
                times_us = survey.times_us(problem).items()
                results.put([(problem.m, problem.n, problem.k, name, f"{us:.3f}", n) for name, (us, n) in times_us])
    finally:
        results.put(None)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--device", default="gpu")
    parser.add_argument("--drawn", type=int, default=600, help="problems besides those of the dense layers")
    parser.add_argument("--processes", type=int, default=6)
    parser.add_argument("--seconds", type=float, default=120)
    options = parser.parse_args()
    target = local_devices(options.device)[0].device.target
    kernels = gemm(1, 1, 1).kernels(target)
    CodeCache().get_all([*checking_programs(gemm(1, 1, 1), target), *(kernel.program for kernel in kernels)])
    context, count, wanted = multiprocessing.get_context("spawn"), options.processes, problems(options.drawn)
    shared = context.Lock(), context.Barrier(count), context.Queue()
    for at in range(count):
        context.Process(target=work, args=(options, wanted[at::count], *shared), daemon=True).start()
    done = 0
    with options.out.open("w", newline="", buffering=1) as file:
        rows = csv.writer(file)
        rows.writerow(["m", "n", "k", "instance", "time_us", "samples"])
        for _ in range(count):
            while found := shared[-1].get():
                rows.writerows(found)
                done += 1
    print(f"{done} of {len(wanted)} problems")


if __name__ == "__main__":
    main()
