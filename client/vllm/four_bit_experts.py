"""4-bit experts. As with linear layers only one copy is held, in our order, so vLLM's kernel never runs on them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from vllm.model_executor.utils import replace_parameter

from ..torch.weights import QuantisedWeight, pack
from . import tell_left
from .four_bit import SCALINGS, in_our_order

_AT_ONCE = 8  # experts. Reordering takes several times their size.


class Checkpoint(NamedTuple):
    """How one of vLLM's methods holds the tensors that it has loaded."""

    names: Mapping[str, str]  # by their names for `pack`
    group: int
    source: str = "compressed-tensors"
    transposed: bool = False

    @property
    def fields(self) -> dict[str, Any]:
        return {"w_dtype": "uint4", "scale_w": SCALINGS[self.group], "zero_w": len(self.names) > 2}


def checkpoint_of(method: Any) -> Checkpoint | None:
    config, found = getattr(method, "quant_config", method), None
    match type(method).__name__:
        case "AutoGPTQMoEMethod" if config.weight_bits == 4 and config.is_sym and not config.desc_act:
            found = Checkpoint(
                {"weight_packed": "qweight", "weight_scale": "scales"}, config.group_size, transposed=True
            )
        case "AutoAWQMoEMethod" if config.zero_point:
            found = Checkpoint({name: name for name in ("qweight", "scales", "qzeros")}, config.group_size, "awq")
        case "CompressedTensorsWNA16MoEMethod" if method.num_bits == 4 and method.symmetric and not method.input_quant:
            found = Checkpoint({name: name for name in ("weight_packed", "weight_scale")}, method.group_size)
    return found if found and found.group in SCALINGS else None


class FourBitWeights:
    """It takes over what the method does once its weights are loaded."""

    def __init__(self, method: Any, checkpoint: Checkpoint, problem: Any) -> None:
        self._checkpoint, self._problem = checkpoint, problem
        self._theirs, self._their_config = method.process_weights_after_loading, method.get_fused_moe_quant_config
        method.process_weights_after_loading, method.get_fused_moe_quant_config = self._process, self._config
        self.are_ours = True

    def of(self, experts: Any, matrix: str) -> QuantisedWeight:
        values, scales, *zeros = (getattr(experts, f"{matrix}_{name}") for name in self._checkpoint.names.values())
        problem = self._problem
        return QuantisedWeight(values, scales, "uint4", problem.scale_w, zeros[0] if zeros else None, problem.w_format)

    def _config(self, experts: Any) -> Any:
        return None if self.are_ours else self._their_config(experts)

    def _process(self, experts: Any) -> None:
        if experts._loaded_expert_biases:  # some GPTQ checkpoints have them though their models do not
            self.are_ours = False
            tell_left("4-bit experts", "their checkpoint has biases, which were not timed")
            self._theirs(experts)
            return
        for matrix in ("w13", "w2"):
            names = [f"{matrix}_{name}" for name in self._checkpoint.names.values()]
            groups = zip(*(getattr(experts, name).data.split(_AT_ONCE) for name in names), strict=True)
            parts = [self._packed(group) for group in groups]
            for name, field in zip(names, ("values", "scales", "zeros"), strict=False):
                replace_parameter(experts, name, torch.cat([getattr(part, field) for part in parts]))

    def _packed(self, loaded: tuple[torch.Tensor, ...]) -> QuantisedWeight:
        names, _, source, transposed = self._checkpoint
        tensors = {name: each.mT if transposed else each for name, each in zip(names, loaded, strict=True)}
        if "weight_packed" in tensors:
            tensors["weight_shape"] = torch.tensor([8 * tensors["weight_packed"].shape[-1]])
        return in_our_order(pack(source, tensors), self._problem.zero_w, self._problem.w_format)
