"""The problems that the vLLM plug-in asks for, and no others. client/vllm finds the same in the engine's own layers."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from ...kernels.launch import ceil_div
from ...kernels.ranges import Tunable
from ...kernels.scalings import SCALE_BLOCK
from ...kernels.vllm_engine import CONTEXT, MAX_DECODED, MAX_ROUTED_TOKENS, decode_fields, prefill_fields, write_fields
from .layers import Attention, Experts, Layer, Linear, Norm, Routing, Scheme
from .problems import Fields, Plain, Tokens

MAX_SEQUENCES = 1024  # vLLM's default on the largest GPUs
_GATES = ("swiglu", "geglu", "geglu_tanh")
# The models whose rotary embedding is known to turn the two halves of a whole head. A config does not say.
_TURN_HALVES = ("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")


@dataclass(frozen=True)
class Vllm(Plain):
    def problems(self, before: Layer | None, layer: Layer, after: Layer | None) -> Iterable[Tunable]:
        if self.model.dtype == "fp32":
            return
        if isinstance(layer, Attention) and self.has_flash_attention(layer):
            yield from self.cache_write(before, layer)
        yield from super().problems(before, layer, after)

    def rows(self, for_each_token: int) -> str:
        low, high = self.tokens
        return (
            super().rows(for_each_token) if for_each_token else str(Tokens(*map(min, (low, high), [MAX_SEQUENCES] * 2)))
        )

    def linear(self, layer: Linear, *, normed: bool) -> Iterator[Tunable]:
        if not self.takes(layer):
            return
        scheme, quantises = layer.scheme, self.quantises(layer)
        if scheme and scheme.input_scale == "block128":  # vLLM adds the bias afterwards
            layer = replace(layer, bias=False)
        for problem in super().linear(
            replace(layer, role="other") if layer.role == "kv_up" else layer, normed=not quantises
        ):
            yield problem
            fuses = layer.activation in _GATES and not layer.bias and (quantises or not (scheme and scheme.input_dtype))
            if problem.op == "gemm" and fuses and normed:  # a shared expert, which is not, lies in no graph
                gated = problem.fields | {"epilogue": layer.activation}
                yield self.problem("gemm", **gated)
                if quantises and self.model.dtype == "bf16" and layer.n % (2 * SCALE_BLOCK) == 0:
                    yield self.problem(
                        "gemm", **gated | {"out_dtype": gated["dtype"], "scale_c": "block128_transposed"}
                    )

    def takes(self, layer: Linear) -> bool:
        """Routers and the first projection of latent attention are classes with kernels of their own."""
        own_class = layer.role == "router" or (layer.role == "qkv" and self.is_latent and len(layer.weights) > 1)
        return not (own_class or layer.batch > 1 or layer.fp32) and _is_known(layer.scheme)

    def quantises(self, layer: Linear) -> bool:
        """vLLM's block kernel on Hopper quantises its own input, so ours has to."""
        return self.has_wgmma and layer.scheme is not None and layer.scheme.input_scale == "block128"

    def gemm_types(self, layer: Linear) -> Fields:
        fields, scheme = super().gemm_types(layer), layer.scheme
        by_token = scheme is not None and scheme.input_scale == "tensor" and not scheme.static and self.arch[:2] == "sm"
        return fields | {"scale_a": "row"} if by_token else fields

    def norm(self, layer: Norm, reader: Linear | None) -> Iterator[Tunable]:
        """Inductor fuses the others with what is around them."""
        if (layer.kind, layer.weight, layer.rows) != ("rms", "plain", 1) or not layer.residual:
            return
        quantises = reader is not None and self.takes(reader) and self.quantises(reader)
        if quantises or not (reader and reader.scheme and reader.scheme.input_dtype):
            yield from super().norm(layer, reader)

    def attention(self, layer: Attention) -> Iterator[Tunable]:
        known = not layer.sinks and (not self.model.kv_dtype or self.model.dtype == "bf16")
        if not (known and self.has_flash_attention(layer)):
            return
        (low, high), sizes = self.tokens, (layer.heads, layer.kv_heads, layer.head_dim)
        own: Fields = {"window": layer.window, "scale": layer.scale, "softcap": layer.softcap}
        own["dtype"] = self.model.kv_dtype or self.model.dtype  # vLLM quantises the queries for an fp8 cache
        for fields in decode_fields(*sizes) if low <= MAX_DECODED else ():
            yield self.problem("attention", batch=str(Tokens(low, min(high, MAX_DECODED))), **own, **fields)
        prompt, mixed = prefill_fields(*sizes)
        if high > 1:
            yield self.problem("attention", seq_q=f"{low}..{high}", **own, **prompt)
        if high > 1 and low <= 2 * CONTEXT:
            halves = f"{ceil_div(low, 2)}..{min(ceil_div(high, 2), CONTEXT)}"
            yield self.problem("attention", seq_q=halves, **own, **mixed)

    def has_flash_attention(self, layer: Attention) -> bool:
        """On other GPUs than Hopper, vLLM has other back ends."""
        return self.has_wgmma and layer.causal and not layer.latent and layer.v_dim == layer.head_dim

    def cache_write(self, before: Layer | None, layer: Attention) -> Iterator[Tunable]:
        if self.model.config.get("model_type") in _TURN_HALVES and not self.model.kv_dtype:
            fields = write_fields(layer.heads, layer.kv_heads, layer.head_dim)
            fields |= {"norm": "rms", "eps": before.eps} if isinstance(before, Norm) else {}
            yield self.problem("kv_write", tokens=str(self.tokens), **fields)

    def experts(self, layer: Experts) -> Iterator[Tunable]:
        scheme = layer.scheme
        known = scheme is None or (scheme.dtype, scheme.scale) == ("fp8", "block128") or _is_weight_only(scheme)
        if not known or layer.activation not in _GATES or layer.bias or layer.experts % self.ranks_of(layer):
            return
        yield self.moe(replace(layer, routing=Routing()))
        if self.tokens.low <= MAX_ROUTED_TOKENS and layer.routing.routing != "given" and self.ranks_of(layer) == 1:
            # vLLM's routers give logits in the model's type, and it scales the output and not the weights.
            wide = self.model.config.get("moe_router_dtype") == "float32"
            routing = replace(layer.routing, routed_scale=1.0, logits_dtype="fp32" if wide else self.model.dtype)
            few = replace(self, tokens=Tokens(self.tokens.low, min(self.tokens.high, MAX_ROUTED_TOKENS)))
            yield few.moe(replace(layer, routing=routing))

    def ranks_of(self, layer: Experts) -> int:
        """That share out its whole experts."""
        return self.over.ranks if layer.local_experts < layer.experts else 1


def _is_weight_only(scheme: Scheme) -> bool:
    return scheme.dtype == "uint4" and not scheme.input_dtype


def _is_known(scheme: Scheme | None) -> bool:
    if scheme is None:
        return True
    eight_bits = scheme.dtype == scheme.input_dtype == "fp8" and scheme.scale != "block32"
    return eight_bits or _is_weight_only(scheme)
