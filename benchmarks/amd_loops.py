"""Estimates of the AMD kernels' main loops, from their machine code and loop_model.py. It needs no GPU.

python benchmarks/amd_loops.py [--clang PATH]... [--only WORD]

Each --clang adds a column for that compiler. It exits with 1 if our own compiler's code breaks a guard.
"""

import argparse
import subprocess
import sys
from typing import NamedTuple

from loop_model import LANES, MACHINES, SIMDS, cycles_per_round, read_function, resident_blocks

from tilepick.kernels.dtypes import DTYPES
from tilepick.kernels.problem import parse_key
from tilepick.kernels.reflection import filter_kernels
from tilepick.kernels.targets import TARGETS
from tilepick.kernels.toolchain.compiler import HIP_ASSEMBLY, find_compiler
from tilepick.kernels.toolchain.program import include_options

LATENCIES = (800, 1600)  # of a load, in cycles. The targets are for the first
MOST_TRAFFIC = 1.25  # times that of the peers' tile
FP8 = {"gfx942": "fp8_fnuz", "gfx950": "fp8"}

GEMM = "gemm:m=4096,n=4096,k=4096"
MOE = "moe:tokens=4096,experts=8,top_k=2,hidden=4096,intermediate=2048,dtype=bf16"
HEADS = "seq_kv=4096,heads=32,kv_heads=8,head_dim=128,dtype=bf16"
PROMPT = f"attention:seq_q=4096,causal=true,{HEADS}"
TOKEN = f"attention:seq_q=1,page_size=16,{HEADS}"
LATENT = "attention:seq_q=1,seq_kv=4096,page_size=16,heads=16,kv_heads=1,head_dim=576,v_dim=512,latent=true,dtype=bf16"
FEW_ROWS = "gemm:m=16,n=4096,k=4096,dtype=bf16"


class Case(NamedTuple):
    name: str
    key: str
    where: tuple[str, str]  # the instance on gfx942, and on gfx950; empty where there is none
    targets: tuple[float, float]  # 0 where there is none
    # The rows and columns of the tile that aiter, CK or HipKittens use. Decode has none: it is scored in bytes.
    peer: tuple[int, ...] | None = None


LARGEST = ("pipeline=phased block_m=256 block_n=256", "pipeline=phased block_m=256 block_n=256 stages=2")
SCALED = ("pipeline=phased block_m=256 block_n=128", "pipeline=phased block_m=192 stages=2")
STREAMED = ("pipeline=streamed block_k=512",) * 2
PREFILL = ("family=cdna block_m=256",) * 2
DECODE = ("family=cdna_decode warps=4",) * 2
CASES = (
    Case("GEMM, bf16", f"{GEMM},dtype=bf16", LARGEST, (0.95, 0.95), (256, 256)),
    Case("GEMM, fp8", f"{GEMM},dtype={{fp8}},scale_a=row,scale_b=row", LARGEST, (0.95, 0.95), (256, 256)),
    Case("MoE, bf16", MOE, LARGEST, (0.95, 0.95), (256, 256)),
    Case("GEMM, block fp8", f"{GEMM},dtype={{fp8}},scale_a=block128,scale_b=block128", SCALED, (0.8, 0.6), (128, 128)),
    Case("MoE, block fp8", f"{MOE},w_dtype={{fp8}},scale_w=block128", SCALED, (0.8, 0.6), (128, 128)),
    Case("GEMM, MXFP4", f"{GEMM},dtype=fp4,scale_a=block32,scale_b=block32", ("", "block_m=192"), (0, 0), (256, 256)),
    Case("attention prefill", PROMPT, PREFILL, (0.7, 0.75), (256,)),
    Case("attention prefill, paged", f"{PROMPT},page_size=16", PREFILL, (0.7, 0.75), (256,)),
    Case("paged decode", TOKEN, DECODE, (17, 26)),
    Case("paged decode, fp8 cache", f"{TOKEN},kv_dtype={{fp8}}", (DECODE[0], "family=cdna_decode warps=8"), (17, 26)),
    Case("latent decode", LATENT, DECODE, (17, 26)),
    Case("uint4 decode", f"{FEW_ROWS},b_dtype=uint4,scale_b=group128", STREAMED, (17, 26)),
    Case("uint4 decode, zero points", f"{FEW_ROWS},b_dtype=uint4,scale_b=group128,zero_b=true", STREAMED, (17, 26)),
    Case("MXFP4 decode", f"{FEW_ROWS},b_dtype=fp4,scale_b=block32", STREAMED, (17, 26)),
)


class Work(NamedTuple):
    """What one step of a tile needs."""

    flops: int
    bytes: float
    bytes_per_flop_of_peer: float = 0


