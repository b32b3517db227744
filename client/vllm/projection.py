"""What a linear layer asks for, whatever the format of its weights."""

from typing import Any, NamedTuple

import torch

from ..torch.launching import dtype_name
from .engine import Engine
from .verdicts import Coverage, Shape


class Projection(NamedTuple):
    engine: Engine
    name: str
    dtype: torch.dtype
    has_bias: bool
    gate: str = ""  # the gated stage that a compiled graph may fuse with it
    most: int | None = None  # rows, if not one for each token

    def survey(self, n: int, k: int, *, quantises: bool = False, **fields: Any) -> dict[str, Coverage]:
        """By the gated stage, which is empty for the plain layer."""
        dtype = dtype_name(self.dtype)
        blocks = {"out_dtype": fields.get("dtype"), "scale": "block128", "scale_transposed": True}
        before = [Shape.of("norm", columns=k, dtype=dtype, kind="none", **blocks)] if quantises else []
        epilogues = {"": "bias" if self.has_bias else ""} | ({self.gate: self.gate} if self.gate else {})
        return {
            gate: self.engine.survey(
                *before, Shape.of("gemm", n=n, k=k, **{"dtype": dtype, **fields}, epilogue=text), most=self.most
            )
            for gate, text in epilogues.items()
        }

    def wanted(self, n: int, k: int, **fields: Any) -> dict[str, Coverage]:
        """The same, noted in the log. It is empty if ours never wins, and the layer is then best left as it is."""
        coverages = self.survey(n, k, **fields)
        self.note(coverages)
        return coverages if any(coverage.won for coverage in coverages.values()) else {}

    def note(self, coverages: dict[str, Coverage]) -> None:
        for gate, coverage in coverages.items():
            self.engine.note(f"{self.name} with {gate}" if gate else self.name, coverage)

    def leave(self, reason: str) -> None:
        self.engine.note(self.name, reason)
