"""An operation with no C++ at all: its reference is a function, and its candidates are a provider's."""

from contextlib import closing
from typing import ClassVar

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rigs.checking import runtime
from rigs.contracts import AddAndQuantise, WeightOnly
from rigs.numpy_candidates import NumpyCandidate
from tilepick.kernels.cache import CodeCache
from tilepick.kernels.errors import TilepickError
from tilepick.kernels.function_reference import FunctionReference
from tilepick.kernels.instance import foreign_instance
from tilepick.kernels.ops.gemm import Gemm
from tilepick.kernels.problem import Problem, Size
from tilepick.kernels.runtimes import local_devices
from tilepick.kernels.tensor import Tensor
from tilepick.profiler.probing import Prober
from tilepick.profiler.providers import TorchCandidate
from tilepick.profiler.providers.own import KernelCandidate
from tilepick.profiler.recipes import Rigour
from tilepick.profiler.supervisor import Supervisor
from tilepick.profiler.verify import Verifier


def verdicts(problem, reference, *candidates):
    with closing(Verifier(runtime(), problem, reference, rigour=Rigour.EXTREME)) as verifier:
        return [verifier.verify(candidate) for candidate in candidates]


def outcomes(*arguments):
    return [verdict.outcome for verdict in verdicts(*arguments)]


class SumsInOrder(NumpyCandidate):
    """Term by term, rounding each time, which is the worst order that a kernel would take."""

    def compute(self, problem, a, b):
        products = (a[:, :, None] * b.swapaxes(1, 2)[:, None]).astype(self.sums)
        return np.cumsum(products[..., : problem.k - self.drops], axis=-1, dtype=self.sums)[..., -1]


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 3), st.integers(1, 20), st.integers(300, 14336), st.sampled_from(["fp32", "bf16"]))
def test_the_default_tolerance_passes_a_right_sum_and_fails_a_short_or_coarse_one(m, n, k, dtype):
    candidates = [SumsInOrder(sums=sums, drops=drops) for sums, drops in (("f4", 0), ("f4", 1), ("f2", 0))]
    reference = FunctionReference(lambda a, b: a @ b)
    found = outcomes(Gemm(m=m, n=n, k=k, dtype=dtype), reference, *candidates)
    # One bf16 result may well hide the error of a sum in fp16.
    assert found[:2] == ["ok", "wrong"] and (found[2] == "wrong" or dtype == "bf16")


class LayerNorm(Problem):
    op: ClassVar[str] = "layer_norm"
    compiled: ClassVar[tuple[str, ...]] = ()

    rows: Size
    columns: Size

    @property
    def flops(self):
        return 4 * self.rows * self.columns

    def tensors(self):
        shape = self.rows, self.columns
        return [Tensor.packed("x", "fp32", shape), Tensor.packed("y", "fp32", shape, "output")]


def layer_norm(x):
    centred = x - x.sum(-1, keepdims=True) * x.dtype.type(1 / x.shape[-1])
    return centred / np.sqrt((centred**2).mean(-1, keepdims=True) + 1e-6)


class NormInSteps(NumpyCandidate):
    def compute(self, problem, x):
        return layer_norm(x.astype(self.rounds_to).astype("f4"))


@pytest.mark.parametrize("columns", [2, 3, 7, 41, 1000])
def test_a_result_that_amplifies_rounding_errors_gets_room_for_them(columns):
    """Rows of equal values have no variance to divide by."""
    problem, exact, coarse = (
        LayerNorm(rows=50, columns=columns),
        NormInSteps(rounds_to="f4"),
        NormInSteps(rounds_to="f2"),
    )
    assert outcomes(problem, FunctionReference(layer_norm), exact) == ["ok"]
    assert outcomes(problem, FunctionReference(layer_norm, precision="fp16"), coarse) == ["ok"]
    if columns > 16:
        assert outcomes(problem, FunctionReference(layer_norm), coarse) == ["wrong"]


class Product(NumpyCandidate):
    def compute(self, problem, a, b):
        return np.clip(2000 * a @ b, -self.limit, self.limit)


def test_past_its_range_an_fp16_result_is_infinite():
    problem, reference = Gemm(m=9, n=40, k=2000, dtype="fp16"), FunctionReference(lambda a, b: 2000 * a @ b)
    assert outcomes(problem, reference, Product(limit=1e30), Product(limit=65504)) == ["ok", "wrong"]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: np.log(x), "gives NaN in y"),
        (lambda x: x.T, r"takes x and returns y\[3, 5\], failed: ValueError: y has the shape \[5, 3\]"),
        (lambda x: (x, x), "it returned 2 results"),
        (lambda x: {"out": x}, "KeyError: 'y'"),
        (lambda values: values, "unexpected keyword argument 'x'"),
    ],
)
def test_a_faulty_function_is_an_error_and_condemns_no_kernel(function, message):
    with pytest.raises(TilepickError, match=message):
        Verifier(runtime(), LayerNorm(rows=3, columns=5), FunctionReference(function))


class InTorch(TorchCandidate):
    instance = foreign_instance("torch", "any", "in_torch")

    def __init__(self, function):
        self.function = function

    def call(self, torch, problem, tensors):
        return lambda: self.function(torch, **tensors)


def test_a_torch_candidate_gets_four_bit_weights_as_bytes():
    pytest.importorskip("torch")

    def multiply(torch, x, w, w_scale, y):
        weights = torch.stack((w & 15, w >> 4), -1).flatten(1).float() - 8
        return x.float() @ (weights * w_scale.repeat_interleave(32, 1)).T

    problem = WeightOnly(m=3, n=5, k=64, weights="biased")
    assert outcomes(problem, problem.reference(None), InTorch(multiply)) == ["ok"]
    assert outcomes(problem.replace(k=63), problem.reference(None), InTorch(multiply)) == ["unsupported"]


def test_a_torch_candidate_may_update_one_tensor_and_return_several():
    pytest.importorskip("torch")

    def quantise(torch, x, residual, y, y_scale):
        sums = x.float() + residual
        scales = sums.abs().amax(1, keepdim=True).clamp(min=2**-20) / 448
        return residual.copy_(sums), (sums / scales).to(y.dtype), scales

    problem = AddAndQuantise(rows=5, columns=32)
    assert outcomes(problem, problem.reference(None), InTorch(quantise)) == ["ok"]


def test_candidates_are_probed_and_timed_in_the_child():
    problem, (local,) = WeightOnly(m=2, n=16, k=64, weights="zeros"), local_devices("cpu")
    right, wrong = map(KernelCandidate, problem.planted(local.device.target, "none", "divides_scales"))
    with closing(Supervisor(local, CodeCache())) as supervisor:
        prober = Prober(supervisor, problem)
        assert {verdict.outcome for _, verdict in prober.run(right)} == {"ok"}
        assert prober.run(wrong)[-1].verdict.reproduced
        assert supervisor.screen(problem, right).samples_us
