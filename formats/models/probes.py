"""What a model's small modules compute. Models spell a norm or a gate in many ways, so each is known by its values."""

from collections.abc import Callable
from typing import Any

import torch

from ...kernels.epilogue import fusions


def _points(*shape: int) -> torch.Tensor:
    """Far enough from zero to meet a clamp, and with a mean that tells a layer norm from an RMS norm."""
    return torch.rand(shape, generator=torch.Generator("cpu").manual_seed(0), device="cpu") * 50 - 20


def _agree(found: Any, expected: torch.Tensor) -> bool:
    fits = torch.is_tensor(found) and found.shape == expected.shape
    return bool(fits and torch.allclose(found.float(), expected, rtol=1e-5, atol=2e-5))


def _tried(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except (RuntimeError, TypeError, NotImplementedError):  # it has weights of its own, which are on the meta device
        return None


def activation_stage(function: Callable[[torch.Tensor], Any]) -> str:
    """The epilogue stage that it equals, or nothing."""
    x = _points(1, 1024)
    found = _tried(function, x.clone())
    stages = [each for each in fusions().values() if each.operand == "none" and not each.gated]
    return next((each.name for each in stages if each.torch and _agree(found, each.torch(torch, x, None))), "")


def gate_stage(function: Callable[[torch.Tensor], Any], columns: int) -> str:
    """Likewise for a function of a gate's and an up projection's columns, side by side or alternating."""
    x = _points(2, 2 * columns)
    found = _tried(function, x.clone())
    for gate, up in (x.chunk(2, -1), (x[:, ::2], x[:, 1::2])):
        for stage in fusions().values():
            if stage.gated and stage.torch and _agree(found, stage.torch(torch, gate, up)):
                return stage.name
    return ""


def norm_fields(module: torch.nn.Module, columns: int) -> dict[str, Any] | None:
    """The fields of a `Norm` layer, if the module is one."""
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    shapes = {name: tuple(parameter.shape) for name, parameter in module.named_parameters()}
    if not isinstance(eps, float) or not shapes.items() <= {("weight", (columns,)), ("bias", (columns,))}:
        return None
    x = _points(1, 3, columns)
    values = {name: torch.full((columns,), 0.5 if name == "weight" else 0.0, device="cpu") for name in shapes}
    found = _tried(torch.func.functional_call, module, values, (x,))
    weights = {"plain": 0.5, "plus_one": 1.5} if "weight" in shapes else {"none": 1.0}
    for kind, centred in (("rms", x), ("layer", x - x.mean(-1, keepdim=True))):
        for weight, factor in weights.items():
            if _agree(found, factor * centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + eps)):
                return {"eps": eps, "kind": kind, "weight": weight, "bias": "bias" in shapes}
    return None
