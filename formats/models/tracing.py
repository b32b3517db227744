"""A model built by Transformers on the `meta` device, which has shapes and no data, and the calls of its forward pass.

Only Transformers' own classes are built. Code that a config names under `auto_map` is never fetched or run.
"""

import copy
import inspect
import logging
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from transformers.models.auto import configuration_auto, modeling_auto

from ..report import RowError
from . import probes
from .calls import GATED, Call, Step, layers_of, routing_of
from .config import Config
from .layers import Attention, Experts, Layer, Linear, Norm, Routing, Weight

TOKENS = 7  # divides no model's sizes, so a row count shows how it follows the tokens
_IMPLEMENTATION = "tilepick_trace"
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")
_ACTIVATION_MODULES = ("transformers.activations", "torch.nn.modules.activation")
_RECORD = "run it under tilepick.client.torch.record"
_MIXING = (*_PRODUCTS, "convolution", "cumsum")
# Types that checkpoints were published under before Transformers had them, and its own names for them.
_RENAMED = {"minimax_m3": "minimax_m3_vl_text"}

Sources = frozenset[Call]


def _id(tensor: torch.Tensor) -> int:
    """Views share it, so a write through one reaches the others."""
    return int(tensor.untyped_storage()._cdata)


def _tensors(values: Any) -> list[torch.Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    """Follows each tensor back to the residual stream, or to the calls that it came from."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model
        self.calls: list[Call] = []
        self.unread: dict[str, str] = {}  # the class of each module that does work for which we have no problem
        self.names = {module: name for name, module in model.named_modules()}
        self.stack: list[torch.nn.Module] = []
        # These are by storage.
        self.weights = {_id(each): name for name, each in model.named_parameters()}
        self.sources: dict[int, Sources] = {}  # empty for the residual stream
        self.sums: set[int] = set()
        self.norms: dict[int, Call] = {}
        self.alive: list[torch.Tensor] = []  # so that no id is used twice
        self.windows: dict[int, int | None] = {}  # of masks
        self.probed: dict[object, Any] = {}
        for module in self.names:
            self._watch(module)

    def _watch(self, module: Any) -> None:
        kind = type(module)
        module.register_forward_pre_hook(lambda *_: self.stack.append(module))
        module.register_forward_hook(lambda *_: self.stack.__delitem__(-1))
        if getattr(getattr(module, "down_proj", None), "ndim", 0) == 3:
            module.forward = partial(self._experts, module)
        elif "Norm" in kind.__name__:
            module.forward = partial(self._norm, module, copy.copy(module))
        elif kind.__module__.endswith(_ACTIVATION_MODULES) and (
            stage := self._probe(kind, probes.activation_stage, module.forward)
        ):
            module.forward = partial(self._activation, stage, module.forward)

    def _probe(self, key: object, probe: Callable[..., Any], *arguments: Any) -> Any:
        if key not in self.probed:
            with _disable_current_modes():
                self.probed[key] = probe(*arguments)
        return self.probed[key]

    def _sources(self, *tensors: torch.Tensor) -> Sources:
        return frozenset().union(*(self.sources.get(_id(tensor), ()) for tensor in tensors))

    def _mark(self, tensor: torch.Tensor, sources: Sources) -> torch.Tensor:
        self.sources[_id(tensor)] = sources
        self.alive.append(tensor)
        return tensor

    def _record(self, layer: Layer, result: torch.Tensor, *inputs: torch.Tensor) -> Call:
        call = Call(layer, self._sources(*inputs), _id(inputs[0]))
        for source in (*call.sources, *filter(None, [self.norms.get(call.input_id)])):
            source.readers.append(call)
        self.calls.append(call)
        self._mark(result, frozenset([call]))
        return call

    def __torch_dispatch__(self, operator: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:
        name = operator.overloadpacket.__name__.strip("_") if operator is not torch.ops.aten._to_copy.default else ""
        if name == "local_scalar_dense" and arguments[0].is_meta:
            return False  # checks for padding, for packed sequences and for a sequence that outgrows its rotary table
        result = operator(*arguments, **options or {})
        if operator.is_view or name.endswith("_like") or name.startswith("new_"):
            return result
        inputs = _tensors(arguments)
        moves = not name or name in ("clone", "copy", "unsafe_view")
        if name == "embedding":
            self._mark(result, frozenset())
        elif moves and _id(inputs[-1]) in self.weights:
            self.weights[_id(result)] = self.weights[_id(inputs[-1])]
            self.alive.append(result)
        elif followed := [tensor for tensor in inputs if _id(tensor) in self.sources]:
            if name in _PRODUCTS and _id(inputs[-1]) in self.weights:
                self._linear(inputs[-2], inputs[-1], result)
            else:
                self._follow(None if moves else _step(name, arguments, options or {}, followed), followed, result)
        return result

    def _follow(self, step: Step | None, inputs: list[torch.Tensor], result: Any) -> None:
        if step and step.name == "add":
            self._find_projected_stream(inputs)
        sources = self._sources(*inputs)
        on_stream = any(not self.sources[_id(tensor)] for tensor in inputs)
        for call in sources:
            call.steps += filter(None, [step])
            call.joins_stream |= on_stream
        if step and step.name in _MIXING and sources:
            module = next(each for each in reversed(self.stack) if not isinstance(each, torch.nn.Conv1d))
            self.unread[self.names[module]] = type(module).__name__
        for tensor in _tensors(result):
            self._mark(tensor, frozenset() if on_stream else sources)
            is_sum = step.name == "add" and on_stream and bool(sources) if step else _id(inputs[0]) in self.sums
            if is_sum:
                self.sums.add(_id(tensor))

    def _find_projected_stream(self, terms: list[torch.Tensor]) -> None:
        """Where embeddings are narrower than the model, the residual stream is the result of the first product."""
        first = next((call for call in self.calls if call.is_linear), None)
        if first is None or not first.readers or any(step.name != "norm" for step in first.steps):
            return
        if {self.sources[_id(term)] == {first} for term in terms} == {True, False}:
            self.sources = {key: sources - {first} for key, sources in self.sources.items()}
            first.readers.clear()
            for call in self.calls:
                call.sources -= {first}

    def _linear(self, x: torch.Tensor, weight: torch.Tensor, result: torch.Tensor) -> None:
        path, _, leaf = self.weights[_id(weight)].rpartition(".")
        module = self.model.get_submodule(path)
        if getattr(self.stack[-1], leaf, None) is getattr(module, leaf):  # a tied weight has several owners
            module = self.stack[-1]
        name = f"{self.names[module]}.{leaf}"
        rows, (k, n) = x.shape[-2], weight.shape[-2:]
        is_logits = module is self.model.get_output_embeddings()
        layer = Linear(
            "logits" if is_logits else "other",
            (Weight(name.removesuffix(".weight"), n),),
            k,
            bias=getattr(module, "bias", None) is not None,
            batch=weight.shape[0] if weight.dim() == 3 else 1,
            rows=0 if rows % TOKENS else rows // TOKENS,
            fp32=x.dtype == torch.float32,
            transposed=weight.stride(-1) == 1 and weight.stride(-2) != 1,
            quantisable=isinstance(module, torch.nn.Linear | transformers.Conv1D),
        )
        self._record(layer, result, x)

    def _activation(self, stage: str, forward: Callable[[Any], Any], x: torch.Tensor) -> torch.Tensor:
        if not x.is_meta:  # a gate that uses it is being probed
            return forward(x)
        result = torch.empty_like(x)
        if _id(x) in self.sources:
            self._follow(Step(stage), [x], result)
        return result

    def _norm(self, module: Any, original: Any, *arguments: Any, **options: Any) -> Any:
        x, *others = _tensors((arguments, options))
        columns, rows = x.shape[-1], x.numel() // x.shape[-1]
        key = type(module), columns, module.extra_repr(), len(module._parameters)
        fields = None if others or rows % TOKENS else self._probe(key, probes.norm_fields, original, columns)
        if not fields or _id(x) not in self.sources:
            return original.forward(*arguments, **options)
        layer = Norm(self.names[module], columns, **fields, residual=_id(x) in self.sums, rows=rows // TOKENS)
        self.sums.discard(_id(x))  # a second norm of it has nothing left to add
        # A norm changes no layer's role, so its result keeps the sources of its input.
        result = self._mark(torch.empty_like(x), self._sources(x))
        self.calls.append(call := Call(layer, self._sources(x)))
        self.norms[_id(result)] = call
        for source in call.sources:
            source.steps.append(Step("norm"))
        return result

    def mask(self, **options: Any) -> Any:
        mask = transformers.masking_utils.eager_mask(**options)
        if mask is not None:
            self.windows[_id(mask)] = options.get("local_size")
            self.alive.append(mask)
        return mask

    def attention(self, module: Any, q: Any, k: Any, v: Any, attention_mask: Any = None, **options: Any) -> Any:
        masked = self.windows.get(_id(attention_mask)) if torch.is_tensor(attention_mask) else None
        (batch, heads, queries, size), causal = q.shape, options.get("is_causal")
        layer = Attention(
            self.names[module],
            heads,
            k.shape[1],
            size,
            v.shape[3],
            options.get("scaling") or size**-0.5,
            causal=bool(getattr(module, "is_causal", True) if causal is None else causal),
            window=options.get("sliding_window") or masked,
            softcap=options.get("softcap") or 0,
            sinks=options.get("s_aux") is not None,
        )
        result = q.new_empty(batch, queries, heads, v.shape[3])
        self._record(layer, result, q, k, v).parts = tuple(map(self._sources, (q, k, v)))
        return result, None

    def _experts(self, module: Any, *arguments: Any, **options: Any) -> torch.Tensor:
        x, *routed = _tensors((arguments, options))
        count, hidden = module.down_proj.shape[0], x.shape[-1]
        inner, gated = module.down_proj.numel() // (count * hidden), hasattr(module, "gate_up_proj")
        router = next(call for call in reversed(self.calls) if call.is_linear and call.routes(self._sources(*routed)))
        # Experts that are given no ids run on every token, and the router's scores zero the rest.
        top_k = routed[0].shape[-1] if routed else [step for step in router.steps if step.name == "topk"][-1].number
        if hasattr(module, "_apply_gate") and gated:
            with _disable_current_modes():
                activation = probes.gate_stage(module._apply_gate, inner)
        else:
            activation = GATED.get(self.probed.get(type(getattr(module, "act_fn", None)), ""), "") if gated else ""
        logits = "fp32" if router.linear.fp32 else next(name for name in _DTYPES if _DTYPES[name] == x.dtype)
        routing = routing_of(router, count, logits) if self._sources(*routed) == {router} else Routing()
        bias = getattr(module, "down_proj_bias", None) is not None
        layer = Experts(self.names[module], count, count, int(top_k), hidden, inner, routing, activation, gated, bias)
        self._record(layer, result := torch.empty_like(x), x)
        router.is_router = True
        return result


def _step(name: str, arguments: Any, options: Any, followed: list[torch.Tensor]) -> Step:
    shape = tuple(followed[0].shape)
    number = next((each for each in arguments[1:2] if isinstance(each, int | float)), None)
    if name == "gelu" and options.get("approximate") == "tanh":
        return Step("gelu_tanh")
    if name in ("mul", "div", "add") and number is not None:
        return Step("shift") if name == "add" else Step("scale", number if name == "mul" else 1 / number)
    return Step("bias" if name == "add" and len(followed) == 1 else name, number or 0, shape)


def _classes(config: Config) -> tuple[Any, dict[str, Any]]:
    """The model's class, and the values for its config's."""
    name = str(next(iter(config.items("architectures")), ""))
    kind = _RENAMED.get(config.kind, config.kind)
    if not (name and name in dir(transformers)):
        mappings = (
            modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
            modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        )
        name = next((names[kind] for names in mappings if kind in names), "")
    model: Any = getattr(transformers, name, None)
    if not hasattr(model, "config_class"):
        if kind in configuration_auto.CONFIG_MAPPING_NAMES:
            raise RowError(f"{kind!r} is no language model: {_RECORD}")
        raise RowError(
            f"Transformers {transformers.__version__} has no model_type {kind[:60]!r}, and a repository's own code "
            f"is never run: upgrade Transformers, or {_RECORD}"
        )
    text = _shapes_only(config.text.values)
    if "text_config" not in model.config_class.sub_configs:
        return model, text
    if config.text is config:  # the class would ignore these sizes, and take its defaults
        return model, {"text_config": {key: value for key, value in text.items() if key != "model_type"}}
    return model, _shapes_only(config.values) | {"text_config": text}


def _shapes_only(values: Mapping[str, Any]) -> dict[str, Any]:
    """A quantiser would put its own modules in, and a kernel from the Hub is a repository's code."""
    return {
        key: _shapes_only(value) if isinstance(value, dict) else copy.deepcopy(value)
        for key, value in values.items()
        if key not in ("auto_map", "quantization_config", "use_kernels") and "_implementation" not in key
    }


@contextmanager
def _quiet() -> Iterator[None]:
    """Transformers warns of slow kernels and of token ids, neither of which matters here."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(level)


def _run(kind: Any, config: Any, dtype: str) -> _Recorder:
    with torch.device("meta"):
        model = kind._from_config(config, dtype=_DTYPES[dtype], attn_implementation="eager").eval()
    recorder = _Recorder(model)
    transformers.AttentionInterface.register(_IMPLEMENTATION, recorder.attention)
    transformers.AttentionMaskInterface.register(_IMPLEMENTATION, recorder.mask)
    if "ALL_ATTENTION_FUNCTIONS" in vars(inspect.getmodule(kind)) or config.sub_configs:
        config._attn_implementation = _IMPLEMENTATION
    wanted = {"use_cache": False, "logits_to_keep": 1}
    options = {name: value for name, value in wanted.items() if name in inspect.signature(model.forward).parameters}
    with torch.no_grad(), recorder:
        model(input_ids=torch.zeros(1, TOKENS, dtype=torch.long, device="meta"), **options)
    return recorder


def traced_layers(config: Config, dtype: str) -> tuple[tuple[Layer, ...], list[str]]:
    """The layers, and notes on what they leave out."""
    with _quiet():
        kind, values = _classes(config)
        try:
            built = kind.config_class(**{key: value for key, value in values.items() if key != "model_type"})
            if built.is_encoder_decoder or "input_ids" not in inspect.signature(kind.forward).parameters:
                raise RowError(f"{kind.__name__} does not run on text alone: {_RECORD}")
            recorder = _run(kind, built, dtype)
        except RowError:
            raise
        except NotImplementedError:  # of an operator that has no answer on the meta device
            raise RowError(f"the shapes in {kind.__name__} depend on its data: {_RECORD}") from None
        except Exception as error:  # a model's code may raise anything
            cause = " ".join(str(error).split())[:300]
            raise RowError(
                f"Transformers cannot run {kind.__name__} from it: {type(error).__name__}: {cause}"
            ) from error
    notes = [
        f"of the {count} {name} layers, only the matrix products with weights are read"
        for name, count in Counter(recorder.unread.values()).items()
    ]
    if not notes and not any(isinstance(call.layer, Attention) for call in recorder.calls):
        notes.append("it has no attention, and only its norms and its matrix products with weights are read")
    if config.text is not config:
        notes.append("only the language model is read")
    if unread := _unread_sizes(config.text, kind, type(built.get_text_config())):
        notes.append(f"Transformers' {kind.__name__} does not read {', '.join(unread)}")
    return layers_of(recorder.calls), notes


def _unread_sizes(config: Config, *classes: type) -> list[str]:
    """A config that was written for a repository's own code may give a size under a name that Transformers lacks."""
    modules = {inspect.getmodule(kind) for kind in classes} | {transformers.configuration_utils}
    read = set(re.findall(r"\w+", " ".join(inspect.getsource(module) for module in modules if module)))
    sizes = [
        key for key, value in config.values.items() if isinstance(value, list) or (type(value) is int and value > 1)
    ]
    return [key[:40] for key in sizes if key not in read and config.values[key] and "token" not in key][:20]
