from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rigs.checking import DEVICES, assert_right, runtime
from rigs.planted import planted
from tilepick.kernels.arrays import from_bytes
from tilepick.kernels.ops.gemm import Gemm
from tilepick.kernels.support import ELEMENTS, REPORT, Draw
from tilepick.kernels.tensor import Tensor
from tilepick.profiler.errors import NotEnoughMemory
from tilepick.profiler.memory import Memory
from tilepick.profiler.providers.own import KernelCandidate
from tilepick.profiler.recipes import recipes
from tilepick.profiler.trial import POISON, Region
from tilepick.profiler.verify import Verifier, check

PADDED = Gemm(m=5, n=19, k=33, dtype="bf16", lda=40, ldc=24, align=2)
PLAIN = {"source": 0, "scales": 0, "scales_expected": 0}
# The least and greatest random value, and the exact ones.
RANGES = {
    "uint8": (0, 255, {127, 129}),
    "bool": (0, 1, {0, 1}),
    "int4": (-8, 7, {-1, 1}),
    "uint4": (0, 15, {7, 9}),
    "fp4": (-6, 6, {-1, 1}),
    "e8m0": (0.5, 2, {0.5, 1, 2}),
}


def verdict_on(problem, fault):
    (verdict,) = check(runtime(), problem, planted(problem, fault)).values()
    return verdict


@pytest.mark.parametrize(
    ("fault", "detail"),
    [
        ("skips_a_tile", "8 of 95 elements wrong on random data: c[0, 4, 0] is nan"),
        ("writes_past_end", "wrote outside c"),
        ("writes_before_start", "wrote outside c"),
        ("writes_padding", "wrote outside c"),
        ("reads_past_end", "is nan"),
        ("changes_input", "changed the input b"),
        ("needs_clean_workspace", "elements wrong"),
        ("overruns_workspace", "wrote outside its workspace"),
        ("assumes_alignment", "elements wrong"),
        ("sums_in_bf16", "wrong on random data"),
    ],
)
def test_a_planted_fault_is_found_and_harms_no_later_kernel(fault, detail):
    before, faulty, after = (KernelCandidate(kernel) for kernel in planted(PADDED, "none", fault, "none"))
    with closing(Verifier(runtime(), PADDED, PADDED.reference(runtime().target))) as verifier:
        assert verifier.verify(before).outcome == "ok"
        verdict = verifier.verify(faulty)
        assert (verdict.outcome, verdict.reproduced) == ("wrong", True)
        assert detail in verdict.detail
        assert verifier.verify(after).outcome == "ok"


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 14336), (1, 64, 14336), (4, 4, 14336), (1, 256, 65536)])
def test_the_exact_trials_alone_catch_one_dropped_term(m, n, k):
    problem = Gemm(m=m, n=n, k=k, dtype="bf16")
    right, dropping = (KernelCandidate(kernel) for kernel in planted(problem, "none", "drops_one_k"))
    with closing(Verifier(runtime(), problem, problem.reference(runtime().target))) as verifier:
        verifier.trials = [trial for trial in verifier.trials if trial.recipe.exact]
        assert verifier.verify(right).outcome == "ok"
        assert verifier.verify(dropping).outcome == "wrong"


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(*[st.integers(1, 40)] * 3, st.integers(1, 3), st.integers(0, 9), st.sampled_from([2, 4, 8, 16]))
def test_a_right_kernel_passes_at_any_size_padding_and_alignment(m, n, k, batch, padding, align):
    problem = Gemm(m=m, n=n, k=k, batch=batch, dtype="bf16", lda=k + padding, ldc=n + padding, align=align)
    assert_right(problem, planted(problem, "none"))


@pytest.mark.parametrize("alignment", [2, 4, 8])
def test_operands_are_no_better_aligned_than_the_problem_says(alignment):
    assert Region.around(PADDED.tensors()[0], alignment, 4096).lead_bytes % (2 * alignment) == alignment


def test_index_tensors_are_tried_under_several_seeds():
    class Indexed(Gemm):
        def tensors(self):
            return [Tensor.packed("offsets", "int32", (1,), "index", lambda seed: [seed]), *super().tensors()]

    assert {recipe.index_seed for recipe in recipes(Indexed(m=8, n=8, k=8, dtype="bf16"))} == {0, 1, 2, 3, 4}


