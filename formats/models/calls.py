"""The calls that a traced model made, and the layers that follow from how their results flow into each other.

Tensor parallelism is Megatron's. A product that adds to the residual stream has a slice of K on each rank. Those that
feed it, or its attention, have a slice of the columns. The rest are whole on every rank.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import NamedTuple

from .layers import Attention, Experts, Layer, Linear, Norm, Role, Routing, Weight

GATED = {"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu_tanh"}
# What the routings of `moe` are made of. With anything else, the model routes by itself.
_ROUTING_STEPS = frozenset({
    "sigmoid", "softmax", "topk", "gather", "sum", "max", "div", "mul", "scale", "shift", "bias",
    "scatter", "masked_fill", "bitwise_not", "eq",
})  # fmt: skip


class Step(NamedTuple):
    """An operator that a call's result went through before the next call."""

    name: str
    number: float = 0  # its constant, such as a factor or topk's k
    shape: tuple[int, ...] = ()  # of its first input


@dataclass(eq=False)
class Call:
    layer: Layer
    sources: frozenset["Call"] = frozenset()  # the nearest calls upstream; none for one that reads the residual stream
    input_id: int = 0
    parts: tuple[frozenset["Call"], ...] = ()  # of attention: the sources of Q, of K and of V
    readers: list["Call"] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    joins_stream: bool = False
    is_router: bool = False

    @property
    def linear(self) -> Linear:
        assert isinstance(self.layer, Linear)
        return self.layer

    @property
    def is_linear(self) -> bool:
        return isinstance(self.layer, Linear)

    @property
    def name(self) -> str:
        return self.layer.weights[0].name if isinstance(self.layer, Linear) else self.layer.name

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def attention(self) -> "Call | None":
        """The one that reads it, and whose module it lies in. A later layer's may share its keys."""
        readers = (reader for reader in self.readers if isinstance(reader.layer, Attention))
        return next((each for each in readers if self.is_linear and self.name.startswith(f"{each.name}.")), None)

    def routes(self, choices: frozenset["Call"]) -> bool:
        """Whether it makes the logits of experts whose ids and weights, if they are given any, have these sources."""
        return self in choices if choices else any(step.name == "topk" for step in self.steps)

    @property
    def reduces(self) -> bool:
        """Whether it ends an attention block or an MLP."""
        inner = self.is_linear and any(not isinstance(source.layer, Experts) for source in self.sources)
        return inner and self.joins_stream and not any(reader.is_linear for reader in self.readers)

    @cached_property
    def is_split(self) -> bool:
        """Whether each rank has a slice of its result."""
        if not self.is_linear or self.is_router:
            return isinstance(self.layer, Attention)
        if any(reader.is_linear and reader.is_split for reader in self.readers):
            return False  # it is the first half of a low-rank product
        return bool(self.attention) or any(reader.reduces for reader in self.readers)


def routing_of(router: Call, experts: int, logits_dtype: str) -> Routing:
    names = [step.name for step in router.steps]
    scores = [name for name in names if name in ("sigmoid", "softmax")]
    if len(scores) != 1 or "topk" not in names or not _ROUTING_STEPS.issuperset(names) or "mul" in names:
        return Routing()
    scores_first = names.index(scores[0]) < names.index("topk")
    choices = [step for step in router.steps if step.name == "topk" and len(step.shape) == 2]
    grouped = choices[0] if len(choices) == 2 else Step("", 1, (1,))
    if not 1 <= len(choices) <= 2 or choices[-1].shape[-1] != experts:
        return Routing()
    return Routing(
        scores[0],
        renormalise="div" in names or (scores[0] == "softmax" and not scores_first),
        routed_scale=float(prod(step.number for step in router.steps if step.name == "scale")),
        groups=grouped.shape[-1],
        top_groups=int(grouped.number),
        routing_bias="bias" in names,
        logits_dtype=logits_dtype,
    )


def layers_of(calls: Sequence[Call]) -> tuple[Layer, ...]:
    groups: dict[object, list[Call]] = {}
    for call in calls:
        groups.setdefault(_merging_key(call), []).append(call)
    ordered = list(groups.values())
    return tuple(layer for at, group in enumerate(ordered) for layer in _layers(group, ordered[at + 1 : at + 2]))


