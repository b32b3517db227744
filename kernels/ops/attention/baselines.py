"""PyTorch's best call for an attention problem."""

from collections.abc import Callable, Mapping
from typing import Any

from ...dtypes import DTYPES
from .operands import has_known_types
from .problem import Attention
from .torch_calls import Operands, Settings, attend, attend_with_lse, flash, gradients, has_flash

_HEADED = ("q", "k", "v", "out", "d_out")


def arguments_of(problem: Attention, tensors: Mapping[str, Any]) -> tuple[Operands, Settings]:
    named = {name: tensors[name] for name in Operands._fields if name in tensors}
    given = Operands(**{name: each.transpose(1, 2) if name in _HEADED else each for name, each in named.items()})
    v_dim = problem.width("v") if problem.latent else None
    longest = (problem.seq_q, problem.seq_kv) if problem.varlen else ()
    return given, Settings(problem.causal, problem.window, problem.scale, problem.softcap, v_dim, *longest)


def default(problem: Attention, torch: Any, tensors: Mapping[str, Any]) -> Callable[[], Any] | None:
    if not (has_known_types(problem) or (problem.plain and problem.dtype == "fp32")):
        return None
    given, settings = arguments_of(problem, tensors)
    if problem.direction == "backward":
        out, d_out = (tensors[name].transpose(1, 2) for name in ("out", "d_out"))

        def backward() -> Any:
            return [each.transpose(1, 2) for each in gradients(torch, given, settings, out, tensors["lse"], d_out)]

        return backward if problem.plain else None
    if problem.lse:

        def with_lse() -> Any:
            out, lse = attend_with_lse(torch, given, settings)
            return out.transpose(1, 2), lse

        return with_lse
    # SDPA aligns its causal mask at the first key, and takes any other as a dense tensor, which skips no work.
    unusual = problem.window is not None or (problem.causal and problem.seq_q != problem.seq_kv)
    if (unusual or problem.varlen) and has_flash(torch, given, settings):
        return lambda: flash(torch, given, settings)[0].transpose(1, 2)
    backends, out_dtype = torch.nn.attention.SDPBackend, getattr(torch, DTYPES[problem.out_type].numpy)
    # cuDNN is the fastest where it applies; on other GPUs and the CPU PyTorch moves down the list.
    order = [backends.CUDNN_ATTENTION, backends.FLASH_ATTENTION, backends.EFFICIENT_ATTENTION, backends.MATH]
    mask = given.mask
    if unusual and given.has_only() and problem.seq_q <= problem.seq_kv:  # a model would make this mask once
        (before, after), own = problem.reach, problem.seq_kv - problem.seq_q
        mask = given.q.new_ones(problem.seq_q, problem.seq_kv, dtype=torch.bool).tril(own + after).triu(own - before)
        settings = settings._replace(causal=False, window=None)

    def call() -> Any:
        with torch.nn.attention.sdpa_kernel(order, set_priority=True):
            return attend(torch, given._replace(mask=mask), settings, out_dtype).transpose(1, 2)

    return call
