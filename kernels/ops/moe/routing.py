"""The traits and arguments of routing.hpp."""

from typing import get_args

from ...dtypes import DTYPES
from ...instance import Trait
from ...launch import Argument, Pointer
from ...targets import Target
from .problem import Moe, Routing


def routing_members(spec: Moe, target: Target) -> dict[str, Trait]:
    return {
        "X": str(DTYPES[spec.dtype].cpp),
        "Logit": str(DTYPES[spec.logits_dtype].cpp),
        "routing": get_args(Routing).index(spec.routing),
        "lanes": target.wave_size,
    }


def routing_arguments(problem: Moe) -> dict[str, Argument]:
    sizes = {"tokens": problem.tokens, "experts": problem.experts, "top_k": problem.top_k}
    arguments: dict[str, Argument] = {**sizes, "local_experts": problem.local}
    if problem.routing == "given":
        names = ["topk_ids", "topk_weights"]
    else:
        names = ["logits"]
        arguments |= {"groups": problem.groups, "top_groups": problem.top_groups}
        arguments |= {"renormalise": int(problem.renormalise), "routed_scale": float(problem.routed_scale)}
    names += [name for name in ("routing_bias", "expert_map") if getattr(problem, name)]
    return arguments | {name: Pointer(name) for name in names}


def weight_arguments(problem: Moe, name: str) -> dict[str, Argument]:
    """The tensors of w1 or of w2, under the names that a GEMM gives them."""
    present = {"scale": problem.scale_w != "none", "zero": problem.zero_w}
    arguments: dict[str, Argument] = {"b": Pointer(name)}
    arguments |= {f"{part}_b": Pointer(f"{name}_{part}") for part, wanted in present.items() if wanted}
    return arguments | ({"bias": Pointer(f"{name}_bias")} if problem.bias else {})
