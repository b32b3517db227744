"""The architectures that are read without Transformers. Tests check that tracing gives each the very same layers."""

import math
from collections.abc import Iterator

from ..report import RowError
from .config import Config, Missing
from .layers import Attention, Experts, Layer, Linear, Norm, Routing, Weight


class Llama:
    eps = 1e-6
    kv_heads: int | None = None  # these three are the defaults of Transformers' class, where they are constants
    head_dim: int | None = None
    window: int | None = None
    qk_norms = False
    sinks = False

    def __init__(self, config: Config, dtype: str) -> None:
        self.config, self.dtype = config, dtype
        self.width = config.size("hidden_size")
        self.heads = config.size("num_attention_heads")
        if not config.layers or config.values.get("hidden_act", "silu") != "silu":
            raise Missing("hidden_act is not silu" if config.layers else "num_hidden_layers is missing")

    def layers(self) -> Iterator[Layer]:
        for index in range(self.config.layers):
            name = f"model.layers.{index}"
            yield self.norm(f"{name}.input_layernorm", self.width, residual=index > 0, feeds_next=self.one_qkv)
            yield from self.attention(f"{name}.self_attn", index)
            routed = self.is_routed(index)
            yield self.norm(f"{name}.post_attention_layernorm", self.width, residual=True, feeds_next=not routed)
            yield from self.experts(f"{name}.mlp") if routed else self.mlp(f"{name}.mlp", self.inner)
        yield self.norm("model.norm", self.width, residual=True, feeds_next=True)
        yield Linear("logits", (Weight("lm_head", self.config.size("vocab_size"), True),), self.width, rows=0)

    @property
    def inner(self) -> int:
        return self.config.size("intermediate_size")

    @property
    def one_qkv(self) -> bool:
        return True

    def norm(self, name: str, columns: int, *, rows: int = 1, **flags: bool) -> Norm:
        return Norm(name, columns, self.config.number("rms_norm_eps", self.eps), "rms", "plain", rows=rows, **flags)

    def biases(self) -> tuple[bool, bool, bool]:
        """Of Q, K and V; of attention's output; of the MLP."""
        return self.config.flag("attention_bias"), self.config.flag("attention_bias"), self.config.flag("mlp_bias")

    def window_of(self, index: int) -> int | None:
        return None

    def is_listed_as_sliding(self, index: int, default: bool) -> bool:
        kinds = self.config.items("layer_types")
        if kinds and len(kinds) != self.config.layers:
            raise RowError("layer_types must have an entry for each of num_hidden_layers")
        return kinds[index] == "sliding_attention" if kinds else default

    def attention(self, name: str, index: int) -> Iterator[Layer]:
        config, heads = self.config, self.heads
        kv_heads = config.optional_size("num_key_value_heads", self.kv_heads) or heads
        size = config.optional_size("head_dim", self.head_dim) or max(self.width // heads, 1)
        kv = [Weight(f"{name}.{letter}_proj", kv_heads * size, True, kv_heads * size) for letter in "kv"]
        qkv_bias, output_bias, _ = self.biases()
        yield Linear(
            "qkv", (Weight(f"{name}.q_proj", heads * size, True), *kv), self.width, qkv_bias, kv_heads=kv_heads
        )
        if self.qk_norms:
            yield self.norm(f"{name}.q_norm", size, rows=heads, split=heads > 1)
            yield self.norm(f"{name}.k_norm", size, rows=kv_heads, split=kv_heads > 1)
        yield Attention(name, heads, kv_heads, size, size, size**-0.5, window=self.window_of(index), sinks=self.sinks)
        yield Linear("output", (Weight(f"{name}.o_proj", self.width),), heads * size, output_bias, split_k=True)

    def mlp(self, name: str, inner: int) -> Iterator[Layer]:
        bias = self.biases()[2]
        halves = Weight(f"{name}.gate_proj", inner, True), Weight(f"{name}.up_proj", inner, True)
        yield Linear("up", halves, self.width, bias, "swiglu")
        yield Linear("down", (Weight(f"{name}.down_proj", self.width),), inner, bias, split_k=True)

    def is_routed(self, index: int) -> bool:
        return False

    def experts(self, name: str) -> Iterator[Layer]:
        raise NotImplementedError

    def routed(
        self, name: str, router: str, count: int, inner: int, routing: Routing, activation: str = "swiglu"
    ) -> Iterator[Layer]:
        bias, top_k = activation == "swiglu_clamped", self.config.size("num_experts_per_tok")
        fp32 = routing.logits_dtype == "fp32"
        yield Linear("router", (Weight(f"{name}.{router}", count),), self.width, bias, fp32=fp32, quantisable=False)
        yield Experts(f"{name}.experts", count, count, top_k, self.width, inner, routing, activation, bias=bias)


class Mistral(Llama):
    kv_heads = 8
    window: int | None = 4096

    def biases(self) -> tuple[bool, bool, bool]:
        return False, False, False

    def window_of(self, index: int) -> int | None:
        if self.config.items("layer_types"):
            raise Missing("it has layer_types")
        return self.config.optional_size("sliding_window", self.window)


class Mixtral(Mistral):
    eps = 1e-5
    window = None

    def is_routed(self, index: int) -> bool:
        return True

    def experts(self, name: str) -> Iterator[Layer]:
        count = self.config.size("num_local_experts", "num_experts")
        return self.routed(name, "gate", count, self.inner, Routing("softmax", logits_dtype=self.dtype))


class Qwen2(Llama):
    kv_heads = 32

    def biases(self) -> tuple[bool, bool, bool]:
        return True, False, False

    def is_sliding(self, index: int) -> bool:
        return self.is_listed_as_sliding(index, index >= self.config.size("max_window_layers", default=28, least=0))

    def window_of(self, index: int) -> int | None:
        sliding = self.config.flag("use_sliding_window") and self.is_sliding(index)
        return self.config.optional_size("sliding_window", 4096) if sliding else None


class Qwen3(Qwen2):
    head_dim: int | None = 128
    qk_norms = True

    def biases(self) -> tuple[bool, bool, bool]:
        return self.config.flag("attention_bias"), self.config.flag("attention_bias"), False


class Qwen3Moe(Qwen3):
    kv_heads = 4
    head_dim = None

    def is_sliding(self, index: int) -> bool:
        return True

    def is_routed(self, index: int) -> bool:
        step = self.config.size("decoder_sparse_step", default=1)
        return index not in self.config.items("mlp_only_layers") and (index + 1) % step == 0

    def experts(self, name: str) -> Iterator[Layer]:
        config = self.config
        routing = Routing("softmax", config.flag("norm_topk_prob"), logits_dtype=self.dtype)
        count = config.size("num_experts", "num_local_experts")
        return self.routed(name, "gate", count, config.size("moe_intermediate_size"), routing)


class GptOss(Llama):
    eps = 1e-5
    kv_heads = 8
    head_dim = 64
    sinks = True

    def biases(self) -> tuple[bool, bool, bool]:
        return self.config.flag("attention_bias", True), self.config.flag("attention_bias", True), False

    def window_of(self, index: int) -> int | None:
        sliding = self.is_listed_as_sliding(index, index % 2 == 0)
        return self.config.optional_size("sliding_window", 128) if sliding else None

    def is_routed(self, index: int) -> bool:
        return True

    def experts(self, name: str) -> Iterator[Layer]:
        config = self.config
        if (config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7)) != (1.702, 7):
            raise Missing("its gate has other constants than gpt-oss's")
        count, routing = config.size("num_local_experts", "num_experts"), Routing("softmax", logits_dtype=self.dtype)
        return self.routed(name, "router", count, self.inner, routing, "swiglu_clamped")


