"""What a Hugging Face config says, under the names that different model families give it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from ..kernels.dtypes import DTYPES
from . import values
from .report import RowError
from .source import Source

MAX_LAYERS = 10_000
# A nested config leaves out what equals its family's default, the activation included.
_GATED = ("gemma", "chatglm", "dbrx", "llama", "mistral", "mixtral", "qwen")
_QUARK_SCALINGS = {"per_tensor": "tensor", "per_channel": "row", "per_block": "block128"}


@dataclass(frozen=True, slots=True)
class Config:
    INNER: ClassVar[tuple[str, ...]] = ("intermediate_size", "ffn_hidden_size", "ffn_dim", "n_inner")

    values: Mapping[str, Any]

    def first(self, *names: str) -> Any:
        return next((self.values[name] for name in names if self.values.get(name) is not None), None)

    def flag(self, *names: str) -> bool:
        return self.first(*names) is True

    def size(self, *names: str, default: int | None = None) -> int:
        value = self.first(*names)
        if not value and default is not None:
            return default
        if type(value) is not int or value < 1:
            raise RowError(f"{names[0]} is missing" if value is None else f"{names[0]} is not a positive whole number")
        return value

    def part(self, name: str) -> "Config":
        value = self.values.get(name)
        return Config(value if isinstance(value, dict) else {})

    @property
    def kind(self) -> str:
        return str(self.values.get("model_type", ""))

    @property
    def layers(self) -> int:
        layers = self.size("num_hidden_layers", "n_layer", "n_layers", "num_layers")
        if layers > MAX_LAYERS:
            raise RowError(f"num_hidden_layers is over the limit of {MAX_LAYERS:,}")
        return layers

    @property
    def heads(self) -> int:
        return self.size("num_attention_heads", "n_head", "n_heads")

    @property
    def kv_heads(self) -> int:
        if self.flag("multi_query") and not self.flag("new_decoder_architecture"):
            return 1
        names = "num_key_value_heads", "num_kv_heads", "kv_n_heads", "multi_query_group_num"
        return self.size(*names, default=self.heads)

    @property
    def gated(self) -> bool:
        activation = str(self.first("hidden_act", "hidden_activation", "activation_function", "activation"))
        return activation in ("silu", "swish", "swiglu", "geglu") or self.kind.startswith(_GATED)

    @property
    def experts(self) -> int:
        return self.size("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts", default=0)

    def expert_layers(self) -> int:
        if self.experts < 2:
            return 0
        first = self.size("first_k_dense_replace", "moe_layer_start_index", default=0)
        step = self.size("decoder_sparse_step", "interleave_moe_layer_step", default=1)
        dense, pattern = self.values.get("mlp_only_layers"), self.values.get("moe_layer_freq")
        if isinstance(pattern, list):
            return min(sum(map(bool, pattern)), self.layers)
        every = self.size("moe_layer_freq", default=1)
        layers = [layer for layer in range(first, self.layers) if (layer + 1) % step == 0 and layer % every == 0]
        return sum(not isinstance(dense, list) or layer not in dense for layer in layers)

    def windows(self) -> Counter[int | None]:
        """The attention layers, counted by their sliding window."""
        window = self.size("sliding_window", default=0) or None
        if self.values.get("use_sliding_window") is False:
            window = None
        kinds = self.values.get("layer_types")
        if isinstance(kinds, list):
            softmax = [kind for kind in map(str, kinds) if "attention" in kind and "linear" not in kind]
            return Counter(window if "sliding" in kind else None for kind in softmax)
        if interval := self.size("full_attention_interval", default=0):
            return Counter({None: self.layers // interval})
        period = self.size("sliding_window_pattern", default={"gemma2": 2, "gemma3_text": 6}.get(self.kind, 0))
        return Counter(None if period and (layer + 1) % period == 0 else window for layer in range(self.layers))


class Quantisation(NamedTuple):
    """The type and scale fields of a model's linear layers and of its experts; none where they are not quantised."""

    linear: Mapping[str, str]
    experts: Mapping[str, str]


