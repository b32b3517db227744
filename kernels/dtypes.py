"""Element types."""

from dataclasses import dataclass
from typing import Literal

DtypeName = Literal[
    "fp64", "fp32", "tf32", "fp16", "bf16", "fp8", "bf8", "fp8_fnuz", "bf8_fnuz", "fp4", "int32", "int8", "int4",
    "complex64", "complex128",
]  # fmt: skip


@dataclass(frozen=True, slots=True)
class Dtype:
    name: DtypeName
    bits: int
    numpy: str  # its name in NumPy once ml_dtypes is imported, and in torch
    cpp: str | None  # None: known from imports only, with no kernels of ours

    @property
    def bytes(self) -> int:
        return -(-self.bits // 8)


DTYPES: dict[str, Dtype] = {
    dtype.name: dtype
    for dtype in (
        Dtype("fp64", 64, "float64", None),
        Dtype("fp32", 32, "float32", "f32"),
        Dtype("tf32", 32, "float32", None),
        Dtype("fp16", 16, "float16", "f16"),
        Dtype("bf16", 16, "bfloat16", "bf16"),
        Dtype("fp8", 8, "float8_e4m3fn", "fp8"),
        Dtype("bf8", 8, "float8_e5m2", None),
        Dtype("fp8_fnuz", 8, "float8_e4m3fnuz", "fp8_fnuz"),
        Dtype("bf8_fnuz", 8, "float8_e5m2fnuz", None),
        Dtype("fp4", 4, "float4_e2m1fn", None),
        Dtype("int32", 32, "int32", "i32"),
        Dtype("int8", 8, "int8", "i8"),
        Dtype("int4", 4, "int4", None),
        Dtype("complex64", 64, "complex64", None),
        Dtype("complex128", 128, "complex128", None),
    )
}
