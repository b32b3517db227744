"""Kernels that users write on torch tensors."""

import pytest

from rigs.checking import runtime
from tilepick.kernels.instance import foreign_instance
from tilepick.kernels.ops.gemm import Gemm
from tilepick.profiler.providers import TorchCandidate
from tilepick.profiler.providers.pytorch import VendorCandidate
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
