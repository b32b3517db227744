"""Numbers, flags and element types, as the tools spell them."""

import math
import re
from typing import get_args

from ..kernels.dtypes import DtypeName
from .report import RowError

_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|[-+]?(inf|infinity|nan)", re.ASCII | re.IGNORECASE)
_FLAGS = dict.fromkeys(("true", "1", "yes", "y", "t"), True) | dict.fromkeys(("false", "0", "no", "n", "f", ""), False)
_SPELLINGS = {
    "fp64": "f64 float64 double",
    "fp32": "f32 float32 float",
    "tf32": "xf32",
    "fp16": "f16 float16 half",
    "bf16": "bfloat16",
    "fp8": "f8 float8_e4m3fn e4m3 fp8_e4m3",
    "bf8": "float8_e5m2 e5m2 fp8_e5m2",
    "fp8_fnuz": "f8_fnuz float8_e4m3fnuz",
    "bf8_fnuz": "float8_e5m2fnuz",
    "fp4": "f4 fp4x2 float4_e2m1fn float4_e2m1fn_x2",
    "int32": "i32",
    "int8": "i8",
    "complex64": "f32_c c10::complex<float>",
    "complex128": "f64_c c10::complex<double>",
}
_DTYPES = {name: name for name in get_args(DtypeName)} | {
    spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings.split()
}
# The only GPUs whose 8-bit floats are the FNUZ types.
_FNUZ_ARCHS = ("gfx940", "gfx941", "gfx942")


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def number(name: str, text: str) -> float:
    if not is_number(text):
        raise RowError(f"{name}: {text[:40]!r} is not a number" if text else f"{name} is missing")
    return float(text)


def integer(name: str, text: str) -> int:
    if text.isascii() and text.isdigit() and len(text) < 19:
        return int(text)
    value = number(name, text)
    if not (math.isfinite(value) and value.is_integer() and abs(value) < 1 << 53):
        raise RowError(f"{name}: {text[:40]!r} is not a whole number in range")
    return int(value)


def flag(name: str, text: str) -> bool:
    if text.lower() not in _FLAGS:
        raise RowError(f"{name}: {text[:40]!r} is neither true nor false")
    return _FLAGS[text.lower()]


def dtype(name: str, text: str) -> str:
    spelling = text.strip().lower().removeprefix("torch.").removesuffix("_r")
    if spelling not in _DTYPES:
        raise RowError(f"{name}: unknown element type {text[:40]!r}" if text else f"{name} is missing")
    return _DTYPES[spelling]


def native(name: str, arch: str) -> str:
    """The type that a tool means by a bare fp8 or bf8 on this architecture."""
    return f"{name}_fnuz" if name in ("fp8", "bf8") and arch in _FNUZ_ARCHS else name


def label(name: str, text: str, most: int = 1000) -> str:
    """Text that will be stored and shown."""
    if not text:
        raise RowError(f"{name} is missing")
    if len(text) > most or not text.isprintable() or "\ufffd" in text:
        raise RowError(f"{name} is not printable UTF-8 text of at most {most} characters")
    return text