def quantisation(source: Source, config: Config, dtype: str) -> tuple[str, Quantisation]:
    """The activations' type, and the quantisation. --dtype overrides the config."""

    def both(narrow: str, scale_a: str, scale_b: str) -> dict[str, str]:
        return {"dtype": source.native(narrow), "out_dtype": dtype, "scale_a": scale_a, "scale_b": scale_b}

    def weights(narrow: str, group: object) -> dict[str, str]:
        scaling = {"32": "block32", "128": "block128", "-1": "row", "None": "row"}.get(str(group))
        if scaling is None:
            raise RowError(f"weight groups of {str(group)[:20]} have no problem key: give --dtype")
        return {"b_dtype": source.native(narrow), "scale_b": scaling}

    stated = config.part("quantization_config")
    method = stated.first("quant_method")
    given = values.dtype("--dtype", source.options.dtype) if source.options.dtype else ""
    if given and DTYPES[given].bits >= 16:
        return given, Quantisation({}, {})
    if method == "fp8" and given in ("", "fp8", "fp8_fnuz"):
        scaling = "block128" if stated.first("weight_block_size") else "tensor"
        fields = both(given or "fp8", scaling, scaling)
    elif given:
        scaling = "row" if DTYPES[given].bits == 8 else "block32"
        fields = both(given, scaling, scaling)
    elif not stated.values:
        fields = {}
    elif method == "mxfp4":
        return dtype, Quantisation({}, weights("fp4", 32))
    elif method == "fbgemm_fp8":
        fields = both("fp8", "row", "row")
    elif method in ("awq", "gptq") and stated.first("bits") in (4, 8):
        fields = weights(f"int{stated.first('bits')}", stated.first("group_size"))
    elif method == "compressed-tensors" and (groups := stated.part("config_groups")).values:
        group = groups.part(next(iter(groups.values)))
        weight, activation = group.part("weights"), group.part("input_activations")
        narrow = values.dtype("weights", f"{weight.first('type')}{weight.first('num_bits')}".replace("float", "fp"))
        if not activation.values:
            fields = weights(narrow, weight.first("group_size"))
        elif narrow == "fp4" and weight.first("group_size") != 32:
            raise RowError("NVFP4 has no problem key: give --dtype")
        else:
            scalings = {"tensor": "tensor", "token": "row", "channel": "row"}
            blocks = "block32" if weight.first("group_size") == 32 else "block128"
            fields = both(narrow, *(scalings.get(str(part.first("strategy")), blocks) for part in (activation, weight)))
    elif method == "quark":
        scheme = stated.part("global_quant_config")
        weight, activation = scheme.part("weight"), scheme.part("input_tensors")
        narrow = _quark_dtype(weight)
        if not activation.values:
            fields = {"b_dtype": source.native(narrow), "scale_b": _quark_scaling(weight)}
        else:
            fields = both(_quark_dtype(activation), _quark_scaling(activation), _quark_scaling(weight))
            fields["b_dtype"] = source.native(narrow)
        if stated.first("layer_quant_config"):
            source.report.note("every layer is read with the global quantisation, though some have their own")
    else:
        raise RowError(f"the quantisation {str(method)[:40]!r} is not read: give the type to use with --dtype")
    return dtype, Quantisation(fields, fields)


def _quark_dtype(tensor: Config) -> str:
    return values.dtype("global_quant_config", str(tensor.first("dtype") or "").removesuffix("_e2m1").removeprefix("u"))


def _quark_scaling(tensor: Config) -> str:
    scheme, group = str(tensor.first("qscheme")), tensor.first("group_size")
    if scheme == "per_group" and group in (32, 128):
        return f"block{int(group)}"
    if scheme not in _QUARK_SCALINGS:
        raise RowError(f"Quark's scales {scheme[:20]} (groups of {str(group)[:20]}) have no problem key: give --dtype")
    return _QUARK_SCALINGS[scheme]
