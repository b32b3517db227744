"""A mixture-of-experts layer, from the router's logits or its choices to the summed output."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch

from ...kernels.errors import FieldError
from ...kernels.ops.moe.baselines import layer
from ...kernels.problem import make_problem
from .epilogues import present
from .launching import Call, dense_views, dtype_name
from .operators import HALF_DTYPES, Operator, Options, Tensors
from .weights import QuantisedWeight

_QUANTISED = ("w1_scale", "w2_scale", "w1_zero", "w2_zero")
_OPTIONS = (
    "activation", "w_dtype", "scale_w", "w_format",
    "routing", "top_k", "renormalise", "routed_scale", "groups", "top_groups",
)  # fmt: skip


class Router(NamedTuple):
    """How a token chooses from its logits. The fields are those of the operation `moe`."""

    logits: torch.Tensor
    top_k: int
    scoring: str = "softmax"
    renormalise: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    bias: torch.Tensor | None = None


def moe(
    x: torch.Tensor,
    w1: torch.Tensor | QuantisedWeight,
    w2: torch.Tensor | QuantisedWeight,
    routing: Router | tuple[torch.Tensor, torch.Tensor],
    *,
    activation: str = "swiglu",
    biases: tuple[torch.Tensor, torch.Tensor] | None = None,
    expert_map: torch.Tensor | None = None,
) -> torch.Tensor:
    """`w1[E, 2 I, H]` has the gate's rows first, and `w2` is `[E, H, I]`.

    `routing` is a `Router`, or each token's experts in int32 and their weights in fp32. An id out of range is skipped.
    """
    result: torch.Tensor = MOE.call(*arguments_of(x, w1, w2, routing, activation, biases, expert_map))
    return result


def arguments_of(
    x: Any, w1: Any, w2: Any, routing: Any, activation: str, biases: Any = None, expert_map: Any = None
) -> tuple[Tensors, Options]:
    """Of the operator, from those of `moe`."""
    form = _format(w1, w2)
    (w1, w1_scale, w1_zero), (w2, w2_scale, w2_zero) = _parts(w1), _parts(w2)
    choices: Tensors
    if isinstance(routing, Router):
        logits, top_k, scoring, renormalise, scale, groups, top_groups, bias = routing
        choices, rules = (logits, bias, None, None), (scoring, top_k, renormalise, float(scale), groups, top_groups)
    else:
        choices, rules = (None, None, *routing), ("given", 0, True, 1.0, 1, 1)
    tensors = (x, w1, w2, *choices, expert_map, *(biases or (None, None)), w1_scale, w2_scale, w1_zero, w2_zero)
    return tensors, (activation, *form, *rules)


def _format(w1: Any, w2: Any) -> tuple[str, str, str]:
    quantised = [each for each in (w1, w2) if isinstance(each, QuantisedWeight)]
    if not quantised:
        return "", "none", "plain"
    if len(quantised) == 2 and (w1.dtype, w1.layout, w1.zeros is None) == (w2.dtype, w2.layout, w2.zeros is None):
        for scaling in (w1.scaling, w2.scaling):
            if w1.is_scaled_by(scaling) and w2.is_scaled_by(scaling):
                return w1.dtype, scaling, w1.layout
    raise FieldError("w2", "must be in the format of w1")


def _parts(weight: Any) -> tuple[Any, Any, Any]:
    return (weight.values, weight.scales, weight.zeros) if isinstance(weight, QuantisedWeight) else (weight, None, None)


class Moe(Operator):
    name = "moe"
    schema = (
        "Tensor x, Tensor w1, Tensor w2, Tensor? logits, Tensor? routing_bias, Tensor? topk_ids, Tensor? topk_weights, "
        "Tensor? expert_map, Tensor? w1_bias, Tensor? w2_bias, Tensor? w1_scale, Tensor? w2_scale, Tensor? w1_zero, "
        "Tensor? w2_zero, str activation, str w_dtype, str scale_w, str w_format, str routing, int top_k, "
        "bool renormalise, float routed_scale, int groups, int top_groups"
    )
    operands = (
        "x", "w1", "w2", "logits", "routing_bias", "topk_ids", "topk_weights", "expert_map", "w1_bias", "w2_bias",
        *_QUANTISED,
    )  # fmt: skip

    def pytorch(self, *arguments: Any) -> torch.Tensor:
        if reason := self.limit(*arguments):
            raise FieldError("x", reason)
        if arguments[0].shape[0] == 0:
            return self.output(*arguments)
        result: torch.Tensor = layer(self._problem(*arguments), torch, self._tensors(*arguments))
        return result

    def limit(self, *arguments: Any) -> str | None:
        x, w1, w2, logits, _, ids, *_ = arguments
        if x.dtype not in HALF_DTYPES:
            return f"we have no experts in {x.dtype}"
        ranks = (x.dim(), w1.dim(), w2.dim(), (ids if logits is None else logits).dim())
        return None if ranks == (2, 3, 3, 2) else "x and the routing must be matrices, and the weights one an expert"

    def output(self, *arguments: Any) -> torch.Tensor:
        return arguments[0].new_empty(arguments[0].shape)

    def describe(self, output: torch.Tensor, *arguments: Any) -> Call:
        problem, tensors = self._problem(*arguments), self._tensors(*arguments)
        return Call(
            problem, tensors | dense_views(problem, {name: tensors.get(name) for name in _QUANTISED}) | {"y": output}
        )

    def flops(self, *arguments: Any) -> int:
        x, w1, _, _, _, ids, *_ = arguments
        pairs = x.shape[0] * self._options(*arguments)["top_k"] if ids is None else ids.numel()
        flops: int = 3 * pairs * w1.shape[-2] * x.shape[-1]
        return flops

    def _tensors(self, *arguments: Any) -> dict[str, torch.Tensor]:
        return present(dict(zip(self.operands, arguments, strict=False)))

    def _options(self, *arguments: Any) -> dict[str, Any]:
        return dict(zip(_OPTIONS, arguments[len(self.operands) :], strict=True))

    def _problem(self, *arguments: Any) -> Any:
        tensors, fields = self._tensors(*arguments), self._options(*arguments)
        (tokens, hidden), (local, rows, _) = map(int, tensors["x"].shape), map(int, tensors["w1"].shape)
        fields |= {"tokens": tokens, "hidden": hidden, "intermediate": rows // 2, "local_experts": local}
        fields |= {"dtype": dtype_name(tensors["x"].dtype), "w_dtype": fields["w_dtype"] or None}
        fields |= {"bias": "w1_bias" in tensors, "zero_w": "w1_zero" in tensors}
        fields |= {"routing_bias": "routing_bias" in tensors, "expert_map": "expert_map" in tensors}
        fields["experts"] = len(tensors["expert_map"]) if "expert_map" in tensors else local
        if "logits" not in tensors:
            fields["top_k"] = int(tensors["topk_ids"].shape[1])
        elif tensors["logits"].shape[1] == fields["experts"]:
            fields["logits_dtype"] = dtype_name(tensors["logits"].dtype)
        else:
            raise FieldError("logits", "must have a column for each expert, or for each entry of expert_map")
        return _problem(*fields.items())


@lru_cache(maxsize=256)
def _problem(*fields: tuple[str, Any]) -> Any:
    return make_problem("moe", dict(fields))


MOE = Moe()
