"""A Hugging Face config.json, as the kernels that an engine launches on one GPU of a tensor-parallel group."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from ..kernels.errors import FieldError
from ..kernels.ranges import Tunable
from .format import Call, Format
from .models import checkpoints
from .models.compiled import Compiled
from .models.layers import Linear, Parallelism, listed
from .models.problems import MAX_DECODE, Plain, Tokens
from .models.vllm import Vllm
from .report import RowError
from .source import Source

DEFAULT_TOKENS = ((1, 8192),)
# By the name that --engine takes.
ENGINES: dict[str, type[Plain]] = {"plain": Plain, "torch": Compiled, "vllm": Vllm}
_MARKS = ("model_type", "architectures", "hidden_size", "n_embd", "d_model", "text_config", "quantization_config")


def _text(source: Source) -> str:
    lines, size = [], 0
    for _, line in source.lines():
        lines.append(line)
        if (size := size + len(line) + 1) > checkpoints.MAX_BYTES:
            raise source.error(f"is larger than a config's limit of {checkpoints.MAX_BYTES:,} characters")
    return "\n".join(lines)


def _read(source: Source) -> Iterator[Call]:
    options = source.options
    if options.tensor_parallel < 1:
        raise FieldError("tensor_parallel", "must be at least 1")
    if options.engine not in ENGINES:
        raise FieldError("engine", f"{options.engine[:40]!r} is none of {', '.join(ENGINES)}")
    over = Parallelism(options.tensor_parallel, options.expert_parallel)
    steps = [
        Tokens(size, size) if isinstance(size, int) else Tokens(*size) for size in options.tokens or DEFAULT_TOKENS
    ]
    calls: Counter[Tunable] = Counter()
    try:
        model = checkpoints.read_model(checkpoints.parse(_text(source)), source.path, options).shard(over)
        model = replace(model, kv_dtype="fp8") if options.fp8_cache else model
        context = min(options.context, model.positions or options.context)
        arch = source.device().partition("-")[0]
        for tokens in steps:
            for problem, count in ENGINES[options.engine](model, over, tokens, context, arch).calls():
                calls[problem] += count
    except (RowError, FieldError) as error:
        raise source.error(str(error)) from None
    if any("fp8" in problem.key for problem in calls):
        source.native("fp8")  # notes the guess, where no device is given
    for note in model.notes:
        source.report.note(note)
    others = [layer.weights[0].name for layer in model.layers if isinstance(layer, Linear) and layer.role == "other"]
    if others and over.ranks > 1:
        source.report.note(f"an engine may share these among its GPUs in another way: {listed(others)}")
    source.report.note(
        f"the calls of a step of {', '.join(map(str, steps))} tokens, on one GPU of {over.ranks}; "
        f"up to {MAX_DECODE} sequences decode, with a cache of {context:,} keys"
    )
    yield from calls.items()


def _recognise(source: Source) -> bool:
    text = source.head_text.lstrip()
    return text.startswith("{") and any(f'"{name}"' in text for name in _MARKS)


FORMAT = Format("Hugging Face config.json", _recognise, workload=_read)
