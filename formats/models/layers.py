"""A model as the layers that one forward pass calls, whichever engine runs it.

Layers that differ only in their names are equal, so a `Counter` of them gives the calls of each.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from ..report import RowError

# qkv: reads the residual stream for attention, also where it only compresses it. q_up, kv_up: expand such a result.
# up: an MLP's first layer, with its gate if it has one. output, down: add to the residual stream.
Role = Literal["qkv", "q_up", "kv_up", "output", "up", "down", "router", "logits", "other"]
_LISTED = 6


def listed(modules: Iterable[str]) -> str:
    """For a note, with one name for those that differ only in a layer's number."""
    names = list(dict.fromkeys(re.sub(r"(?<=\.)\d+\b", "*", name) for name in modules))
    return ", ".join(names[:_LISTED]) + (f" and {len(names) - _LISTED} more" if names[_LISTED:] else "")


@dataclass(frozen=True, slots=True)
class Scheme:
    """How a checkpoint quantises a layer. Its fp8 is that of the GPU, which may be the FNUZ type."""

    dtype: str
    scale: str  # as GEMM's scale_b
    input_dtype: str = ""  # empty where only the weights are quantised
    input_scale: str = "none"
    static: bool = False  # the input's scale is in the checkpoint
    zero_points: bool = False


@dataclass(frozen=True, slots=True)
class Parallelism:
    ranks: int = 1
    experts: bool = False  # each rank has some whole experts, and not a slice of every one

    def share(self, size: int, what: str) -> int:
        if size % self.ranks:
            raise RowError(f"its {size} {what} cannot be split over --tensor-parallel {self.ranks}")
        return size // self.ranks

    def kv_share(self, heads: int) -> int:
        """With fewer K and V heads than ranks, each rank keeps a copy of one."""
        return 1 if self.ranks % heads == 0 else self.share(heads, "K and V heads")


@dataclass(frozen=True, slots=True)
class Weight:
    """One module's matrix [n, k]."""

    name: str = field(compare=False)
    n: int
    split: bool = False  # its columns are shared among the ranks
    kv_columns: int = 0  # those of n that are K and V heads


@dataclass(frozen=True, slots=True)
class Linear:
    """One weight, or several on one input that an engine may merge, such as Q, K and V."""

    role: Role
    weights: tuple[Weight, ...]
    k: int
    bias: bool = False
    activation: str = ""  # the epilogue stage that follows, if we have it: swiglu, gelu ...
    split_k: bool = False  # each rank has a slice of K
    kv_heads: int = 0
    batch: int = 1  # of matrices, each with its own input
    rows: int = 1  # for each token; 0 is one row for each sequence
    fp32: bool = False  # whatever the model's type
    transposed: bool = False  # it is stored as [k, n], as GPT-2's are
    quantisable: bool = True
    scheme: Scheme | None = None

    @property
    def n(self) -> int:
        return sum(weight.n for weight in self.weights)

    def shard(self, over: Parallelism) -> Self:
        def columns(weight: Weight) -> Weight:
            if not weight.split:
                return weight
            if self.role == "logits":
                return replace(weight, n=-(-weight.n // over.ranks))
            kv = weight.kv_columns and weight.kv_columns // self.kv_heads * over.kv_share(self.kv_heads)
            rest = over.share(weight.n - weight.kv_columns, f"columns of {weight.name}")
            return replace(weight, n=rest + kv, kv_columns=kv)

        if self.batch > 1:
            return replace(self, batch=over.kv_share(self.batch))
        k = over.share(self.k, f"inputs of {self.weights[0].name}") if self.split_k else self.k
        kv_heads = self.kv_heads and over.kv_share(self.kv_heads)
        return replace(self, weights=tuple(map(columns, self.weights)), k=k, kv_heads=kv_heads)


@dataclass(frozen=True, slots=True)
class Attention:
    """Latent attention is given as it is after `kv_up`. Its cache has `latent + rotary` columns for each token."""

    name: str = field(compare=False)
    heads: int
    kv_heads: int
    head_dim: int
    v_dim: int
    scale: float
    causal: bool = True
    window: int | None = None
    softcap: float = 0
    sinks: bool = False
    latent: int = 0
    rotary: int = 0
    prefix: bool = False  # it is not causal in a prompt, and yet the model decodes

    def shard(self, over: Parallelism) -> Self:
        return replace(self, heads=over.share(self.heads, "attention heads"), kv_heads=over.kv_share(self.kv_heads))


@dataclass(frozen=True, slots=True)
class Routing:
    """The fields of a `moe` problem that say how logits choose experts."""

    routing: str = "given"  # or softmax, or sigmoid
    renormalise: bool = True
    routed_scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    routing_bias: bool = False
    logits_dtype: str = "fp32"


@dataclass(frozen=True, slots=True)
class Experts:
    """The routed experts. Their router, and any shared expert, are `Linear` layers."""

    name: str = field(compare=False)
    experts: int
    local_experts: int
    top_k: int
    hidden: int
    intermediate: int
    routing: Routing
    activation: str = "swiglu"  # empty if we have no stage for it
    gated: bool = True
    bias: bool = False
    scheme: Scheme | None = None

    def shard(self, over: Parallelism) -> Self:
        if over.experts:  # the first ranks take the remainder
            return replace(self, local_experts=-(-self.experts // over.ranks))
        return replace(self, intermediate=over.share(self.intermediate, "columns of an expert"))


@dataclass(frozen=True, slots=True)
class Norm:
    name: str = field(compare=False)
    columns: int
    eps: float
    kind: str = "rms"  # or layer
    weight: str = "plain"  # or plus_one, or none
    bias: bool = False
    residual: bool = False  # its input is the sum that has just been added to the residual stream
    rows: int = 1  # for each token: the heads, in a norm of Q or K
    split: bool = False  # its input is shared among the ranks
    feeds_next: bool = False  # the next layer is a `Linear`, and nothing else reads its output

    def shard(self, over: Parallelism) -> Self:
        if not self.split:
            return self
        if self.rows > 1:
            return replace(self, rows=over.kv_share(self.rows))
        return replace(self, columns=-(-self.columns // over.ranks))


Layer = Linear | Attention | Experts | Norm


@dataclass(frozen=True, slots=True)
class Model:
    layers: tuple[Layer, ...]  # in the order of their calls
    dtype: str
    positions: int | None = None  # the longest sequence that it takes
    kv_dtype: str = ""  # of its cache, if the checkpoint quantises that
    config: Mapping[str, Any] = field(default_factory=dict, compare=False)  # with any separate quantisation file
    notes: tuple[str, ...] = field(default=(), compare=False)  # what was left out

    def shard(self, over: Parallelism) -> Self:
        """The first rank's part."""
        for layer in self.layers:  # so that an error names the heads, and not a projection's columns
            if isinstance(layer, Attention):
                layer.shard(over)
        return replace(self, layers=tuple(layer.shard(over) for layer in self.layers))
