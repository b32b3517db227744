"""For kernel authors: verify and time every instance that matches, beside the vendor, and show the best few.

python benchmarks/sweep.py gemm:m=16,n=4096,k=4096,dtype=bf16 --match 'wgmma.*128x128' --csv times.csv
"""

import argparse
import csv
import os
import re
import time
from collections import Counter
from pathlib import Path
from statistics import geometric_mean, median

from tilepick.kernels.bundle import spread
from tilepick.kernels.cache import CodeCache
from tilepick.kernels.errors import TilepickError
from tilepick.kernels.problem import parse_key
from tilepick.kernels.runtimes import local_devices
from tilepick.kernels.support import support
from tilepick.kernels.targets import find_target
from tilepick.profiler.providers import Site
from tilepick.profiler.providers.own import KernelCandidate
from tilepick.profiler.providers.pytorch import VendorProvider
from tilepick.profiler.supervisor import Supervisor
from tilepick.profiler.workbench import Timing


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("keys", nargs="+", metavar="KEY", help="a problem; KEY@REGEX has a --match of its own")
    parser.add_argument("--match", default="", help="a regular expression for the instances' names")
    parser.add_argument("--limit", type=int, help="instances a problem, spread over those that match")
    parser.add_argument("--device", help="cpu, gpu or a name")
    parser.add_argument("--build-only", action="store_true", help="fill the cache, with no device")
    parser.add_argument("--target", help="for --build-only")
    parser.add_argument("--cached-only", action="store_true", help="skip what is not compiled yet")
    parser.add_argument("--probes", action="store_true", help="check the ragged sizes first")
    parser.add_argument("--no-vendor", action="store_true", help="saves importing torch")
    parser.add_argument("--top", type=int, default=5)
    parser.add_argument("--csv", type=Path)
    parser.add_argument("--budget", type=float, default=float("inf"), help="seconds, shared out among the problems")
    parser.add_argument("--deadline", type=float, default=2, help="seconds until a small kernel counts as hung")
    parser.add_argument("--max-crashes", type=int, default=2, help="a family; each costs a new process")
    return parser.parse_args()


def matching(options, target):
    plan = []
    for text in options.keys:
        key, _, pattern = text.partition("@")
        problem = parse_key(key)
        pattern = re.compile(pattern or options.match)
        kernels = [k for k in problem.kernels(target) if pattern.search(k.name) and k.supports(problem)]
        plan.append((problem, spread(kernels, options.limit)))
    return plan


def compile_all(plan, target, cache, cached_only):
    """The plan without what has no code."""
    programs = [support(target).program, *(problem.reference(target).program for problem, _ in plan)]
    names = {kernel.program.id: kernel.name for _, kernels in plan for kernel in kernels}
    if not cached_only:
        programs += [kernel.program for _, kernels in plan for kernel in kernels]
    start, failures = time.monotonic(), 0
    for program, code in cache.build(programs):
        if isinstance(code, Exception):
            failures += 1
            print(f"COMPILE {names.get(program.id, 'reference')}: {str(code)[: 1500 if failures < 3 else 200]}")
    print(f"{len(names)} programs, {failures} failed, {time.monotonic() - start:.1f} s", flush=True)
    return [(problem, [kernel for kernel in kernels if cache.find(kernel.program)]) for problem, kernels in plan]


