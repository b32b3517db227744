"""Where the time of tuning a large problem goes: verifying (the reference included) against timing.

python benchmarks/verification_cost.py gemm:m=4096,n=28672,k=4096,dtype=bf16
"""

import argparse
import time
from collections import Counter
from statistics import median

from race import compile_all

from tilepick.kernels.cache import CodeCache
from tilepick.kernels.problem import parse_key
from tilepick.kernels.runtimes import local_devices
from tilepick.profiler.providers.own import KernelCandidate
from tilepick.profiler.search import search
from tilepick.profiler.verify import Verifier
from tilepick.profiler.workbench import Workbench

seconds = Counter()


def clocked(function, account):
    def run(*arguments, **options):
        start = time.perf_counter()
        result = function(*arguments, **options)
        seconds[account] += time.perf_counter() - start
        return result

    return run


class Runner:
    def __init__(self, bench, problem, kernels):
        self.bench, self.key = bench, problem.key
        self.candidates = {kernel.id: KernelCandidate(kernel) for kernel in kernels}

    def screen(self, instances, cutoff_us):
        timings = [self.bench.screen(self.key, self.candidates[each.id], False, cutoff_us) for each in instances]
        return [median(timing.samples_us) for timing in timings]

    def final(self, instances):
        timings = self.bench.final(self.key, [self.candidates[each.id] for each in instances])
        return [median(timing.samples_us) for timing in timings]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("keys", nargs="+", metavar="KEY")
    parser.add_argument("--device")
    options, cache = parser.parse_args(), CodeCache()
    bench = Workbench(local_devices(options.device)[0].open(cache))
    target = bench.runtime.target
    for name in ("verify", "recheck", "reset"):
        setattr(Verifier, name, clocked(getattr(Verifier, name), "checks"))
    bench.record = clocked(bench.record, "timing")
    bench.stopwatch.sample = clocked(bench.stopwatch.sample, "timing")
    for problem in map(parse_key, options.keys):
        kernels = [kernel for kernel in problem.kernels(target) if kernel.supports(problem)]
        compile_all(cache, [problem.reference(target), *kernels])
        seconds.clear()
        clocked(bench.prepare, "reference")(problem)
        result = search(problem, bench.runtime.device, [k.instance for k in kernels], Runner(bench, problem, kernels))
        bench.release([problem.key])
        parts = ", ".join(f"{account} {spent:.3f} s" for account, spent in seconds.items())
        ratio = (seconds["reference"] + seconds["checks"]) / seconds["timing"]
        print(f"{problem}: {result.screened} instances; {parts}; verifying takes {ratio:.2f} of timing (target 1)")


if __name__ == "__main__":
    main()
