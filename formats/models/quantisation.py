"""Which layers a checkpoint quantises, and how, as each quantiser writes it down."""

import fnmatch
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, product

from ...kernels.dtypes import DTYPES
from .. import values
from ..report import RowError
from .config import Config
from .layers import Experts, Layer, Linear, Model, Scheme

_ADVICE = "give the type to tune for with --dtype"
_IGNORE_LISTS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules", "exclude")
# A list names modules as the checkpoint's files do, and Transformers renames some as it loads them.
_ROOTS = ("model.", "language_model.model.", "model.language_model.", "thinker.model.", "backbone.", "")
_ALIASES = ((".mlp.", ".mlp."), (".mlp.", ".block_sparse_moe."), (".mlp.", ".ffn."), (".self_attn.", ".attn."))
_FEW_PATTERNS = 16
_ONE_EXPERT = ("", ".down_proj", ".0.down_proj", ".0.w2")


class Modules:
    """Those that a list names: by whole parts of their path, by a shell pattern, or by a regular expression."""

    def __init__(self, entries: Iterable[object]) -> None:
        texts = [entry for entry in entries if isinstance(entry, str)]
        self._everything = "Linear" in texts
        self._paths = {text.strip(".") for text in texts}
        globs = [text for text in texts if "*" in text and not text.startswith("re:")]
        patterns = [text[3:] for text in texts if text.startswith("re:")]
        patterns += [fnmatch.translate(glob + end) for glob in globs for end in ("", ".*")]
        try:
            self._patterns = [re.compile(pattern) for pattern in patterns]
        except re.error as error:
            raise RowError(f"its quantisation has a regular expression that is not valid: {error}") from None

    def include(self, spellings: Sequence[str]) -> bool:
        if self._everything or any(pattern.match(name) for name in spellings for pattern in self._patterns):
            return True
        paths = [name.split(".") for name in spellings]
        runs = (".".join(parts[start:end]) for parts in paths for end in range(len(parts) + 1) for start in range(end))
        return not self._paths.isdisjoint(runs)


Rule = tuple[Modules, Scheme | None]  # the first that includes a layer decides
_ALL = Modules(["Linear"])


def _spellings(name: str, ends: Sequence[str] = ("",)) -> list[str]:
    root = next(root for root in sorted(_ROOTS, key=len, reverse=True) if name.startswith(root))
    names = (other + name.removeprefix(root) + end for other, end in product(_ROOTS, ends))
    return list(dict.fromkeys(each.replace(*alias) for each, alias in product(names, _ALIASES)))


def _scheme(dtype: str, group: object, *, inputs: tuple[str, object] | None = None, **flags: bool) -> Scheme:
    """A group is a size along K, or tensor, row or block128."""

    def scaling(dtype: str, group: object, of_input: bool) -> str:
        if dtype == "uint4":
            known = {"32": "group32", "64": "group64", "128": "group128", "row": "channel"}
        elif dtype == "fp4":
            known = {"32": "block32"}
        else:
            known = {"tensor": "tensor", "row": "row", "block128": "block128", "32": "block32" * (dtype != "int8")}
            known |= {"128": "block128"} if of_input else {}
        if not known.get(str(group)):
            what = "NVFP4" if (dtype, group) == ("fp4", 16) else f"{dtype} in groups of {str(group)[:20]}"
            raise RowError(f"{what} has no problem key: {_ADVICE}")
        return known[str(group)]

    dtype = "uint4" if dtype == "int4" else dtype  # a symmetric one is stored with a zero point of 8
    scheme = Scheme(dtype, scaling(dtype, group, False), zero_points=flags.get("zeros", False) and dtype == "uint4")
    if inputs is None:
        return scheme
    return replace(scheme, input_dtype=inputs[0], input_scale=scaling(*inputs, True), static=flags.get("static", False))


def _alike(dtype: str, group: object, *, static: bool = False) -> Scheme:
    return _scheme(dtype, group, inputs=(dtype, group), static=static)


