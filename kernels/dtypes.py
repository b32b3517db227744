"""Element types."""

from dataclasses import dataclass
from math import inf
from typing import Literal

# What a problem's fields may name. `DTYPES` also has the types of scales, masks and indices.
DtypeName = Literal[
    "fp64", "fp32", "tf32", "fp16", "bf16", "fp8", "bf8", "fp8_fnuz", "bf8_fnuz", "fp4", "int32", "int8", "int4",
    "complex64", "complex128", "uint4",
]  # fmt: skip


@dataclass(frozen=True, slots=True)
class Dtype:
    name: str
    bits: int
    numpy: str  # its name in NumPy once ml_dtypes is imported, and in torch
    cpp: str | None  # None: known from imports only, with no kernels of ours
    # Of the floating types that can be results.
    rounding: float = 0.0  # the most that rounding moves a value between 1 and 2
    smallest_normal: float = 0.0
    largest: float = inf
    # How far a scale can go, as a power of two, and leave itself and what it multiplies inside a narrow type.
    scale_exponent: int | None = None
    # Bytes that spoil a result, for around an input and for a one-byte output that is not written yet. In the floating
    # types they are NaN. Symmetric quantisation never gives int8's -128.
    padding_byte: int = 0xFF
    poison_byte: int = 0xFF

    @property
    def bytes(self) -> int:
        return -(-self.bits // 8)

    @property
    def is_integer(self) -> bool:
        return "int" in self.name or self.name == "bool"


DTYPES: dict[str, Dtype] = {
    dtype.name: dtype
    for dtype in (
        Dtype("fp64", 64, "float64", None),
        Dtype("fp32", 32, "float32", "f32", 2.0**-24, 2.0**-126),
        Dtype("tf32", 32, "float32", None),
        Dtype("fp16", 16, "float16", "f16", 2.0**-11, 2.0**-14, 65504, scale_exponent=10),
        Dtype("bf16", 16, "bfloat16", "bf16", 2.0**-8, 2.0**-126),
        Dtype("fp8", 8, "float8_e4m3fn", "fp8", 2.0**-4, 2.0**-6, 448, scale_exponent=5),
        Dtype("bf8", 8, "float8_e5m2", None),
        Dtype(
            "fp8_fnuz",
            8,
            "float8_e4m3fnuz",
            "fp8_fnuz",
            2.0**-4,
            2.0**-7,
            240,
            scale_exponent=5,
            padding_byte=0x80,
            poison_byte=0x80,
        ),
        Dtype("bf8_fnuz", 8, "float8_e5m2fnuz", None),
        Dtype("fp4", 4, "float4_e2m1fn", "fp4"),
        Dtype("e8m0", 8, "float8_e8m0fnu", "e8m0"),
        Dtype("int64", 64, "int64", "i64"),
        Dtype("int32", 32, "int32", "i32"),
        Dtype("int8", 8, "int8", "i8", padding_byte=0x7F, poison_byte=0x80),
        Dtype("uint8", 8, "uint8", "u8"),
        Dtype("int4", 4, "int4", "i4"),
        Dtype("uint4", 4, "uint4", "u4"),
        Dtype("bool", 8, "bool", "u8"),
        Dtype("complex64", 64, "complex64", None),
        Dtype("complex128", 128, "complex128", None),
    )
}
