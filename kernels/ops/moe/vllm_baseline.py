"""The router and the experts that vLLM chooses for a layer, found by building that layer."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

from ...scalings import GROUPS, SCALE_BLOCK
from ...vllm_engine import as_checkpoint, building
from .problem import Moe

ACTIVATIONS = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}  # vLLM's names


def call(problem: Moe, torch: Any, tensors: Mapping[str, Any]) -> Callable[[], Any] | None:
    known = problem.scale_w in ("none", "block128") or problem.w_dtype == "uint4"
    shared_out = problem.local < problem.experts and problem.experts % problem.local == 0 and problem.routing == "given"
    if not known or problem.activation not in ACTIVATIONS or problem.bias or (problem.expert_map and not shared_out):
        return None
    from vllm.utils import flashinfer

    x = tensors["x"]
    with building(torch, x.dtype, x.device):
        runner = _layer(problem, tensors)
        experts, method = runner.routed_experts, runner.routed_experts.quant_method
        for ours, theirs in (("w1", "w13"), ("w2", "w2")):
            for name, loaded in _saved(problem, torch, tensors, ours).items():
                getattr(experts, f"{theirs}_{name}").data.copy_(loaded)  # a copy, since it may reorder them in place
        method.process_weights_after_loading(experts)
        experts._ensure_moe_quant_config_init()
    if method.is_monolithic:
        return None
    ids = _as_first_rank(problem, tensors) if shared_out else tensors.get("topk_ids")

    def layer() -> Any:
        if problem.routing == "given":
            return experts.forward_modular(x, tensors["topk_weights"], ids)
        return experts.forward_modular(
            x, *runner.router.select_experts(x, tensors["logits"], method.topk_indices_dtype)
        )

    with flashinfer.autotune() if flashinfer.has_flashinfer() else nullcontext():  # as the engine does at its start
        layer()
    return layer


def _saved(problem: Moe, torch: Any, tensors: Mapping[str, Any], name: str) -> dict[str, Any]:
    values, scales, zeros = (tensors.get(name + suffix) for suffix in ("", "_scale", "_zero"))
    if problem.w_dtype == "uint4":
        return as_checkpoint(torch, problem.weight_format, values, scales, zeros)
    return {"weight": values} | ({"weight_scale_inv": scales} if problem.w_dtype else {})


def _as_first_rank(problem: Moe, tensors: Mapping[str, Any]) -> Any:
    """The ids, renumbered so that this rank's experts come first. Some of vLLM's kernels read no map."""
    places, ids = tensors["expert_map"], tensors["topk_ids"]
    numbers = places.where(places >= 0, (places < 0).cumsum(0) + problem.local - 1).to(ids.dtype)
    return numbers[ids.clamp(0, problem.experts - 1)].where((ids >= 0) & (ids < problem.experts), -1)


def _quantisation(problem: Moe) -> Any:
    from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config

    if problem.w_dtype != "uint4":
        return problem.w_dtype and Fp8Config(True, "dynamic", weight_block_size=[SCALE_BLOCK] * 2)
    group = GROUPS[problem.scale_w] or None
    weights = {"num_bits": 4, "type": "int", "symmetric": not problem.zero_w, "group_size": group}
    scheme = {"targets": ["Linear"], "weights": weights | {"strategy": "group" if group else "channel"}}
    return CompressedTensorsConfig.from_config({"format": "pack-quantized", "config_groups": {"all": scheme}})


def _layer(problem: Moe, tensors: Mapping[str, Any]) -> Any:
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory

    grouping = {"use_grouped_topk": True, "num_expert_group": problem.groups, "topk_group": problem.top_groups}
    return FusedMoEFactory(
        problem.experts,
        problem.top_k,
        problem.hidden,
        problem.intermediate,
        quant_config=_quantisation(problem),
        tp_size=problem.experts // problem.local,
        activation=ACTIVATIONS[problem.activation],
        scoring_func="sigmoid" if problem.routing == "sigmoid" else "softmax",
        renormalize=problem.renormalise,
        routed_scaling_factor=problem.routed_scale,
        e_score_correction_bias=tensors.get("routing_bias"),
        prefix="experts",
        **(grouping if problem.groups > 1 else {}),
    )
