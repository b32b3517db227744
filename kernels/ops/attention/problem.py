"""Attention: out = softmax(scale Q K^T + bias, masked) V, and its gradients."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from math import isclose, prod
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import Field

from ...arithmetic import maximum
from ...dtypes import DTYPES, DtypeName
from ...errors import FieldError
from ...launch import ceil_div
from ...problem import Extents, Size, Stride, check_bytes
from ...tensor import Role, Tensor
from ..built_in import BuiltIn
from . import contents
from .probes import EXAMPLES, MAX_SCALE, MIN_SCALE, probe_fields

Layout = Literal["bshd", "bhsd"]
MaskAxes = Literal["bqk", "bk", "qk", "k", "bhqk", "bhk", "hqk", "hk"]
LAYOUTS: tuple[Layout, ...] = ("bshd", "bhsd")
LOAD_BUCKETS = (3, 6, 12, 25, 50, 75, 100)
MAX_TOKENS = (1 << 31) - 1  # lengths and offsets are int32 tensors


class Axes(NamedTuple):
    """The sizes or strides of an operand's outer axes. In a paged cache `batch` counts pages."""

    batch: int
    token: int
    head: int


_STRIDE_FIELDS = {name: [f"{name}_{axis}_stride" for axis in Axes._fields] for name in "qkv"}
# Whose sizes an operand has, and whose head size.
_LIKE = {"out": "qv", "d_out": "qv"} | {prefix + name: 2 * name for name in "qkv" for prefix in ("", "d_")}


