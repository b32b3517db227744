"""Attention over vLLM's paged cache, in the place of FlashAttention.

No step has the very lengths that were timed. Each goes by the timed load that is most like it, and that load's winner
is launched with the step's own bounds.
"""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from vllm.config import CUDAGraphMode
from vllm.platforms import current_platform
from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl

from ...kernels.errors import FieldError
from ...kernels.kernel import Kernel
from ...kernels.launch import ceil_div
from ...kernels.ops.attention.torch_calls import Operands, Settings
from ...kernels.vllm_engine import CONTEXT, MAX_DECODED, PAGE_SIZE, decode_fields, prefill_fields
from ..torch.attention import GENERAL
from ..torch.launching import POINTER_ALIGNMENT, Launcher, dtype_name
from ..torch.operators import HALF_DTYPES
from . import tell_left
from .engine import Engine
from .sites import spare_workspace
from .verdicts import NOT_AS_TIMED, Coverage, Shape


class Loads(NamedTuple):
    decode: Coverage  # a captured graph serves every length, so it has a long context and a short one
    prompt: Coverage
    mixed: Coverage


_NAMES = ("attention in decode", "attention over one prompt", "attention in other steps, by half their tokens")


def attach_attention(engine: Engine, layer: Any) -> None:
    impl = layer.impl
    if reason := refusal(engine, layer) or _why_not_ours(engine, layer):
        return engine.note("attention", reason)
    window = impl.sliding_window[0] + 1 or None
    dtype = dtype_name(layer.dtype if layer.query_quant is None else current_platform.fp8_dtype())
    fields = {"dtype": dtype, "window": window, "scale": impl.scale, "softcap": impl.logits_soft_cap}
    sizes = (impl.num_heads, impl.num_kv_heads, impl.head_size)
    decode = [Shape.of("attention", **each, **fields) for each in decode_fields(*sizes)]
    prompt, mixed = (Shape.of("attention", **each, **fields)._replace(by="seq_q") for each in prefill_fields(*sizes))
    try:
        loads = Loads(
            engine.survey(*decode, most=min(engine.most_sequences, MAX_DECODED)),
            engine.survey(prompt),
            engine.survey(mixed, most=min(ceil_div(engine.most_tokens, 2), CONTEXT)),
        )
    except FieldError as error:
        return engine.note("attention", str(error))
    for name, coverage in zip(_NAMES, loads, strict=True):
        above = engine.most_captured and coverage is not loads.decode
        engine.note(f"{name}, above {engine.most_captured} tokens" if above else name, coverage)
    if any(coverage.won for coverage in loads):
        settings = Settings(True, window, impl.scale, impl.logits_soft_cap or None)
        impl.forward = Attend(engine, loads, settings, impl).forward
    return None


def refusal(engine: Engine, layer: Any) -> str:
    """Why neither its attention nor its cache write is what the baselines run."""
    impl = layer.impl
    if type(impl) is not FlashAttentionImpl:
        return f"only FlashAttention is timed, and this is {type(impl).__name__}"
    if impl.vllm_flash_attn_version not in (3, 4) or engine.chose_flash_attention:
        return "FlashAttention is timed only in version 3 or 4, as vLLM chooses by itself"
    own = vars(impl).get("forward")
    if "do_kv_cache_update" in vars(impl) or (own and not isinstance(getattr(own, "__self__", None), Attend)):
        return "the model or another plug-in has replaced its methods"
    plain = impl.attn_type == "decoder" and impl.dcp_world_size == 1 and layer.head_size_v == impl.head_size
    return "" if plain and layer.dtype in HALF_DTYPES else "we know only plain decoder layers in 16 bits"


def _why_not_ours(engine: Engine, layer: Any) -> str:
    compilation: Any = engine.compilation()
    if compilation.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL:
        return "a graph that is captured in decode may replay prefill"
    if layer.impl.alibi_slopes is not None or layer.impl.sinks is not None:
        return "it has ALiBi or sinks"
    fp8 = layer.kv_cache_dtype in ("fp8", "fp8_e4m3") and layer.query_quant is not None
    known = dtype_name(layer.dtype) == "bf16" if fp8 else layer.kv_cache_torch_dtype == layer.dtype
    return "" if known else f"we do not know a cache in {layer.kv_cache_dtype} under {layer.dtype}"


def layouts(*tensors: Any) -> Iterator[Hashable]:
    """All that a launch rests on, but for the first size of each."""
    for each in tensors:
        yield None if each is None else (each.shape[1:], each.stride(), each.dtype, each.data_ptr() % POINTER_ALIGNMENT)


