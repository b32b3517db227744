"""Kernels that users write on torch tensors."""

import pytest

from rigs.checking import runtime
from tilepick.kernels.cache import CodeCache
from tilepick.kernels.instance import foreign_instance
from tilepick.kernels.ops.gemm import Gemm
from tilepick.kernels.problem import parse_key
from tilepick.kernels.runtimes import local_devices
from tilepick.profiler.providers import Site, TorchCandidate
from tilepick.profiler.providers.pytorch import VendorCandidate, VendorProvider
from tilepick.profiler.tuner import Tuner
from tilepick.profiler.workbench import Workbench

pytest.importorskip("torch")

PROBLEM = Gemm(m=5, n=24, k=40, dtype="fp32", layout="crr", lda=7, ldc=30)


class Written(TorchCandidate):
    instance = foreign_instance("mine", "gemm", "mine")

    def __init__(self, function):
        self.function = function

    def call(self, torch, problem, tensors):
        return lambda: self.function(tensors["a"], tensors["b"], tensors["c"])


class HalfHeartedVendor(VendorCandidate):
    def call(self, torch, problem, tensors):
        return lambda: tensors["a"][..., 1:] @ tensors["b"][:, 1:]


@pytest.mark.parametrize(
    ("candidate", "outcome", "reproduced"),
    [
        (Written(lambda a, b, c: a @ b), "ok", False),
        (Written(lambda a, b, c: c.copy_(a @ b)), "ok", False),
        (Written(lambda a, b, c: None), "wrong", True),
        (Written(lambda a, b, c: (a.half() @ b.half()).float()), "wrong", True),
        (Written(lambda a, b, c: b @ a), "unsupported", False),
        (VendorCandidate("gemm", "torch"), "ok", False),
        (HalfHeartedVendor("gemm", "torch"), "wrong", False),
    ],
)
def test_outcomes(candidate, outcome, reproduced):
    workbench = Workbench(runtime())
    workbench.prepare(PROBLEM)
    timing = workbench.screen(PROBLEM.key, candidate, confirm=True, cutoff_us=1e-9)
    workbench.release([PROBLEM.key])
    workbench.stopwatch.memory.close()
    assert (timing.verdict.outcome, timing.verdict.reproduced) == (outcome, reproduced)
    assert len(timing.samples_us) == (outcome == "ok")


def test_inductor_competes_where_it_would_fuse():
    site = Site(local_devices("cpu")[0], CodeCache())

    def rivals(key):
        return [each.instance.name for each in VendorProvider().candidates(parse_key(key), site)]

    assert rivals("gemm:m=8,n=8,k=8,dtype=bf16,epilogue=bias+gelu") == ["pytorch_gemm"]
    assert rivals("gemm:m=8,n=8,k=8,dtype=bf16,epilogue=swiglu") == ["pytorch_gemm", "pytorch_gemm_inductor"]


@pytest.mark.slow
def test_inductors_kernel_is_verified_and_timed():
    problem = parse_key(
        "conv:n=2,c=8,h=5,w=7,k=16,filter=3,dtype=bf16,epilogue=column_scale+column_shift+residual+relu"
    )
    *_, inductor = VendorProvider().candidates(problem, Site(local_devices("cpu")[0], CodeCache()))
    with Tuner(local_devices("cpu")[0], CodeCache(), [VendorProvider()]) as tuner:
        results = [result for group in tuner.tune(problem) for result in group]
    assert {result.outcome for result in results} == {"ok"}
    assert any(result.instance == inductor.instance and result.time_us for result in results)


@pytest.mark.parametrize("cache", ["kv_cache=padded", "page_size=16"])
def test_a_cache_has_a_baseline_to_beat(cache):
    problem = parse_key(
        f"attention:batch=3,seq_q=2,seq_kv=48,heads=4,kv_heads=2,head_dim=64,dtype=bf16,causal=1,{cache}"
    )
    workbench = Workbench(runtime())
    workbench.prepare(problem)
    timing = workbench.screen(problem.key, VendorCandidate(problem.op, "torch"), confirm=True, cutoff_us=1e-9)
    workbench.release([problem.key])
    workbench.stopwatch.memory.close()
    assert timing.verdict.outcome == "ok"
