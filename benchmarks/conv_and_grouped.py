"""Convolution and grouped GEMM on this GPU: our best instance beside PyTorch's calls, and the losses.

python benchmarks/conv_and_grouped.py [forward] [backward] [even] [skewed] [FILE...]

A FILE of MIOpenDriver commands gives its distinct layers, as channels-last fp16.
"""

import argparse
import re
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

from race import best_times, compile_all

from tilepick.formats.options import Options
from tilepick.formats.reading import read_workload
from tilepick.kernels.cache import CodeCache
from tilepick.kernels.ops.conv import Conv
from tilepick.kernels.ops.grouped_gemm import GroupedGemm
from tilepick.kernels.runtimes import local_devices
from tilepick.kernels.targets import find_target
from tilepick.profiler.providers import Site
from tilepick.profiler.providers.own import KernelCandidate
from tilepick.profiler.providers.pytorch import VendorProvider
from tilepick.profiler.workbench import Workbench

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


def instances(problem, target, pattern):
    return [k for k in problem.kernels(target) if re.search(pattern, k.name) and k.supports(problem)]


def report(group, bench, site, pattern):
    gains = defaultdict(list)
    for problem in problems_of(group):
        entrants = {vendor.instance.name: [vendor] for vendor in VendorProvider().candidates(problem, site)}
        ours = [KernelCandidate(kernel) for kernel in instances(problem, bench.runtime.target, pattern)]
        times = best_times(bench, problem, {**entrants, "ours": ours})
        ours_us, winner = times.pop("ours")
        line = f"{ours_us:9.2f} us"
        for name, (time_us, _) in sorted(times.items()):
            gains[name].append(time_us / ours_us)
            line += f" {time_us:9.2f} us {time_us / ours_us:5.2f}x"
        print(f"{line}  {problem}  {winner.kernel.configuration}", flush=True)
    for name, values in gains.items():
        target = f"target {TARGETS[group, name]}x; " if (group, name) in TARGETS else ""
        losses = f"{sum(value < 1 for value in values)} of {len(values)} slower, worst {min(values):.2f}x"
        print(f"== {Path(group).name}: {geometric_mean(values):.3f}x {name} ({target}{losses})", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="*", default=list(GROUPS))
    parser.add_argument("--match", default="", help="a regular expression for the instances' names")
    parser.add_argument("--device", default="gpu")
    parser.add_argument("--build-for", metavar="TARGET", help="only compile, which needs no GPU")
    options, cache = parser.parse_args(), CodeCache()
    local = None if options.build_for else local_devices(options.device)[0]
    target = local.device.target if local else find_target(options.build_for)
    problems = [problem for group in options.groups for problem in problems_of(group)]
    compile_all(cache, [k for p in problems for k in (p.reference(target), *instances(p, target, options.match))])
    if local:
        print(f"{local.device.name}: ours, then each of PyTorch's calls with our speed over it")
        bench = Workbench(local.open(cache))
        for group in options.groups:
            report(group, bench, Site(local, cache), options.match)


if __name__ == "__main__":
    main()