class Sweep:
    def __init__(self, options, supervisor, file):
        self.options = options
        self.supervisor = supervisor
        self.file = file
        self.rows = csv.writer(file)
        self.rows.writerow(["problem", "instance", "stage", "outcome", "time_us", "error", "detail"])
        self.crashes = Counter()
        self.failures = 0
        self.probed = {}

    def note(self, problem, candidate, stage, timing):
        if timing is None:
            return None
        verdict, name = timing.verdict, candidate.instance.name
        time_us = median(timing.samples_us) if timing.samples_us else None
        self.rows.writerow([problem, name, stage, verdict.outcome, time_us, verdict.error, verdict.detail])
        self.file.flush()
        if verdict.outcome != "ok":
            self.failures += verdict.outcome != "unsupported"
            print(f"  {verdict.outcome.upper()} {name} on {problem}: {verdict.detail[-400:]}", flush=True)
        if verdict.outcome in ("crashed", "timed_out"):
            self.crashes[problem.op, candidate.instance.traits.get("family")] += 1
        return time_us

    def passes_probes(self, problem, candidate):
        if candidate.instance.id not in self.probed:
            self.probed[candidate.instance.id] = True
            for probe in filter(candidate.supports, problem.probes()):
                verdict = self.supervisor.verify(probe, candidate)
                if verdict and verdict.outcome != "ok":
                    self.note(probe, candidate, "probe", Timing(verdict))
                    self.probed[candidate.instance.id] = False
                    break
        return self.probed[candidate.instance.id]

    def run(self, problem, kernels, vendors, budget_s):
        """The speed of our best over the vendor's."""
        start, times_us = time.monotonic(), {}
        self.supervisor.keep(problem.probes())
        for vendor in vendors:
            if time_us := self.note(problem, vendor, "screen", self.supervisor.screen(problem, vendor)):
                times_us[vendor] = time_us
        vendors, ours, end = list(times_us), {}, time.monotonic() + budget_s
        # A scattered order, so that a budget that runs out still leaves a sample of the whole space.
        for kernel in sorted(kernels, key=lambda kernel: kernel.id):
            candidate = KernelCandidate(kernel)
            if ours and time.monotonic() > end:
                break
            if self.crashes[problem.op, kernel.family] >= self.options.max_crashes:
                continue
            if not self.options.probes or self.passes_probes(problem, candidate):
                timing = self.supervisor.screen(problem, candidate, 1.15 * min(ours.values(), default=0) or None)
                if time_us := self.note(problem, candidate, "screen", timing):
                    ours[candidate] = time_us
        finalists = sorted(ours, key=ours.get)[: self.options.top] + vendors
        timings = self.supervisor.final(problem, finalists) if finalists else []
        finals = {c: self.note(problem, c, "final", timing) for c, timing in zip(finalists, timings, strict=True)}
        finals = {candidate: time_us for candidate, time_us in finals.items() if time_us}
        vendor_us = finals.get(vendors[0]) if vendors else None
        print(f"{problem}: {len(ours)} of {len(kernels)} timed in {time.monotonic() - start:.1f} s")
        for candidate, time_us in sorted(finals.items(), key=lambda item: item[1]):
            rates = f"{problem.flops / time_us / 1e6:6.1f} TF {problem.traffic_bytes / time_us / 1e3:5.0f} GB/s"
            gain = f"{vendor_us / time_us:5.2f}x" if vendor_us else ""
            name = candidate.instance.name if candidate in vendors else candidate.kernel.configuration
            print(f"  {time_us:9.2f} us {rates} {gain} {name}", flush=True)
        best_us = min((time_us for candidate, time_us in finals.items() if candidate not in vendors), default=None)
        return vendor_us and best_us and vendor_us / best_us


def main():
    options, cache = parse_options(), CodeCache()
    end = time.monotonic() + options.budget
    if options.build_only:
        target = find_target(options.target) if options.target else local_devices(options.device)[0].device.target
        compile_all(matching(options, target), target, cache, cached_only=False)
        return 0
    local = local_devices(options.device)[0]
    supervisor = Supervisor(local, cache, deadline_s=options.deadline, confirm=False)
    supervisor.start()
    target = local.device.target
    plan = compile_all(matching(options, target), target, cache, options.cached_only)
    gains = []
    with Path(options.csv or os.devnull).open("w", newline="") as file:
        sweep = Sweep(options, supervisor, file)
        for done, (problem, kernels) in enumerate(plan):
            vendors = [] if options.no_vendor else VendorProvider().candidates(problem, Site(local, cache))
            try:
                gains.append(sweep.run(problem, kernels, vendors, (end - time.monotonic()) / (len(plan) - done)))
            except TilepickError as error:
                sweep.failures += 1
                print(f"{problem}: ERROR {error}", flush=True)
    supervisor.close()
    gains = [gain for gain in gains if gain]
    summary = f"; geometric mean {geometric_mean(gains):.3f}x the vendor over {len(gains)}" if gains else ""
    print(f"{local.device.name}: {sweep.failures} failures{summary}")
    return int(sweep.failures > 0)


if __name__ == "__main__":
    raise SystemExit(main())
