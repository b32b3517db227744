"""The calls of one forward pass of a model on the `meta` device, which has shapes and no data."""

import copy
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from . import probes
from .calls import GATED, Call, Step, routing_of
from .layers import Attention, Experts, Layer, Linear, Norm, Routing, Weight

TOKENS = 7  # divides no model's sizes, so a row count shows how it follows the tokens
IMPLEMENTATION = "tilepick_trace"
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")
_MIXING = (*_PRODUCTS, "convolution", "cumsum")
_CONVS = torch.nn.Conv1d | torch.nn.Conv2d
_ACTIVATION_MODULES = ("transformers.activations", "torch.nn.modules.activation")
_SCORE_OPTIONS = ("position_bias", "indices", "block_indices")

_ONLY_PRODUCTS = "only the matrix products with weights are read"
_OTHER_ROWS = "the rows are taken to be the tokens, though the model pads or pools them"
_PLAIN_SCORES = "attention is read without its bias or its choice of keys"

Sources = frozenset[Call]


def _id(tensor: torch.Tensor) -> int:
    """Views share it, so a write through one reaches the others."""
    return int(tensor.untyped_storage()._cdata)


def _tensors(values: Any) -> list[torch.Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    """Follows each tensor back to the residual stream, or to the calls that it came from."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model
        self.calls: list[Call] = []
        self.gaps: dict[tuple[str, Any], None] = {}  # what the calls leave out, each with its module
        self.width = 0  # of the embeddings
        self.generates = bool(model.can_generate())
        self.names = {module: name for name, module in model.named_modules()}
        self.stack: list[torch.nn.Module] = []
        # These are by storage.
        self.weights = {_id(each): name for name, each in model.named_parameters()}
        self.sources: dict[int, Sources] = {}  # empty for the residual stream
        self.tokens: set[int] = set()  # the ids, and the integers that are made from them
        self.sums: set[int] = set()
        self.norms: dict[int, Call] = {}
        self.alive: list[torch.Tensor] = []  # so that no id is used twice
        self.windows: dict[int, int | None] = {}  # of masks
        self.probed: dict[object, Any] = {}

    def run(self, **options: Any) -> None:
        transformers.AttentionInterface.register(IMPLEMENTATION, self._attention)
        transformers.AttentionMaskInterface.register(IMPLEMENTATION, self._mask)
        ids = torch.zeros(1, TOKENS, dtype=torch.long, device="meta")
        self.tokens.add(_id(ids))
        # Models share some modules, such as Transformers' one `gelu`, so each is left as it was found.
        with ExitStack() as undo:
            for module in self.names:
                undo.enter_context(module.register_forward_pre_hook(lambda each, _: self.stack.append(each)))
                undo.enter_context(module.register_forward_hook(lambda *_: self.stack.__delitem__(-1)))
                if forward := self._stand_in(module):
                    undo.callback(setattr, module, "forward", module.forward)
                    module.forward = forward
            with torch.no_grad(), self:
                self.model(input_ids=ids, **options)

    def _stand_in(self, module: Any) -> Callable[..., Any] | None:
        kind = type(module)
        if count := _expert_count(module):
            return partial(self._experts, module, count)
        if "Norm" in kind.__name__ and not any(module.children()):
            return partial(self._norm, module, copy.copy(module))
        if kind.__module__.endswith(_ACTIVATION_MODULES) and (
            stage := self._probe(kind, probes.activation_stage, module.forward)
        ):
            return partial(self._activation, stage, module.forward)
        return None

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
        if any(_id(tensor) in self.tokens for tensor in inputs):
            made = [tensor for tensor in _tensors(result) if not tensor.is_floating_point()]
            self.tokens.update(map(_id, made))
            self.alive += made
        if name == "embedding" and _id(inputs[1]) in self.tokens:  # others are of positions, as in a relative bias
            self.width = self.width or result.shape[-1]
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
            # A narrower result only weighs the stream.
            call.joins_stream |= on_stream and call.is_linear and call.linear.n >= self.width
        if step and step.name in _MIXING and sources:
            self.gaps[_ONLY_PRODUCTS, next(each for each in self.stack[::-1] if not isinstance(each, _CONVS))] = None
        for tensor in _tensors(result):
            self._mark(tensor, frozenset() if on_stream else sources)
            is_sum = step.name == "add" and on_stream and bool(sources) if step else _id(inputs[0]) in self.sums
            if is_sum:
                self.sums.add(_id(tensor))

    def _find_projected_stream(self, terms: list[torch.Tensor]) -> None:
        """Where embeddings are narrower than the model, the residual stream is the result of the first product."""
        first = next((call for call in self.calls if call.is_linear), None)
        if first is None or not first.readers or any(step.name not in ("norm", "bias") for step in first.steps):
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
        models = (each for each in self.stack if isinstance(each, transformers.PreTrainedModel))
        is_logits = any(module is each.get_output_embeddings() for each in models)
        if rows > 1 and rows % TOKENS:
            self.gaps[_OTHER_ROWS, module] = None
        # Not every model can be told to keep only the last token's logits.
        for_each_sequence = rows == 1 or (is_logits and self.generates)
        layer = Linear(
            "logits" if is_logits else "other",
            (Weight(name.removesuffix(".weight"), n),),
            k,
            bias=getattr(module, "bias", None) is not None,
            batch=weight.shape[0] if weight.dim() == 3 else 1,
            rows=0 if for_each_sequence else 1 if rows % TOKENS else rows // TOKENS,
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

    def _mask(self, **options: Any) -> Any:
        mask = transformers.masking_utils.eager_mask(**options)
        if mask is not None:
            self.windows[_id(mask)] = options.get("local_size")
            self.alive.append(mask)
        return mask

    def _attention(self, module: Any, q: Any, k: Any, v: Any, attention_mask: Any = None, **options: Any) -> Any:
        masked = self.windows.get(_id(attention_mask)) if torch.is_tensor(attention_mask) else None
        (batch, heads, queries, size), causal = q.shape, options.get("is_causal")
        causal = bool(getattr(module, "is_causal", self.generates) if causal is None else causal)
        result = q.new_empty(batch, queries, heads, v.shape[3])
        if queries < TOKENS:  # it is over something else, such as a token's earlier layers
            self._follow(Step("bmm"), [each for each in (q, k, v) if _id(each) in self.sources], result)
            return result, None
        if any(options.get(name) is not None for name in _SCORE_OPTIONS) or any(
            _id(mask) in self.sources or (mask.dim() == 4 and mask.shape[1] > 1) for mask in _tensors(attention_mask)
        ):
            self.gaps[_PLAIN_SCORES, module] = None
        layer = Attention(
            self.names[module],
            heads,
            k.shape[1],
            size,
            v.shape[3],
            options.get("scaling") or size**-0.5,
            causal=causal,
            prefix=self.generates and not causal,
            window=options.get("sliding_window") or masked,
            softcap=options.get("softcap") or 0,
            sinks=any(options.get(name) is not None for name in ("s_aux", "sinks")),
        )
        self._record(layer, result, q, k, v).parts = tuple(map(self._sources, (q, k, v)))
        return result, None

    def _experts(self, module: Any, count: int, *arguments: Any, **options: Any) -> torch.Tensor:
        x, *routed = _tensors((arguments, options))
        hidden = x.shape[-1]
        # However the matrices are stacked or joined, an expert has two of one size, or three with a gate.
        sizes = (each.numel() // (count * hidden) for name, each in module.named_parameters() if "bias" not in name)
        widths = [size for size in sizes if size > 1]
        inner, gated = min(widths), sum(widths) == 3 * min(widths)
        router = next(call for call in reversed(self.calls) if call.is_linear and call.routes(self._sources(*routed)))
        # Experts that are given no ids run on every token, and the router's scores zero the rest.
        top_k = routed[0].shape[-1] if routed else [step for step in router.steps if step.name == "topk"][-1].number
        if hasattr(module, "_apply_gate") and gated:
            with _disable_current_modes():
                activation = probes.gate_stage(module._apply_gate, inner)
        else:
            stages = (self.probed.get(type(each)) for each in module.modules())
            activation = next((GATED[stage] for stage in stages if gated and stage in GATED), "")
        logits = "fp32" if router.linear.fp32 else next(name for name in DTYPES if DTYPES[name] == x.dtype)
        routing = routing_of(router, count, logits) if self._sources(*routed) == {router} else Routing()
        bias = getattr(module, "down_proj_bias", None) is not None
        layer = Experts(self.names[module], count, count, int(top_k), hidden, inner, routing, activation, gated, bias)
        self._record(layer, result := torch.empty_like(x), x)
        router.is_router = True
        return result


def _expert_count(module: Any) -> int:
    """Of a module that holds routed experts. Its own loop over them depends on the data, so it is never run."""
    if getattr(getattr(module, "down_proj", None), "ndim", 0) == 3:
        return int(module.down_proj.shape[0])
    is_routed = hasattr(module, "num_experts") and "top_k_index" in inspect.signature(module.forward).parameters
    return module.num_experts if is_routed and not any(isinstance(m, torch.nn.Linear) for m in module.modules()) else 0


def _step(name: str, arguments: Any, options: Any, followed: list[torch.Tensor]) -> Step:
    shape = tuple(followed[0].shape)
    number = next((each for each in arguments[1:2] if isinstance(each, int | float)), None)
    if name == "gelu" and options.get("approximate") == "tanh":
        return Step("gelu_tanh")
    if name == "linalg_vector_norm" and number == 1:  # of a router's scores, which are positive
        return Step("sum")
    if name in ("mul", "div", "add") and number is not None:
        return Step("shift") if name == "add" else Step("scale", number if name == "mul" else 1 / number)
    return Step("bias" if name == "add" and len(followed) == 1 else name, number or 0, shape)
