"""A kind of linear layer, which runs our kernel or vLLM's by the tokens of each call.

vLLM compiles a graph once for many sizes, so the choice is made inside an operator that compilers leave whole. A
captured graph keeps only the kernel that was chosen.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ...kernels.epilogue import parse_epilogue
from ..torch.operators import LIBRARY
from . import tell_left
from .verdicts import NOT_AS_TIMED, Coverage, Verdicts


class Operands(NamedTuple):
    x: torch.Tensor
    weight: torch.Tensor  # with a row for each column of the result
    x_scales: torch.Tensor | None = None
    scales: torch.Tensor | None = None
    zeros: torch.Tensor | None = None
    bias: torch.Tensor | None = None


class Site(ABC):
    """Layers of one shape share it, so that their compiled graphs are equal and are compiled once."""

    quantises = False  # it takes x in 16 bits, or already in fp8 by block with the scales transposed

    def __init__(self, verdicts: Verdicts, dtype: torch.dtype, coverages: Mapping[str, Coverage]) -> None:
        """`coverages` are by the gated stage that follows, which is empty for the plain layer."""
        self.wins = verdicts.wins
        self.dtype = dtype
        self.coverages = coverages
        plain = coverages[""]
        self.name = f"{type(self).__name__} {plain.shapes[-1].up_to(plain.most)} {' '.join(coverages)}".strip()
        SITES[self.name] = self

    @abstractmethod
    def ours(self, operands: Operands, gate: str) -> torch.Tensor | None:
        """None where these very operands have no winner."""

    @abstractmethod
    def theirs(self, operands: Operands) -> torch.Tensor: ...

    def __call__(self, *tensors: Any) -> torch.Tensor:
        if torch.compiler.is_compiling():
            return SITE_CALL(*Operands(*tensors), self.name, "")
        return self.run(Operands(*tensors), "")

    def run(self, operands: Operands, gate: str) -> torch.Tensor:
        x, coverage = operands.x, self.coverages[gate]
        tokens = x.numel() // x.shape[-1]
        _held = spare_workspace(coverage, tokens, x)
        if tokens in coverage:
            if (result := self.ours(operands, gate)) is not None:
                return result
            tell_left(f"some calls of {self.name}", NOT_AS_TIMED)
        result = self.theirs(operands)
        return parse_epilogue(gate).on_torch(torch, result, {}) if gate else result


def spare_workspace(coverage: Coverage, tokens: int, like: torch.Tensor) -> torch.Tensor | None:
    """vLLM sizes its KV cache by the memory of its largest step, but a smaller one may need more workspace."""
    if tokens != coverage.most or not coverage.won:
        return None
    return like.new_empty(max(span.workspace_bytes for span in coverage.won), dtype=torch.uint8)


def _run(*arguments: Any) -> torch.Tensor:
    *tensors, name, gate = arguments
    return SITES[name].run(Operands(*tensors), gate)


def _output(x: torch.Tensor, weight: torch.Tensor, *arguments: Any) -> torch.Tensor:
    *_, name, gate = arguments
    return x.new_empty(*x.shape[:-1], weight.shape[0] // (2 if gate else 1), dtype=SITES[name].dtype)


# By name, which is how a compiled graph knows them, also one that an earlier process compiled.
SITES: dict[str, Site] = {}

LIBRARY.define(
    "vllm_linear(Tensor x, Tensor weight, Tensor? x_scales, Tensor? scales, Tensor? zeros, Tensor? bias, "
    "str site, str gate) -> Tensor",
    tags=(torch.Tag.needs_exact_strides,),
)
LIBRARY.impl("vllm_linear", _run, "CompositeExplicitAutograd")
torch.library.register_fake("tilepick::vllm_linear", _output, lib=LIBRARY)
SITE_CALL = torch.ops.tilepick.vllm_linear.default