def _blocks(shape: object) -> str:
    return "block128" if shape == [128, 128] else str(shape)


def _fp8(stated: Config) -> Iterator[Rule]:
    blocks = stated.first("weight_block_size")
    group = 32 if blocks == [1, 32] else _blocks(blocks) if blocks else "tensor"
    yield _ALL, _alike("fp8", group, static=stated.first("activation_scheme") == "static")


def _mxfp4(stated: Config) -> Iterator[Rule]:
    yield Modules(["experts"]), _scheme("fp4", 32)


def _integers(stated: Config, zeros: bool) -> Scheme:
    bits, group = stated.size("bits", "w_bit"), stated.first("group_size", "q_group_size")
    if bits not in (4, 8):
        raise RowError(f"weights of {bits} bits have no problem key: {_ADVICE}")
    return _scheme(f"int{bits}", "row" if group in (-1, None) else group, zeros=zeros)


def _awq(stated: Config) -> Iterator[Rule]:
    yield _ALL, _integers(stated, stated.flag("zero_point", True))


def _gptq(stated: Config) -> Iterator[Rule]:
    for pattern in (dynamic := stated.part("dynamic")).values:
        own = Config({**stated.values, **dynamic.part(pattern).values})
        modules = Modules([f"re:{pattern.removeprefix('-:').removeprefix('+:')}"])
        yield modules, None if pattern.startswith("-:") else _integers(own, not own.flag("sym", True))
    yield _ALL, _integers(stated, not stated.flag("sym", True))


def _compressed_tensors(stated: Config) -> Iterator[Rule]:
    def operand(tensor: Config) -> tuple[str, object]:
        dtype = values.dtype("weights", f"{tensor.first('type')}{tensor.first('num_bits')}".replace("float", "fp"))
        strategies = {"token": "row", "channel": "row", "block": _blocks(tensor.first("block_structure"))}
        group = tensor.first("group_size")
        return dtype, strategies.get(str(tensor.first("strategy")), "row" if group == -1 else group or "tensor")

    groups = [stated.part("config_groups").part(name) for name in stated.part("config_groups").values]
    for group in sorted(groups, key=lambda group: "Linear" in group.items("targets")):  # a name beats a class
        weights, inputs = group.part("weights"), group.part("input_activations")
        flags = {"zeros": not weights.flag("symmetric", True), "static": not inputs.first("dynamic")}
        dtype, size = operand(weights)
        scheme = _scheme(dtype, size, inputs=operand(inputs) if inputs.values else None, **flags)
        yield Modules(group.items("targets") or ["Linear"]), scheme


def _quark(stated: Config) -> Iterator[Rule]:
    def operand(tensor: Config) -> tuple[str, object]:
        dtype = values.dtype("quant_config", str(tensor.first("dtype") or "").removesuffix("_e2m1"))
        schemes = {"per_tensor": "tensor", "per_channel": "row", "per_block": "block128"}
        return dtype, schemes.get(str(tensor.first("qscheme")), tensor.first("group_size"))

    def scheme(layer: Config) -> Scheme | None:
        weight, inputs = layer.part("weight"), layer.part("input_tensors")
        if not weight.values:
            return None
        flags = {"zeros": not weight.flag("symmetric", True), "static": not inputs.flag("is_dynamic")}
        dtype, size = operand(weight)
        return _scheme(dtype, size, inputs=operand(inputs) if inputs.values else None, **flags)

    for pattern in (layers := stated.part("layer_quant_config")).values:
        yield Modules([pattern]), scheme(layers.part(pattern))
    yield _ALL, scheme(stated.part("global_quant_config"))


