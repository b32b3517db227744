"""4-bit linear layers. Our kernels and vLLM's order the weights differently, and only one copy is held.

So a layer is ours only if that wins for every number of tokens.
"""

from dataclasses import replace
from typing import Any

import torch
from vllm.model_executor.kernels.linear import MPLinearKernel
from vllm.model_executor.kernels.linear.mixed_precision.MPLinearKernel import _shallow_copy
from vllm.model_executor.parameter import permute_param_layout_
from vllm.scalar_type import scalar_types

from ...kernels.errors import FieldError
from ...kernels.problem import make_problem
from ...kernels.scalings import GROUPS
from ..torch.launching import dtype_name
from ..torch.weight_only import WEIGHT_ONLY
from ..torch.weights import QuantisedWeight, pack
from .projection import Projection
from .results import results
from .sites import Operands, Site

SCALINGS = {size or -1: name for name, size in GROUPS.items()}
_SYMMETRIC = 0x88  # two zero points of 8


def attach_four_bit(projection: Projection, owner: Any) -> None:
    config = owner.kernel.config
    (k, n), scaling = config.partition_weight_shape, SCALINGS.get(config.group_size)
    wanted_type = scalar_types.uint4 if config.zero_points else scalar_types.uint4b8
    if (config.weight_type, config.act_type) != (wanted_type, projection.dtype) or not scaling or k % config.group_size:
        return projection.leave(f"we have no kernel for {config.weight_type} in groups of {config.group_size}")
    if not projection.engine.may_reorder:
        return projection.leave("this loader may bring weights in the order of vLLM's kernel")
    fields = {"b_dtype": "uint4", "scale_b": scaling, "zero_b": config.zero_points}
    layout = best_layout("gemm", "b_format", fields | {"m": 1, "n": n, "k": k, "dtype": dtype_name(projection.dtype)})
    coverages = projection.survey(n, k, **fields, b_format=layout)
    if gap := coverages[""].gap(1, coverages[""].most):
        return projection.leave(f"its weights are held once, so ours must win at every size; {gap}")
    projection.note(coverages)
    owner.kernel = FourBitKernel(owner.kernel, FourBit(projection, coverages))
    return None


def best_layout(op: str, field: str, fields: dict[str, Any]) -> str:
    try:
        problem = make_problem(op, fields | {field: "fragments"})
    except FieldError:  # they are not whole tiles
        return "plain"
    return "fragments" if problem.specialisation.kernels(results().device.target) else "plain"


def in_our_order(weight: QuantisedWeight, has_zeros: bool, layout: str) -> QuantisedWeight:
    if has_zeros and weight.zeros is None:  # the weights that are loaded next may have others
        *experts, rows, groups = weight.scales.shape
        weight = replace(weight, zeros=weight.values.new_full([*experts, rows * groups // 2], _SYMMETRIC))
    return weight.in_fragments() if layout == "fragments" else weight


class FourBit(Site):
    def __init__(self, projection: Projection, coverages: Any) -> None:
        super().__init__(projection.engine.verdicts, projection.dtype, coverages)
        problem: Any = coverages[""].shapes[-1].at(1)
        self.format = ("uint4", problem.scale_b, problem.b_format)

    def ours(self, operands: Operands, gate: str) -> Any:
        x, weight, _, scales, zeros, bias = operands
        tensors = (x.contiguous(), weight, scales, zeros, bias, None)
        return WEIGHT_ONLY.launch_if(self.wins, tensors, (*self.format, gate))

    def theirs(self, operands: Operands) -> torch.Tensor:
        """vLLM's kernel cannot read these weights. Only a call unlike those that were surveyed comes here."""
        x, weight, _, scales, zeros, bias = operands
        return WEIGHT_ONLY.pytorch(x, weight, scales, zeros, bias, None, *self.format, "")


class FourBitKernel(MPLinearKernel):  # type: ignore[misc]
    def __init__(self, replaced: Any, site: FourBit) -> None:
        super().__init__(replaced.config, replaced.w_q_name, replaced.w_s_name, replaced.w_zp_name)
        self._site = site

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        return True, None

    def process_weights_after_loading(self, layer: Any) -> None:
        """vLLM has brought GPTQ's and AWQ's tensors to one form by now, but for the order of their axes."""
        if not self.config.zero_points:
            self._retire_unused_zp(layer)
        names = {"weight_packed": self.w_q_name, "weight_scale": self.w_s_name, "weight_zero_point": self.w_zp_name}
        tensors = {"weight_shape": torch.tensor(self.config.partition_weight_shape[::-1])}
        for name, held in names.items():
            if held is not None:
                tensors[name] = permute_param_layout_(
                    _shallow_copy(getattr(layer, held)), input_dim=1, output_dim=0
                ).data
        weight = pack("compressed-tensors", tensors, dtype=self.config.act_type)
        weight = in_our_order(weight, self.config.zero_points, self._site.format[-1])
        for held, tensor in zip(names.values(), (weight.values, weight.scales, weight.zeros), strict=True):
            self._transform_param(layer, held, lambda _, tensor=tensor: tensor)

    def apply_weights(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        weight, scales, zeros = self._get_weight_params(layer)
        return self._site(x, weight, None, scales, zeros, bias)
