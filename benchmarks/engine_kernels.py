"""What the default search finds for a serving engine's layers, beside the fastest other kernel in the same run.

    python benchmarks/engine_kernels.py [GROUP...] [--seed N] [--out FILE.csv]

Where vLLM is installed, the others are its kernels; otherwise only PyTorch's, which is the peer of `narrow` alone.
With a seed, the layers are drawn from models, and the tokens from ranges, that no tile was chosen for.
"""

import argparse
import csv
import random
import time
from collections import defaultdict
from functools import partial
from statistics import geometric_mean

from tilepick.kernels.cache import CodeCache
from tilepick.kernels.instance import OWN_LIBRARY
from tilepick.kernels.ops.gemm import Gemm
from tilepick.kernels.ops.moe import Moe
from tilepick.kernels.ops.norm import Norm
from tilepick.kernels.runtimes import local_devices
from tilepick.profiler.tuner import Tuner

# Experts, top-k, hidden, and one rank's intermediate.
EXPERTS = [(128, 8, 2048, 768), (128, 8, 4096, 384), (8, 2, 4096, 3584), (512, 10, 2048, 128), (256, 8, 7168, 128)]
EXPERTS += [(256, 8, 7168, 256)]
OTHER_EXPERTS = [
    (160, 8, 5120, 384),
    (384, 8, 7168, 256),
    (16, 1, 5120, 1024),
    (64, 8, 2048, 1024),
    (64, 6, 2048, 1408),
]
OTHER_EXPERTS += [(256, 8, 3072, 384), (40, 8, 1536, 512), (64, 6, 2560, 1536), (64, 8, 4096, 768), (16, 2, 4096, 3200)]
# N and K.
LINEARS = [(6144, 4096), (28672, 4096), (4096, 14336), (2176, 7168), (7168, 2048)]
OTHER_LINEARS = [(4608, 3584), (3584, 18944), (37888, 3584), (10240, 5120), (5120, 6400), (1280, 8192), (8192, 3584)]
OTHER_LINEARS += [(3072, 1536), (2560, 9728), (16384, 3072), (1536, 5120), (5376, 4096)]
NARROW = [(576, 7168), (1536, 7168), (1024, 4096), (768, 2048), (1280, 5120)]
OTHER_NARROW = [(512, 3584), (640, 2880), (1152, 6912), (896, 4864), (1792, 8192), (384, 5376), (1920, 3072)]
WIDTHS, OTHER_WIDTHS = [2048, 4096, 7168], [1536, 2560, 2880, 3584, 5120, 5376, 6144, 8192]

BANDS = {"up to 64": (1, 64), "256": (128, 512), "4,096": (2048, 8192)}


def moe(tokens, layer, **fields):
    sizes = dict(zip(("experts", "top_k", "hidden", "intermediate"), layer, strict=True))
    return Moe(tokens=tokens, **sizes, dtype="bf16", **fields)


def gemm(tokens, layer, **fields):
    return Gemm(m=tokens, n=layer[0], k=layer[1], **fields)


def norm(tokens, width):
    return Norm(rows=tokens, columns=width, dtype="bf16", residual=True, out_dtype="fp8")


