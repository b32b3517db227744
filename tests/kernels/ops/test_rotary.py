"""The rotary embedding's keys, its reference against NumPy, and its kernels against the reference."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rigs.checking import DEVICES, assert_right, runtime
from rigs.references import reference_and_operands
from rigs.simulator import AMD_TARGETS, assert_simulated
from tilepick.kernels.errors import FieldError
from tilepick.kernels.ops.rotary import Rotary
from tilepick.kernels.problem import make_problem, parse_key
from tilepick.kernels.targets import TARGETS

seeded = settings(derandomize=True, deadline=None, max_examples=30, database=None)
strides = st.sampled_from([None, None, 0, 8, 129, 4096])
problems = st.builds(
    Rotary,
    batch=st.integers(1, 3),
    heads=st.integers(1, 5),
    tokens=st.integers(1, 70),
    head_dim=st.sampled_from([2, 6, 24, 64]),
    dtype=st.just("bf16"),
    own_tables=st.booleans(),
    layout=st.sampled_from(["bshd", "bhsd"]),
    x_batch_stride=strides,
    x_head_stride=strides,
    x_token_stride=strides,
)


def test_spellings_of_one_problem_have_one_key():
    sizes = {"heads": 4, "tokens": 1, "head_dim": 64, "dtype": "bf16"}
    spelled_out = Rotary(**sizes, layout="bhsd", own_tables=True, x_batch_stride=9, x_head_stride=64, x_token_stride=7)
    assert spelled_out.key == Rotary(**sizes).key == "rotary:heads=4,tokens=1,head_dim=64,dtype=bf16"


@pytest.mark.parametrize(("field", "value"), [("head_dim", 7), ("tokens", 1 << 36), ("dtype", "int8")])
def test_bad_fields_are_named(field, value):
    with pytest.raises(FieldError, match=field):
        make_problem("rotary", {"heads": 4, "tokens": 3, "head_dim": 64, "dtype": "bf16", field: value})


def test_half_a_head_counts_in_31_bits():
    def supported(head_dim):
        problem = Rotary(heads=1, tokens=1, head_dim=head_dim, dtype="bf16")
        return any(kernel.supports(problem) for kernel in problem.kernels(TARGETS["gfx942"]))

    assert supported(1 << 31) and not supported((1 << 33) + 16)


@seeded
@given(problems)
def test_the_reference_turns_pairs_as_complex_numbers(problem):
    assert parse_key(problem.key).key == problem.key
    expected, operands = reference_and_operands(problem)
    first, second = np.split(operands["x"], 2, axis=-1)
    low, high = ((first + 1j * second) * turn for turn in np.split(operands["cos"] + 1j * operands["sin"], 2, axis=-1))
    np.testing.assert_allclose(expected, np.concatenate([low.real, high.imag], axis=-1), rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("device", DEVICES)
@seeded
@given(problems)
def test_any_size_and_strides(device, problem):
    assert_right(problem, on=runtime(device))


@pytest.mark.parametrize("device", DEVICES)
def test_every_instance_passes_a_probe(device):
    example, on = Rotary.examples()[1], runtime(device)
    checked = {name for probe in example.probes() for name in assert_right(probe, on=on)}
    assert checked == {kernel.name for kernel in example.kernels(on.target)}


@pytest.mark.slow
@pytest.mark.parametrize("arch", AMD_TARGETS)
def test_in_the_simulator(arch):
    probe = Rotary.examples()[0].probes()[1]
    assert_simulated(arch, probe, probe.kernels(TARGETS[arch])[-1:])
