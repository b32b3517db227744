"""Epilogues as the operators take them: the stages by name, and a tensor for each that has an operand."""

from functools import lru_cache

import torch

from ...kernels.epilogue import Epilogue, parse_epilogue
from ...kernels.errors import FieldError

Operands = dict[str, torch.Tensor | None]


def spelled_out(text: str, operands: Operands) -> Epilogue:
    """With the stages that have a tensor but were not named: the scale and the bias first, and the residual last."""
    return _spelled_out(text, tuple([name for name, tensor in operands.items() if tensor is not None]))


@lru_cache(maxsize=256)
def _spelled_out(text: str, given: tuple[str, ...]) -> Epilogue:
    named = parse_epilogue(text)
    for stage in named.stages:
        if stage.torch is None:
            raise FieldError("epilogue", f"{stage.name} is known from imports only")
        if stage.operand != "none" and stage.name not in given:
            raise FieldError("epilogue", f"the stage {stage.name} has no tensor")
    unnamed = [name for name in given if name not in named.operands]
    before = [name for name in ("scale", "bias") if name in unnamed]
    after = [name for name in unnamed if name not in before]
    return parse_epilogue("+".join([*before, named.name, *after]))


def starts_with_bias(epilogue: Epilogue) -> bool:
    return bool(epilogue.stages) and epilogue.stages[0].name == "bias"


def present(operands: Operands) -> dict[str, torch.Tensor]:
    return {name: tensor for name, tensor in operands.items() if tensor is not None}


def alike(output_shape: tuple[int, ...], dtype: torch.dtype, residual: torch.Tensor | None) -> bool:
    """Whether adding the residual leaves the output's shape and dtype as they are."""
    return residual is None or (residual.dtype == dtype and tuple(residual.shape) == output_shape)
