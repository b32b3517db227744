"""The names by which problems give the formats of matrices, and the `Quantisation` that each stands for."""

from dataclasses import replace
from functools import cache
from typing import Literal, get_args

from .dtypes import DTYPES
from .errors import FieldError
from .quantisation import WHOLE, Packing, Quantisation

# tensor, row: one fp32 for the matrix, or for each row of A and column of B.
# block128: an fp32 for each 1x128 block of A and 128x128 block of B.
# block32: the MX formats' power of two, for each 32 along K.
# group32 to group128: for 4-bit weights, a scale in the activations' type for each so many along K. channel: for all K.
Scaling = Literal["none", "tensor", "row", "block128", "block32", "group32", "group64", "group128", "channel"]
SCALE_BLOCK = 128
GROUPS = {"group32": 32, "group64": 64, "group128": 128, "channel": WHOLE}

# preshuffled: in an order of another library's. fragments, strips: in those of `packing`, and where the activations
# are wider than 4-bit weights, with the scales as [groups, N].
WeightFormat = Literal["plain", "preshuffled", "fragments", "strips"]

# 4-bit weights as NVIDIA's tensor cores take their left operand. A tile is 16 rows by 64 of K, and each lane has 16
# bytes of it. Each word of those is the lane's fragment for 16 of K, and nibbles i and i + 4 make register i.
FRAGMENTS = Packing("fragments", lines=(2, 8), along=(4, 2, 4, 2), order=(1, 4, 2, 5, 3, 0))

# As CDNA's matrix cores take any type: 16 rows take turns in chunks of 16 bytes.
STRIP_ROWS = 16


@cache
def packing(dtype: str, weight_format: WeightFormat) -> Packing | None:
    if weight_format == "strips":
        return Packing("strips", lines=(STRIP_ROWS,), along=(128 // DTYPES[dtype].bits,), order=(0, 1))
    return FRAGMENTS if weight_format == "fragments" else None


@cache
def quantisation(
    dtype: str,
    scaling: Scaling,
    block_rows: int,
    activations: str = "bf16",
    zero_points: bool = False,
    weight_format: WeightFormat = "plain",
) -> Quantisation:
    """The format of matrices [batch, rows, K]. `block_rows` share a scale of `block128`."""
    groups = {
        "none": None,
        "tensor": (WHOLE, WHOLE, WHOLE),
        "row": (1, WHOLE),
        "block128": (block_rows, SCALE_BLOCK),
        "block32": (1, 32),
        **{name: (1, size) for name, size in GROUPS.items()},
    }
    scale_dtype = "e8m0" if scaling == "block32" else activations if scaling in GROUPS else "fp32"
    zero_point = "uint4" if zero_points else 8 if dtype == "uint4" else 0
    order = packing(dtype, weight_format)
    transposed = order is not None and is_weight_only(activations, dtype, scaling)
    return Quantisation(dtype, groups[scaling], scale_dtype, zero_point, order, transposed)


@cache
def batched_weights(
    dtype: str, scaling: Scaling, activations: str, zero_points: bool = False, weight_format: WeightFormat = "plain"
) -> Quantisation:
    """The format of several experts' weights [experts, N, K], where `tensor` is a scale for each expert."""
    found = quantisation(dtype, scaling, SCALE_BLOCK, activations, zero_points, weight_format)
    return replace(found, group=(WHOLE, WHOLE)) if scaling == "tensor" else found


def scaling_members(a: str, b: str) -> dict[str, int]:
    """The traits that stand for values of `Scaling` in epilogues/scales.hpp."""
    return {"scale_a": get_args(Scaling).index(a), "scale_b": get_args(Scaling).index(b)}


def is_weight_only(activations: str, dtype: str, scaling: Scaling) -> bool:
    """Whether these are 4-bit weights, which a kernel widens to the 16 bits of the activations."""
    if dtype == "uint4":
        return activations in ("fp16", "bf16") and scaling in GROUPS
    # fp16 lacks the range of MXFP4's scales.
    return (activations, dtype, scaling) == ("bf16", "fp4", "block32")


def check_weights(
    activations: str, dtype: str, scaling: Scaling, zero_points: bool, weight_format: WeightFormat, n: int, k: int
) -> None:
    """Refuse what makes no sense for weights [n, k]. The errors name GEMM's fields."""
    if (scaling in GROUPS or dtype == "uint4") and not is_weight_only(activations, dtype, scaling):
        raise FieldError("scale_b", f"{', '.join(GROUPS)} go with uint4 weights and 16-bit activations")
    if zero_points and dtype != "uint4":
        raise FieldError("zero_b", "needs uint4 weights")
    if weight_format == "fragments" and not is_weight_only(activations, dtype, scaling):
        raise FieldError("b_format", "fragments is for 4-bit weights with their scales")
    if order := packing(dtype, weight_format):
        rows, depth = order.tile
        if n % rows or k % depth:
            raise FieldError("b_format", f"{weight_format} needs whole tiles of {rows} along N by {depth} along K")