def _model_optimizer(stated: Config) -> Iterator[Rule]:
    def scheme(name: str) -> Scheme:
        groups = {"FP8": "tensor", "FP8_PER_CHANNEL_PER_TOKEN": "row", "FP8_PB_WO": "block128", "MXFP8": 32}
        if name not in groups:
            raise RowError(f"{name[:40]} has no problem key: {_ADVICE}")
        return _alike("fp8", groups[name], static=name == "FP8")

    if stated.first("quant_algo") != "MIXED_PRECISION":
        yield _ALL, scheme(str(stated.first("quant_algo")))
    by_algorithm: dict[str, list[str]] = {}
    for name in (layers := stated.part("quantized_layers")).values:
        by_algorithm.setdefault(str(layers.part(name).first("quant_algo")), []).append(name)
    yield from ((Modules(names), scheme(algorithm)) for algorithm, names in by_algorithm.items())


_METHODS: dict[str, Callable[[Config], Iterable[Rule]]] = {
    "fp8": _fp8,
    "fbgemm_fp8": lambda _: [(_ALL, _alike("fp8", "row"))],
    "mxfp4": _mxfp4,
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "quark": _quark,
    "modelopt": _model_optimizer,
}


def has_simple_lists(stated: Config) -> bool:
    """Whether matching its modules takes little time, whoever wrote it."""
    text = json.dumps(stated.values)
    schemes = sum(len(stated.part(name).values) for name in ("config_groups", "layer_quant_config"))
    return '"re:' not in text and not stated.part("dynamic").values and text.count("*") + schemes <= _FEW_PATTERNS


def method_of(stated: Config) -> str:
    return "modelopt" if stated.first("quant_algo") else str(stated.first("quant_method") or "")


def _rules(config: Config, stated: Config, dtype: str) -> Iterator[Rule]:
    method = method_of(stated)
    yield Modules(stated.items(*_IGNORE_LISTS)), None
    if dtype.startswith("fp8") and method == "fp8":
        yield from (
            (modules, scheme and replace(scheme, dtype=dtype, input_dtype=dtype)) for modules, scheme in _fp8(stated)
        )
    elif dtype in ("int4", "uint4"):
        yield _ALL, _scheme(dtype, 128)
    elif dtype:
        yield _ALL, _alike(dtype, "row" if DTYPES[dtype].bits == 8 else 32)
    elif method in _METHODS:
        if config.text.first("expert_dtype") == "fp4":
            yield from _mxfp4(stated)
        yield from _METHODS[method](stated)
    elif stated.values:
        raise RowError(f"the quantisation {method[:40]!r} is not read: {_ADVICE}")


def quantised(model: Model, dtype: str = "") -> Model:
    """`dtype`, of under 16 bits, takes the place of the checkpoint's scheme. Routers and logits stay as they are."""
    config = Config(model.config)
    stated = config.part("quantization_config")
    if not stated.values and not dtype:
        return model
    rules = list(_rules(config, stated, dtype))

    def scheme_of(name: str, ends: Sequence[str] = ("",)) -> Scheme | None:
        spellings = _spellings(name, ends)
        return next((scheme for modules, scheme in rules if modules.include(spellings)), None)

    def quantise(layer: Layer) -> Iterator[Layer]:
        if isinstance(layer, Experts):
            yield replace(layer, scheme=scheme_of(layer.name, _ONE_EXPERT))
        elif isinstance(layer, Linear) and layer.quantisable and layer.role != "logits":
            # Weights of different types cannot be merged.
            for scheme, group in groupby(layer.weights, lambda weight: scheme_of(weight.name)):
                weights = tuple(group)
                activation = layer.activation if weights == layer.weights else ""
                yield replace(layer, weights=weights, scheme=scheme, activation=activation)
        else:
            yield layer

    cache = stated.first("kv_cache_quant_algo", "kv_cache_scheme")
    fp8_cache = cache == "FP8" or (
        isinstance(cache, dict) and (cache.get("type"), cache.get("num_bits")) == ("float", 8)
    )
    layers = tuple(part for layer in model.layers for part in quantise(layer))
    return replace(model, layers=layers, kv_dtype="fp8" if fp8_cache else "")
