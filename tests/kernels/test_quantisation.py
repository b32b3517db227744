import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tilepick.kernels.arrays import dequantised, from_bytes, to_bytes
from tilepick.kernels.ops.gemm import Gemm
from tilepick.kernels.quantisation import WHOLE, Packing, Quantisation
from tilepick.kernels.tensor import Tensor

AWQ = Packing("awq", (1,), (4, 2), (0, 2, 1))


@pytest.mark.parametrize(
    ("scaling", "a", "b", "dtype"),
    [
        ("tensor", (1,), (1,), "fp32"),
        ("row", (2, 5), (2, 130), "fp32"),
        ("block128", (2, 5, 3), (2, 2, 3), "fp32"),
        ("block32", (2, 5, 9), (2, 130, 9), "e8m0"),
    ],
)
def test_gemms_scales_have_their_documented_shapes(scaling, a, b, dtype):
    problem = Gemm(batch=2, m=5, n=130, k=260, dtype="fp8", scale_a=scaling, scale_b=scaling)
    assert problem.key == f"gemm:m=5,n=130,k=260,dtype=fp8,batch=2,scale_a={scaling},scale_b={scaling}"
    assert problem.tensors()[2:4] == [
        Tensor.packed("scale_a", dtype, a, "scale"),
        Tensor.packed("scale_b", dtype, b, "scale"),
    ]


def test_the_earlier_of_two_nibbles_is_the_low_one():
    assert to_bytes([1, -2, 7], "int4") == bytes([0xE1, 0x07])
    assert to_bytes([0.5, -6], "fp4") == bytes([0xF1])
    assert from_bytes(Tensor.packed("w", "int4", (3,)), bytes([0xE1, 0x07])).tolist() == [1, -2, 7]


def test_awqs_order():
    (weights,) = Tensor.packed("w", "uint4", (1, 8)).quantised(Quantisation("uint4", packing=AWQ))
    assert from_bytes(weights, to_bytes([0, 2, 4, 6, 1, 3, 5, 7], "uint4")).tolist() == [list(range(8))]


FACTORS = st.lists(st.integers(1, 4), min_size=1, max_size=3).map(tuple)


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(FACTORS, FACTORS, st.randoms(use_true_random=False))
def test_a_packing_means_the_same_in_cpp_as_in_numpy(lines, along, random):
    count = len(lines) + len(along)
    packing = Packing("drawn", lines, along, tuple(random.sample(range(count), count)))
    rows, length = 2 * packing.tile[0], 3 * packing.tile[1]
    plain = np.arange(rows * length).reshape(rows, length)
    shape, order = packing.rearrangement(rows, length)
    packed = plain.reshape(shape).transpose(order).ravel()
    line, along = np.indices(plain.shape)
    offsets = eval(packing.offset_source().replace("/", "//"), {"line": line, "along": along, "ld": length})
    assert (packed[offsets] == plain).all()
    (tensor,) = Tensor.packed("w", "int32", plain.shape).quantised(Quantisation("int32", packing=packing))
    assert (from_bytes(tensor.transposed(), to_bytes(packed, "int32")) == plain.T).all()


def test_dequantising_by_ragged_groups_with_zero_points():
    weights, scales, zeros = Tensor.packed("w", "uint4", (2, 3)).quantised(Quantisation("uint4", (2,), "fp16", "uint4"))
    assert (scales.name, scales.shape, zeros.name, zeros.dtype) == ("w_scale", (2, 2), "w_zero", "uint4")
    stored = {"w": np.array([[1, 2, 3], [4, 5, 6]]), "w_scale": np.array([[1, 2], [3, 4]]), "w_zero": np.eye(2)}
    assert dequantised(weights, stored).tolist() == [[0, 1, 6], [12, 15, 20]]
    assert dequantised(weights.transposed(), stored | {"w": stored["w"].T}).tolist() == [[0, 12], [1, 15], [6, 20]]


def test_a_kernel_writes_the_scales_of_what_it_writes_unless_they_are_static():
    output, by_row = Tensor.packed("y", "fp8", (4, 8), "output"), Quantisation("fp8", (WHOLE,))
    assert [tensor.role for tensor in output.quantised(by_row)] == ["output", "output"]
    assert [tensor.role for tensor in output.quantised(by_row, static=True)] == ["output", "scale"]


def test_four_bit_lines_as_bytes():
    assert Tensor("b", "fp4", (1, 6, 3), (24, 1, 8)).as_bytes() == Tensor("b", "uint8", (1, 3, 3), (12, 1, 4))
    assert Tensor.packed("b", "fp4", (2, 3)).as_bytes() is None


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (Tensor.packed("w", "int4", (2, 12)), "whole tiles of 1 x 8"),
        (Tensor("w", "int4", (2, 8), (16, 1)), "must be dense"),
        (Tensor.packed("y", "int8", (2, 8), "output"), "is written"),
    ],
)
def test_a_packing_that_does_not_fit_is_refused(tensor, message):
    with pytest.raises(ValueError, match=message):
        tensor.quantised(Quantisation(tensor.dtype, packing=AWQ))
