"""Weights in strips, the order of CDNA's matrix cores."""

import numpy as np
import pytest

from rigs.checking import assert_right, verdicts
from rigs.sampling import sampled
from rigs.simulator import assert_simulated, simulator
from tilepick.kernels.arrays import dequantised, from_bytes, to_bytes
from tilepick.kernels.errors import FieldError
from tilepick.kernels.problem import make_problem, parse_key
from tilepick.kernels.reflection import filter_kernels
from tilepick.kernels.targets import TARGETS
from tilepick.profiler.memory import Memory
from tilepick.profiler.providers.pytorch import VendorCandidate
from tilepick.profiler.recipes import Rigour

LAYER = "moe:tokens=9,experts=2,top_k=2,hidden=256,intermediate=128,dtype=bf16,w_format=strips"
PROBLEMS = {
    # Its gate's second half starts in the middle of a strip.
    "gated": "gemm:m=37,n=176,k=200,dtype=bf16,epilogue=swiglu,b_format=strips",
    "block scales": "gemm:m=37,n=272,k=400,dtype={fp8},scale_a=block128,scale_b=block128,b_format=strips",
    "int8": "gemm:m=5,n=48,k=272,dtype=int8,out_dtype=int32,b_format=strips",
    "mxfp4": "gemm:m=17,n=80,k=640,dtype=bf16,b_dtype=fp4,scale_b=block32,epilogue=swiglu,b_format=strips",
    "zero points": "gemm:m=17,n=80,k=384,dtype=fp16,b_dtype=uint4,scale_b=group128,zero_b=true,b_format=strips",
    "channels": "gemm:m=3,n=48,k=384,dtype=bf16,b_dtype=uint4,scale_b=channel,zero_b=true,b_format=strips",
    "experts": LAYER,
    "fp8 experts": LAYER + ",w_dtype={fp8},scale_w=block128",
    "4-bit experts": LAYER + ",w_dtype=uint4,scale_w=group128,zero_w=true",
}


def problem_of(name, arch=""):
    return parse_key(PROBLEMS[name].format(fp8="fp8_fnuz" if arch == "gfx942" else "fp8"))


def test_a_multiplys_operand_is_adjacent_and_in_the_order_of_its_lanes():
    _, b, _ = parse_key("gemm:m=1,n=32,k=64,dtype=fp16,b_format=strips").tensors()
    places = from_bytes(b, np.arange(b.elements, dtype=np.float16).tobytes())[0].T
    lanes = [places[16 + lane % 16, 32 + lane // 16 * 8 :][:8] for lane in range(64)]
    assert np.array_equal(np.concatenate(lanes), 1536 + np.arange(512))


@pytest.mark.parametrize("change", [{"n": 40}, {"k": 264}, {"batch": 2}, {"ldb": 288}, {"layout": "rrr"}])
def test_only_one_dense_weight_of_whole_strips(change):
    with pytest.raises(FieldError, match="strips"):
        make_problem("gemm", problem_of("int8").fields | change)


@pytest.mark.parametrize("name", PROBLEMS)
def test_one_layout_serves_every_m_on_cdna_alone(name):
    problem = problem_of(name, "gfx942")
    for rows in (1, 100, 8192):
        sized = problem.replace(**{problem.ranging[0]: rows})
        assert any(kernel.supports(sized) for kernel in sized.kernels(TARGETS["gfx942"]))
    assert not problem.kernels(TARGETS["sm90"]) and not problem.kernels(TARGETS["gfx1201"])


def test_loads_into_lds():
    problem = problem_of("gated")
    where = ["pipeline=phased", "stages=2", "block_m=128", "block_n=128", "split_k=2"]
    assert_simulated("gfx950", problem, filter_kernels(problem.kernels(TARGETS["gfx950"]), where))


@pytest.mark.parametrize("b_format", ["plain", "strips"])
def test_sums_that_overflow_on_offset_weights_are_redone_from_the_right_weights(b_format):
    """Verification cannot show this, since it excuses every result that an infinity reaches."""
    on = simulator("gfx942")
    problem = parse_key(f"gemm:m=2,n=32,k=256,dtype=bf16,b_dtype=uint4,scale_b=group128,b_format={b_format}")
    kernel = filter_kernels(problem.kernels(on.target), ["pipeline=streamed", "split_k=1"])[0]
    tensors = {tensor.name: tensor for tensor in problem.tensors()}
    a = np.zeros((2, 256))
    a[0, 70], a[1, 201] = np.inf, 2.0**124
    data = {
        "a": to_bytes(a, "bf16"),
        "b": np.random.default_rng(0).bytes(tensors["b"].span_bytes),
        "scale_b": to_bytes(np.ones(tensors["scale_b"].span), "bf16"),
    }
    with Memory(on) as memory:
        addresses = {name: memory.allocate(tensor.span_bytes) for name, tensor in tensors.items()}
        for name, each in data.items():
            on.write(addresses[name], each)
        for launch in on.bind(on.cache.get(kernel.program), kernel.steps(problem, on.device), addresses):
            launch()
        got = from_bytes(tensors["c"], on.read(addresses["c"], tensors["c"].span_bytes))
    b = dequantised(tensors["b"], {name: from_bytes(tensors[name], each) for name, each in data.items()})
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(got.astype(float), a @ b)


@pytest.mark.slow
@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_each_pipeline(arch, name):
    problem, by_loop = problem_of(name, arch), {}
    for kernel in problem.kernels(TARGETS[arch]):
        if kernel.supports(problem) and kernel.split_k <= 2:
            by_loop.setdefault((kernel.dtype, kernel.traits.get("pipeline")), []).append(kernel)
    kernels = [kernel for each in by_loop.values() for kernel in sampled(each, 1)]
    assert_right(problem, kernels, simulator(arch), guard_bytes=0, rigour=Rigour.EXTREME)


@pytest.mark.slow
@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", PROBLEMS)
def test_the_probes_on_the_cpu(name):
    for probe in problem_of(name).probes():
        assert_right(probe)


@pytest.mark.parametrize("name", ["gated", "block scales", "mxfp4", "experts"])
def test_pytorch_s_baseline(name):
    pytest.importorskip("torch")
    problem = problem_of(name)
    (verdict,) = verdicts(problem, VendorCandidate(problem.op, "torch"), rigour=Rigour.RANDOM)
    assert verdict.outcome == "ok", verdict.detail
