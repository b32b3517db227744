"""Attention on this GPU: our best instance beside PyTorch's default (cuDNN where it applies) and its flash back end.
Over a cache it is set beside vLLM's kernel, where that is installed, and PyTorch's time on dense keys.

python benchmarks/attention.py [GROUP...] [--seed N]

The `drawn` groups are random sizes with the heads of published models. A new seed gives sizes that nobody tuned to.
"""

import argparse
import random
from statistics import geometric_mean

from race import best_times, compile_all

from tilepick.kernels import vllm_engine
from tilepick.kernels.cache import CodeCache
from tilepick.kernels.ops.attention import Attention
from tilepick.kernels.ops.attention.baselines import arguments_of
from tilepick.kernels.ops.attention.torch_calls import flash, has_flash
from tilepick.kernels.runtimes import local_devices
from tilepick.kernels.targets import find_target
from tilepick.profiler.providers.own import KernelCandidate
from tilepick.profiler.providers.pytorch import VendorCandidate, VllmCandidate
from tilepick.profiler.workbench import Workbench


def case(batch, seq_q, seq_kv, heads=32, kv_heads=8, head_dim=128, causal=True, dtype="bf16", **fields):
    sizes = {"batch": batch, "seq_q": seq_q, "seq_kv": seq_kv, "heads": heads, "kv_heads": kv_heads}
    return Attention(**sizes, head_dim=head_dim, causal=causal, dtype=dtype, **fields)


def latent(batch, seq_q, seq_kv, heads):
    return case(batch, seq_q, seq_kv, heads, 1, 576, v_dim=512, latent=True, page_size=64)


DECODES = ((1, 1, 8192), (8, 1, 1024), (32, 1, 2048), (128, 1, 1024))
PREFILLS = ((4, 1024, 1024), (2, 4096, 4096), (1, 512, 8192))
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
    "paged-decode": [case(*sizes, page_size=16) for sizes in DECODES],
    "paged-prefill": [case(*sizes, page_size=16) for sizes in PREFILLS],
    "fp8-decode": [case(*sizes, dtype="fp8", page_size=16) for sizes in DECODES],
    "fp8-prefill": [case(*sizes, dtype="fp8", page_size=16) for sizes in PREFILLS],
    "latent": [
        latent(batch, 1, keys, heads)
        for heads in (16, 128)
        for batch, keys in ((1, 8192), (8, 4096), (32, 2048), (128, 4096))
    ],
    # One sequence is as long as it may be, and the others are far shorter.
    "uneven": [
        case(16, 1, 65536, page_size=16, load=12),
        case(64, 1024, 8192, page_size=16, load=25, varlen=True, q_tokens=1087),
        case(128, 256, 4096, page_size=16, load=25, varlen=True, q_tokens=383),
    ],
    "masked": [
        case(8, 1024, 1024, 32, 32, causal=False, mask="bool"),
        case(4, 2048, 2048, 32, 32, causal=False, mask="additive"),
        case(32, 512, 512, 12, 12, 64, causal=False, dtype="fp16", mask="additive", mask_axes="bk"),
        case(16, 1, 4096, 32, 32, causal=False, mask="bool", layout="bhsd"),
    ],
    "backward": [
        case(4, 1024, 1024, 32, 32, direction="backward"),
        case(2, 4096, 4096, 32, 32, direction="backward"),
        case(2, 4096, 4096, 16, 16, causal=False, direction="backward"),
        case(8, 2048, 2048, 32, 32, 64, direction="backward"),
        case(32, 512, 512, 12, 12, 64, causal=False, direction="backward"),
    ],
}
TARGETS = {"prefill": 1.0, "decode": 1.1, "masked": 1.3, "drawn-masked": 1.3, "backward": 1.0, "drawn-backward": 1.0}
DRAWN = ("drawn-prefill", "drawn-decode", "drawn-paged", "drawn-masked", "drawn-backward")
# Query heads, KV heads and their size.
HEADS = [(32, 8, 128), (64, 8, 128), (40, 8, 128), (28, 4, 128), (8, 1, 128), (24, 24, 128), (48, 8, 128)]
HEADS += [(32, 8, 64), (14, 2, 64), (16, 16, 64), (64, 8, 64), (16, 8, 256), (8, 4, 256)]


