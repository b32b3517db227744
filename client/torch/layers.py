"""What we know of PyTorch's layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as hooks

from .conv import CONV
from .linear import LINEAR, adjoin, joined_linear

CONVOLUTIONS = (nn.Conv2d, nn.Conv3d)


def kind(module: nn.Module | None) -> type:
    """Its class, or the one that it had before it was switched."""
    original: type = vars(type(module)).get("_tilepick_original", type(module))
    return original


def unobserved(module: nn.Module) -> bool:
    """Whether nobody would notice that its work is done without calling it."""
    hooked = module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__
    return not (hooked or hooks._global_forward_hooks or hooks._global_forward_pre_hooks)


def inferring() -> bool:
    """Layers are fused only where no gradient is recorded, so training runs the model as it was written."""
    return not (torch.is_grad_enabled() or torch._C._is_any_autocast_enabled())


def zero_padded(layer: nn.Module) -> bool:
    return layer.padding_mode == "zeros" and not isinstance(layer.padding, str)


def run_linear(layer: nn.Module, x: torch.Tensor, epilogue: str = "", residual: Any = None) -> torch.Tensor:
    return LINEAR.call((x, layer.weight, layer.bias, residual, None), (epilogue,))


def run_conv(layer: nn.Module, x: torch.Tensor, epilogue: str = "", residual: Any = None) -> torch.Tensor:
    options = (layer.stride, layer.padding, layer.dilation, layer.groups, epilogue)
    return CONV.call((x, layer.weight, layer.bias, residual), options)


def run_joined(layers: Sequence[nn.Module], x: torch.Tensor, epilogue: str = "") -> torch.Tensor:
    return joined_linear(x, [layer.weight for layer in layers], [layer.bias for layer in layers], epilogue)


def joinable(layers: Sequence[nn.Module | None]) -> bool:
    """Whether they are Linear layers on one input, whose parameters may be moved next to each other."""
    if not all(layer is not None and kind(layer) is nn.Linear and unobserved(layer) for layer in layers):
        return False
    for parameters in _parameters(layers):
        if any(type(parameter) is not nn.Parameter for parameter in parameters):
            return False
        forms = {(each.dtype, each.device, each.shape[1:]) for each in parameters}
        if len(forms) > 1 or len(set(map(id, parameters))) < len(parameters):
            return False
        # A part of a larger buffer, as under FSDP, has to stay where it is.
        if not (adjoin(parameters) or all(each.untyped_storage().nbytes() == each.nbytes for each in parameters)):
            return False
    return True


def join(layers: Sequence[nn.Module]) -> None:
    """Make their weights rows of one buffer, and their biases of another. Each stays the Parameter that it was."""
    for parameters in _parameters(layers):
        if not adjoin(parameters):
            with torch.inference_mode(parameters[0].is_inference()), torch.no_grad():
                parts = torch.cat(parameters).split([len(each) for each in parameters])
                for parameter, part in zip(parameters, parts, strict=True):
                    parameter.data = part


def separate(layers: Sequence[nn.Module]) -> None:
    for parameters in _parameters(layers):
        if adjoin(parameters) and parameters[0].untyped_storage().nbytes() == sum(each.nbytes for each in parameters):
            with torch.inference_mode(parameters[0].is_inference()), torch.no_grad():
                for parameter in parameters:
                    parameter.data = parameter.data.clone()


def _parameters(layers: Sequence[Any]) -> list[list[Any]]:
    """The weights, and the biases if any has one."""
    weights, biases = [layer.weight for layer in layers], [layer.bias for layer in layers]
    return [weights, biases] if any(bias is not None for bias in biases) else [weights]