def test_a_problem_that_does_not_fit_is_refused_before_any_allocation():
    with pytest.raises(NotEnoughMemory, match="GiB free"):
        verdict_on(Gemm(m=1 << 19, n=1 << 19, k=8, dtype="bf16"), "none")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ELEMENTS)
def test_fills_cover_their_range_and_leave_the_padding(device, dtype):
    tensor, with_padding = Tensor("x", dtype, (100, 64), (1, 128)), Tensor.packed("x", dtype, (64, 128))
    with Memory(runtime(device)) as memory:
        address = memory.allocate(with_padding.span_bytes)

        def drawn(draw):
            memory.paint(address, with_padding.span_bytes, 0)
            memory.bind(memory.support.fill(tensor, draw, seed=1), data=address)()
            data = memory.runtime.read(address, with_padding.span_bytes)
            # A 4-bit type has no NaN to pad with, and is filled throughout.
            assert (
                dtype in ("int4", "uint4", "fp4")
                or not np.frombuffer(data, np.uint8).reshape(64, 128, -1)[:, 100:].any()
            )
            return from_bytes(tensor, data).astype(float)

        low, high, signs = RANGES.get(dtype, (-128, 127, {-1, 1}) if "int" in dtype else (-1, 1, {-1, 1}))
        uniform, margin = drawn(Draw.UNIFORM), 0.05 * (high - low)
        assert low <= uniform.min() < low + margin and high - margin < uniform.max() <= high
        assert abs(uniform.mean() - (low + high) / 2) < 2 * margin
        assert set(np.unique(drawn(Draw.SIGNS))) == signs


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("got", "value", "tolerance", "right"),
    [
        (1.25, 1, 0.25, True),
        (1.26, 1, 0.25, False),
        (np.inf, np.inf, 0, True),
        (-np.inf, np.inf, 0, False),
        (np.nan, 1, np.inf, False),
        (1, np.nan, 1, False),
        (1, 1, np.nan, False),
        (None, 0, -1, True),
        (0, 0, -1, False),
        (None, 0, 1, False),
        (np.nan, 0, -np.inf, True),
    ],
)
def test_the_rule_for_one_element(device, got, value, tolerance, right):
    with Memory(runtime(device)) as memory:
        data, expected, report = (memory.allocate(REPORT.size) for _ in range(3))
        memory.runtime.write(data, (np.uint32(POISON) if got is None else np.float32(got)).tobytes())
        memory.runtime.write(expected, np.float32([value, tolerance]).tobytes())
        memory.paint(report, REPORT.size, 0)
        step = memory.support.compare(Tensor.packed("c", "fp32", (1,), "output"), POISON)
        memory.bind(step, data=data, expected=expected, report=report, **PLAIN)()
        assert memory.read_reports(report, 1)[0].wrong == (not right)


@pytest.mark.parametrize("device", DEVICES)
def test_the_largest_expected_value_is_found_among_zeros_and_infinities(device):
    values = np.zeros((4096, 2), np.float32)
    values[[5, 2000, 2001], 0] = 2, -3, np.inf
    with Memory(runtime(device)) as memory:
        data, expected, report = (memory.allocate(values.nbytes) for _ in range(3))
        memory.runtime.write(expected, values.tobytes())
        memory.paint(report, REPORT.size, 0)
        step = memory.support.compare(Tensor.packed("c", "fp32", (4096,), "output"), POISON)
        memory.bind(step, data=data, expected=expected, report=report, **PLAIN)()
        assert memory.read_reports(report, 1)[0].peak == 3


def test_a_reference_that_writes_nothing_passes_nothing():
    (reference,) = planted(PADDED, "none")

    class Idle(type(reference)):
        def steps(self, problem, device):
            return [replace(step, arguments={**step.arguments, "batch": 0}) for step in super().steps(problem, device)]

    idle = Idle(target=reference.target, spec=reference.spec, fault="none")
    with closing(Verifier(runtime(), PADDED, idle)) as verifier:
        assert verifier.verify(KernelCandidate(reference)).outcome == "wrong"
