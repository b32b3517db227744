"""vLLM's and SGLang's files of Triton configurations, and the warnings that they log where a file is missing.

A file holds a configuration for each of some token counts, and no time. Its name holds the layer, but for a
mixture of experts only in part.
"""

import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from ..kernels.libraries.engine_configs import SGLANG, VLLM, Config, config_instance, config_of
from ..kernels.measurement import Measurement
from ..kernels.problem import Problem, make_problem
from . import values
from .format import Call, Format, LogLine, cells_of
from .report import RowError
from .source import Source

PROTOCOL = "configuration-file"
TOKENS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)  # what their tuners time
MAX_CHARACTERS = 1 << 20
_REACH = 2  # a configuration may serve token counts this many times larger or smaller than its own

_NAME = re.compile(
    r"(?:E=(?P<experts>\d{1,9}),N=(?P<inner>\d{1,9})|N=(?P<n>\d{1,9}),K=(?P<k>\d{1,9})),device_name=[\w().+-]{0,100}?"
    r"(?:,dtype=(?P<dtype>\w{1,40}?))?(?:,block_shape=\[(?P<block>\d{1,4}, ?\d{1,4})\])?"
    r"(?P<rows>,per_channel_quant=True)?(?:,backend=\w{1,40})?(?:_down)?\.json",
    re.ASCII,
)
_FOLDER = re.compile(r"configs/triton_\w{1,40}/", re.ASCII)  # SGLang's
_SEED_FIELDS = {"top_k": "1", "hidden": "4096"}  # a seed guides the nearest layers, so any will do


def _layer(source: Source, name: re.Match[str], fields: Mapping[str, str]) -> tuple[str, str, dict[str, Any]]:
    """The operation, its field that counts tokens, and the others."""
    if name["dtype"] not in (None, "fp8_w8a8") or (name["block"] or "128,128").replace(" ", "") != "128,128":
        raise RowError(f"{name[0]}: only 16-bit weights, and fp8 by tensor, row or blocks of 128, are tuned")
    fp8 = source.native("fp8") if name["dtype"] else None
    if name["n"]:
        return "gemm", "m", {"n": name["n"], "k": name["k"], "dtype": fp8, "scale_a": "block128", "scale_b": "block128"}
    if not fields.keys() >= _SEED_FIELDS.keys():
        raise RowError(f"{name[0]} does not give the layer's hidden size and top_k: add --set hidden=H --set top_k=K")
    layer = {"experts": name["experts"], "intermediate": name["inner"], "routing": "given"}
    layer |= {"dtype": values.dtype("--dtype", source.options.dtype or "bf16"), **{f: fields[f] for f in _SEED_FIELDS}}
    if fp8:
        # vLLM has one file for scales by tensor and by row.
        layer |= {"w_dtype": fp8, "scale_w": "block128" if name["block"] else "row" if name["rows"] else "tensor"}
    return "moe", "tokens", layer


def _problems(source: Source, name: re.Match[str], counts: Sequence[int], fields: Mapping[str, str]) -> list[Problem]:
    op, counted, layer = _layer(source, name, fields)
    return [make_problem(op, {counted: count, **layer}) for count in counts]


def _recognise(source: Source) -> bool:
    named = _NAME.fullmatch(PurePath(source.name).name) is not None
    return source.head_text.lstrip().startswith("{") and (named or '"BLOCK_SIZE_M"' in source.head_text[:1000])


def _load(source: Source) -> tuple[re.Match[str], dict[int, Config]]:
    if (name := _NAME.search(PurePath(source.name).name)) is None:
        raise source.error("needs the name that its engine gives it, such as E=8,N=3584,device_name=NVIDIA_H200.json")
    whole = io.StringIO()
    for _, line in source.lines():
        whole.write(f"{line}\n")
        if whole.tell() > MAX_CHARACTERS:
            raise source.error(f"is larger than the limit of {MAX_CHARACTERS:,} characters")
    text = whole.getvalue()
    try:
        entries = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise source.error(f"is not valid JSON: {error}") from None
    found = {}
    for count, config in entries.items():
        if count != "triton_version":
            with source.row(text[: max(text.find(f'"{count}"'), 0)].count("\n") + 1):
                found[values.integer("a token count", count)] = _checked(config)
    return name, found


def _checked(config: Any) -> Config:
    if not isinstance(config, dict) or "BLOCK_SIZE_M" not in config or len(config) > 32:
        raise RowError("is not a configuration with BLOCK_SIZE_M")
    for key, value in config.items():
        if not (re.fullmatch(r"\w{1,40}", key, re.ASCII) and isinstance(value, int) and 0 <= value < 1 << 20):
            raise RowError(f"{key[:40]!r} is not a setting that is a whole number")
    return config


def _seeds(source: Source) -> Iterator[Measurement]:
    name, entries = _load(source)
    library = SGLANG if " " in name[0] or name["rows"] or _FOLDER.search(source.name) else VLLM
    source.report.note(
        "it holds no times, so nothing is served from it: its configurations are timed first in a search"
    )
    for count, config in entries.items():
        with source.row(1):
            (problem,) = _problems(source, name, [count], _SEED_FIELDS)
            instance = config_instance(library, problem.op, config)
            yield Measurement(source.device(), problem, instance, "ok", "import", PROTOCOL)


def _workload(source: Source) -> Iterator[Call]:
    name, entries = _load(source)
    with source.row(1):
        yield from [(problem, 1) for problem in _problems(source, name, list(entries), source.options.fields)]


def _miss(source: Source, match: re.Match[str]) -> Iterator[Call]:
    if (name := _NAME.search(match.string, match.end())) is None:
        raise RowError("names no file of configurations that is known")
    source.report.note("to tune the engine's own kernel, give --library vllm_triton or --library sglang_triton")
    asked = [each if isinstance(each, tuple) else (each, each) for each in source.options.tokens]
    counts = sorted({n for low, high in asked for n in (low, *TOKENS, high) if low <= n <= high}) or TOKENS
    for problem in _problems(source, name, counts, source.options.fields):
        yield problem, 1


def files(ranked: Sequence[Measurement], op: str, notes: list[str]) -> dict[str, dict[int, Config]]:
    """By the name under which the engine looked for each. `ranked` has each problem's best first."""
    layers: dict[str, dict[Problem, dict[int, Config]]] = {}
    for result in ranked:
        name, problem = cells_of(result).get("file", ""), result.problem
        if problem.op == op and _NAME.fullmatch(_FOLDER.sub("", name, count=1)):
            counted = problem.ranging[0]
            entries = layers.setdefault(name, {}).setdefault(problem.replace(**{counted: 1}), {})
            entries.setdefault(problem.fields[counted], config_of(result.instance))
    found = {}
    for name, rivals in layers.items():
        layer, entries = max(rivals.items(), key=lambda rival: len(rival[1]))
        if len(rivals) > 1:
            notes.append(f"{len(rivals)} layers share {name}. It is for {layer}; give a workload to choose another")
        # The engine takes the nearest entry however far it is, and a decoding tile makes prefill several times slower.
        if missing := [n for n in TOKENS if not any(n <= _REACH * m <= _REACH**2 * n for m in entries)]:
            notes.append(f"left out {name}: tune it near {', '.join(map(str, missing))} tokens too")
        else:
            found[name] = dict(sorted(entries.items()))
    return found


FORMAT = Format("vLLM or SGLang configurations", _recognise, results=_seeds, workload=_workload)
MISS = LogLine("vLLM or SGLang log", re.compile(r"Config file not found at"), _miss)
