"""A Hugging Face config.json, as the kernels that an engine launches on one GPU of a tensor-parallel group."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..kernels.errors import FieldError
from ..kernels.problem import make_problem
from . import values
from .format import Call, Format
from .model_config import Config, Quantisation, quantisation
from .report import RowError
from .source import Source

DEFAULT_TOKENS = tuple(1 << power for power in range(14))
MAX_DECODE = 256  # a larger batch of tokens is taken for one prompt
PAGE_SIZE = 16
MAX_CHARACTERS = 1 << 24
_WIDTH = ("hidden_size", "n_embd", "d_model")
_NESTS = ("text_config", "llm_config", "language_config")


@dataclass(frozen=True, slots=True)
class _Step:
    """One forward pass. Projections are merged as vLLM merges them, so that the shapes meet engines' own tables."""

    config: Config
    quantised: Quantisation
    dtype: str
    ranks: int
    tokens: int
    context: int

    @property
    def decoding(self) -> bool:
        return self.tokens <= MAX_DECODE

    @property
    def width(self) -> int:
        return self.config.size(*_WIDTH)

    def share(self, what: str, size: int) -> int:
        if size % self.ranks:
            raise RowError(f"its {size} {what} cannot be split over --tensor-parallel {self.ranks}")
        return size // self.ranks

    def linear(self, n: int, k: int, calls: int, types: Mapping[str, str] | None = None, **fields: Any) -> Call:
        types = self.quantised.linear if types is None else types
        return make_problem("gemm", {"m": self.tokens, "n": n, "k": k, "dtype": self.dtype, **types, **fields}), calls

    def attend(self, calls: int, **fields: Any) -> Call:
        if self.decoding:
            fields |= {"batch": self.tokens, "seq_q": 1, "seq_kv": self.context, "page_size": PAGE_SIZE}
        else:
            fields |= {"seq_q": self.tokens, "seq_kv": self.tokens}
        return make_problem("attention", {**fields, "dtype": self.dtype, "causal": True}), calls

    def calls(self) -> Iterator[Call]:
        config = self.config
        yield from self.latent_attention() if config.size("kv_lora_rank", default=0) else self.attention()
        sparse = config.expert_layers()
        if dense := config.layers - sparse:
            inner = config.size("intermediate_size_mlp", *config.INNER, default=4 * self.width)
            yield from self.feed_forward(inner, dense)
        if sparse:
            yield from self.experts(sparse)
        # Engines pad the vocabulary to a multiple of 64, and compute logits for a prompt's last token only.
        vocabulary = -(-config.size("vocab_size", "padded_vocab_size") // 64) * 64
        yield self.linear(-(-vocabulary // self.ranks), self.width, 1, {}, m=self.tokens if self.decoding else 1)

    def attention(self) -> Iterator[Call]:
        config = self.config
        heads = self.share("attention heads", config.heads)
        # With fewer K and V heads than GPUs, each GPU keeps a copy of one.
        kv_heads = self.share("K and V heads", config.kv_heads) if config.kv_heads >= self.ranks else 1
        size = config.size("head_dim", "kv_channels", default=self.width // config.heads)
        windows = config.windows()
        layers = windows.total()
        biased = config.flag("attention_bias", "qkv_bias", "add_qkv_bias") or config.kind in ("qwen2", "qwen2_moe")
        queries = heads * (2 if config.flag("attn_output_gate") or config.kind == "qwen3_next" else 1)
        yield self.linear((queries + 2 * kv_heads) * size, self.width, layers, epilogue="bias" if biased else "")
        extras = {"softcap": config.values.get("attn_logit_softcapping") or 0, "sinks": config.kind == "gpt_oss"}
        for window, count in windows.items():
            yield self.attend(count, heads=heads, kv_heads=kv_heads, head_dim=size, window=window, **extras)
        yield self.linear(self.width, heads * size, layers)

    def latent_attention(self) -> Iterator[Call]:
        config, layers = self.config, self.config.windows().total()
        heads = self.share("attention heads", config.heads)
        q_rank, kv_rank = config.size("q_lora_rank", default=0), config.size("kv_lora_rank")
        plain, rotary, value = (config.size(f"{name}_head_dim") for name in ("qk_nope", "qk_rope", "v"))
        yield self.linear(q_rank + kv_rank + rotary, self.width, layers)
        yield self.linear(heads * (plain + rotary), q_rank or self.width, layers)
        if self.decoding:  # the cache stays compressed, and its expansion is folded into the queries and the output
            yield self.linear(kv_rank, plain, layers, {}, batch=heads)
            yield self.attend(layers, heads=heads, kv_heads=1, head_dim=kv_rank + rotary, v_dim=kv_rank)
            yield self.linear(value, kv_rank, layers, {}, batch=heads)
        else:
            yield self.linear(heads * (plain + value), kv_rank, layers)
            yield self.attend(layers, heads=heads, head_dim=plain + rotary, v_dim=value)
        yield self.linear(self.width, heads * value, layers)

    def mlp_shapes(self, inner: int) -> list[tuple[int, int]]:
        inner = self.share("feed-forward columns", inner)
        return [(inner * (2 if self.config.gated else 1), self.width), (self.width, inner)]

    def feed_forward(self, inner: int, layers: int) -> Iterator[Call]:
        return (self.linear(n, k, layers) for n, k in self.mlp_shapes(inner))

    def experts(self, layers: int) -> Iterator[Call]:
        config = self.config
        inner = config.size("moe_intermediate_size", *config.INNER)
        rows = self.tokens * config.size("num_experts_per_tok", "experts_per_token", "moe_top_k", "moe_k")
        yield self.linear(config.experts, self.width, layers, {})
        fields = {"groups": config.experts, "m": rows, "dtype": self.dtype, **self.quantised.experts}
        for n, k in self.mlp_shapes(inner):
            yield make_problem("grouped_gemm", {**fields, "n": n, "k": k}), layers
        shared = config.size("n_shared_experts", "num_shared_experts", default=int(config.kind.startswith("llama4")))
        if shared_inner := config.size("shared_expert_intermediate_size", default=shared * inner):
            yield from self.feed_forward(shared_inner, layers)


def _load(source: Source) -> dict[str, Any]:
    lines, size = [], 0
    for _, line in source.lines():
        lines.append(line)
        if (size := size + len(line) + 1) > MAX_CHARACTERS:
            raise source.error(f"is larger than a config's limit of {MAX_CHARACTERS:,} characters")
    try:
        top: dict[str, Any] = json.loads("\n".join(lines))
    except (ValueError, RecursionError) as error:
        raise source.error(f"is not valid JSON: {error}") from None
    nested: dict[str, Any] = next((top[name] for name in _NESTS if isinstance(top.get(name), dict)), {})
    if nested:
        source.report.note("only the language model is read")
    for part in ("attn_config", "ffn_config"):  # DBRX's
        top = {**Config(top).part(part).values, **top}
    return top | {name: value for name, value in nested.items() if value is not None}


def _read(source: Source) -> Iterator[Call]:
    options = source.options
    if options.tensor_parallel < 1:
        raise FieldError("tensor_parallel", "must be at least 1")
    tokens = options.tokens or DEFAULT_TOKENS
    try:
        config = Config(_load(source))
        if config.flag("is_encoder_decoder") or config.kind.endswith(("bert", "berta", "vit")):
            raise RowError("only decoder-only models are read")
        dtype = values.dtype("torch_dtype", str(config.first("dtype", "torch_dtype") or "bf16"))
        # Engines serve an fp32 checkpoint in 16 bits.
        dtype, quantised = quantisation(source, config, "bf16" if dtype == "fp32" else dtype)
        context = min(options.context, config.size("max_position_embeddings", "n_positions", default=options.context))
        if skipped := config.layers - config.windows().total():
            source.report.note(f"{skipped} layers have no softmax attention, and their mixers are left out")
        steps = [_Step(config, quantised, dtype, options.tensor_parallel, count, context) for count in tokens]
        calls = [(problem, count) for step in steps for problem, count in step.calls() if count]
    except (RowError, FieldError) as error:
        raise source.error(str(error)) from None
    source.report.note(
        f"one step each of {', '.join(map(str, tokens))} tokens, on one GPU of {options.tensor_parallel}; "
        f"up to {MAX_DECODE} tokens decode over {context:,} keys"
    )
    yield from calls


def _recognise(source: Source) -> bool:
    text = source.head_text.lstrip()
    return text.startswith("{") and any(f'"{name}"' in text for name in (*_WIDTH, *_NESTS, "model_type"))


FORMAT = Format("Hugging Face config.json", _recognise, workload=_read)
