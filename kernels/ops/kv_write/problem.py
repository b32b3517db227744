"""Normalise and rotate each head of Q and K, and write K and V into a paged cache."""

import random
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field

from ...arithmetic import maximum
from ...dtypes import DTYPES
from ...errors import FieldError
from ...launch import ceil_div
from ...problem import Size, Stride, check_bytes
from ...quantisation import WHOLE, Quantisation
from ...tensor import Tensor
from ..built_in import BuiltIn
from ..norm.problem import DEFAULT_EPS

_TABLE_ROWS = 512  # in tuning; the caller's table may have any number


class KvWrite(BuiltIn):
    op: ClassVar[str] = "kv_write"
    compiled: ClassVar[tuple[str, ...]] = ("dtype", "kv_dtype", "norm", "rotary")
    ranging: ClassVar[tuple[str, ...]] = ("tokens",)

    tokens: Size
    heads: Size
    kv_heads: Annotated[Size | None, Field(description="Default: heads")] = None
    head_dim: Size
    dtype: Literal["fp16", "bf16"]
    kv_dtype: Annotated[Literal["fp8", "fp8_fnuz"] | None, Field(description="Of the cache; default dtype")] = None
    norm: Annotated[Literal["none", "rms", "plus_one"], Field(description="plus_one scales by 1 + weight")] = "none"
    eps: Annotated[float, Field(ge=1e-30, le=1)] = DEFAULT_EPS
    rotary: Annotated[Literal["halves", "pairs", "none"], Field(description="Which elements turn together")] = "halves"
    rotary_dim: Annotated[Size | None, Field(description="The first elements of a head turn; default all")] = None
    page_size: Size = 16
    q_token_stride: Annotated[Stride | None, Field(description="Strides, in elements; default packed")] = None
    k_token_stride: Stride | None = None
    v_token_stride: Stride | None = None
    cache_page_stride: Annotated[Size | None, Field(description="Of both caches")] = None
    cache_token_stride: Size | None = None
    cache_head_stride: Size | None = None

    def canonical(self) -> dict[str, Any]:
        if self.rotary != "none" and (self.turned % 2 or self.turned > self.head_dim):
            raise FieldError("rotary_dim", f"must be even and at most head_dim, {self.head_dim}")
        cache = self.cache("k")
        reach = 1
        for stride, size in sorted(axis for axis in zip(cache.strides, cache.shape, strict=True) if axis[1] > 1):
            if stride < reach:
                raise FieldError("cache_page_stride", "and the cache's other strides must keep its elements apart")
            reach += (size - 1) * stride
        spans = [tensor.span for tensor in (cache, *map(self.operand, "qkv"))]
        check_bytes(self, maximum(*spans, self.rows * self.head_dim), self.dtype)
        line = self.key_heads * self.head_dim
        defaults = {"kv_heads": self.heads, "rotary_dim": self.head_dim, "q_token_stride": self.heads * self.head_dim}
        defaults |= dict.fromkeys(("k_token_stride", "v_token_stride", "cache_token_stride"), line)
        defaults |= {"cache_page_stride": self.page_size * line, "cache_head_stride": self.head_dim}
        short: dict[str, Any] = {name: None for name, default in defaults.items() if self.__dict__[name] == default}
        short |= {"eps": DEFAULT_EPS} if self.norm == "none" else {}
        return short | ({"rotary_dim": None} if self.rotary == "none" else {})

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def turned(self) -> int:
        """Elements of a head that the rotary embedding changes."""
        return 0 if self.rotary == "none" else self.rotary_dim or self.head_dim

    @property
    def rows(self) -> int:
        """Heads of Q, K and V over all tokens."""
        return self.tokens * (self.heads + 2 * self.key_heads)

    @property
    def pages(self) -> int:
        """In tuning; the caller's pool may have any number."""
        return ceil_div(self.tokens, self.page_size) + 1

    @property
    def fusible(self) -> bool:
        return True

    @property
    def flops(self) -> int:
        return 6 * self.tokens * (self.heads + self.key_heads) * self.head_dim

    @property
    def traffic_bytes(self) -> int:
        cached = 2 * self.key_heads * (2 + DTYPES[self.kv_dtype or self.dtype].bytes)
        return self.tokens * (self.head_dim * (4 * self.heads + cached) + 2 * self.turned)

    def operand(self, name: str) -> Tensor:
        heads, stride = self.heads if name == "q" else self.key_heads, self.__dict__[f"{name}_token_stride"]
        strides = (heads * self.head_dim if stride is None else stride, self.head_dim, 1)
        return Tensor(name, self.dtype, (self.tokens, heads, self.head_dim), strides)

    def cache(self, name: str) -> Tensor:
        shape, line = (self.pages, self.page_size, self.key_heads, self.head_dim), self.key_heads * self.head_dim
        outer = (self.cache_page_stride or self.page_size * line, self.cache_token_stride or line)
        strides = (*outer, self.cache_head_stride or self.head_dim, 1)
        return Tensor(f"{name}_cache", self.dtype, shape, strides, "updated")

    def tensors(self) -> Sequence[Tensor]:
        tensors = [*map(self.operand, "qkv"), Tensor.packed("slots", "int64", (self.tokens,), "index", self._slots)]
        if self.rotary != "none":
            tensors.append(Tensor.packed("positions", "int64", (self.tokens,), "index", self._positions))
            tensors.append(Tensor.packed("cos_sin", self.dtype, (_TABLE_ROWS, self.turned)))
        if self.norm != "none":
            tensors += [Tensor.packed(f"{name}_weight", self.dtype, (self.head_dim,)) for name in "qk"]
        for name in "kv":
            if self.kv_dtype is None:
                tensors.append(self.cache(name))
            else:
                stored = Quantisation(self.kv_dtype, (WHOLE,) * 4)
                tensors += self.cache(name).quantised(stored, f"{name}_scale", static=True)
        return [*tensors, Tensor.packed("out", self.dtype, (self.tokens, self.heads, self.head_dim), "output")]

    def _slots(self, seed: int) -> list[int]:
        """Past seed 0 some tokens only pad the batch, and have no slot."""
        generator = random.Random(seed)
        slots = generator.sample(range(self.pages * self.page_size), self.tokens)
        return [-1 if seed and generator.random() < 0.2 else slot for slot in slots]

    def _positions(self, seed: int) -> list[int]:
        return random.Random(seed).choices(range(_TABLE_ROWS), k=self.tokens)

    @classmethod
    def examples(cls) -> Sequence[Self]:
        shape: dict[str, Any] = {"tokens": 24, "heads": 4, "kv_heads": 2, "head_dim": 128}
        return [
            cls(**shape, dtype="bf16"),
            cls(**shape, dtype="bf16", norm="rms", kv_dtype="fp8"),
            cls(**shape, dtype="fp16", norm="plus_one", rotary="pairs", rotary_dim=64),
        ]

    def probes(self) -> Sequence[Self]:
        """Only a large `eps` shows whether it was added."""
        fields: dict[str, Any] = {name: getattr(self, name) for name in self.compiled}
        fields |= {"tokens": 37, "heads": 3, "eps": 0.25}
        by_head: dict[str, Any] = {"cache_page_stride": 2136, "cache_token_stride": 136, "cache_head_stride": 696}
        return [
            type(self)(**fields, kv_heads=1, head_dim=130, rotary_dim=100, page_size=1),
            type(self)(
                **fields, head_dim=136, rotary_dim=48, page_size=5, q_token_stride=1448, k_token_stride=488, **by_head
            ),
        ]
