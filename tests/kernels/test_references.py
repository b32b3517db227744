"""Every field of a key is honoured by its reference, or the problem has none."""

from contextlib import closing, suppress
from typing import get_args

import ml_dtypes
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from rigs.checking import runtime
from rigs.numpy_candidates import NumpyCandidate, RightGemm, scaled
from tilepick.kernels.device import Device
from tilepick.kernels.epilogue import fusions
from tilepick.kernels.kernel import Kernel
from tilepick.kernels.ops.gemm import Gemm
from tilepick.kernels.problem import operations
from tilepick.kernels.support import find_reference
from tilepick.profiler.recipes import Rigour
from tilepick.profiler.verify import Verifier

DEVICE = Device("gfx942", 304)


def seeded(examples):
    return settings(max_examples=examples, deadline=None, derandomize=True, database=None)


def words(annotation):
    """The strings that a field's type names."""
    return [word for part in get_args(annotation) for word in ([part] if isinstance(part, str) else words(part))]


def neighbours(problem):
    """The valid problems that differ from this one in one field."""
    for name, field in type(problem).model_fields.items():
        now = getattr(problem, name)
        numbers = [now + 1, 2 * now] if type(now) in (int, float) else [1, 2, 64, 4096, 1 << 20]
        for value in words(field.annotation) or (fusions() if name == "epilogue" else [not now, *numbers]):
            with suppress(ValueError):
                if (changed := problem.replace(**{name: value})) != problem:
                    yield name, changed


def what_is_checked(problem):
    """All that decides the expected results: the reference's code and arguments, and how the operands are set up."""
    reference = find_reference(problem, DEVICE.target)
    if not isinstance(reference, Kernel):
        return None
    arguments = [step.arguments for step in reference.steps(problem, DEVICE)]
    indices = [list(tensor.contents(0)) for tensor in problem.tensors() if tensor.contents]
    results = [tensor.strides for tensor in problem.tensors() if tensor.written]
    return reference.program.source, arguments, indices, results, problem.alignment_bytes


@pytest.mark.slow
@pytest.mark.parametrize("op", operations())
@seeded(15)
@given(st.data())
def test_a_change_to_any_field_reaches_the_reference(op, data):
    problem = data.draw(st.sampled_from(operations()[op].examples()))
    for _ in range(data.draw(st.integers(0, 2))):
        nearby = [each for _, each in neighbours(problem) if each.flops < 1e9 and find_reference(each, DEVICE.target)]
        problem = data.draw(st.sampled_from(nearby))
    assume(before := what_is_checked(problem))
    changes = [(name, changed) for name, changed in neighbours(problem) if changed.flops < 1e10]
    assert changes and [name for name, changed in changes if what_is_checked(changed) == before] == []


@pytest.mark.parametrize(
    "fields",
    [
        {"b_format": "preshuffled"},
        {"epilogue": "sigmoid"},
        {"b_dtype": "bf8"},
        {"dtype": "int32"},
        {"dtype": "fp8", "out_dtype": "fp8"},
        {"out_dtype": "int32"},
        {"dtype": "int8", "out_dtype": "int32", "scale_a": "row"},
    ],
    ids=str,
)
def test_a_gemm_whose_meaning_is_not_known_has_no_reference(fields):
    assert find_reference(Gemm(**{"m": 8, "n": 8, "k": 8, "dtype": "bf16", **fields}), DEVICE.target) is None


class DropsOneTerm(RightGemm):
    def compute(self, problem, a, **operands):
        a[..., -1] = 0
        return super().compute(problem, a, **operands)


class RoundsItsWeights(NumpyCandidate):
    """As weight-only kernels do, which dequantise for the 16-bit matrix cores."""

    def compute(self, problem, a, b, scale_b):
        weights = scaled(b.swapaxes(1, 2), scale_b, problem.scale_b, 128)
        return a @ weights.astype(ml_dtypes.bfloat16 if problem.dtype == "bf16" else np.float16).swapaxes(1, 2)


def outcomes(problem, *candidates):
    on = runtime()
    with closing(Verifier(on, problem, problem.reference(on.target), rigour=Rigour.EXTREME)) as verifier:
        return [verifier.verify(candidate).outcome for candidate in candidates]


SIZES = {"batch": 2, "m": 9, "n": 131, "k": 203}


@pytest.mark.parametrize(
    "fields",
    [
        {"dtype": "bf16", "b_dtype": "fp16"},
        {"dtype": "bf16", "b_dtype": "int8", "scale_b": "row", "layout": "rrr"},
        {"dtype": "fp16", "b_dtype": "int4", "scale_b": "block128"},
        {"dtype": "fp4", "scale_a": "block32", "scale_b": "block32", "layout": "ccr"},
    ],
    ids=str,
)
def test_gemm_of_two_types_or_of_four_bits(fields):
    problem = Gemm(**SIZES, **fields)
    assert outcomes(problem, RightGemm(), DropsOneTerm()) == ["ok", "wrong"]
    if problem.b_dtype in ("int8", "int4"):
        assert outcomes(problem.replace(k=4099), RoundsItsWeights(), DropsOneTerm()) == ["ok", "wrong"]


TYPES = st.sampled_from(["fp32", "fp16", "bf16", "fp8", "fp8_fnuz", "fp4", "int8", "int4"])
SCALINGS = st.sampled_from(["none", "tensor", "row", "block128", "block32"])


@pytest.mark.slow
@seeded(25)
@given(TYPES, TYPES, st.sampled_from(["fp32", "bf16"]), SCALINGS, SCALINGS, st.sampled_from(["rcr", "rrr", "crr"]))
def test_gemm_of_any_types_and_scalings(a, b, c, scale_a, scale_b, layout):
    problem = Gemm(**SIZES, dtype=a, b_dtype=b, out_dtype=c, scale_a=scale_a, scale_b=scale_b, layout=layout)
    assert outcomes(problem, RightGemm(), DropsOneTerm()) == ["ok", "wrong"]