class DeepseekV3(Llama):
    @property
    def q_rank(self) -> int | None:
        return self.config.optional_size("q_lora_rank", 1536)

    @property
    def one_qkv(self) -> bool:
        return self.q_rank is not None

    def biases(self) -> tuple[bool, bool, bool]:
        return self.config.flag("attention_bias"), self.config.flag("attention_bias"), False

    def attention(self, name: str, index: int) -> Iterator[Layer]:
        config, heads, bias = self.config, self.heads, self.biases()[0]
        latent = config.size("kv_lora_rank")
        plain, rotary, value = (config.size(f"{part}_head_dim") for part in ("qk_nope", "qk_rope", "v"))
        size, compressed = plain + rotary, Weight(f"{name}.kv_a_proj_with_mqa", latent + rotary)
        if self.q_rank:
            yield Linear("qkv", (Weight(f"{name}.q_a_proj", self.q_rank), compressed), self.width, bias)
            yield Norm(f"{name}.q_a_layernorm", self.q_rank, self.eps, feeds_next=True)
            yield Linear("q_up", (Weight(f"{name}.q_b_proj", heads * size, True),), self.q_rank)
        else:
            yield Linear("qkv", (Weight(f"{name}.q_proj", heads * size, True),), self.width)
            yield Linear("qkv", (compressed,), self.width, bias)
        yield Norm(f"{name}.kv_a_layernorm", latent, self.eps, feeds_next=True)
        yield Linear("kv_up", (Weight(f"{name}.kv_b_proj", heads * (plain + value), True),), latent)
        yield Attention(name, heads, heads, size, value, self.scale(size), latent=latent, rotary=rotary)
        yield Linear("output", (Weight(f"{name}.o_proj", self.width),), heads * value, bias, split_k=True)

    def scale(self, size: int) -> float:
        """YaRN sharpens the softmax as it stretches the positions."""
        rope = self.config.part("rope_scaling", "rope_parameters")
        stretch = 1 if rope.first("rope_type", "type") in (None, "default") else max(rope.number("factor", 1), 1)
        gain = 0.1 * rope.number("mscale_all_dim", 0) * math.log(stretch) + 1
        return float(size**-0.5 * gain * gain)

    def is_routed(self, index: int) -> bool:
        return index >= self.config.size("first_k_dense_replace", default=3, least=0)

    def experts(self, name: str) -> Iterator[Layer]:
        config = self.config
        inner, groups = config.size("moe_intermediate_size"), (config.size("n_group"), config.size("topk_group"))
        scale = config.number("routed_scaling_factor", 2.5)
        routing = Routing("sigmoid", config.flag("norm_topk_prob", True), scale, *groups, routing_bias=True)
        yield from self.routed(name, "gate", config.size("n_routed_experts"), inner, routing)
        yield from self.mlp(f"{name}.shared_experts", inner * config.size("n_shared_experts", default=1))


# By model_type, with the name of the class that a config gives under `architectures`.
ARCHITECTURES: dict[str, tuple[str, type[Llama]]] = {
    "llama": ("LlamaForCausalLM", Llama),
    "mistral": ("MistralForCausalLM", Mistral),
    "mixtral": ("MixtralForCausalLM", Mixtral),
    "qwen2": ("Qwen2ForCausalLM", Qwen2),
    "qwen3": ("Qwen3ForCausalLM", Qwen3),
    "qwen3_moe": ("Qwen3MoeForCausalLM", Qwen3Moe),
    "gpt_oss": ("GptOssForCausalLM", GptOss),
    "deepseek_v3": ("DeepseekV3ForCausalLM", DeepseekV3),
}


def known_layers(config: Config, dtype: str) -> tuple[Layer, ...]:
    """Raises Missing for a config that takes Transformers to read."""
    name, architecture = ARCHITECTURES.get(config.kind, ("", None))
    if architecture is None or config.items("architectures") not in ([], [name]):
        what = (config.architecture or config.kind)[:60]
        raise Missing(f"{what!r} is none of {', '.join(ARCHITECTURES)}")
    return tuple(architecture(config, dtype).layers())
