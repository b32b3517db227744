"""One engine: whether the plug-in may touch it, the sizes of its steps, and the account given at its start."""

import os
import weakref
from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import groupby
from typing import Any

from vllm import envs
from vllm.config import CompilationMode

from ..torch.choices import UNTUNED
from . import LOG, VARIABLE
from .results import results
from .verdicts import NOT_BESIDE_VLLM, Coverage, Shape, Span, Verdicts

CACHE_WRITE = "tilepick::vllm_kv_write"
_SPLITS = ("vllm::unified_kv_cache_update", "vllm::unified_attention_with_output")
# The gated stage of a model's MLP, by the name that its config gives the activation.
_GATES = {"silu": "swiglu", "swish": "swiglu", "gelu": "geglu", "gelu_pytorch_tanh": "geglu_tanh"}
# Others may bring weights that another process has already put in the order of vLLM's kernels.
_CHECKPOINT_LOADERS = (
    "auto", "hf", "safetensors", "pt", "mistral", "dummy", "fastsafetensors", "instanttensor", "runai_streamer",
)  # fmt: skip


class Engine:
    """It holds no layer, so that an engine's weights go when the engine does."""

    def __init__(self, config: Any, verdicts: Verdicts) -> None:
        compilation, model = config.compilation_config, config.model_config.hf_text_config
        self.verdicts = verdicts
        self.compilation = weakref.ref(compilation)
        self.most_tokens: int = max(
            compilation.compile_ranges_endpoints or [config.scheduler_config.max_num_batched_tokens]
        )
        self.most_sequences: int = config.scheduler_config.max_num_seqs
        self.ties_embeddings: bool = getattr(model, "tie_word_embeddings", False)
        self.fuses: bool = compilation.mode == CompilationMode.VLLM_COMPILE and compilation.backend == "inductor"
        activation = getattr(model, "hidden_activation", None) or getattr(model, "hidden_act", "")
        self.gate = _GATES.get(str(activation), "") if self.fuses else ""
        self.may_reorder: bool = config.load_config.load_format in _CHECKPOINT_LOADERS
        self.chose_flash_attention: bool = config.attention_config.flash_attn_version is not None
        if self.fuses and {*_SPLITS} <= {*compilation.splitting_ops} and CACHE_WRITE not in compilation.splitting_ops:
            compilation.splitting_ops.append(CACHE_WRITE)  # like vLLM's write, it reads the step's slots
        self._captured: Sequence[int] = compilation.cudagraph_capture_sizes or ()
        self._ranks: int = config.parallel_config.tensor_parallel_size
        self._surveys: dict[tuple[Any, ...], Coverage] = {}
        self._untold: Counter[tuple[str, Coverage | str]] = Counter()
        config.additional_config["tilepick"] = results().digest  # which is in the keys of vLLM's compile caches

    @property
    def most_captured(self) -> int:
        """The tokens of the largest CUDA graph."""
        return max(self._captured, default=0)

    def survey(self, *shapes: Shape, most: int | None = None) -> Coverage:
        key = (shapes, most or self.most_tokens)
        if key not in self._surveys:
            self._surveys[key] = self.verdicts.survey(*key, self._captured)
        return self._surveys[key]

    def note(self, name: str, outcome: Coverage | str) -> None:
        """For the log: where a layer runs on our kernels, or why it never does."""
        self._untold[name, outcome] += 1

    def finish(self) -> None:
        """After the layers are built, and before they are compiled."""
        untold, self._untold = self._untold, Counter()
        if not untold:
            return
        self._part_compile_ranges()
        results().report_misses()
        lines = [f"{count} x {name}: {_account(outcome)}" for (name, outcome), count in untold.items()]
        if not self.fuses:
            lines.append("Norms, gates and the cache write are not fused, since vLLM does not compile this model.")
        reasons = {span.reason for each in self._surveys.values() for span in each.spans}
        if reasons & {UNTUNED, NOT_BESIDE_VLLM}:
            options = f"--tp {self._ranks} --tokens 1..{self.most_tokens}{' --retune' * (NOT_BESIDE_VLLM in reasons)}"
            lines.append(f"To tune the rest: tilepick tune config.json --engine vllm {options}")
        LOG.info("tilepick on %s, by the tokens of a step:\n  %s", results().device.name, "\n  ".join(lines))

    def _part_compile_ranges(self) -> None:
        """A fusion holds for all the sizes that a graph is compiled for. Decode gets its own if that admits more."""
        edge, compilation = self.most_captured, self.compilation()
        if self.fuses and compilation is not None and 1 < edge < self.most_tokens:
            fusing = [each for each in self._surveys.values() if _is_fused(each)]
            if any(each.covers(1, edge) != each.covers(edge + 1, self.most_tokens) for each in fusing):
                compilation.compile_ranges_endpoints = sorted({*compilation.compile_ranges_endpoints, edge})


def _is_fused(coverage: Coverage) -> bool:
    problem: Any = coverage.shapes[-1].at(1)
    return problem.op == "gemm" and (len(coverage.shapes) > 1 or problem.fused.gated)


def _account(outcome: Coverage | str) -> str:
    if isinstance(outcome, str):
        return f"vLLM's ({outcome})"
    runs = [list(spans) for _, spans in groupby(outcome.spans, lambda span: span.reason)]
    parts = []
    for reason in dict.fromkeys(run[0].reason for run in runs):
        alike = [run for run in runs if run[0].reason == reason]
        sizes = ", ".join(_sizes(run) for run in alike)
        gains = sorted(span.gain for run in alike for span in run)
        parts.append(
            f"vLLM's at {sizes} ({reason})" if reason else f"ours at {sizes} ({gains[0]:.2f}x to {gains[-1]:.2f}x)"
        )
    problems = " and ".join(shape.up_to(outcome.most).key for shape in outcome.shapes)
    return f"{'; '.join(parts)}\n      {problems}"


def _sizes(run: Sequence[Span]) -> str:
    first, last = run[0].first, run[-1].last
    return str(first) if first == last else f"{first}..{last}"


_ENGINES: list[Engine] = []


def _known(config: Any) -> Engine | None:
    return next((engine for engine in _ENGINES if engine.compilation() is config.compilation_config), None)


def is_on(config: Any) -> bool:
    return _known(config) is not None


def engine_of(config: Any) -> Engine | None:
    """None if vLLM's own code must run throughout, which is logged once."""
    _ENGINES[:] = [engine for engine in _ENGINES if engine.compilation() is not None]
    if engine := _known(config):
        return engine
    if (reason := _refusal(config)) or (verdicts := results().verdicts) is None:
        _say_why(reason or results().reason)
        return None
    _ENGINES.append(Engine(config, verdicts))
    return _ENGINES[-1]


def _refusal(config: Any) -> str:
    kernels = config.kernel_config
    if not os.environ.get(VARIABLE):  # it was, for an earlier engine of this process
        return f"{VARIABLE} is not set"
    if envs.VLLM_BATCH_INVARIANT:
        return "batch-invariant mode needs vLLM's own kernels"
    if config.lora_config is not None:
        return "it does not know LoRA's layers"
    if (kernels.linear_backend, kernels.moe_backend) != ("auto", "auto") or kernels.linear_backend_per_quant:
        return "a back end was chosen by hand, and only vLLM's defaults are timed"
    if not isinstance(config.additional_config, dict):
        return "additional_config is no dictionary, so the compile cache cannot be told of it"
    return "this is no model" if config.model_config is None else ""


@cache
def _say_why(reason: str) -> None:
    LOG.warning("tilepick is off: %s", reason)
