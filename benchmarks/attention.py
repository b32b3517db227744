"""Attention on this GPU: our best instance beside PyTorch's default (cuDNN where it applies) and its flash back end.

python benchmarks/attention.py [GROUP...] [--seed N]

The `drawn` groups are random sizes with the heads of published models. A new seed gives sizes that nobody tuned to.
"""

import argparse
import random
from statistics import geometric_mean

from race import best_times, compile_all

from tilepick.kernels.cache import CodeCache
from tilepick.kernels.ops.attention import Attention
from tilepick.kernels.ops.attention.baselines import arguments_of
from tilepick.kernels.ops.attention.torch_calls import flash, has_flash
from tilepick.kernels.runtimes import local_devices
from tilepick.kernels.targets import find_target
from tilepick.profiler.providers.own import KernelCandidate
from tilepick.profiler.providers.pytorch import VendorCandidate
from tilepick.profiler.workbench import Workbench


def case(batch, seq_q, seq_kv, heads=32, kv_heads=8, head_dim=128, causal=True, dtype="bf16", **fields):
    sizes = {"batch": batch, "seq_q": seq_q, "seq_kv": seq_kv, "heads": heads, "kv_heads": kv_heads}
    return Attention(**sizes, head_dim=head_dim, causal=causal, dtype=dtype, **fields)


GROUPS = {
    "prefill": [case(4, 1024, 1024), case(2, 4096, 4096)],
    "decode": [case(1, 1, 8192), case(32, 1, 2048)],
    "other-prefill": [
        case(1, 333, 333),
        case(1, 16384, 16384),
        case(3, 1500, 1500, 28, 4),
        case(1, 3000, 3000, 8, 1),
        case(1, 512, 8192),
        case(1, 8192, 8192, window=1024),
        case(16, 2048, 2048, varlen=True, q_tokens=12000, kv_tokens=12000),
        case(1, 4608, 4608, 24, 24, causal=False, layout="bhsd"),
        case(2, 2048, 2048, 32, 8, 64),
        case(64, 197, 197, 12, 12, 64, causal=False, dtype="fp16"),
        case(8, 1500, 1500, 20, 20, 64, causal=False, dtype="fp16"),
        case(2, 2048, 2048, 16, 8, 256),
        case(1, 2048, 2048, 32, 32, 192, v_dim=128),
    ],
    "other-decode": [
        case(1, 1, 700),
        case(1, 1, 100_000),
        case(5, 1, 3000, 28, 4),
        case(24, 1, 1000, 64, 8),
        case(128, 1, 512),
        case(8, 1, 4096, 32, 32, layout="bhsd"),
        case(16, 4, 4096),
        case(16, 1, 4096, 32, 8, 64),
        case(8, 1, 4096, 16, 8, 256),
    ],
    # PyTorch has no call for these, so they are set beside its time on the same keys in a dense tensor.
    "paged": [case(32, 1, 2048, page_size=16), case(1, 1, 8192, page_size=16), case(4, 1024, 1024, page_size=16)],
}
TARGETS = {"prefill": 1.0, "decode": 1.1}
DRAWN = ("drawn-prefill", "drawn-decode", "drawn-paged")
# Query heads, KV heads and their size.
HEADS = [(32, 8, 128), (64, 8, 128), (40, 8, 128), (28, 4, 128), (8, 1, 128), (24, 24, 128), (48, 8, 128)]
HEADS += [(32, 8, 64), (14, 2, 64), (16, 16, 64), (64, 8, 64), (16, 8, 256), (8, 4, 256)]


def drawn(group, seed, count=20):
    """Lengths and batches are log-uniform, up to 32,768 queries or 512 MiB of keys and values."""
    draw, problems = random.Random(f"{group} {seed}"), []
    while len(problems) < count:
        heads, batch, keys = draw.choice(HEADS), int(2 ** draw.uniform(0, 8)), int(2 ** draw.uniform(7, 15))
        if group == "drawn-prefill" and keys * batch <= 32768 and keys <= 16384:
            problems.append(case(batch, keys, keys, *heads, causal=draw.random() < 0.7))
        elif group != "drawn-prefill" and 4 * batch * keys * heads[1] * heads[2] <= 512 << 20:
            pages = {"page_size": draw.choice([16, 32, 64, 256])} if group == "drawn-paged" else {}
            problems.append(case(batch, 1, keys, *heads, **pages))
    return problems


class Flash(VendorCandidate):
    def call(self, torch, problem, tensors):
        arguments = (torch, *arguments_of(problem, tensors))
        return (lambda: flash(*arguments)[0].transpose(1, 2)) if has_flash(*arguments) else None


def compare(bench, problem):
    """Prints a row, and returns our speed over the faster of PyTorch's two."""
    ours = {"ours": [KernelCandidate(kernel) for kernel in instances(problem, bench.runtime.target)]}
    vendors = {"default": [VendorCandidate(problem.op, "")], "flash": [Flash(problem.op, "")]}
    if problem.page_size:
        dense = problem.replace(kv_cache="none", page_size=None)
        best = best_times(bench, problem, ours) | best_times(bench, dense, vendors)
    else:
        best = best_times(bench, problem, ours | vendors)
    ours_us, winner = best.pop("ours")
    gain = min(time_us for time_us, _ in best.values()) / ours_us
    theirs = " ".join(f"{name} {best[name][0]:8.2f}" for name in vendors if name in best)
    rates = f"{problem.flops / ours_us / 1e6:4.0f} TFLOPS {problem.traffic_bytes / ours_us / 1e3:5.0f} GB/s"
    print(
        f"{problem}\n  {gain:5.2f}x  ours {ours_us:8.2f} us {theirs} {rates}  {winner.kernel.configuration}", flush=True
    )
    return gain


def instances(problem, target):
    """Small tiles for decode, and unsplit wgmma ones for prefill: compiling the rest would only take time."""
    kernels = [kernel for kernel in problem.kernels(target) if kernel.supports(problem)]
    if problem.extents.m <= 64:
        return [
            kernel for kernel in kernels if kernel.block_m <= 16 or (kernel.block_m, kernel.family) == (64, "hopper")
        ]
    best = "hopper" if "wgmma" in target.features else "tiled"
    return [kernel for kernel in kernels if kernel.family == best and kernel.split_k == 1]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = [*GROUPS, *DRAWN]
    parser.add_argument("groups", nargs="*", metavar="GROUP", default=names, help=", ".join(names))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--build-for", metavar="TARGET", help="only compile, which needs no GPU")
    options, cache = parser.parse_args(), CodeCache()
    local = None if options.build_for else local_devices("gpu")[0]
    target = local.device.target if local else find_target(options.build_for)
    groups = {group: drawn(group, options.seed) if group in DRAWN else GROUPS[group] for group in options.groups}
    problems = [problem for members in groups.values() for problem in members]
    kernels = [k for p in problems for k in (p.reference(target), *instances(p, target))]
    compile_all(cache, kernels)
    if local:
        bench = Workbench(local.open(cache))
        for group, members in groups.items():
            gains = [compare(bench, problem) for problem in members]
            goal = f", target {TARGETS[group]}x" if group in TARGETS else ""
            losses = f"{sum(gain < 1 for gain in gains)} of {len(gains)} slower, worst {min(gains):.2f}x"
            print(f"== {group} on {local.device.name}: {geometric_mean(gains):.3f}x, {losses}{goal}")


if __name__ == "__main__":
    main()
