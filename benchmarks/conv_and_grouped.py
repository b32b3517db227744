"""Convolution and grouped GEMM on this GPU: our best instance beside PyTorch's calls, and the losses.

python benchmarks/conv_and_grouped.py [forward] [backward] [even] [skewed] [FILE...]

A FILE of MIOpenDriver commands gives its distinct layers, as channels-last fp16.
"""

import argparse
import contextlib
import io
import os
import sys
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

from sweep import Sweep, compile_all, matching

from tilepick.formats.options import Options
from tilepick.formats.reading import read_workload
from tilepick.kernels.cache import CodeCache
from tilepick.kernels.ops.conv import Conv
from tilepick.kernels.ops.grouped_gemm import GroupedGemm
from tilepick.kernels.runtimes import local_devices
from tilepick.kernels.targets import find_target
from tilepick.profiler.providers import Site
from tilepick.profiler.providers.pytorch import VendorProvider
from tilepick.profiler.supervisor import Supervisor

# c, side, k, filter, stride.
LAYERS = [(64, 56, 64, 3, 1), (64, 56, 256, 1, 1), (128, 28, 128, 3, 1), (256, 14, 256, 3, 1), (512, 7, 512, 3, 1)]
LAYERS += [(3, 224, 64, 7, 2)]
# Experts, mean rows of one, n, k.
EXPERTS = [(8, 16, 14336, 4096), (8, 512, 14336, 4096), (64, 8, 1536, 2048), (128, 32, 1536, 2048)]
EXPERTS += [(32, 256, 4096, 7168)]


def convs(**fields):
    return [
        Conv(n=n, c=c, h=side, w=side, k=k, filter=taps, pad=taps // 2, stride=stride, dtype="fp16", **fields)
        for n in (1, 32)
        for c, side, k, taps, stride in LAYERS
    ]


def experts(**fields):
    return [GroupedGemm(groups=g, m=g * rows, n=n, k=k, dtype="bf16", **fields) for g, rows, n, k in EXPERTS]


GROUPS = {
    "forward": convs(epilogue="bias+relu"),
    "backward": convs(direction="backward_data") + convs(direction="backward_weight"),
    "even": experts(),
    "skewed": experts(load="skewed", epilogue="swiglu"),
}
TARGETS = {
    ("forward", "pytorch_conv"): 2,
    ("forward", "pytorch_conv_fused"): 1.15,
    ("backward", "pytorch_conv"): 0.9,
    ("even", "pytorch_grouped_gemm"): 1,
    ("skewed", "pytorch_grouped_gemm"): 1.2,
}


def problems_of(group):
    if group in GROUPS:
        return GROUPS[group]
    ours = {"dtype": "fp16", "layout": "nhwc", "filter_layout": None, "out_layout": None}
    return list(dict.fromkeys(layer.replace(**ours) for layer in read_workload(Path(group), Options()).calls))


class Finals(Sweep):
    def race(self, problem, kernels, vendors):
        """The interleaved final's times by candidate."""
        self.times_us = {}
        with contextlib.redirect_stdout(io.StringIO()):
            self.run(problem, kernels, vendors, float("inf"))
        return self.times_us

    def note(self, problem, candidate, stage, timing):
        time_us = super().note(problem, candidate, stage, timing)
        if stage == "final" and time_us:
            self.times_us[candidate] = time_us
        elif timing and timing.verdict.outcome != "ok":
            print(timing.verdict.outcome, candidate.instance.name, problem, timing.verdict.detail, file=sys.stderr)
        return time_us


def report(group, plan, sweep, site):
    gains = defaultdict(list)
    for problem, kernels in plan:
        vendors = [] if sweep.options.no_vendor else VendorProvider().candidates(problem, site)
        times_us = sweep.race(problem, kernels, vendors)
        best = min((each for each in times_us if each not in vendors), key=times_us.get, default=None)
        if best is None:
            print(f"{problem}: no instance ran", flush=True)
            continue
        line = f"{times_us[best]:9.2f} us"
        for vendor in filter(times_us.__contains__, vendors):
            gains[vendor.instance.name].append(times_us[vendor] / times_us[best])
            line += f" {times_us[vendor]:9.2f} us {gains[vendor.instance.name][-1]:5.2f}x"
        print(f"{line}  {problem}  {best.kernel.configuration}", flush=True)
    for name, values in gains.items():
        target = f"target {TARGETS[group, name]}x; " if (group, name) in TARGETS else ""
        losses = f"{sum(value < 1 for value in values)} of {len(values)} slower, worst {min(values):.2f}x"
        print(f"{Path(group).name}: {geometric_mean(values):.3f}x {name} ({target}{losses})", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="*", default=list(GROUPS))
    parser.add_argument("--match", default="", help="a regular expression for the instances' names")
    parser.add_argument("--device")
    parser.add_argument("--build-only", metavar="TARGET", help="fill the cache, with no device")
    parser.add_argument("--cached-only", action="store_true", help="skip what is not compiled yet")
    parser.add_argument("--probes", action="store_true", help="check the ragged sizes first")
    parser.add_argument("--no-vendor", action="store_true")
    parser.add_argument("--csv", type=Path, default=os.devnull, help="every instance's time")
    parser.set_defaults(limit=None, top=2, max_crashes=2)
    options, cache = parser.parse_args(), CodeCache()

    def plan(groups, target):
        options.keys = [problem.key for group in groups for problem in problems_of(group)]
        return compile_all(matching(options, target), target, cache, options.cached_only)

    if options.build_only:
        plan(options.groups, find_target(options.build_only))
        return 0
    local = local_devices(options.device)[0]
    supervisor = Supervisor(local, cache, confirm=False)
    supervisor.start()
    print(f"{local.device.name}: ours, then each of PyTorch's calls with our speed over it")
    with contextlib.closing(supervisor), options.csv.open("w", newline="") as file:
        sweep = Finals(options, supervisor, file)
        for group in options.groups:
            report(group, plan([group], local.device.target), sweep, Site(local, cache))
    return int(sweep.failures > 0)


if __name__ == "__main__":
    raise SystemExit(main())
