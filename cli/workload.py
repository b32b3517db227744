"""The one way to name problems of any operation on a command line."""

import re
from collections import Counter
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from ..formats.options import DEFAULT_DTYPE, Options, parse_tokens
from ..kernels import vllm_engine
from ..kernels.errors import FieldError, TilepickError
from ..kernels.problem import Problem, find_operation, load_operations, make_problem
from ..kernels.ranges import Tunable, largest, make_tunable, sampled
from ..kernels.targets import TARGETS
from .answers import choose_device
from .options import option_group
from .terminal import tell

# Problems in the order given, each with its number of calls.
Workload = Counter[Problem]
Tunables = Counter[Tunable]  # which may be ranges

_KEY = re.compile(r"(\w+):(\w+=.*)")


AiterTable = Annotated[
    str | None, typer.Option(help="Which of aiter's tables, such as a8w8_blockscale, where a file does not tell.")
]


def read_tunables(
    sources: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[FILE|PROBLEM]...", help="Workload files, models, or keys such as gemm:m=1..512,n=64,k=64."
        ),
    ] = None,
    gemm: Annotated[
        list[str] | None, typer.Option(metavar="MxNxK", help="A GEMM; M may be 1..8192. Repeatable.")
    ] = None,
    dtype: Annotated[str | None, typer.Option(help=f"For problems that name none. Default: {DEFAULT_DTYPE}.")] = None,
    layout: Annotated[str | None, typer.Option(help="For problems that name none: rcr, rrr, crr or ccr.")] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="FIELD=VALUE", help="Any other field, such as epilogue=bias+gelu."),
    ] = None,
    tensor_parallel: Annotated[
        int, typer.Option("--tensor-parallel", "--tp", min=1, help="For a config.json: the GPUs that share the model.")
    ] = 1,
    expert_parallel: Annotated[
        bool, typer.Option("--expert-parallel", "--ep", help="For a config.json: those GPUs each have whole experts.")
    ] = False,
    engine: Annotated[str, typer.Option(help="For a config.json: whose calls to give.")] = "plain",
    tokens: Annotated[
        str | None, typer.Option(metavar="N,LOW..HIGH", help="For a config.json: tokens a step. Default: 1..8192.")
    ] = None,
    kv_length: Annotated[
        int, typer.Option(min=1, help="For a config.json: the most keys attended to in decode.")
    ] = 4096,
    fp8_cache: Annotated[bool, typer.Option("--fp8-cache", help="For a config.json: the KV cache is in fp8.")] = False,
    aiter_table: AiterTable = None,
    context: typer.Context = None,  # type: ignore[assignment]  # Typer knows it by this annotation
) -> Tunables:
    fields = _fields(settings or [])
    defaults = fields | {name: value for name, value in (("dtype", dtype), ("layout", layout)) if value is not None}
    workload = Tunables()
    # A Python file defines operations. It stands for their own sizes, unless a workload follows.
    defined = [kind for source in sources or [] if source.endswith(".py") for kind in load_operations(Path(source))]
    sources = [source for source in sources or [] if not source.endswith(".py")]
    for kind in defined:
        if not sources:
            workload[make_problem(kind.op, kind.examples()[0].fields | fields)] += 1
    for source in sources:
        key = _KEY.fullmatch(source)
        if key:
            workload[_problem(key[1], {**defaults, **_fields(key[2].split(","))})] += 1
        else:
            options = Options(
                device=_device(context.params if context else {}),
                dtype=defaults.get("dtype"),
                layout=defaults.get("layout"),
                aiter_table=aiter_table,
                tensor_parallel=tensor_parallel,
                expert_parallel=expert_parallel,
                engine=engine,
                tokens=parse_tokens(tokens),
                context=kv_length,
                fp8_cache=fp8_cache,
                fields=fields,
            )
            workload.update(_read_file(Path(source), options, fields))
    for shape in gemm or []:
        sizes = re.split(r"[xX]", shape)
        if len(sizes) != 3:
            raise FieldError("gemm", f"{shape[:80]!r} is not MxNxK, such as 16x4096x4096")
        workload[_problem("gemm", {**defaults, **dict(zip("mnk", sizes, strict=True))})] += 1
    if engine == "vllm" and not vllm_engine.is_tested():
        tell(f"vLLM {vllm_engine.TESTED_RELEASE} is not installed here. The plug-in uses only what is tuned beside it")
    # A file's problems take only the settings that they have a field for, so a misspelt one would pass unnoticed.
    known = {name for kind in {type(largest(each)) for each in workload} for name in kind.model_fields}
    if workload and (unknown := [name for name in fields if name not in known]):
        raise FieldError(unknown[0][:40], f"is no field of these problems; they have {', '.join(sorted(known))}")
    return workload


@wraps(read_tunables)
def _read_problems(*sources: Any, **options: Any) -> Workload:
    """For a command that works on single problems, a range stands for its powers of two."""
    return sampled(read_tunables(*sources, **options))


read_workload: Callable[..., Workload] = _read_problems
takes_workload = option_group("workload", read_workload)
takes_tunables = option_group("workload", read_tunables)


def require_problems(workload: Workload | Tunables) -> None:
    if not workload:
        raise TilepickError("no problem given: name a file, --gemm MxNxK, or a problem such as gemm:m=16,n=64,k=64")


def _problem(op: str, fields: dict[str, str]) -> Tunable:
    if "dtype" in find_operation(op).model_fields:
        fields.setdefault("dtype", DEFAULT_DTYPE)
    return make_tunable(op, fields)


def _fields(pairs: list[str]) -> dict[str, str]:
    fields = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not equals:
            raise TilepickError(f"{pair[:80]!r} is not FIELD=VALUE")
        fields[name.strip()] = value.strip()
    return fields


def _device(parameters: dict[str, Any]) -> str:
    """The command's GPU, which decides what a file means by fp8. Only its architecture counts."""
    name = parameters.get("device") or parameters.get("target")
    return f"{name}-1" if name in TARGETS else choose_device(name)


def _read_file(path: Path, options: Options, settings: dict[str, str]) -> Tunables:
    from ..formats import reading

    read = reading.read_workload(path, options)
    for line in read.report.lines():
        tell(line)
    workload = Tunables()
    for problem, calls in read.calls.items():
        # A file may hold several operations, and a setting is for those that have the field.
        added = {name: value for name, value in settings.items() if name in type(largest(problem)).model_fields}
        workload[make_tunable(problem.op, added | problem.fields) if added else problem] += calls
    return workload