class Attention(BuiltIn):
    """Masks align the last query of a sequence with its last key, as in FlashAttention."""

    op: ClassVar[str] = "attention"
    ranging: ClassVar[tuple[str, ...]] = ("batch", "seq_q", "seq_kv")
    compiled: ClassVar[tuple[str, ...]] = (
        "dtype", "head_dim", "v_dim", "kv_dtype", "varlen", "kv_cache", "lse", "softcap", "sinks",
        "out_dtype", "alibi", "mask", "latent", "direction",
    )  # fmt: skip

    batch: Annotated[Size, Field(description="Sequences")] = 1
    seq_q: Annotated[Size, Field(description="Queries of the longest sequence; 1 for decode")]
    seq_kv: Annotated[Size, Field(description="Keys of the longest sequence")]
    heads: Size
    kv_heads: Annotated[Size | None, Field(description="Default: heads")] = None
    head_dim: Size
    v_dim: Annotated[Size | None, Field(description="Head size of V and the output; default head_dim")] = None
    dtype: DtypeName
    kv_dtype: Annotated[DtypeName | None, Field(description="Of K and V; default dtype")] = None
    out_dtype: Annotated[DtypeName | None, Field(description="Default: dtype, or bf16 if that has 8 bits")] = None
    scaling: Annotated[Literal["tensor", "head"], Field(description="What shares a scale of an 8-bit operand")] = (
        "tensor"
    )
    latent: Annotated[bool, Field(description="The values are the first v_dim elements of the keys")] = False
    direction: Literal["forward", "backward"] = "forward"
    causal: bool = False
    window: Annotated[Size | None, Field(description="A query sees keys less than this far away")] = None
    scale: Annotated[float | None, Field(ge=MIN_SCALE, le=MAX_SCALE, description="Default: head_dim ** -0.5")] = None
    lse: Annotated[bool, Field(description="Also write each row's log-sum-exp")] = False
    varlen: Annotated[bool, Field(description="Sequences of any length are packed one after another")] = False
    q_tokens: Annotated[Size | None, Field(description="Under varlen, all queries; default batch * seq_q")] = None
    kv_tokens: Annotated[Size | None, Field(description="Likewise all keys, where there is no kv_cache")] = None
    kv_cache: Annotated[
        Literal["none", "padded", "paged"], Field(description="Key counts are read from device memory")
    ] = "none"
    page_size: Annotated[Size | None, Field(description="Keys in a page; implies kv_cache=paged")] = None
    table_stride: Annotated[Size | None, Field(description="Between the rows of the page table")] = None
    load: Annotated[int, Field(ge=1, le=100, description="Typical fill of a kv_cache, in percent of seq_kv")] = 100
    softcap: Annotated[float, Field(ge=0, le=1e6, description="Scores become softcap * tanh(score / softcap)")] = 0
    sinks: Annotated[bool, Field(description="Each head has a learned score that joins the softmax")] = False
    alibi: Annotated[bool, Field(description="A score falls by its head's slope for each token of distance")] = False
    mask: Annotated[Literal["none", "bool", "additive"], Field(description="A tensor, as PyTorch's attn_mask")] = "none"
    mask_axes: Annotated[MaskAxes, Field(description="Which of batch, heads, queries and keys the mask has")] = "bqk"
    mask_stride: Annotated[Size | None, Field(description="Between the mask's rows; default seq_kv")] = None
    layout: Annotated[Layout, Field(description="Order of batch, sequence, head and dimension in memory")] = "bshd"
    q_batch_stride: Annotated[Stride | None, Field(description="Strides, in elements; default from layout")] = None
    q_token_stride: Stride | None = None
    q_head_stride: Stride | None = None
    k_batch_stride: Annotated[Stride | None, Field(description="In a paged cache, between pages")] = None
    k_token_stride: Stride | None = None
    k_head_stride: Stride | None = None
    v_batch_stride: Stride | None = None
    v_token_stride: Stride | None = None
    v_head_stride: Stride | None = None

    def canonical(self) -> dict[str, Any]:
        if self.heads % self.key_heads:
            raise FieldError("kv_heads", f"must divide heads, {self.heads}")
        if self.page_size is not None and self.kv_cache == "padded":
            raise FieldError("page_size", "needs kv_cache=paged")
        if self.page_size is None and self.kv_cache == "paged":
            raise FieldError("page_size", "is required with kv_cache=paged")
        cached = self.kv_cache != "none" or self.page_size is not None
        if self.load != 100 and not cached:
            raise FieldError("load", "needs a kv_cache")
        self._check_features(cached)
        defaults: dict[str, Any] = {"kv_heads": self.heads, "v_dim": self.head_dim, "kv_dtype": self.dtype}
        defaults |= {"out_dtype": self._wide_type, "table_stride": self.pages, "mask_stride": self.seq_kv}
        for name, longest, packed in (
            ("q_tokens", self.seq_q, self.varlen),
            ("kv_tokens", self.seq_kv, self.varlen and not cached),
        ):
            defaults[name] = most = self.batch * longest
            if (tokens := self.__dict__[name]) is not None and not packed:
                raise FieldError(name, "needs varlen" if not self.varlen else "does not go with a kv_cache")
            if tokens is not None and tokens > most:
                raise FieldError(name, f"must be at most batch times the longest sequence, {most}")
            if packed and (tokens or most) > MAX_TOKENS:
                raise FieldError(name, "must be under 2^31")
        if self.seq_kv > MAX_TOKENS and cached:
            raise FieldError("seq_kv", "must be under 2^31")

        short: dict[str, Any] = {name: None for name, default in defaults.items() if self.__dict__[name] == default}
        short["load"] = next(bucket for bucket in LOAD_BUCKETS if bucket >= self.load)
        if self.page_size is not None:
            short["kv_cache"] = "paged"
        # Frameworks round the default scale to a float32.
        if self.scale is not None and isclose(self.scale, self.head_dim**-0.5, rel_tol=1e-7):
            short["scale"] = None
        if self.seq_q == 1:
            short["causal"] = False
        if self.window is not None and self.window >= maximum(self.seq_kv, 1 if self.causal else self.seq_q):
            short["window"] = None
        operands = {name: (self.sizes(name), self.strides(name)) for name in ("q", "k", "v", "out")}
        for name, (sizes, strides) in operands.items():
            reach = sum((size - 1) * step for size, step in zip(sizes, strides, strict=True))
            elements = maximum(reach + self.width(name), prod(sizes) * self.width(name))
            check_bytes(self, elements, self.dtype)
        if self.mask != "none":
            check_bytes(self, prod(self.mask_shape[:3]) * self.mask_ld, self.out_type)
            axes = zip("bhq", (self.batch, self.heads, self.seq_q), strict=True)
            kept = [axis for axis, size in axes if axis in (self.mask_axes if size > 1 else "bq")]
            short["mask_axes"] = "".join(kept) + "k"
        if self.scaling == "head" and self.key_heads == 1:
            short["scaling"] = "tensor"
        return short | self._shortest_strides(operands)

    def _check_features(self, cached: bool) -> None:
        masked, backward = self.mask != "none", self.direction == "backward"
        own_values = any(self.__dict__[name] is not None for name in _STRIDE_FIELDS["v"])
        for field, wrong, message in (
            ("table_stride", self.table_stride and not self.page_size, "needs a page_size"),
            ("table_stride", self.table_stride and self.table_stride < self.pages, "must hold seq_kv keys' pages"),
            ("scaling", self.scaling != "tensor" and not self.scaled, "needs an 8-bit operand"),
            ("latent", self.latent and self.width("v") > self.head_dim, "needs a v_dim of at most head_dim"),
            ("latent", self.latent and own_values, "has no V to give strides"),
            ("mask", masked and self.varlen, "does not go with varlen"),
            ("mask", not masked and (self.mask_axes != "bqk" or self.mask_stride), "is needed by its axes or stride"),
            ("mask_stride", self.mask_stride and self.mask_stride < self.seq_kv, "must be at least seq_kv"),
            ("direction", backward and (cached or self.latent), "has no backward pass over a cache, or latent keys"),
            ("lse", backward and self.lse, "is an option of the forward pass; the backward pass always reads it"),
        ):
            if wrong:
                raise FieldError(field, message)

    def _shortest_strides(self, operands: Mapping[str, tuple[Axes, Axes]]) -> dict[str, Any]:
        """Of the layouts that put the output where it is, the one that leaves the fewest strides to spell out."""

        def deviations(name: str, layout: Layout) -> dict[str, int]:
            axes = zip(Axes._fields, *operands[name], self._packed(name, layout), strict=True)
            return {
                f"{name}_{axis}_stride": stride
                for axis, size, stride, packed in axes
                # The caller's pool may hold more pages than one sequence needs.
                if stride != packed
                and not (name == "v" and self.latent)
                and (size > 1 or (axis == "batch" and name in "kv" and self.page_size))
            }

        spellings = [
            {"layout": layout} | deviations("q", layout) | deviations("k", layout) | deviations("v", layout)
            for layout in LAYOUTS
            if not deviations("out", layout)
        ]
        unset = {f"{name}_{axis}_stride": None for name in "qkv" for axis in Axes._fields}
        return unset | min(spellings, key=len)

    @property
    def _wide_type(self) -> str:
        return "bf16" if DTYPES[self.dtype].bits == 8 else self.dtype

    @property
    def out_type(self) -> str:
        return self.out_dtype or self._wide_type

    def type_of(self, name: str) -> str:
        return self.dtype if name == "q" else self.kv_dtype or self.dtype if name in ("k", "v") else self.out_type

    @property
    def scaled(self) -> list[str]:
        """The operands that have 8 bits, and so a scale."""
        return [name for name in ("qk" if self.latent else "qkv") if DTYPES[self.type_of(name)].bits == 8]

    @property
    def plain(self) -> bool:
        """Whether the scores are the scaled products and nothing else, of operands of one type."""
        extras = self.softcap or self.sinks or self.alibi or self.mask != "none"
        return not (extras or self.scaled or self.kv_dtype or self.out_dtype)

    @property
    def sees_all_keys(self) -> bool:
        """Whether only a mask tensor can hide a key."""
        return not self.causal and self.window is None and self.kv_cache == "none"

    @property
    def mask_shape(self) -> tuple[int, int, int, int]:
        sizes = zip("bhq", (self.batch, self.heads, self.seq_q), strict=True)
        batch, heads, queries = (size if axis in self.mask_axes else 1 for axis, size in sizes)
        return batch, heads, queries, self.seq_kv

    @property
    def mask_ld(self) -> int:
        return self.mask_stride or self.seq_kv

    @property
    def table_ld(self) -> int:
        return self.table_stride or self.pages

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def group(self) -> int:
        """Query heads that share a head of K and V."""
        return self.heads // self.key_heads

    @property
    def softmax_scale(self) -> float:
        return self.scale or float(self.head_dim**-0.5)

    @property
    def reach(self) -> tuple[int, int]:
        """How many keys before and after its own position a query sees."""
        unbounded = self.seq_q + self.seq_kv
        before = unbounded if self.window is None else self.window - 1
        return before, 0 if self.causal else before

    @property
    def pages(self) -> int:
        """Entries in a row of the page table."""
        return ceil_div(self.seq_kv, self.page_size or self.seq_kv)

    def width(self, name: str) -> int:
        return self.v_dim or self.head_dim if _LIKE[name][1] == "v" else self.head_dim

    def sizes(self, name: str) -> Axes:
        """Of q, k, v, out or a gradient of one."""
        if _LIKE[name][0] == "q":
            if self.varlen:
                return Axes(1, self.q_tokens or self.batch * self.seq_q, self.heads)
            return Axes(self.batch, self.seq_q, self.heads)
        if self.page_size is not None:
            return Axes(self.batch * self.pages, self.page_size, self.key_heads)
        if self.varlen and self.kv_cache == "none":
            return Axes(1, self.kv_tokens or self.batch * self.seq_kv, self.key_heads)
        return Axes(self.batch, self.seq_kv, self.key_heads)

    def _packed(self, name: str, layout: Layout) -> Axes:
        (_, tokens, heads), width = self.sizes(name), self.width(name)
        inner = (heads * width, width) if layout == "bshd" else (width, tokens * width)
        return Axes(tokens * heads * width, *inner)

    def strides(self, name: str) -> Axes:
        """With the defaults spelled out."""
        name = "k" if name == "v" and self.latent else name
        given = tuple(map(self.__dict__.get, _STRIDE_FIELDS.get(name, ())))
        packed = self._packed(name, self.layout)
        if given in ((), (None, None, None)):
            return packed
        return Axes(*[default if stride is None else stride for stride, default in zip(given, packed, strict=True)])

    @property
    def typical_queries(self) -> int:
        """Of the mean sequence."""
        return ceil_div(self.q_tokens or self.batch * self.seq_q, self.batch)

    @property
    def typical_keys(self) -> int:
        return ceil_div(ceil_div(self.kv_tokens or self.batch * self.seq_kv, self.batch) * self.load, 100)

    @cached_property
    def _scores(self) -> int:
        """Unmasked scores of one head of the mean sequence."""
        queries, keys = self.typical_queries, self.typical_keys
        before, after = self.reach

        def up_to(offset: int) -> int:
            """Pairs whose key is at most `offset` past the query's position."""

            def area(last: int) -> int:
                rising = min(max(last, 0), keys)
                return rising * (rising + 1) // 2 + max(last - keys, 0) * keys

            return area(keys + offset) - area(keys + offset - queries)

        return up_to(after) - up_to(-before - 1)

    @property
    def extents(self) -> Extents:
        """As the product P V, whose inner axis is the keys: block_k and split_k divide those."""
        queries = self.typical_queries
        return Extents(
            self.batch * self.key_heads, queries * self.group, self.width("v"), ceil_div(self._scores, queries)
        )

    @property
    def flops(self) -> int:
        """The backward pass counts five products, as is usual, though a kernel may do more."""
        with_keys, with_values = (3, 2) if self.direction == "backward" else (1, 1)
        return 2 * self.batch * self.heads * self._scores * (with_keys * self.head_dim + with_values * self.width("v"))

    @property
    def traffic_bytes(self) -> int:
        queries, keys = self.typical_queries, self.typical_keys
        keys = min(keys, queries + self.reach[0])
        line_bits = {name: self.width(name) * DTYPES[self.type_of(name)].bits for name in ("q", "k", "v", "out")}
        bits = queries * self.heads * (line_bits["q"] + line_bits["out"])
        bits += keys * self.key_heads * (line_bits["k"] + (0 if self.latent else line_bits["v"]))
        mask_bytes = {"none": 0, "bool": 1, "additive": 2}[self.mask] * prod(self.mask_shape)
        return self.batch * bits // 8 * (2 if self.direction == "backward" else 1) + mask_bytes

    def tensors(self) -> Sequence[Tensor]:
        def operand(name: str, role: Role = "input") -> Tensor:
            shape, strides = (*self.sizes(name), self.width(name)), (*self.strides(name), 1)
            return Tensor(name, self.type_of(name), shape, strides, role)

        tensors = [*map(operand, "qk" if self.latent else "qkv"), *self._indices(), *self._score_terms()]
        batches, queries, heads = self.sizes("q")
        lse = Tensor.packed("lse", "fp32", (batches, heads, queries), "output")
        if self.direction == "forward":
            return [*tensors, operand("out", "output"), *([lse] if self.lse else [])]
        tensors += [operand("out"), replace(lse, role="input", contents=partial(contents.log_sums, self))]
        return [*tensors, operand("d_out"), *(operand(f"d_{name}", "output") for name in "qkv")]

    def _indices(self) -> Iterator[Tensor]:
        def starts(name: str, longest: int, operand: str) -> Tensor:
            values = partial(contents.starts, self.batch, longest, self.sizes(operand).token)
            return Tensor.packed(name, "int32", (self.batch + 1,), "index", values)

        if self.varlen:
            yield starts("q_starts", self.seq_q, "q")
        if self.kv_cache != "none":
            yield Tensor.packed("kv_lengths", "int32", (self.batch,), "index", partial(contents.cache_lengths, self))
        elif self.varlen:
            yield starts("kv_starts", self.seq_kv, "k")
        if self.kv_cache == "paged":
            shape, strides = (self.batch, self.pages), (self.table_ld, 1)
            yield Tensor("page_table", "int32", shape, strides, "index", partial(contents.page_table, self))

    def _score_terms(self) -> Iterator[Tensor]:
        for name in self.scaled:
            shape = (self.key_heads if self.scaling == "head" else 1,)
            yield Tensor(f"{name}_scale", "fp32", shape, (1,), "scale", extreme_exponent=10)
        if self.sinks:
            yield Tensor.packed("sinks", "fp32", (self.heads,))
        if self.alibi:
            yield Tensor.packed("slopes", "fp32", (self.heads,), contents=partial(contents.slopes, self.heads))
        if self.mask != "none":
            dtype, values = "bool" if self.mask == "bool" else self.out_type, partial(contents.mask, self)
            _, heads, queries, _ = self.mask_shape
            strides = (heads * queries * self.mask_ld, queries * self.mask_ld, self.mask_ld, 1)
            yield Tensor("mask", dtype, self.mask_shape, strides, "index", values)

    @classmethod
    def examples(cls) -> Sequence[Self]:
        return [cls(**fields) for fields in EXAMPLES]

    def probes(self) -> Sequence[Self]:
        return [type(self)(**fields) for fields in probe_fields(self)]
