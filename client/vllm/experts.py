"""vLLM's fused mixtures of experts as `moe` problems."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.quantization.fp8 import Fp8MoEMethod
from vllm.platforms import current_platform

from ...kernels.errors import FieldError
from ...kernels.ops.moe.vllm_baseline import ACTIVATIONS
from ...kernels.scalings import SCALE_BLOCK
from ...kernels.vllm_engine import MAX_ROUTED_TOKENS
from ..torch.launching import dtype_name
from ..torch.moe import MOE, Router, arguments_of
from ..torch.operators import Options, Tensors
from ..torch.weights import QuantisedWeight
from . import tell_left
from .engine import Engine
from .four_bit import best_layout
from .four_bit_experts import Checkpoint, FourBitWeights, checkpoint_of
from .sites import spare_workspace
from .verdicts import NOT_AS_TIMED, Coverage, Shape

_STAGES = {theirs: ours for ours, theirs in ACTIVATIONS.items()}
# The experts that leave weights as the checkpoint has them. Others interleave, shuffle or pack them.
_PLAIN_EXPERTS = ("TritonExperts", "DeepGemmExperts", "TritonOrDeepGemmExperts")
_ROUTERS = ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter")


def attach_experts(engine: Engine, runner: Any) -> None:
    experts, config = runner.routed_experts, runner.moe_config
    method = experts.quant_method
    checkpoint = checkpoint_of(method)
    if reason := _refusal(experts, config, checkpoint):
        return engine.note("experts", reason)
    fields = _fields(config, method, checkpoint)
    try:
        given = engine.survey(Shape.of("moe", **fields, routing="given"))
    except FieldError as error:
        return engine.note("experts", str(error))
    reordered = checkpoint is not None or method.experts_cls.__name__ not in _PLAIN_EXPERTS
    if reordered and (
        gap := given.gap(1, given.most) if engine.may_reorder else "this loader may have done so already"
    ):
        reason = f"{method.experts_cls.__name__} reorders the weights, so ours must win at every size; {gap}"
        return engine.note("experts", reason)
    if reordered and checkpoint is None:  # Triton's will never run, but they keep the weights as ours read them
        backend = "fp8_backend" if type(method) is Fp8MoEMethod else "unquantized_backend"
        setattr(method, backend, type(getattr(method, backend)).TRITON)
        method.experts_cls = TritonExperts
    engine.note("experts", given)
    engine.note("experts with their router", outcome := _survey_routed(engine, runner, fields))
    routed = None if isinstance(outcome, str) else outcome
    if given.won or (routed and routed.won):
        site = Experts(engine.verdicts.wins, runner, given, routed, checkpoint)
        runner.router.select_experts, experts.forward_modular = site.select_experts, site.forward
    return None


def _fields(config: Any, method: Any, checkpoint: Checkpoint | None) -> dict[str, Any]:
    fields = {"experts": config.num_experts, "top_k": config.experts_per_token, "hidden": config.hidden_dim}
    fields |= {"intermediate": config.intermediate_size_per_partition, "dtype": dtype_name(config.in_dtype)}
    fields |= {"activation": _STAGES[config.activation.value], "local_experts": config.num_local_experts}
    if checkpoint is not None:
        fields |= checkpoint.fields
        fields["w_format"] = best_layout("moe", "w_format", fields | {"tokens": 1, "routing": "given"})
    elif type(method) is Fp8MoEMethod:
        fields |= {"w_dtype": dtype_name(current_platform.fp8_dtype()), "scale_w": "block128"}
    return fields


def _refusal(experts: Any, config: Any, checkpoint: Checkpoint | None) -> str:
    method, parallel = experts.quant_method, config.moe_parallel_config
    by_block = type(method) is Fp8MoEMethod and method.moe_block_shape == [SCALE_BLOCK] * 2
    if type(experts) is not RoutedExperts:
        return f"we do not know their class, {type(experts).__name__}"
    if not (by_block or checkpoint or type(method) is UnquantizedFusedMoEMethod):
        return f"we know unquantised, block fp8 and some 4-bit experts, and these are {type(method).__name__}"
    if checkpoint and method.is_monolithic:
        return "vLLM's kernel for these 4-bit experts routes by itself"
    if max(parallel.dp_size, parallel.pcp_size, parallel.sp_size) > 1 or parallel.enable_eplb:
        return "the ranks pass tokens or whole experts to each other"
    clamps = (config.swiglu_limit, config.swiglu_alpha, config.swiglu_beta, config.qat_activation_key)
    if config.activation.value not in _STAGES or config.has_bias or any(each is not None for each in clamps):
        return "we do not know its activation or its biases"
    padded = config.hidden_dim != (config.hidden_dim_unpadded or config.hidden_dim)
    if config.num_local_experts * parallel.ep_size != config.num_logical_experts:
        return "the ranks do not have equal shares of the model's experts"
    more_experts = experts.expert_map_manager.num_fused_shared_experts
    return "we do not know its layout" if padded or more_experts or experts.apply_router_weight_on_input else ""


def _survey_routed(engine: Engine, runner: Any, fields: dict[str, Any]) -> Coverage | str:
    """Of the experts with their router, or why we do not have its rules."""
    router, config = runner.router, runner.moe_config
    if config.ep_size > 1:
        return "a router is not timed with experts on several ranks"
    unusual = router.eplb_state is not None or config.has_hash_routing or router.bias_vl is not None
    if type(router).__name__ not in _ROUTERS or router.scoring_func not in ("softmax", "sigmoid") or unusual:
        return f"we do not know the rules of this {type(router).__name__}"
    rules = _router(router, None)
    if rules.groups >= config.num_experts or config.num_experts % rules.groups:  # vLLM then passes its rules over
        return "its experts do not form groups of one size"
    logits_dtype = getattr(runner.gate, "out_dtype", None) or config.router_logits_dtype or config.in_dtype
    routing = {"routing": rules.scoring, "renormalise": rules.renormalise, "routed_scale": rules.scale}
    routing |= {"groups": rules.groups, "top_groups": rules.top_groups, "routing_bias": rules.bias is not None}
    try:
        shape = Shape.of("moe", **fields, **routing, logits_dtype=dtype_name(logits_dtype))
        return engine.survey(shape, most=MAX_ROUTED_TOKENS)
    except FieldError as error:
        return str(error)


def _router(router: Any, logits: Any) -> Router:
    groups = getattr(router, "num_expert_group", 1), getattr(router, "topk_group", 1)
    scale, bias = getattr(router, "routed_scaling_factor", 1.0), getattr(router, "e_score_correction_bias", None)
    return Router(logits, router.top_k, router.scoring_func, bool(router.renormalize), scale, *groups, bias)


class Experts:
    """It stands in for two steps of one layer. vLLM calls both inside an operator of its own, so nothing is traced."""

    def __init__(
        self,
        wins: Callable[..., bool],
        runner: Any,
        given: Coverage,
        routed: Coverage | None,
        checkpoint: Checkpoint | None,
    ) -> None:
        self._wins = wins
        self._router, self._experts, self._config = runner.router, runner.routed_experts, runner.moe_config
        self._select, self._forward = self._router.select_experts, self._experts.forward_modular
        self._given, self._routed = given, routed or ()
        self._problem: Any = given.shapes[0].at(1)
        self._four_bit = checkpoint and FourBitWeights(self._experts.quant_method, checkpoint, self._problem)

    def select_experts(self, hidden_states: Any, router_logits: Any, *arguments: Any, **keywords: Any) -> Any:
        """Where ours routes too, the choice is put off: its rules stand for the weights, and a call for the ids."""

        def select() -> Any:
            return self._select(hidden_states, router_logits, *arguments, **keywords)

        watched = self._router.capture_fn is not None or self._router._routing_replay_out is not None
        return (
            (_router(self._router, router_logits), select)
            if len(hidden_states) in self._routed and not watched
            else select()
        )

    def forward(self, x: Any, topk_weights: Any, topk_ids: Any, *arguments: Any, **keywords: Any) -> Any:
        _held = spare_workspace(self._given, len(x), x)
        if isinstance(topk_weights, Router):
            if (result := self._ours(x, topk_weights)) is not None:
                return result
            tell_left("some calls of a router", NOT_AS_TIMED)
            topk_weights, topk_ids = topk_ids()
        if len(x) in self._given:
            if (result := self._ours(x, (topk_ids, topk_weights))) is not None:
                return result
            tell_left("some calls of experts", NOT_AS_TIMED)
        if self._four_bit and self._four_bit.are_ours:  # vLLM's kernel cannot read these weights
            tensors, options = self._arguments(x, (topk_ids, topk_weights))
            return MOE.pytorch(*tensors, *options)
        return self._forward(x, topk_weights, topk_ids, *arguments, **keywords)

    def _ours(self, x: torch.Tensor, routing: Any) -> Any:
        if self._config._defer_moe_finalize:  # the model sums the experts' results itself
            return None
        if self._four_bit and not self._four_bit.are_ours:
            return None
        return MOE.launch_if(self._wins, *self._arguments(x, routing))

    def _arguments(self, x: torch.Tensor, routing: Any) -> tuple[Tensors, Options]:
        """The layer's public `expert_map` is a mask under aiter."""
        w1, w2 = map(self._weight, ("w13", "w2"))
        return arguments_of(x, w1, w2, routing, self._problem.activation, expert_map=self._experts._expert_map)

    def _weight(self, matrix: str) -> Any:
        experts, problem = self._experts, self._problem
        if self._four_bit:
            return self._four_bit.of(experts, matrix)
        values = getattr(experts, f"{matrix}_weight")
        if not problem.w_dtype:
            return values
        return QuantisedWeight(values, getattr(experts, f"{matrix}_weight_scale_inv"), problem.w_dtype, problem.scale_w)
