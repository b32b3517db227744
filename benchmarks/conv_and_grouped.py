"""Convolution and grouped GEMM on this GPU: our best instance beside PyTorch's calls, and the losses.

python benchmarks/conv_and_grouped.py [forward] [backward] [even] [skewed] [KIND...] [FILE...] [--seed N]

A FILE of MIOpenDriver commands gives its distinct layers, as channels-last fp16. A KIND (dense, depthwise, grouped,
volume or sequence) gives random layers of that kind, which with a new seed nobody has tuned to.
"""

import argparse
import random
import re
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean
from typing import get_args

from race import best_times, compile_all

from tilepick.formats.options import Options
from tilepick.formats.reading import read_workload
from tilepick.kernels.cache import CodeCache
from tilepick.kernels.ops.conv.problem import Conv, Direction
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
KINDS = ("dense", "depthwise", "grouped", "volume", "sequence")
TARGETS = {
    ("forward", "pytorch_conv"): 2,
    ("forward", "pytorch_conv_fused"): 1.15,
    ("backward", "pytorch_conv"): 0.9,
    ("even", "pytorch_grouped_gemm"): 1,
    ("skewed", "pytorch_grouped_gemm"): 1.2,
}


def draw_layer(kind, draw):
    side, c, k = int(2 ** draw.uniform(3, 6.5)), 32 * draw.randint(1, 16), 32 * draw.randint(1, 16)
    image = {"n": 2 ** draw.randint(0, 6), "h": side, "w": side, "stride": draw.choice([1, 1, 2])}
    fields = {
        "dense": image | {"c": c, "k": k, "filter": draw.choice([1, 3, 3, 5]), "dilation": draw.choice([1, 1, 1, 2])},
        "depthwise": image | {"c": c, "k": c, "groups": c, "filter": draw.choice([3, 3, 5, 7])},
        "grouped": image | {"c": 2 * c, "k": 2 * c, "groups": 2 * c // draw.choice([4, 8, 16, 32]), "filter": 3},
        "volume": image | {"n": 2, "d": draw.randint(4, 24), "c": c // 2, "k": k // 2, "filter": 3},
        "sequence": {"n": image["n"], "w": 32 * side, "c": 2 * c, "k": 2 * k, "filter": draw.choice([3, 5, 7])},
    }[kind]
    return fields | {"pad": fields["filter"] // 2 * fields.get("dilation", 1)}


def problems_of(group, seed=0):
    if group in GROUPS:
        return GROUPS[group]
    if group in KINDS:
        draw = random.Random(f"{group} {seed}")
        layers = [draw_layer(group, draw) for _ in range(8)]
        return [Conv(**layer, dtype="fp16", direction=each) for layer in layers for each in get_args(Direction)]
    ours = {"dtype": "fp16", "layout": "nhwc", "filter_layout": None, "out_layout": None}
    return list(dict.fromkeys(layer.replace(**ours) for layer in read_workload(Path(group), Options()).calls))


def instances(problem, target, pattern):
    return [k for k in problem.kernels(target) if re.search(pattern, k.name) and k.supports(problem)]


def report(group, problems, bench, site, pattern):
    gains = defaultdict(list)
    for problem in problems:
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
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="gpu")
    parser.add_argument("--build-for", metavar="TARGET", help="only compile, which needs no GPU")
    options, cache = parser.parse_args(), CodeCache()
    local = None if options.build_for else local_devices(options.device)[0]
    target = local.device.target if local else find_target(options.build_for)
    groups = {group: problems_of(group, options.seed) for group in options.groups}
    problems = [problem for members in groups.values() for problem in members]
    compile_all(cache, [k for p in problems for k in (p.reference(target), *instances(p, target, options.match))])
    if local:
        print(f"{local.device.name}: ours, then each of PyTorch's calls with our speed over it")
        bench = Workbench(local.open(cache))
        for group, members in groups.items():
            report(group, members, bench, Site(local, cache), options.match)


if __name__ == "__main__":
    main()