class Attend:
    """vLLM calls it inside an operator of its own, so nothing is traced."""

    def __init__(self, engine: Engine, loads: Loads, settings: Settings, impl: Any) -> None:
        self._verdicts, self._most_captured = engine.verdicts, engine.most_captured
        self._loads = loads
        self._settings = settings
        self._theirs = impl.forward

    def forward(
        self, layer: Any, query: Any, key: Any, value: Any, cache: Any, step: Any, output: Any, **more: Any
    ) -> Any:
        if step is None:  # it is measuring its memory
            for coverage in self._loads:
                spare_workspace(coverage, coverage.most, query)
        elif _is_causal(step) and all(each is None for each in more.values()) and output.is_contiguous():
            coverage, size = self._load(step)
            if size in coverage and self._ours(coverage, size, layer, query, cache, step, output):
                return output
        return self._theirs(layer, query, key, value, cache, step, output, **more)

    def _load(self, step: Any) -> tuple[Coverage, int]:
        """The one that was timed for such a step, and its size there. Sequences that pad a decode have no keys."""
        tokens, sequences = step.num_actual_tokens, len(step.seq_lens)
        if step.max_query_len == 1:
            return self._loads.decode, tokens if tokens == sequences else 0
        if tokens <= self._most_captured:  # so short a step would not hide the host's work for a new launch
            return self._loads.mixed, 0
        if sequences == 1 and step.max_seq_len == tokens:
            return self._loads.prompt, tokens
        return self._loads.mixed, ceil_div(tokens, 2)

    def _ours(self, coverage: Coverage, size: int, layer: Any, query: Any, cache: Any, step: Any, output: Any) -> bool:
        """The cache is indexed by page, head and token, with each key and its value side by side."""
        given, longest = Operands(query, cache, cache[..., query.shape[-1] :], step.seq_lens, step.block_table), None
        if coverage is not self._loads.decode:  # which keeps the engine's bound on the keys, for its graphs
            table = step.block_table[:, : ceil_div(int(step.max_seq_len), cache.shape[2])]
            given, longest = given._replace(page_table=table, q_starts=step.query_start_loc), int(step.max_query_len)
        if cache.itemsize == 1:
            given = given._replace(q_scale=layer._q_scale, k_scale=layer._k_scale, v_scale=layer._v_scale)
        tokens = int(step.num_actual_tokens)
        signature = (coverage, tokens, longest, len(step.seq_lens), len(step.block_table), *layouts(*given))
        launcher = self._verdicts.launcher(signature, lambda: self._launcher(coverage, size, given, tokens, longest))
        if launcher is not None:
            launcher.launch_into([output], given)
        return launcher is not None

    def _launcher(self, coverage: Coverage, size: int, given: Operands, tokens: int, longest: Any) -> Launcher | None:
        name = _NAMES[self._loads.index(coverage)].partition(",")[0]
        timed, *others = (shape.at(size) for shape in coverage.shapes)
        winner = self._verdicts.of(timed).winner
        if not isinstance(winner, Kernel) or not all(self._verdicts.also_beats(winner, each) for each in others):
            return tell_left(f"some {name}", "no one kernel of ours won with both long and short contexts")
        if coverage is self._loads.mixed and getattr(winner, "schedule", "") != "planned":
            return tell_left(f"some {name}", "its winner does not balance lengths other than those that were timed")
        q = given.q[:tokens].unsqueeze(2) if longest is None else given.q[:tokens].transpose(0, 1).unsqueeze(0)
        k, v = (given.k.view(q.dtype) if given.k.itemsize == q.itemsize == 1 else given.k).chunk(2, -1)
        form = GENERAL.form(given._replace(q=q, k=k, v=v), self._settings._replace(seq_q=longest))
        if isinstance(form, str) or not _is_like(form.problem, timed) or not winner.supports(form.problem):
            return tell_left(f"some {name}", NOT_AS_TIMED)
        return self._verdicts.chooser.launcher(form, winner)


def _is_like(problem: Any, timed: Any) -> bool:
    cache = (problem.page_size, problem.scaling, problem.strides("k")) == (PAGE_SIZE, "tensor", timed.strides("k"))
    return bool(cache and problem.specialisation == timed.specialisation)


def _is_causal(step: Any) -> bool:
    return step.causal is True and step.rswa_prefix_lens is step.mm_prefix_query_range_tensor is None
