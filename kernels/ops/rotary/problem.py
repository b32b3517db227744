"""The rotary position embedding of attention's queries and keys: out = x cos + (-second half, first half) sin."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field

from ...arithmetic import maximum
from ...errors import FieldError
from ...problem import Size, Stride, check_bytes
from ...tensor import Tensor
from ..built_in import BuiltIn

STRIDES = ("x_batch_stride", "x_head_stride", "x_token_stride")


class Rotary(BuiltIn):
    op: ClassVar[str] = "rotary"
    ranging: ClassVar[tuple[str, ...]] = ("batch", "tokens")
    compiled: ClassVar[tuple[str, ...]] = ("dtype",)

    batch: Size = 1
    heads: Size
    tokens: Size
    head_dim: Size
    dtype: Literal["fp16", "bf16"]
    own_tables: Annotated[bool, Field(description="Each sequence has its own cos and sin")] = False
    layout: Annotated[Literal["bshd", "bhsd"], Field(description="Of the output, and by default of x")] = "bshd"
    x_batch_stride: Annotated[Stride | None, Field(description="Strides, in elements; default from layout")] = None
    x_head_stride: Stride | None = None
    x_token_stride: Stride | None = None

    def canonical(self) -> dict[str, Any]:
        if self.head_dim % 2:
            raise FieldError("head_dim", "must be even")
        x, *_, out = self.tensors()
        check_bytes(self, maximum(x.span, out.elements), self.dtype)
        axes = zip(STRIDES, out.shape, x.strides, out.strides, strict=False)
        short: dict[str, Any] = {name: None for name, size, given, packed in axes if size == 1 or given == packed}
        short["own_tables"] = self.own_tables and self.batch > 1
        return short | ({"layout": "bshd"} if 1 in (self.heads, self.tokens) else {})

    @property
    def fusible(self) -> bool:
        return True

    @property
    def rows(self) -> int:
        return self.batch * self.heads * self.tokens

    @property
    def flops(self) -> int:
        return 3 * self.rows * self.head_dim

    def tensors(self) -> Sequence[Tensor]:
        """Indexed by batch, head, token and dimension."""
        shape, line = (self.batch, self.heads, self.tokens, self.head_dim), self.head_dim
        inner = (line, self.heads * line) if self.layout == "bshd" else (self.tokens * line, line)
        packed = (self.heads * self.tokens * line, *inner)
        given = (getattr(self, name) for name in STRIDES)
        strides = (default if stride is None else stride for stride, default in zip(given, packed, strict=True))
        table = (self.batch if self.own_tables else 1, 1, self.tokens, line)
        return [
            Tensor("x", self.dtype, shape, (*strides, 1)),
            *(Tensor.packed(name, self.dtype, table) for name in ("cos", "sin")),
            Tensor("out", self.dtype, shape, (*packed, 1), "output"),
        ]

    @classmethod
    def examples(cls) -> Sequence[Self]:
        return [
            cls(batch=2, heads=4, tokens=24, head_dim=64, dtype="bf16"),
            cls(batch=2, heads=4, tokens=24, head_dim=128, dtype="fp16", own_tables=True, layout="bhsd"),
        ]

    def probes(self) -> Sequence[Self]:
        sizes: dict[str, Any] = {"batch": 3, "heads": 5, "tokens": 37, "dtype": self.dtype}
        return [
            type(self)(**sizes, head_dim=6, layout="bhsd"),
            type(self)(**sizes, head_dim=48, own_tables=True, x_batch_stride=9480, x_token_stride=256),
        ]