EXPERT_CASES = (EXPERTS, OTHER_EXPERTS, (1, 8, 64, 256, 4096))
LINEAR_CASES = (LINEARS, OTHER_LINEARS, (1, 16, 64, 256, 4096))
INT4 = {"dtype": "bf16", "b_dtype": "uint4", "scale_b": "group128", "b_format": "fragments"}
BLOCK_FP8 = {"dtype": "fp8", "scale_a": "block128", "scale_b": "block128", "scale_a_transposed": True}
# How to make a problem, its cases, and the target in each band.
GROUPS = {
    "moe_bf16": (moe, EXPERT_CASES, (1.2, 1.05, 1.35)),
    "moe_fp8": (partial(moe, w_dtype="fp8", scale_w="block128"), EXPERT_CASES, (1.4, 1.15, 1.7)),
    "moe_int4": (
        partial(moe, w_dtype="uint4", scale_w="group128", w_format="fragments"),
        EXPERT_CASES,
        (1.3, 1.2, 1.5),
    ),
    "moe_mxfp4": (partial(moe, w_dtype="fp4", scale_w="block32", w_format="fragments"), EXPERT_CASES, (1.3, 1.2, 1.5)),
    "int4": (partial(gemm, **INT4), LINEAR_CASES, (1.5, 1.2, 1.0)),
    "fp8": (partial(gemm, **BLOCK_FP8), LINEAR_CASES, (1.12, 1.08, 1.0)),
    "narrow": (partial(gemm, dtype="bf16"), (NARROW, OTHER_NARROW, (100, 200, 320, 500)), (1.2, 1.15, 1.02)),
    "norm": (norm, (WIDTHS, OTHER_WIDTHS, (1, 64, 256, 4096)), (1.15, 1.15, 1.1)),
}


def problems(group, seed):
    """Each with its tokens."""
    make, (layers, others, tokens), _ = GROUPS[group]
    if seed is None:
        return [(each, make(each, layer)) for layer in layers for each in tokens]
    draw = random.Random(f"{group} {seed}")
    drawn = [(layer, *band) for layer in draw.sample(others, 4) for band in BANDS.values()]
    sized = [(round(low * (high / low) ** draw.random()), layer) for layer, low, high in drawn]
    return [(each, make(each, layer)) for each, layer in sized]


def race(tuner, problem):
    """Our fastest and the others', from the search's interleaved finals. A wrong result of ours ends the run."""
    results = [result for batch in tuner.tune(problem) for result in batch]
    for result in results:
        if result.outcome not in ("ok", "unsupported"):
            message = f"{result.instance.name} on {problem}: {result.outcome}, {result.detail}"
            if result.instance.library == OWN_LIBRARY:
                raise SystemExit(message)
            print(message[:400])
    timed = sorted((r for r in results if r.time_us), key=lambda result: (result.stage != "final", result.time_us))
    return [next((r for r in timed if (r.instance.library == OWN_LIBRARY) == ours), None) for ours in (True, False)]


def run_group(tuner, group, seed, table):
    speedups = defaultdict(list)
    for tokens, problem in problems(group, seed):
        start = time.perf_counter()
        ours, other = race(tuner, problem)
        seconds = time.perf_counter() - start
        rival = (other.instance.name, f"{other.time_us:.2f}") if other else ("", "")
        table.writerow([group, problem.key, ours.instance.name, f"{ours.time_us:.2f}", *rival, f"{seconds:.1f}"])
        if other:
            band = next(name for name, (_, high) in BANDS.items() if tokens <= high)
            speedups[band].append((other.time_us / ours.time_us, other.instance.name))
    for band, target in zip(BANDS, GROUPS[group][2], strict=True):
        if speedups[band]:
            ratios, names = zip(*speedups[band], strict=True)
            rivals = ", ".join(sorted(set(names)))
            summary = f"{geometric_mean(ratios):.2f}x (target {target}x), worst {min(ratios):.2f}x, over {rivals}"
            print(f"{group}, {band} tokens: {summary}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="*", default=list(GROUPS), help=", ".join(GROUPS))
    parser.add_argument("--seed", type=int)
    parser.add_argument("--out", type=argparse.FileType("w", 1), default="engine_kernels.csv")
    options = parser.parse_args()
    table = csv.writer(options.out)
    table.writerow(["group", "problem", "ours", "ours_us", "other", "other_us", "tuning_s"])
    with Tuner(local_devices("gpu")[0], CodeCache(), probe_all=False) as tuner:
        for group in options.groups:
            run_group(tuner, group, options.seed, table)


if __name__ == "__main__":
    main()