def _layers(group: list[Call], following: list[list[Call]]) -> Iterator[Layer]:
    call, layer = group[0], group[0].layer
    if isinstance(layer, Norm):
        shared = any(source.is_split for source in call.sources)
        is_one_head = layer.rows == 1 and any(_kv_heads(source) == 1 for source in call.sources)
        feeds_next = bool(following and following[0][0].is_linear and set(call.readers) == set(following[0]))
        yield replace(layer, split=shared and not is_one_head, feeds_next=feeds_next)
    elif isinstance(layer, Attention):
        if expansion := _expansion(call):
            (compression,) = expansion.sources
            layer = replace(layer, latent=expansion.linear.k, rotary=compression.linear.n - expansion.linear.k)
        yield layer
    elif isinstance(layer, Linear):
        role = _role(call)
        yield replace(
            layer,
            role=role,
            weights=tuple(map(_weight, group)),
            activation=_activation(group) if role == "up" else "",
            split_k=call.reduces or any(source.is_split for source in call.sources),
            kv_heads=max(map(_kv_heads, group)),
            quantisable=layer.quantisable and role != "router",
        )
    else:
        yield layer


def _expansion(attention: Call) -> Call | None:
    """Of latent attention: the one layer that makes K and V from the cache, whose other columns go straight into K."""
    _, keys, values = attention.parts
    if len(values) == 1 and (call := next(iter(values))).is_linear and len(call.sources) == 1:
        return call if keys == {call, *call.sources} and all(each.is_linear for each in keys) else None
    return None


def _fed_attention(call: Call) -> Call | None:
    """The attention that it feeds, maybe through the second half of a low-rank product."""
    fed = (each.attention for each in (call, *call.readers) if each.module == call.module)
    return next(filter(None, fed), None)


def _merging_key(call: Call) -> object:
    """The same for the layers that engines merge: Q, K and V; or a gate and an up projection."""
    if not call.is_linear or call.sources:
        return call
    alike = call.input_id, call.module, call.linear.bias, call.linear.fp32
    if attention := _fed_attention(call):
        return (*alike, attention, call.is_split if _expansion(attention) else None)
    if len(call.readers) == 1 and _is_mlp(down := call.readers[0]):
        return (*alike, down)
    return call


def _is_mlp(down: Call) -> bool:
    """Whether its input is an element-wise function of one or two products."""
    if not down.reduces or not all(source.is_linear and not source.sources for source in down.sources):
        return False
    widths = sorted(source.linear.n for source in down.sources)
    return widths in ([down.linear.k], [2 * down.linear.k], [down.linear.k] * 2)


def _role(call: Call) -> Role:
    if call.linear.role == "logits":
        return "logits"
    if call.is_router:
        return "router"
    if call.reduces:
        return "down" if _is_mlp(call) else "output"
    if attention := _fed_attention(call):
        return "qkv" if not call.sources else "q_up" if call in attention.parts[0] else "kv_up"
    return "up" if len(call.readers) == 1 and _is_mlp(call.readers[0]) else "other"


def _kv_heads(call: Call) -> int:
    """Those that it makes, where they may be fewer than the ranks."""
    attention = call.attention
    if (
        not attention
        or not call.is_split
        or _expansion(attention)
        or call not in attention.parts[1] | attention.parts[2]
    ):
        return 0
    assert isinstance(attention.layer, Attention)
    return attention.layer.kv_heads


def _weight(call: Call) -> Weight:
    (weight,) = call.linear.weights
    kv_columns = 0
    if (heads := _kv_heads(call)) and (attention := call.attention) and isinstance(attention.layer, Attention):
        widths = zip(attention.parts[1:], (attention.layer.head_dim, attention.layer.v_dim), strict=True)
        shared = heads * sum(width for part, width in widths if call in part)
        kv_columns = min(shared, weight.n) if call in attention.parts[0] else weight.n
    return replace(weight, split=call.is_split or call.linear.role == "logits", kv_columns=kv_columns)


def _activation(group: Sequence[Call]) -> str:
    names = [step.name for step in group[0].steps]
    if sum(call.linear.n for call in group) == group[0].readers[0].linear.k:
        return names[0] if len(names) == 1 and names[0] in ("relu", *GATED) else ""
    others = sorted(step.name for call in group[1:] for step in call.steps)
    steps = [name for name in (*names, *others) if name != "mul"]
    return GATED.get(steps[0], "") if len(steps) == 1 else ""
