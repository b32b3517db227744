"""Hopper's pipelines for quantised operands, in the simulator and on a GPU."""

import pytest

from rigs.checking import assert_right, runtime
from rigs.simulator import assert_simulated
from tilepick.kernels.ops.gemm import Gemm
from tilepick.kernels.targets import TARGETS
from tilepick.profiler.checkup import cover

BY_BLOCK = {"dtype": "fp8", "scale_a": "block128", "scale_b": "block128"}
FORMATS = {
    "block": BY_BLOCK,
    "block gated": {**BY_BLOCK, "scale_a_transposed": True, "epilogue": "swiglu"},
    "fp8 out": {**BY_BLOCK, "epilogue": "swiglu", "out_dtype": "fp8", "scale_c": "block128"},
    "int4": {"dtype": "fp16", "b_dtype": "uint4", "scale_b": "group128", "zero_b": True, "b_format": "fragments"},
    "mxfp4": {"dtype": "bf16", "b_dtype": "fp4", "scale_b": "block32", "b_format": "fragments", "epilogue": "swiglu"},
}


def hopper_kernels(problem):
    kernels = [each for each in problem.kernels(TARGETS["sm90"]) if each.family == "hopper"]
    return sorted(kernels, key=lambda kernel: kernel.block_m * kernel.block_n)


@pytest.mark.slow
@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", FORMATS)
def test_in_the_simulator(name):
    """It has no clusters and no stores by TMA, and takes what wgmma reads past a short tile for a race."""
    problem = Gemm(m=70, n=256, k=640, **FORMATS[name])
    kernels = [each for each in hopper_kernels(problem) if each.cluster == 1 and each.store != "async"]
    kernels = [each for each in kernels if each.supports(problem) and (each.block_m, each.block_n)[each.swap] % 64 == 0]
    assert_simulated("sm90", problem, cover(kernels, lambda each: {(each.swap, each.store)}))


@pytest.mark.gpu
@pytest.mark.parametrize("name", FORMATS)
def test_on_a_gpu(name):
    on, problem = runtime("gpu"), Gemm(m=70, n=256, k=640, **FORMATS[name])
    if on.target.arch != "sm90":
        pytest.skip("needs a Hopper GPU")
    kernels = cover(hopper_kernels(problem), lambda each: {(each.swap, each.store, each.scheduler, each.cluster > 1)})
    for probe in problem.probes():
        if any(kernel.supports(probe) for kernel in kernels):
            assert_right(probe, kernels, on)
