"""The router and the experts that vLLM chooses for a layer, found by building that layer."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

from ...scalings import SCALE_BLOCK
from ...vllm_engine import building
from .problem import Moe

ACTIVATIONS = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}  # vLLM's names


def call(problem: Moe, torch: Any, tensors: Mapping[str, Any]) -> Callable[[], Any] | None:
    """With experts on several ranks it chooses other kernels, which one rank cannot build."""
    known = problem.scale_w in ("none", "block128") and problem.activation in ACTIVATIONS
    if not known or problem.bias or problem.expert_map or problem.w_format != "plain":
        return None
    from vllm.utils import flashinfer

    x = tensors["x"]
    with building(torch, x.dtype, x.device):
        runner = _layer(problem, tensors)
        experts, method = runner.routed_experts, runner.routed_experts.quant_method
        for ours, theirs in (("w1", "w13_weight"), ("w2", "w2_weight")):  # copies, since it may reorder them in place
            getattr(experts, theirs).data.copy_(tensors[ours])
            if problem.w_dtype:
                getattr(experts, f"{theirs}_scale_inv").data.copy_(tensors[f"{ours}_scale"])
        method.process_weights_after_loading(experts)
        experts._ensure_moe_quant_config_init()
    if method.is_monolithic:
        return None

    def layer() -> Any:
        if problem.routing == "given":
            return experts.forward_modular(x, tensors["topk_weights"], tensors["topk_ids"])
        return experts.forward_modular(
            x, *runner.router.select_experts(x, tensors["logits"], method.topk_indices_dtype)
        )

    with flashinfer.autotune() if flashinfer.has_flashinfer() else nullcontext():  # as the engine does at its start
        layer()
    return layer


def _layer(problem: Moe, tensors: Mapping[str, Any]) -> Any:
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config

    grouping = {"use_grouped_topk": True, "num_expert_group": problem.groups, "topk_group": problem.top_groups}
    return FusedMoEFactory(
        problem.experts,
        problem.top_k,
        problem.hidden,
        problem.intermediate,
        quant_config=problem.w_dtype and Fp8Config(True, "dynamic", weight_block_size=[SCALE_BLOCK] * 2),
        activation=ACTIVATIONS[problem.activation],
        scoring_func="sigmoid" if problem.routing == "sigmoid" else "softmax",
        renormalize=problem.renormalise,
        routed_scaling_factor=problem.routed_scale,
        e_score_correction_bias=tensors.get("routing_bias"),
        prefix="experts",
        **(grouping if problem.groups > 1 else {}),
    )
