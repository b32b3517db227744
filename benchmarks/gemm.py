"""GEMM on this GPU: our best instance beside PyTorch's default and stronger baselines, under the profiler's protocol.

python benchmarks/gemm.py [GROUP...] [--draw FILE...] [--csv FILE]
"""

import argparse
import csv
import random
from pathlib import Path
from statistics import geometric_mean

from gemm_rivals import Compiled, cublaslt_candidates
from race import best_times, compile_all

from tilepick.formats.options import Options
from tilepick.formats.reading import read_workload
from tilepick.kernels.cache import CodeCache
from tilepick.kernels.device import parse_device
from tilepick.kernels.ops.gemm import Gemm
from tilepick.kernels.runtimes import local_devices
from tilepick.profiler.providers.own import KernelCandidate
from tilepick.profiler.providers.pytorch import VendorCandidate
from tilepick.profiler.workbench import Workbench

# N and K of layers of Llama-3.1-8B, Llama-3.1-70B on 8 GPUs, and DeepSeek-V3.
LAYERS = (
    (6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (1280, 8192), (8192, 1024), (2112, 7168), (256, 7168),
)  # fmt: skip
FUSED_LAYERS = ((28672, 4096), (3072, 2048), (4096, 1024))
RAGGED = (
    (4096, 50257, 768), (1000, 1001, 1003), (35, 8457, 4096), (2049, 4097, 1025), (1760, 7133, 1760),
    (512, 1, 500000), (7, 3001, 4099),
)  # fmt: skip
# N, K and the width of each of the K and V projections, of the two Llamas and Qwen3-30B-A3B.
QKV = ((6144, 4096, 1024), (1280, 8192, 128), (5120, 2048, 512))
DECODE, MID, PREFILL = (1, 8, 16, 32, 64), (128, 200, 256, 512), (1000, 2048, 4096)
FP8 = {"dtype": "fp8", "scale_a": "tensor", "scale_b": "tensor"}
DRAWN = 40


def grid(rows, layers=LAYERS, dtype="bf16", **fields):
    return [Gemm(m=m, n=n, k=k, dtype=dtype, **fields) for m in rows for n, k in layers]


SAMPLE = ((16, 256, 2048), LAYERS[1:8:2])
GROUPS = {
    "decode": grid(DECODE),
    "mid": grid(MID),
    "prefill": grid(PREFILL),
    "ragged": [Gemm(m=m, n=n, k=k, dtype="bf16") for m, n, k in RAGGED],
    "swiglu": grid((16, 256, 4096), FUSED_LAYERS, epilogue="swiglu"),
    "bias+gelu+residual": grid((16, 256, 4096), FUSED_LAYERS, epilogue="bias+gelu+residual"),
    "joined": [
        Gemm(m=m, n=n, k=k, dtype="bf16", joined=3, n2=kv, n3=kv) for m in (1, 16, 64, 256, 4096) for n, k, kv in QKV
    ],
    "joined-swiglu": grid((16, 256, 4096), FUSED_LAYERS, epilogue="swiglu", joined=2),
    "fp8-decode": grid(DECODE, **FP8),
    "fp8-prefill": grid(PREFILL, **FP8),
    "fp16": grid(*SAMPLE, dtype="fp16"),
    **{layout: grid(*SAMPLE, layout=layout) for layout in ("rrr", "crr", "ccr")},
}


def draw(paths, seed):
    """Problems in bf16, half from the first file and half from the others, whose N and K the groups above lack."""
    known = {(problem.n, problem.k) for group in GROUPS.values() for problem in group}
    drawn = []
    for share in (paths[:1], paths[1:]):
        read = [each for path in share for each in read_workload(path, Options(dtype="bf16")).calls]
        shapes = {(each.m, each.n, each.k, each.layout) for each in read if (each.n, each.k) not in known}
        drawn += random.Random(seed).sample(sorted(shapes), DRAWN // 2)
    return [Gemm(m=m, n=n, k=k, layout=layout, dtype="bf16") for m, n, k, layout in drawn]


def plausible(problem, device):
    """Leaves out tiles far too tall or too short for M, and on Hopper the older pipelines, to save GPU time."""
    kernels = [kernel for kernel in problem.kernels(device.target) if kernel.supports(problem)]
    tallest, shortest = max(2 * problem.m, 16), min(problem.m, 512) // 8
    fitting = [kernel for kernel in kernels if shortest <= kernel.block_m <= tallest or "streamk" in kernel.name]
    modern = [k for k in fitting if k.family != "tiled" or (k.atom != "fma" and k.misaligned(problem))]
    few_rounds = [
        k for k in modern if k.tiles(problem) * k.split_k < 4 * device.units or k.traits.get("scheduler") != "single"
    ]
    return few_rounds or kernels


def merged(problem):
    """A joined GEMM with its weights in one matrix, and any other as it is."""
    return problem.replace(joined=1, n2=0, n3=0)


def ours(problem, device):
    return list(map(KernelCandidate, plausible(problem, device)))


def rivals(problem):
    sides = {"pytorch": [VendorCandidate(problem.op, "")]}
    if problem.joined > 1:
        return sides
    if problem.epilogue:
        sides["compiled"] = [Compiled(problem.op, "")]
    elif problem.dtype != "fp8":
        sides["cublaslt"] = cublaslt_candidates(problem)
    return sides


def run_group(bench, group, problems):
    gains, device = {}, bench.runtime.device
    for problem in problems:
        best = best_times(bench, problem, {"ours": ours(problem, device), **rivals(problem)})
        if problem.joined > 1:
            best |= best_times(bench, merged(problem), {"merged": ours(merged(problem), device)})
        ours_us, winner = best.pop("ours")
        for side, (time_us, _) in best.items():
            gains.setdefault(side, []).append(time_us / ours_us)
        times = {f"{side}_us": round(time_us, 2) for side, (time_us, _) in [("ours", (ours_us, None)), *best.items()]}
        print(problem, *(f"{side} {time_us}" for side, time_us in sorted(times.items())), winner.kernel.configuration)
        yield {"group": group, "problem": problem.key, **times, "winner": winner.kernel.configuration}
    means = (f"{geometric_mean(each):.3f}x {side} (worst {min(each):.2f}x)" for side, each in sorted(gains.items()))
    print(f"== {group} on {device.name}: {', '.join(means)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"{', '.join(GROUPS)}; default all")
    parser.add_argument("--draw", nargs="+", type=Path, metavar="FILE", help=f"add {DRAWN} shapes from these workloads")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--build-for", metavar="DEVICE", help="only compile, which needs no GPU")
    parser.add_argument("--csv", type=Path, default=Path("gemm.csv"))
    options, cache = parser.parse_args(), CodeCache()
    groups = {name: GROUPS[name] for name in options.groups or ([] if options.draw else GROUPS)}
    if options.draw:
        groups["unseen"] = draw(options.draw, options.seed)
    local = None if options.build_for else local_devices("gpu")[0]
    device = local.device if local else parse_device(options.build_for)
    work = {each for problems in groups.values() for problem in problems for each in (problem, merged(problem))}
    compile_all(
        cache, [kernel for each in work for kernel in (each.reference(device.target), *plausible(each, device))]
    )
    if local:
        bench = Workbench(local.open(cache))
        with options.csv.open("w", buffering=1, newline="") as file:
            sides = [f"{side}_us" for side in ("ours", "pytorch", "cublaslt", "compiled", "merged")]
            rows = csv.DictWriter(file, ["group", "problem", *sides, "winner"])
            rows.writeheader()
            for name, problems in groups.items():
                rows.writerows(run_group(bench, name, problems))


if __name__ == "__main__":
    main()