def drawn(group, seed, count):
    """Lengths and batches are log-uniform, up to 32,768 queries or 512 MiB of keys and values."""
    draw, problems = random.Random(f"{group} {seed}"), []
    while len(problems) < count:
        heads, batch, keys = draw.choice(HEADS), int(2 ** draw.uniform(0, 8)), int(2 ** draw.uniform(7, 15))
        if group in ("drawn-decode", "drawn-paged"):
            if 4 * batch * keys * heads[1] * heads[2] <= 512 << 20:
                pages = {"page_size": draw.choice([16, 32, 64, 256])} if group == "drawn-paged" else {}
                problems.append(case(batch, 1, keys, *heads, **pages))
        elif group == "drawn-prefill":
            if keys * batch <= 32768 and keys <= 16384:
                problems.append(case(batch, keys, keys, *heads, causal=draw.random() < 0.7))
        elif keys * batch <= 16384 and keys <= 4096:
            more = {"causal": False, "mask": draw.choice(["bool", "additive"])}
            if group == "drawn-backward":
                more = {"causal": draw.random() < 0.7, "direction": "backward"}
            problems.append(case(batch, keys, keys, *heads, **more))
    return problems


class Flash(VendorCandidate):
    def call(self, torch, problem, tensors):
        arguments = (torch, *arguments_of(problem, tensors))
        return (
            (lambda: flash(*arguments)[0].transpose(1, 2))
            if problem.direction == "forward" and has_flash(*arguments)
            else None
        )


def compare(bench, problem):
    """Prints a row, and returns our speed over the fastest of the others, if there are any."""
    ours = {"ours": [KernelCandidate(kernel) for kernel in instances(problem, bench.runtime.target)]}
    vendors = {"default": [VendorCandidate(problem.op, "")], "flash": [Flash(problem.op, "")]}
    if not problem.page_size:
        best = best_times(bench, problem, ours | vendors)
    else:
        best = best_times(
            bench, problem, ours | ({"vllm": [VllmCandidate(problem.op, "")]} if vllm_engine.is_tested() else {})
        )
        if problem.plain and not (problem.latent or problem.varlen) and problem.load == 100:
            best |= best_times(bench, problem.replace(kv_cache="none", page_size=None), vendors)
    ours_us, winner = best.pop("ours")
    gain = min(time_us for time_us, _ in best.values()) / ours_us if best else None
    theirs = " ".join(f"{name} {time_us:8.2f}" for name, (time_us, _) in sorted(best.items()))
    rates = f"{problem.flops / ours_us / 1e6:4.0f} TFLOPS {problem.traffic_bytes / ours_us / 1e3:5.0f} GB/s"
    rates = rates if problem.mask == "none" else ""  # they would count the work that a mask saves
    shown = f"{gain:5.2f}x" if gain else "      "
    print(f"{problem}\n  {shown}  ours {ours_us:8.2f} us {theirs} {rates}  {winner.kernel.configuration}", flush=True)
    return gain


def instances(problem, target):
    """Small tiles for decode, and unsplit wgmma ones for prefill: compiling the rest would only take time."""
    kernels = [kernel for kernel in problem.kernels(target) if kernel.supports(problem)]
    if "wgmma" not in target.features:
        return kernels
    if problem.latent or problem.direction == "backward":
        return [kernel for kernel in kernels if kernel.family != "tiled"]
    if problem.seq_q * problem.group <= 64:
        return [
            kernel for kernel in kernels if kernel.block_m <= 16 or (kernel.block_m, kernel.family) == (64, "hopper")
        ]
    return [kernel for kernel in kernels if kernel.family == "hopper" and kernel.split_k == 1]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = [*GROUPS, *DRAWN]
    parser.add_argument("groups", nargs="*", metavar="GROUP", default=names, help=", ".join(names))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=20, help="problems in a drawn group")
    parser.add_argument("--build-for", metavar="TARGET", help="only compile, which needs no GPU")
    options, cache = parser.parse_args(), CodeCache()
    local = None if options.build_for else local_devices("gpu")[0]
    target = local.device.target if local else find_target(options.build_for)
    groups = {
        group: drawn(group, options.seed, options.count) if group in DRAWN else GROUPS[group]
        for group in options.groups
    }
    problems = [problem for members in groups.values() for problem in members]
    kernels = [k for p in problems for k in (p.reference(target), *instances(p, target))]
    compile_all(cache, kernels)
    if local:
        bench = Workbench(local.open(cache))
        for group, members in groups.items():
            if not (gains := [gain for problem in members if (gain := compare(bench, problem))]):
                continue
            goal = f", target {TARGETS[group]}x" if group in TARGETS else ""
            losses = f"{sum(gain < 1 for gain in gains)} of {len(gains)} slower, worst {min(gains):.2f}x"
            print(f"== {group} on {local.device.name}: {geometric_mean(gains):.3f}x, {losses}{goal}")


if __name__ == "__main__":
    main()
