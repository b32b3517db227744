"""The norm's keys, its reference against NumPy, and its kernels against the reference."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rigs.checking import DEVICES, assert_right, runtime
from rigs.references import reference_and_operands
from rigs.simulator import AMD_TARGETS, assert_simulated
from tilepick.kernels.errors import FieldError
from tilepick.kernels.ops.norm import Norm
from tilepick.kernels.problem import make_problem, parse_key
from tilepick.kernels.targets import TARGETS

seeded = settings(derandomize=True, deadline=None, max_examples=25, database=None)


@st.composite
def problems(draw):
    example = draw(st.sampled_from(Norm.examples()[1:4]))
    columns = 128 * draw(st.integers(1, 5)) if example.scale == "block128" else draw(st.integers(1, 700))
    ldx = draw(st.sampled_from([None, 0, columns + 8, columns + 1]))
    eps = draw(st.sampled_from([1e-5, 0.5]))
    return example.replace(rows=draw(st.integers(1, 40)), columns=columns, ldx=ldx, eps=eps)


def test_spellings_of_one_problem_have_one_key():
    sizes = {"rows": 4, "columns": 64, "dtype": "bf16", "kind": "none", "out_dtype": "fp8"}
    assert Norm(**sizes, ldx=64, eps=1e-5, weight="none").key == Norm(**sizes).key


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"kind": "none"}, "out_dtype"),
        ({"scale": "static"}, "scale"),
        ({"bias": True}, "bias"),
        ({"scale": "block128", "out_dtype": "fp8"}, "columns"),
        ({"eps": 0}, "eps"),
        ({"rows": 1 << 36}, "rows"),
    ],
)
def test_bad_fields_are_named(fields, named):
    with pytest.raises(FieldError, match=named):
        make_problem("norm", {"rows": 4, "columns": 64, "dtype": "bf16", **fields})


@seeded
@given(problems())
def test_the_reference_agrees_with_numpy(problem):
    assert parse_key(problem.key) == problem
    y, operands = reference_and_operands(problem, output=-2)
    x = operands["x"] + operands.get("residual", 0)
    x = x - x.mean(-1, keepdims=True) if problem.kind == "layer" else x
    weight = operands["weight"] + (problem.weight == "plus_one")
    expected = x / np.sqrt((x * x).mean(-1, keepdims=True) + problem.eps) * weight + operands.get("bias", 0)
    np.testing.assert_allclose(y, expected, rtol=1e-6, atol=1e-7)
    scales, _ = reference_and_operands(problem)
    peaks = abs(expected).reshape(scales.size, -1).max(-1)
    np.testing.assert_allclose(scales.ravel() * (127 if problem.out_dtype == "int8" else 448), peaks, 1e-2, 1e-3)


@pytest.mark.parametrize("device", DEVICES)
@seeded
@given(problems())
def test_any_size_and_stride(device, problem):
    on = runtime(device)
    kernels = [kernel for kernel in problem.kernels(on.target) if kernel.supports(problem)]
    if kernels:
        assert_right(problem, kernels[:1] if device == "cpu" else kernels, on=on)
    else:
        assert problem.scale == "block128" and problem.x_stride % (128 if device == "cpu" else 4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("example", Norm.examples(), ids=str)
def test_every_instance_passes_a_probe(device, example):
    on = runtime(device)
    kernels = example.kernels(on.target)[-1:] if device == "cpu" else example.kernels(on.target)
    probes = [probe for probe in example.probes() if any(kernel.supports(probe) for kernel in kernels)]
    checked = {name for probe in probes for name in assert_right(probe, kernels, on=on)}
    assert checked == {kernel.name for kernel in kernels}


@pytest.mark.slow
@pytest.mark.sampled(3)
@pytest.mark.parametrize("arch", AMD_TARGETS)
@pytest.mark.parametrize("example", Norm.examples()[1:4], ids=str)
def test_in_the_simulator(arch, example):
    probe = example.probes()[-1].replace(rows=5)
    kernels = [kernel for kernel in probe.kernels(TARGETS[arch]) if kernel.supports(probe)]
    shapes = {(kernel.held, kernel.sharers == kernel.threads, kernel.warps > 4): kernel for kernel in kernels[::-1]}
    assert_simulated(arch, probe, list(shapes.values()))
