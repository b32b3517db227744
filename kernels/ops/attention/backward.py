"""What the backward pass's families share; see backward.hpp."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from ...arithmetic import maximum
from ...device import Device
from ...instance import Trait
from ...kernel import trait
from ...launch import WORKSPACE, Argument, Pointer, Step, ceil_div, reciprocal
from .operands import size_arguments, strided
from .problem import Attention
from .tile import LOG2_E, TileKernel

_TERM_BYTES = 8


class Pass(NamedTuple):
    entry: str
    transposed: bool

    @property
    def operands(self) -> dict[str, str]:
        """The tensor that takes each part. The first two stay, and the others go by."""
        names = ("k", "v", "q", "d_out") if self.transposed else ("q", "d_out", "k", "v")
        return dict(zip(("q", "d_out", "k", "v"), names, strict=True))


_PASSES = (Pass("attention_d_q", False), Pass("attention_d_k", True), Pass("attention_d_v", True))


@dataclass(frozen=True, kw_only=True)
class BackwardKernel(TileKernel):
    """A tile is block_m queries that meet block_k keys a step, or block_m keys that meet `block_q` queries."""

    apart: bool = trait("apart", default=False)  # dK and dV take a pass each, for want of registers
    cache_parts: int = trait("c{}", compiled=False, default=2)

    @abstractmethod
    def pass_step(self, problem: Attention, device: Device, which: Pass) -> Step: ...

    @property
    def step_queries(self) -> int:
        return self.block_k

    def rules(self) -> Mapping[str, bool]:
        return {"the stages fit in shared memory": self.shared_bytes <= self.target.shared_bytes}

    def members(self) -> Mapping[str, Trait]:
        return {**super().members(), "block_q": self.step_queries, "merged": False, "balanced": False, "cluster": 1}

    def pass_tiles(self, problem: Attention, which: Pass) -> int:
        heads, tokens = (problem.key_heads, problem.seq_kv) if which.transposed else (problem.heads, problem.seq_q)
        return problem.batch * heads * ceil_div(tokens, self.block_m)

    def tiles(self, problem: Attention) -> int:
        return int(maximum(*(self.pass_tiles(problem, which) for which in _PASSES[:2])))

    def workspace(self, problem: Attention) -> int:
        return prod(problem.sizes("q")) * _TERM_BYTES

    def arguments(self, problem: Attention, which: Pass) -> dict[str, Argument]:
        """All but the operands that are multiplied."""
        arguments = size_arguments(problem)
        heads, group, tokens, starts = problem.heads, problem.group, problem.seq_q, ("q_starts", "kv_starts")
        if which.transposed:
            heads, group, tokens, starts = problem.key_heads, 1, problem.seq_kv, starts[::-1]
            arguments |= {"heads": heads, "group": group, "seq_q": tokens, "seq_kv": problem.seq_q}
            arguments |= {"before": arguments["after"], "after": arguments["before"]}
        if problem.varlen:
            arguments |= {"q_starts": Pointer(starts[0]), "kv_starts": Pointer(starts[1])}
        arguments |= self.placement(heads, group, tokens, 1)
        arguments |= self.grid_order(
            problem, problem.batch * heads, ceil_div(tokens, self.block_m), 1, self.cache_parts
        )
        return {
            **arguments,
            **strided(problem, ["d_v"], d_q="d_k" if which.transposed else "d_q"),
            "log2_scale": problem.softmax_scale * LOG2_E,
            "reversed": int(which.transposed),  # under a causal mask the first keys have the most queries
            "repeats": problem.group if which.transposed else 1,
            "terms": Pointer(WORKSPACE),
            "term_heads": problem.heads,
            "term_tokens": problem.sizes("q").token,
        }

    def steps(self, problem: Attention, device: Device) -> Sequence[Step]:
        batches, tokens, heads = problem.sizes("q")
        arguments: dict[str, Argument] = {name: Pointer(name) for name in ("out", "d_out", "lse")}
        arguments |= {"terms": Pointer(WORKSPACE), "rows": batches * tokens * heads, "heads": heads, "tokens": tokens}
        arguments |= {"by_heads": reciprocal(heads), "by_tokens": reciprocal(tokens)}
        arguments["heads_inside"] = int(problem.layout == "bshd")
        terms = self.helper_step(
            "attention_row_terms", batches * tokens * heads * min(self.target.wave_size, 8), arguments
        )
        return [terms, *(self.pass_step(problem, device, which) for which in _PASSES[: 2 + self.apart])]
