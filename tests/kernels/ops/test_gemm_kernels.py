"""GEMM's kernels against its reference, and the reference against NumPy."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rigs.checking import DEVICES, assert_right, runtime
from rigs.references import reference_and_operands
from tilepick.kernels import epilogue
from tilepick.kernels.epilogue import Fusion
from tilepick.kernels.ops.gemm import Gemm
from tilepick.kernels.scalings import FRAGMENTS

SMALL = {"batch": 2, "m": 5, "n": 262, "k": 133}

STAGES = {
    "scale": lambda x, y: x * y,
    "bias": lambda x, y: x + y,
    "residual": lambda x, y: x + y,
    "relu": lambda x, y: np.maximum(x, 0),
    "gelu": lambda x, y: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x, y: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x, y: x / (1 + np.exp(-x)),
    "swiglu": lambda x, y: x / (1 + np.exp(-x)) * y,
}


def spread(scales, scaling, block_rows, rows, k):
    """A factor for each element of a [batch, rows, k] operand."""
    if scaling == "block128":
        return scales.repeat(block_rows, 1).repeat(128, 2)[:, :rows, :k]
    return np.ones((1, 1, 1)) if scaling == "none" else scales.reshape(len(scales), -1, 1)


@pytest.mark.parametrize(
    "fields",
    [
        {"dtype": "bf16", "lda": 140, "ldc": 300, "stride_b": 0},
        {"dtype": "fp16", "layout": "crr", "epilogue": "bias+gelu+residual"},
        {"dtype": "fp32", "layout": "ccr", "epilogue": "scale+gelu_tanh+bias+silu+relu"},
        {"dtype": "fp8", "layout": "rrr", "scale_a": "block128", "scale_b": "block128"},
        {"dtype": "fp8_fnuz", "scale_a": "tensor", "scale_b": "row", "epilogue": "bias+swiglu+residual"},
        {"dtype": "int8", "out_dtype": "int32"},
    ],
    ids=str,
)
def test_the_reference_agrees_with_numpy(fields):
    problem = Gemm(**SMALL, **fields)
    expected, operands = reference_and_operands(problem)
    a = operands["a"] * spread(operands.get("scale_a"), problem.scale_a, 1, problem.m, problem.k)
    b = operands["b"] * spread(operands.get("scale_b"), problem.scale_b, 128, problem.n, problem.k).swapaxes(1, 2)
    x = a @ b
    with np.errstate(over="ignore"):
        for stage in problem.fused.stages:
            x, y = np.split(x, 2, axis=-1) if stage.gated else (x, operands.get(stage.name))
            x = STAGES[stage.name](x, y)
    np.testing.assert_allclose(expected, x, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("example", Gemm.examples(), ids=str)
def test_every_instance_passes_its_probes(device, example):
    for probe in example.probes():
        assert_right(probe, on=runtime(device))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", ["rcr", "rrr", "crr", "ccr"])
@settings(derandomize=True, deadline=None, max_examples=12, database=None)
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 150), st.integers(1, 150), st.integers(1, 300)),
    pads=st.tuples(*[st.sampled_from([0, 1, 8, 24])] * 3),
    unit=st.sampled_from([1, 8]),
    shared_b=st.booleans(),
    align=st.sampled_from([2, 16, 16]),
)
def test_any_size_stride_and_alignment(device, layout, shape, pads, unit, shared_b, align):
    batch, m, n, k = shape
    packed = Gemm(batch=batch, m=m * unit, n=n * unit, k=k * unit, dtype="bf16", layout=layout, align=align)
    if device == "cpu" and packed.flops > 1e8:
        packed = packed.replace(m=m, k=k)
    lds = {name: packed.strides[name] + pad for name, pad in zip(("lda", "ldb", "ldc"), pads, strict=True)}
    assert_right(packed.replace(**lds, stride_b=0 if shared_b else None), on=runtime(device))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1300, 2576, 1152), (7, 20008, 704), (2100, 4104, 72)], ids=str)
def test_more_tiles_than_compute_units(shape):
    assert_right(Gemm(**dict(zip("mnk", shape, strict=True)), dtype="bf16"), on=runtime("gpu"))


def test_fragments_are_those_of_mma_sync():
    """Lane 4g + t has rows g and g + 8, at 2t, 2t + 1, 2t + 8 and 2t + 9 of each 16 along K."""
    shape, order = FRAGMENTS.rearrangement(32, 128)
    packed = np.arange(32 * 128).reshape(shape).transpose(order).reshape(2, 2, 8, 4, 4, 2, 4)
    for strip, tile, g, t, word, half, register in np.ndindex(packed.shape):
        row, k = 16 * strip + g + register % 2 * 8, 64 * tile + 16 * word + 2 * t + register // 2 * 8 + half
        assert packed[strip, tile, g, t, word, half, register] == row * 128 + k


JOINED = [
    {"joined": 3, "n2": 40, "n3": 72, "epilogue": "bias+gelu"},
    {"joined": 2, "n2": 104},
    {"joined": 2, "epilogue": "bias+swiglu"},
]


@pytest.mark.parametrize("fields", JOINED, ids=str)
def test_a_joined_gemm_is_its_linear_layers(fields):
    problem = Gemm(m=5, n=272, k=136, dtype="bf16", **fields)
    suffixes = ("", "2", "3")[: problem.joined]
    for output, suffix in enumerate(suffixes[: len(problem.widths)]):
        expected, operands = reference_and_operands(problem, output=output)
        layers = {each: operands["a"] @ operands[f"b{each}"] + operands.get(f"bias{each}", 0) for each in suffixes}
        last = problem.fused.stages[-1:]
        wanted = STAGES[last[0].name](layers[suffix], layers["2"]) if last else layers[suffix]
        np.testing.assert_allclose(expected, wanted, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fields", JOINED, ids=str)
def test_a_joined_gemm_reads_each_weight_where_it_lies(device, fields):
    for probe in Gemm(m=5, n=272, k=136, dtype="bf16", **fields).probes():
        assert_right(probe, on=runtime(device))


def test_a_stage_that_a_user_adds(monkeypatch):
    leaky = Fusion("leaky", "x < 0 ? x * y : x", operand="scalar")
    monkeypatch.setitem(epilogue.fusions(), "leaky", leaky)
    problem = Gemm(**SMALL, dtype="fp32", epilogue="bias+leaky")
    expected, operands = reference_and_operands(problem)
    x = operands["a"] @ operands["b"] + operands["bias"]
    np.testing.assert_allclose(expected, np.where(x < 0, x * operands["leaky"], x), rtol=1e-6, atol=1e-8)
    assert_right(problem, problem.kernels(runtime().target)[:1])
