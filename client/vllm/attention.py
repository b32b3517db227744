"""Decode over vLLM's paged cache, in the place of FlashAttention-3.

A captured graph serves every length, so one instance has to win with a long context and with a short one. It is then
launched with the engine's own bound on the keys.
"""

from collections.abc import Hashable
from typing import Any

from vllm.config import CUDAGraphMode

from ...kernels.errors import FieldError
from ...kernels.kernel import Kernel
from ...kernels.ops.attention.torch_calls import Operands, Settings
from ...kernels.vllm_engine import MAX_DECODED, PAGE_SIZE, decode_fields
from ..torch.attention import GENERAL
from ..torch.launching import POINTER_ALIGNMENT, Launcher, dtype_name
from ..torch.operators import HALF_DTYPES
from .engine import Engine
from .sites import spare_workspace
from .verdicts import Coverage, Shape, Verdicts


def attach_attention(engine: Engine, layer: Any) -> None:
    impl = layer.impl
    if reason := _refusal(layer, impl, engine.compilation()):
        return engine.note("attention", reason)
    window = impl.sliding_window[0] + 1 or None
    settings = Settings(True, window, impl.scale, impl.logits_soft_cap or None)
    fields = {"dtype": dtype_name(layer.dtype), "window": window, "scale": impl.scale, "softcap": impl.logits_soft_cap}
    shapes = [
        Shape.of("attention", **each, **fields)
        for each in decode_fields(impl.num_heads, impl.num_kv_heads, impl.head_size)
    ]
    try:
        coverage = engine.survey(*shapes, most=min(engine.most_sequences, MAX_DECODED))
    except FieldError as error:
        return engine.note("attention", str(error))
    engine.note("attention in decode", coverage)
    if coverage.won:
        impl.forward = Decode(engine.verdicts, coverage, settings, impl).forward
    return None


def _refusal(layer: Any, impl: Any, compilation: Any) -> str:
    if type(impl).__name__ != "FlashAttentionImpl" or impl.vllm_flash_attn_version != 3:
        return f"only FlashAttention-3 is timed, and this is {type(impl).__name__}"
    if "forward" in vars(impl):
        return "the model or another plug-in has replaced its forward method"
    if compilation.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL:
        return "a graph that is captured in decode may replay prefill"
    sixteen_bits = layer.dtype in HALF_DTYPES and layer.kv_cache_torch_dtype == layer.dtype
    extras = impl.alibi_slopes is not None or impl.sinks is not None or layer.head_size_v != impl.head_size
    plain = impl.attn_type == "decoder" and impl.dcp_world_size == 1
    return "" if sixteen_bits and plain and not extras else "we know only plain decoder layers over a 16-bit cache"


class Decode:
    """vLLM calls it inside an operator of its own, so nothing is traced."""

    def __init__(self, verdicts: Verdicts, coverage: Coverage, settings: Settings, impl: Any) -> None:
        self._verdicts = verdicts
        self._coverage = coverage
        self._settings = settings
        self._theirs = impl.forward
        self._launchers: dict[Hashable, Launcher | None] = {}

    def forward(
        self, layer: Any, query: Any, key: Any, value: Any, cache: Any, step: Any, output: Any, **more: Any
    ) -> Any:
        if step is None:  # it is measuring its memory
            _held = spare_workspace(self._coverage, self._coverage.most, query)
        elif (
            _is_decode(step)
            and step.num_actual_tokens in self._coverage
            and all(each is None for each in more.values())
        ):
            batch = step.num_actual_tokens
            indices = (step.seq_lens, step.block_table)
            signature = tuple(
                [
                    (each.shape[1:], each.stride(), each.data_ptr() % POINTER_ALIGNMENT)
                    for each in (query, cache, *indices)
                ]
            )
            if (batch, signature) not in self._launchers:
                self._launchers[batch, signature] = self._launcher(batch, query, cache, *indices)
            if (launcher := self._launchers[batch, signature]) is not None and output.is_contiguous():
                launcher.launch_into([output], Operands(query, cache, cache[..., query.shape[-1] :], *indices))
                return output
        return self._theirs(layer, query, key, value, cache, step, output, **more)

    def _launcher(self, batch: int, query: Any, cache: Any, lengths: Any, table: Any) -> Launcher | None:
        """The cache is indexed by page, head and token, with each key and its value side by side."""
        long, short = (shape.at(batch) for shape in self._coverage.shapes)
        winner = self._verdicts.of(long).winner
        k, v = cache.chunk(2, -1)
        form = GENERAL.form(Operands(query[:batch].unsqueeze(2), k, v, lengths, table), self._settings)
        if not isinstance(winner, Kernel) or isinstance(form, str) or not self._verdicts.also_beats(winner, short):
            return None
        as_timed = cache.shape[2] == PAGE_SIZE and form.problem.strides("k") == long.strides("k")  # type: ignore[attr-defined]
        fits = form.problem.specialisation == long.specialisation and winner.supports(form.problem)
        return self._verdicts.chooser.launcher(form, winner) if as_timed and fits else None


def _is_decode(step: Any) -> bool:
    """Whether each sequence has one query, and sees all its keys. Those that pad a batch have no keys."""
    one_each = step.max_query_len == 1 and step.num_actual_tokens == len(step.seq_lens) == len(step.block_table)
    return one_each and step.causal is True and step.rswa_prefix_lens is step.mm_prefix_query_range_tensor is None
