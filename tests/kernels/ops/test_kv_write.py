"""Writing a KV cache: the key, the kernels against the reference, and the reference against PyTorch."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rigs.checking import DEVICES, assert_right, runtime
from rigs.simulator import assert_simulated
from tilepick.kernels.errors import FieldError
from tilepick.kernels.ops.kv_write import KvWrite
from tilepick.kernels.problem import make_problem
from tilepick.profiler.providers.pytorch import VendorCandidate
from tilepick.profiler.verify import Verifier

PLAIN, NARROW, PAIRS = EXAMPLES = KvWrite.examples()


def test_defaults_that_are_spelled_out_leave_the_key_alone():
    assert PLAIN.replace(rotary_dim=128, q_token_stride=512, cache_page_stride=4096, eps=0.5) == PLAIN


@pytest.mark.parametrize(
    ("field", "value"), [("rotary_dim", 7), ("rotary_dim", 130), ("cache_page_stride", 256), ("tokens", 1 << 36)]
)
def test_a_bad_field_is_named(field, value):
    with pytest.raises(FieldError) as error:
        make_problem("kv_write", PLAIN.fields | {field: value})
    assert error.value.field == field


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "example",
    [NARROW, *(pytest.param(each, marks=pytest.mark.slow) for each in (PLAIN, PAIRS, PLAIN.replace(rotary="none")))],
    ids=str,
)
def test_every_instance_passes_its_probes(device, example):
    for probe in example.probes():
        assert_right(probe, on=runtime(device))


@pytest.mark.parametrize("device", DEVICES)
@settings(derandomize=True, deadline=None, max_examples=15, database=None)
@given(tokens=st.integers(1, 40), kv_heads=st.integers(1, 4), quarters=st.integers(1, 32), page_size=st.integers(1, 20))
def test_any_sizes(device, quarters, **drawn):
    assert_right(NARROW.replace(rotary_dim=4 * quarters, **drawn), on=runtime(device))


@pytest.mark.slow
@pytest.mark.sampled(1)
@pytest.mark.parametrize("arch", ["gfx942", "gfx1100", "sm90"])
def test_in_the_simulator(arch):
    assert_simulated(arch, NARROW.replace(tokens=5))


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("problem", EXAMPLES, ids=str)
def test_pytorch_computes_the_same_function(device, problem):
    pytest.importorskip("torch")
    on = runtime(device)
    verifier = Verifier(on, problem, problem.reference(on.target))
    verdict = verifier.verify(VendorCandidate(problem.op, "torch"))
    verifier.close()
    assert verdict.outcome == "ok", verdict.detail
