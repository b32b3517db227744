"""What stands between two matrix products: residual += x; y = quantise(normalise(residual) * weight + bias)."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field

from ...arithmetic import maximum
from ...errors import FieldError
from ...problem import Size, Stride, check_bytes
from ...quantisation import WHOLE, Quantisation
from ...scalings import SCALE_BLOCK
from ...tensor import Tensor
from ..built_in import BuiltIn

DEFAULT_EPS = 1e-6

_GROUPS = {"row": (1, WHOLE), "block128": (1, SCALE_BLOCK), "static": (WHOLE, WHOLE)}


class Norm(BuiltIn):
    op: ClassVar[str] = "norm"
    compiled: ClassVar[tuple[str, ...]] = ("dtype", "kind", "weight", "bias", "residual", "out_dtype", "scale")
    ranging: ClassVar[tuple[str, ...]] = ("rows",)

    rows: Size
    columns: Size
    dtype: Literal["fp16", "bf16"]
    kind: Annotated[Literal["rms", "layer", "none"], Field(description="none only adds and quantises")] = "rms"
    weight: Annotated[Literal["plain", "plus_one", "none"], Field(description="plus_one is 1 + weight")] = "plain"
    bias: bool = False
    residual: Annotated[bool, Field(description="x is added to it in place, and the sum is normalised")] = False
    eps: Annotated[float, Field(ge=1e-30, le=1)] = DEFAULT_EPS
    out_dtype: Annotated[Literal["fp8", "fp8_fnuz", "int8"] | None, Field(description="Default: dtype")] = None
    scale: Annotated[
        Literal["row", "block128", "static"], Field(description="Of an 8-bit output. A static one is an input")
    ] = "row"
    scale_transposed: Annotated[bool, Field(description="block128 scales are [columns / 128, rows]")] = False
    ldx: Annotated[Stride | None, Field(description="Elements from one row of x to the next; default: columns")] = None

    def canonical(self) -> dict[str, Any]:
        if self.kind == "none" and self.out_dtype is None:
            raise FieldError("out_dtype", "is needed with kind=none, which only quantises")
        if self.scale != "row" and self.out_dtype is None:
            raise FieldError("scale", "needs an 8-bit out_dtype")
        if self.scale_transposed and self.scale != "block128":
            raise FieldError("scale_transposed", "needs scale=block128")
        if self.bias and self.kind != "layer":
            raise FieldError("bias", "needs kind=layer")
        if self.scale == "block128" and self.columns % SCALE_BLOCK:
            raise FieldError("columns", f"must be a multiple of {SCALE_BLOCK} under scale=block128")
        check_bytes(self, self.rows * maximum(self.columns, self.x_stride), self.dtype)
        short: dict[str, Any] = {"ldx": None} if self.ldx == self.columns else {}
        return short | ({"weight": "plain", "eps": DEFAULT_EPS} if self.kind == "none" else {})

    @property
    def x_stride(self) -> int:
        return self.columns if self.ldx is None else self.ldx

    @property
    def weighted(self) -> bool:
        return self.kind != "none" and self.weight != "none"

    @property
    def scaling(self) -> str:
        """`scale`, or `none` for a 16-bit output."""
        return self.scale if self.out_dtype else "none"

    @property
    def fusible(self) -> bool:
        return True

    @property
    def flops(self) -> int:
        return 4 * self.rows * self.columns

    def tensors(self) -> Sequence[Tensor]:
        shape = (self.rows, self.columns)
        vectors = [name for name, given in (("weight", self.weighted), ("bias", self.bias)) if given]
        y = Tensor.packed("y", self.dtype, shape, "output")
        outputs = [y]
        if self.out_dtype:
            quantisation = Quantisation(self.out_dtype, _GROUPS[self.scale], scales_transposed=self.scale_transposed)
            outputs = y.quantised(quantisation, static=self.scale == "static")
        return [
            Tensor("x", self.dtype, shape, (self.x_stride, 1)),
            *(Tensor.packed(name, self.dtype, (self.columns,)) for name in vectors),
            *([Tensor.packed("residual", self.dtype, shape, "updated")] if self.residual else []),
            *outputs,
        ]

    @classmethod
    def examples(cls) -> Sequence[Self]:
        shape: dict[str, Any] = {"rows": 24, "columns": 384}
        return [
            cls(**shape, dtype="bf16"),
            cls(**shape, dtype="bf16", residual=True, out_dtype="fp8"),
            cls(**shape, dtype="fp16", weight="plus_one", residual=True, out_dtype="fp8", scale="block128"),
            cls(**shape, dtype="fp16", kind="layer", bias=True, out_dtype="int8"),
            cls(**shape, dtype="bf16", kind="none", out_dtype="fp8_fnuz", scale="static"),
        ]

    def probes(self) -> Sequence[Self]:
        """Only a large `eps` shows whether it was added."""
        widths = (128, 640) if self.scale == "block128" else (7, 96, 680)
        fields = {name: getattr(self, name) for name in self.compiled}
        probes = [type(self)(**fields, rows=37, columns=width, ldx=width + 128, eps=0.25) for width in widths]
        return [*probes, probes[-1].replace(scale_transposed=True)] if self.scale == "block128" else probes
