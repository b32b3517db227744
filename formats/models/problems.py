"""A model's layers as problems. `Plain` runs them as serving engines do; an engine overrides what it does otherwise."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from ...kernels.errors import FieldError
from ...kernels.launch import round_up
from ...kernels.ranges import Tunable, make_tunable
from ...kernels.scalings import FRAGMENTS, SCALE_BLOCK
from ...kernels.targets import TARGETS
from ..values import native
from .layers import Attention, Experts, Layer, Linear, Model, Norm, Parallelism, Scheme

MAX_DECODE = 256  # sequences in a step
PAGE_SIZE, LATENT_PAGE_SIZE = 16, 64
VOCABULARY_MULTIPLE = 64

Fields = dict[str, Any]


class Tokens(NamedTuple):
    """Those of a step: one size, or every size from `low` to `high`."""

    low: int
    high: int

    def __str__(self) -> str:
        return str(self.low) if self.low == self.high else f"{self.low}..{self.high}"

    def times(self, factor: int) -> str:
        return str(Tokens(self.low * factor, self.high * factor))

    @property
    def sequences(self) -> "Tokens | None":
        """Of a step in which each token belongs to a sequence of its own."""
        return Tokens(self.low, min(self.high, MAX_DECODE)) if self.low <= MAX_DECODE else None

    @property
    def prompt(self) -> "Tokens | None":
        """Of a step that is one prompt. A single size is a prompt only if it is too large to be a batch."""
        return Tokens(max(self.low, 2), self.high) if self.high > min(self.low, MAX_DECODE) else None


@dataclass(frozen=True)
class Plain:
    """Q, K and V are one weight, as are gate and up, and the cache is paged. These shapes meet engines' own tables."""

    model: Model  # one rank's
    over: Parallelism
    tokens: Tokens
    context: int  # the most keys that a sequence has in decode
    arch: str = ""

    def calls(self) -> Iterator[tuple[Tunable, int]]:
        """Of one step."""
        layers = self.model.layers
        for neighbours, count in Counter(zip((None, *layers), layers, (*layers[1:], None), strict=False)).items():
            yield from ((problem, count) for problem in self.problems(*neighbours))

    def problems(self, before: Layer | None, layer: Layer, after: Layer | None) -> Iterable[Tunable]:
        if isinstance(layer, Linear):
            return self.linear(layer, normed=isinstance(before, Norm) and before.feeds_next)
        if isinstance(layer, Norm):
            return self.norm(layer, after if layer.feeds_next and isinstance(after, Linear) else None)
        return self.attention(layer) if isinstance(layer, Attention) else self.experts(layer)

    def problem(self, op: str, **fields: Any) -> Tunable:
        return make_tunable(op, {"dtype": self.model.dtype, **fields})

    @property
    def has_wgmma(self) -> bool:
        """Its instances want the block scales of activations transposed."""
        return self.arch in TARGETS and "wgmma" in TARGETS[self.arch].features

    def rows(self, for_each_token: int) -> str:
        return self.tokens.times(for_each_token) if for_each_token else str(self.tokens.sequences or 1)

    def linear(self, layer: Linear, *, normed: bool) -> Iterator[Tunable]:
        """`normed` says that the norm before it has quantised its input."""
        n, rows = layer.n, self.rows(layer.rows)
        if layer.role == "kv_up" and self.is_latent:
            if self.tokens.prompt is None:
                return
            rows = str(self.tokens.prompt)
        if layer.role == "logits":  # engines pad the vocabulary before they share it out
            n = -(-round_up(n * self.over.ranks, VOCABULARY_MULTIPLE) // self.over.ranks)
        if not normed and (output := self.quantised_output(layer)):
            yield self.problem("norm", rows=rows, columns=layer.k * layer.batch, kind="none", **output)
        types = self.gemm_types(layer) | ({"out_dtype": "fp32"} if layer.fp32 else {})
        gemm = self.problem("gemm", m=rows, n=n, k=layer.k, batch=layer.batch, epilogue="bias" * layer.bias, **types)
        yield self.in_best_order(gemm, "b_format")

    @property
    def is_latent(self) -> bool:
        return any(isinstance(layer, Attention) and layer.latent for layer in self.model.layers)

    def operand_types(self, scheme: Scheme | None) -> Fields:
        """Under the names that GEMM and grouped GEMM share."""
        if scheme is None:
            return {}
        fields = {"b_dtype": native(scheme.dtype, self.arch), "scale_b": scheme.scale, "out_dtype": self.model.dtype}
        if scheme.input_dtype:
            fields |= {"dtype": native(scheme.input_dtype, self.arch), "scale_a": scheme.input_scale}
        return fields

    def gemm_types(self, layer: Linear) -> Fields:
        if (scheme := layer.scheme) is None:
            return {}
        fields = self.operand_types(scheme) | {"zero_b": scheme.zero_points}
        return fields | {"scale_a_transposed": self.has_wgmma and scheme.input_scale == "block128"}

    def in_best_order(self, problem: Tunable, field: str) -> Tunable:
        """4-bit weights are put into fragments as they load, where the GPU has instances for that order."""
        try:
            packed = make_tunable(problem.op, {**problem.fields, field: "fragments"})
        except FieldError:  # they are not 4-bit weights in whole tiles
            return problem
        return packed if self.has_wgmma and packed.specialisation.kernels(TARGETS[self.arch]) else problem

    def quantised_output(self, reader: Linear | None) -> Fields:
        """The fields of a `norm` that makes this layer's input, if that is quantised in a way that `norm` has."""
        scheme = reader and reader.scheme
        if not (reader and scheme and scheme.input_dtype in ("fp8", "fp8_fnuz", "int8")) or self.model.dtype == "fp32":
            return {}
        fields: Fields = {"out_dtype": native(scheme.input_dtype, self.arch)}
        if scheme.input_scale == "block128" and reader.k % SCALE_BLOCK == 0:
            return fields | {"scale": "block128", "scale_transposed": self.has_wgmma}
        if scheme.input_scale == "tensor" and scheme.static:
            return fields | {"scale": "static"}
        return fields if scheme.input_scale == "row" else {}

    def norm(self, layer: Norm, reader: Linear | None) -> Iterator[Tunable]:
        if self.model.dtype != "fp32":
            fields = {name: getattr(layer, name) for name in ("columns", "kind", "weight", "bias", "residual", "eps")}
            yield self.problem("norm", rows=self.rows(layer.rows), **fields, **self.quantised_output(reader))

    def attention(self, layer: Attention) -> Iterator[Tunable]:
        decodes = layer.causal or layer.prefix
        if decodes and (sequences := self.tokens.sequences):
            yield from self.decode(layer, sequences)
        if prompt := self.tokens.prompt if decodes else self.tokens:
            yield self.prefill(layer, prompt)

    def attention_fields(self, layer: Attention) -> Fields:
        names = ("heads", "kv_heads", "head_dim", "v_dim", "scale", "causal", "window", "softcap", "sinks")
        return {name: getattr(layer, name) for name in names}

    def prefill(self, layer: Attention, prompt: Tokens, **fields: Any) -> Tunable:
        low, high = (min(size, self.model.positions or size) for size in prompt)
        lengths = {"seq_q": str(Tokens(low, high)), "seq_kv": "seq_q" if low < high else low}
        return self.problem("attention", **lengths, **self.attention_fields(layer), **fields)

    def decode(self, layer: Attention, sequences: Tokens) -> Iterator[Tunable]:
        batch, is_range = str(sequences), self.tokens.low < self.tokens.high
        keys = Tokens(min(PAGE_SIZE, self.context) if is_range else self.context, self.context)
        cache = {"page_size": PAGE_SIZE, "kv_dtype": native(self.model.kv_dtype, self.arch) or None}
        if layer.latent:  # the cache stays compressed, and its expansion is folded into the queries and the output
            yield self.problem("gemm", m=batch, n=layer.latent, k=layer.head_dim - layer.rotary, batch=layer.heads)
            yield self.problem("gemm", m=batch, n=layer.v_dim, k=layer.latent, batch=layer.heads)
            cache |= {
                "latent": True,
                "page_size": LATENT_PAGE_SIZE,
                "kv_heads": 1,
                "head_dim": layer.latent + layer.rotary,
                "v_dim": layer.latent,
            }
        yield self.problem("attention", batch=batch, seq_q=1, seq_kv=str(keys), **self.attention_fields(layer) | cache)

    def experts(self, layer: Experts) -> Iterable[Tunable]:
        try:
            return [self.moe(layer)]
        except FieldError:  # `moe` lacks its activation or its types
            return self.expert_products(layer)

    def moe(self, layer: Experts) -> Tunable:
        names = ("experts", "local_experts", "top_k", "hidden", "activation", "bias")
        fields = {name: getattr(layer, name) for name in names} | asdict(layer.routing)
        intermediate = layer.intermediate
        if scheme := layer.scheme:
            if scheme.input_dtype and not scheme.dtype.startswith("fp8"):
                raise FieldError("w_dtype", "moe quantises activations only beside fp8 weights")
            fields |= {
                "w_dtype": native(scheme.dtype, self.arch),
                "scale_w": scheme.scale,
                "zero_w": scheme.zero_points,
            }
            if scheme.dtype in ("uint4", "fp4"):  # engines pad a rank's share, such as gpt-oss's 360, to whole tiles
                intermediate = round_up(intermediate, FRAGMENTS.tile[1])
        moe = self.problem("moe", tokens=str(self.tokens), intermediate=intermediate, **fields)
        return self.in_best_order(moe, "w_format")

    def expert_products(self, layer: Experts) -> Iterator[Tunable]:
        rows = Tokens(*(-(-size * layer.top_k * layer.local_experts // layer.experts) for size in self.tokens))
        fields = {"groups": layer.local_experts, "epilogue": "bias" * layer.bias, **self.operand_types(layer.scheme)}
        for n, k in ((layer.intermediate * (1 + layer.gated), layer.hidden), (layer.hidden, layer.intermediate)):
            yield self.problem("grouped_gemm", m=str(rows), n=n, k=k, **fields)