def step_work(kernel, peer):
    m, k = kernel.block_m, kernel.block_k
    if kernel.spec.op == "attention":
        keys, values = kernel.spec.head_dim, kernel.spec.width("v")
        size = DTYPES[kernel.spec.type_of("k")].bytes
        stored = keys + (0 if kernel.spec.latent else values)
        return Work(2 * m * k * (keys + values), k * stored * size, size / (2 * peer[0]) if peer else 0)
    n, size = kernel.block_n, DTYPES[kernel.dtype].bits / 8
    weight_size = DTYPES[kernel.dequantised.dtype].bits / 8 if kernel.dequantised else size
    of_peer = size * sum(peer) / (2 * peer[0] * peer[1]) if peer else 0
    return Work(2 * m * n * k, k * (m * size + n * weight_size), of_peer)


def broken_guards(function, work, waves, steps, decode):
    """A loop could otherwise score by multiplying what nobody needs, or by loading less or more than its tile has."""
    flops = waves * sum(each.flops for each in function.loop)
    # Scales and page numbers come a word a lane. They take their time, and earn nothing.
    loaded = waves * sum(each.loaded_bytes for each in function.loop if each.loaded_bytes > 4 * LANES)
    guards = {
        "spills": function.scratch_bytes == 0,
        # In decode the matrix cores have time to spare, and only the needed bytes are counted.
        "its FLOPs are not the tile's": flops >= steps * work.flops if decode else flops == steps * work.flops,
        "its bytes are not the tile's": loaded == steps * work.bytes,
        "its traffic is above the peers'": decode
        or work.bytes / work.flops <= MOST_TRAFFIC * work.bytes_per_flop_of_peer,
    }
    return [name for name, holds in guards.items() if not holds]


def assemble(kernel, clang):
    command = [*clang, *HIP_ASSEMBLY, *kernel.program.flags, *include_options(), "-", "-o", "-"]
    done = subprocess.run(command, input=kernel.program.source, text=True, capture_output=True)
    return done.stdout if done.returncode == 0 else None


def estimate(kernel, peer, assembly):
    """The figure at each latency, and the broken guards. Of several main loops, the worst."""
    machine, work, waves = MACHINES[kernel.target.arch], step_work(kernel, peer), kernel.warps
    figures, broken = [], []
    for step in kernel.entries.values():
        function = read_function(assembly, step.symbol, machine)
        if not function.loop:
            continue
        steps = max(waves * sum(each.flops for each in function.loop) // work.flops, 1)  # that it is unrolled to
        broken += broken_guards(function, work, waves, steps, decode=peer is None)
        # Decode may have only one block for each unit.
        blocks = resident_blocks(function, waves, machine) if peer else 1
        done = waves * sum(each.peak_cycles for each in function.loop) / SIMDS if peer else steps * work.bytes
        lag = kernel.traits.get("lag", 0)
        figures.append([blocks * done / cycles_per_round(function.loop, waves, blocks, at, lag) for at in LATENCIES])
    return min(figures), broken


def instance(case, arch):
    problem = parse_key(case.key.format(fp8=FP8[arch]))
    kernels = filter_kernels(problem.kernels(TARGETS[arch]), case.where[list(MACHINES).index(arch)].split())
    return next(kernel for kernel in kernels if kernel.supports(problem))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clang", action="append", default=[], help="Another compiler, such as ROCm's.")
    parser.add_argument("--only", default="", help="Part of a case's name.")
    options = parser.parse_args()
    ours = find_compiler("hip")
    compilers = [ours.clang, *([path] for path in options.clang)]
    print(
        f"Share of the matrix cores' peak, or bytes a cycle, at latencies of {LATENCIES[0]} and {LATENCIES[1]} cycles"
    )
    names = [ours.toolchain, *(path.rpartition("/")[2] for path in options.clang)]
    print(f"{'':36}{'target':<8}{''.join(f'{name:<20}' for name in names)}instance")
    failed = False
    for case in (case for case in CASES if options.only in case.name):
        show = "{:.0%}".format if case.peer else "{:.3g}".format
        for arch, where, target in zip(MACHINES, case.where, case.targets, strict=True):
            if not where:
                continue
            kernel, cells, notes = instance(case, arch), [], []
            for name, clang in zip(names, compilers, strict=True):
                assembly = assemble(kernel, clang)
                figures, broken = estimate(kernel, case.peer, assembly) if assembly else ([], ["does not compile"])
                cells.append(" / ".join(map(show, figures)) + (" short" if figures and figures[0] < target else ""))
                notes += [f"  [{name}: {guard}]" for guard in dict.fromkeys(broken)]
                failed |= bool(broken) and clang is ours.clang
            columns = "".join(f"{cell:<20}" for cell in cells)
            wanted = show(target) if target else ""
            print(f"{case.name:<28}{arch:<8}{wanted:<8}{columns}{kernel.configuration}{''.join(notes)}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
