"""Attention, forward: out = softmax(scale Q K^T, masked) V."""

import random
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from itertools import accumulate
from math import isclose, prod
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import Field

from ...arithmetic import maximum
from ...dtypes import DTYPES, DtypeName
from ...errors import FieldError
from ...launch import ceil_div
from ...problem import Extents, Size, Stride, check_bytes
from ...tensor import Tensor
from ..built_in import BuiltIn

Layout = Literal["bshd", "bhsd"]
LAYOUTS: tuple[Layout, ...] = ("bshd", "bhsd")
LOAD_BUCKETS = (3, 6, 12, 25, 50, 75, 100)
MIN_SCALE, MAX_SCALE = 1e-12, 1e6
MAX_TOKENS = (1 << 31) - 1  # lengths and offsets are int32 tensors


class Axes(NamedTuple):
    """The sizes or strides of an operand's outer axes. In a paged cache `batch` counts pages."""

    batch: int
    token: int
    head: int


_STRIDE_FIELDS = {name: [f"{name}_{axis}_stride" for axis in Axes._fields] for name in ("q", "k", "v", "out")}


class Attention(BuiltIn):
    """Masks align the last query of a sequence with its last key, as in FlashAttention."""

    op: ClassVar[str] = "attention"
    ranging: ClassVar[tuple[str, ...]] = ("batch", "seq_q", "seq_kv")
    compiled: ClassVar[tuple[str, ...]] = (
        "dtype", "head_dim", "v_dim", "kv_dtype", "varlen", "kv_cache", "lse", "softcap", "sinks",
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
    load: Annotated[int, Field(ge=1, le=100, description="Typical fill of a kv_cache, in percent of seq_kv")] = 100
    softcap: Annotated[float, Field(ge=0, le=1e6, description="Scores become softcap * tanh(score / softcap)")] = 0
    sinks: Annotated[bool, Field(description="Each head has a learned score that joins the softmax")] = False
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
        defaults = {"kv_heads": self.heads, "v_dim": self.head_dim, "kv_dtype": self.dtype}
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
        return short | self._shortest_strides(operands)

    def _shortest_strides(self, operands: Mapping[str, tuple[Axes, Axes]]) -> dict[str, Any]:
        """Of the layouts that put the output where it is, the one that leaves the fewest strides to spell out."""

        def deviations(name: str, layout: Layout) -> dict[str, int]:
            axes = zip(Axes._fields, *operands[name], self._packed(name, layout), strict=True)
            return {
                f"{name}_{axis}_stride": stride
                for axis, size, stride, packed in axes
                # The caller's pool may hold more pages than one sequence needs.
                if stride != packed and (size > 1 or (axis == "batch" and name in "kv" and self.page_size))
            }

        spellings = [
            {"layout": layout} | deviations("q", layout) | deviations("k", layout) | deviations("v", layout)
            for layout in LAYOUTS
            if not deviations("out", layout)
        ]
        unset = {f"{name}_{axis}_stride": None for name in "qkv" for axis in Axes._fields}
        return unset | min(spellings, key=len)

    @property
    def plain(self) -> bool:
        """Whether it has none of the features that are keyed for other libraries only."""
        return not (self.kv_dtype or self.softcap or self.sinks)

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
        return self.head_dim if name in "qk" else self.v_dim or self.head_dim

    def sizes(self, name: str) -> Axes:
        """Of q, k, v or out."""
        if name in ("q", "out"):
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
        """Of q, k, v or out, with the defaults spelled out."""
        given = tuple(map(self.__dict__.get, _STRIDE_FIELDS[name]))
        packed = self._packed(name, self.layout)
        if given == (None, None, None):
            return packed
        return Axes(*[default if stride is None else stride for stride, default in zip(given, packed, strict=True)])

    @property
    def _typical_lengths(self) -> tuple[int, int]:
        """Queries and keys of the mean sequence."""
        keys = ceil_div(self.kv_tokens or self.batch * self.seq_kv, self.batch)
        return ceil_div(self.q_tokens or self.batch * self.seq_q, self.batch), ceil_div(keys * self.load, 100)

    @cached_property
    def _scores(self) -> int:
        """Unmasked scores of one head of the mean sequence."""
        queries, keys = self._typical_lengths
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
        queries, _ = self._typical_lengths
        return Extents(
            self.batch * self.key_heads, queries * self.group, self.width("v"), ceil_div(self._scores, queries)
        )

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.heads * self._scores * (self.head_dim + self.width("v"))

    @property
    def traffic_bytes(self) -> int:
        queries, keys = self._typical_lengths
        keys = min(keys, queries + self.reach[0])
        bits = queries * self.heads * DTYPES[self.dtype].bits
        bits += keys * self.key_heads * DTYPES[self.kv_dtype or self.dtype].bits
        return self.batch * bits * (self.head_dim + self.width("v")) // 8

    def tensors(self) -> Sequence[Tensor]:
        def operand(name: str) -> Tensor:
            dtype = self.kv_dtype or self.dtype if name in "kv" else self.dtype
            role: Literal["input", "output"] = "output" if name == "out" else "input"
            return Tensor(name, dtype, (*self.sizes(name), self.width(name)), (*self.strides(name), 1), role)

        def index(name: str, shape: tuple[int, ...], contents: Callable[[int], Sequence[int]]) -> Tensor:
            return Tensor.packed(name, "int32", shape, "index", contents)

        tensors = [operand(name) for name in "qkv"]
        batches, queries, heads = self.sizes("q")
        if self.varlen:
            tensors.append(index("q_starts", (self.batch + 1,), partial(_starts, self.batch, self.seq_q, queries)))
        if self.kv_cache != "none":
            tensors.append(index("kv_lengths", (self.batch,), self._cache_lengths))
        elif self.varlen:
            starts = partial(_starts, self.batch, self.seq_kv, self.sizes("k").token)
            tensors.append(index("kv_starts", (self.batch + 1,), starts))
        if self.kv_cache == "paged":
            tensors.append(index("page_table", (self.batch, self.pages), partial(_shuffled, self.batch * self.pages)))
        if self.sinks:
            tensors.append(Tensor.packed("sinks", "fp32", (heads,)))
        tensors.append(operand("out"))
        if self.lse:
            tensors.append(Tensor.packed("lse", "fp32", (batches, heads, queries), "output"))
        return tensors

    def _cache_lengths(self, seed: int) -> list[int]:
        if seed == 0:
            return _lengths(self.batch, self.seq_kv, self.batch * self._typical_lengths[1], seed)
        return _lengths(self.batch, self.seq_kv, ceil_div(self.batch * self.seq_kv * 4, 7), seed)

    @classmethod
    def examples(cls) -> Sequence[Self]:
        shape: dict[str, Any] = {"seq_q": 128, "seq_kv": 128, "heads": 4, "kv_heads": 2, "causal": True}
        return [
            cls(**shape, head_dim=128, dtype="bf16"),
            cls(**shape, head_dim=64, dtype="fp16", batch=3, varlen=True, lse=True, window=48),
            cls(seq_q=1, seq_kv=128, heads=4, kv_heads=2, head_dim=256, dtype="bf16", batch=2, page_size=16),
        ]

    def probes(self) -> Sequence[Self]:
        compiled = {name: getattr(self, name) for name in self.compiled}
        shapes: list[dict[str, Any]] = [
            # More queries than keys, so the first rows are fully masked.
            {"batch": 1, "seq_q": 203, "seq_kv": 139, "heads": 2, "kv_heads": 1, "causal": True},
            {"batch": 3, "seq_q": 3, "seq_kv": 531, "heads": 6, "kv_heads": 2, "layout": "bhsd"},
            # A large scale makes the peaks move, and with them the earlier sums.
            {"batch": 2, "seq_q": 67, "seq_kv": 405, "heads": 1, "window": 151, "scale": 2},
            {"batch": 1, "seq_q": 1, "seq_kv": 1, "heads": 1},
            # The ends of the scale's range. A mask that is a large negative score fails under the smaller.
            {"batch": 1, "seq_q": 35, "seq_kv": 277, "heads": 1, "causal": True, "scale": MIN_SCALE},
            {"batch": 1, "seq_q": 35, "seq_kv": 277, "heads": 1, "causal": True, "scale": MAX_SCALE},
        ]
        for shape, page_size in zip(shapes, (16, 64, 256, 1, 16, 128), strict=True):
            if self.kv_cache == "paged":
                shape["page_size"] = page_size
            if self.varlen:
                shape["q_tokens"] = max(shape["seq_q"], shape["batch"] * shape["seq_q"] * 3 // 5)
            if self.varlen and self.kv_cache == "none":
                shape["kv_tokens"] = max(shape["seq_kv"], shape["batch"] * shape["seq_kv"] * 4 // 7)
        return [type(self)(**shape, **compiled) for shape in shapes]


def _lengths(count: int, longest: int, total: int, seed: int) -> list[int]:
    """Lengths with this sum. The first is as long as it may be; past seed 0 the second is as short, often empty."""
    generator = random.Random(seed)
    lengths = []
    for left in range(count, 0, -1):
        least, most = max(0, total - (left - 1) * longest), min(longest, total)
        if left == count:
            length = most
        elif seed and left == count - 1:
            length = least
        else:
            length = min(max(round(total / left * generator.uniform(0.5, 1.5)), least), most)
        lengths.append(length)
        total -= length
    return lengths


def _starts(count: int, longest: int, total: int, seed: int) -> list[int]:
    return list(accumulate(_lengths(count, longest, total, seed), initial=0))


def _shuffled(count: int, seed: int) -> list[int]:
    return random.Random(seed).sample(range(count), count)
