"""GEMM of two MXFP4 operands on gfx950's scaled matrix instruction."""

import pytest

from rigs.checking import assert_right, verdicts
from rigs.sampling import sampled
from rigs.simulator import simulator
from tilepick.kernels.problem import parse_key
from tilepick.kernels.targets import TARGETS
from tilepick.profiler.providers.pytorch import VendorCandidate
from tilepick.profiler.recipes import Rigour

GFX950 = TARGETS["gfx950"]
# Each depth ends in half a step.
PROBLEMS = {
    "ragged": "m=37,n=150,k=640",
    "padded batches": "m=130,n=19,k=128,batch=2,lda=160,ldb=192,stride_b=0,out_dtype=fp32",
    "gated": "m=5,n=300,k=384,epilogue=bias+swiglu",
    "gated strips": "m=70,n=176,k=896,epilogue=swiglu,b_format=strips",
}


def problem_of(fields):
    return parse_key(f"gemm:{fields},dtype=fp4,scale_a=block32,scale_b=block32")


def assert_passes(name, choose):
    problem = problem_of(PROBLEMS[name])
    kernels = [kernel for kernel in problem.kernels(GFX950) if kernel.split_k <= 2]
    assert all(kernel.supports(problem) for kernel in kernels)
    assert_right(problem, choose(kernels), simulator("gfx950"), guard_bytes=0, rigour=Rigour.EXTREME)


def test_under_extreme_scales():
    assert_passes("ragged", lambda kernels: kernels[:1])


@pytest.mark.slow
@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", PROBLEMS)
def test_each_kind_of_operand(name):
    assert_passes(name, lambda kernels: sampled(kernels, 2))


def test_wider_activations_never_reach_the_instruction():
    assert {kernel.dtype for kernel in problem_of("m=8,n=64,k=128").kernels(GFX950)} == {"fp4"}
    weight_only = parse_key("gemm:m=8,n=64,k=128,dtype=bf16,b_dtype=fp4,scale_b=block32")
    assert {kernel.dtype for kernel in weight_only.kernels(GFX950)} == {"bf16"}


def test_other_problems_in_fp4_have_no_instances():
    assert not problem_of("m=8,n=64,k=128").kernels(TARGETS["gfx942"])
    for key in ("gemm:m=8,n=64,k=128,dtype=fp4", "grouped_gemm:groups=2,m=8,n=64,k=128,dtype=fp4"):
        assert not parse_key(key).kernels(GFX950)
    assert not problem_of("m=8,n=64,k=128,layout=rrr").kernels(GFX950)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [("k=160", "multiple of 128"), ("k=128,lda=144", "16 bytes"), (f"k=128,lda={1 << 28}", "2 GiB")],
)
def test_what_it_cannot_load_is_refused(fields, reason):
    problem = problem_of(f"m=64,n=64,{fields}")
    assert {reason in kernel.rejects(problem) for kernel in problem.kernels(GFX950)} == {True}
    assert all(kernel.supports(probe) for probe in problem.probes() for kernel in problem.kernels(GFX950)[:1])


@pytest.mark.parametrize("name", ["ragged", "gated strips"])
def test_pytorch_s_baseline(name):
    pytest.importorskip("torch")
    (verdict,) = verdicts(problem_of(PROBLEMS[name]), VendorCandidate("gemm", "torch"), rigour=Rigour.RANDOM)
    assert verdict.outcome == "ok", verdict.detail
