"""The phased and streamed pipelines in the simulator, whose loads into LDS land as late as the waits allow."""

import pytest

from rigs.checking import assert_right
from rigs.sampling import sampled
from rigs.simulator import assert_simulated, simulator
from tilepick.kernels.problem import parse_key
from tilepick.kernels.reflection import filter_kernels
from tilepick.kernels.targets import TARGETS
from tilepick.profiler.recipes import Rigour

BLOCKS = "dtype={fp8},scale_a=block128,scale_b=block128"
PROBLEMS = {
    "ragged": "gemm:m=141,n=150,k=216,dtype=bf16,lda=224",
    "one step": "gemm:m=3,n=16,k=16,dtype=int8,batch=2",
    "gated": "gemm:m=20,n=176,k=192,dtype=fp16,epilogue=swiglu",
    "joined": "gemm:m=20,n=96,k=128,dtype=bf16,joined=2,epilogue=swiglu",
    "block scales": f"gemm:m=133,n=272,k=400,{BLOCKS}",
    "transposed scales": f"gemm:m=36,n=144,k=384,{BLOCKS},scale_a_transposed=true",
    "scales of one side": "gemm:m=19,n=144,k=272,dtype=int8,scale_a=row,scale_b=block128",
    "gated scales": f"gemm:m=19,n=512,k=256,{BLOCKS},epilogue=swiglu",
    "groups": "grouped_gemm:groups=3,m=70,n=72,k=136,dtype=bf16",
    "experts": "moe:tokens=9,experts=2,top_k=2,hidden=136,intermediate=72,dtype=bf16",
    "fp8 experts": "moe:tokens=9,experts=2,top_k=1,hidden=256,intermediate=128,dtype=bf16,w_dtype={fp8},scale_w=row",
}
FEEDS = [("gfx942", 1), ("gfx950", 1), ("gfx950", 2), ("gfx1201", 1)]


def phased(arch, name, stages, *where):
    problem = parse_key(PROBLEMS[name].format(fp8="fp8_fnuz" if arch == "gfx942" else "fp8"))
    kernels = filter_kernels(problem.kernels(TARGETS[arch]), ["pipeline=phased", f"stages={stages}", *where])
    return problem, [kernel for kernel in kernels if kernel.supports(problem)]


def test_loads_into_lds_with_block_scales():
    problem, kernels = phased("gfx950", "block scales", 2, "block_m=128", "block_n=128", "chiplets=8")
    assert {kernel.split_k for kernel in kernels} == {1, 2, 4}
    assert_simulated("gfx950", problem, kernels[:1])


@pytest.mark.slow
@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.parametrize(("arch", "stages"), FEEDS)
def test_each_kind_of_operand(arch, stages, name):
    problem, kernels = phased(arch, name, stages)
    assert kernels
    assert_simulated(arch, problem, sampled(kernels, 1))


TRANSPOSED = {
    "A and B": "gemm:m=136,n=152,k=139,dtype=bf16,layout=crr,lda=160",
    "A": "gemm:m=72,n=19,k=200,dtype=fp16,layout=ccr,batch=2",
    "B, gated": "gemm:m=21,n=304,k=72,dtype=fp16,layout=rrr,epilogue=swiglu",
    "groups": "grouped_gemm:groups=3,m=70,n=72,k=136,dtype=bf16,layout=rrr",
}


def transposing(name, *where):
    problem = parse_key(TRANSPOSED[name])
    kernels = filter_kernels(problem.kernels(TARGETS["gfx950"]), ["atom=mfma16tr", "chiplets=8", *where])
    assert kernels and all(kernel.supports(problem) for kernel in kernels)
    return problem, kernels


def test_transposing_reads_of_what_was_loaded_into_lds():
    problem, kernels = transposing("A and B", "pipeline=phased", "split_k=2")
    assert_simulated("gfx950", problem, kernels[:1])


@pytest.mark.slow
@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", TRANSPOSED)
def test_each_kind_of_transposed_operand(name):
    problem, kernels = transposing(name, "split_k<=2")
    assert_simulated("gfx950", problem, sampled(kernels, 2))


WEIGHTS = {
    "groups": "gemm:m=19,n=70,k=640,dtype=bf16,b_dtype=uint4,scale_b=group128",
    "zero points": "gemm:m=3,n=67,k=384,batch=2,dtype=fp16,b_dtype=uint4,scale_b=group128,zero_b=true,out_dtype=fp32",
    "channels": "gemm:m=5,n=134,k=384,dtype=bf16,b_dtype=uint4,scale_b=channel,zero_b=true,epilogue=swiglu",
    "mxfp4": "gemm:m=17,n=70,k=384,dtype=bf16,b_dtype=fp4,scale_b=block32",
    "experts": "moe:tokens=9,experts=2,top_k=2,hidden=384,intermediate=128,dtype=bf16,w_dtype=uint4,scale_w=group128",
}


def assert_streamed(arch, name, rigour, choose):
    problem = parse_key(WEIGHTS[name])
    kernels = filter_kernels(problem.kernels(TARGETS[arch]), ["pipeline=streamed", "split_k<=2"])
    assert kernels and all(kernel.supports(problem) for kernel in kernels)
    assert_right(problem, choose(kernels), simulator(arch), guard_bytes=0, rigour=rigour)


def test_streamed_weights_under_extreme_scales_and_infinities():
    assert_streamed("gfx942", "groups", Rigour.EXTREME, lambda kernels: kernels[:1])


@pytest.mark.slow
@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", WEIGHTS)
@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx950"])
def test_each_kind_of_weights(arch, name):
    assert_streamed(arch, name, Rigour.EXTREME, lambda kernels: sampled(kernels, 2))


@pytest.mark.parametrize(
    ("key", "reason"),
    [
        (f"gemm:m=256,n=256,k=64,dtype=bf16,lda={1 << 23}", "2 GiB"),
        (f"gemm:m=256,n=256,k=64,dtype=bf16,layout=rrr,ldb={1 << 24}", "2 GiB"),
        ("moe:tokens=200000,experts=8,top_k=1,hidden=8192,intermediate=128,dtype=bf16", "2 GiB"),
        ("gemm:m=8,n=320,k=128,dtype=fp8,scale_a=block128,scale_b=block128,epilogue=swiglu", "whole blocks"),
        ("gemm:m=8,n=64,k=160,dtype=bf16,b_dtype=uint4,scale_b=channel", "multiple of 128"),
    ],
)
def test_what_buffers_cannot_reach_is_refused(key, reason):
    problem = parse_key(key)
    kernels = filter_kernels(problem.kernels(TARGETS["gfx950"]), ["family=tiled", "pipeline=phased,streamed"])
    assert kernels and all(reason in kernel.rejects(problem) for kernel in kernels)
