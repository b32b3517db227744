"""PyTorch TunableOp's results and untuned files."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import TextIO

from ..kernels.instance import Instance, foreign_instance
from ..kernels.measurement import Measurement
from ..kernels.ops.gemm import Gemm
from ..kernels.problem import Problem
from . import hipblaslt, values
from .blas import from_blas, to_blas
from .format import Call, Format, cells_of, imported
from .report import RowError
from .source import Source
from .table import SEPARATORS, Numbers, split

PROTOCOL = "tunableop"
# PyTorch gives hipBLASLt less than 76 MiB. A solution that needs more is skipped, and the output is left unwritten.
MAX_WORKSPACE_BYTES = (76 << 20) - 256
# The two signatures, the solution, and its time in microseconds.
Line = tuple[str, str, str, float]
# PyTorch looks a call up by its text. A problem can have several, since the stride of a single row does not matter.
Signatures = Mapping[tuple[str, str], Problem]

_FIRST = re.compile(rf"""^[ "]*(?:Validator|\w{{1,40}}TunableOp_[\w:<>]+)[ "]*([{SEPARATORS}])""", re.MULTILINE | re.I)
_OPERATION = re.compile(r"(Gemm|GemmAndBias|GemmStridedBatched|ScaledGemm)TunableOp_(.+)_[NT]{2}")
_TYPE = re.compile(r"Float[48]_[^_]+(?:_x2)?|[^_]+")
_PARAMETERS = re.compile(
    r"(?P<transposes>[a-zA-Z]{2})_(?P<m>\d+)_(?P<n>\d+)_(?P<k>\d+)(?:_B_(?P<batch>\d+))?"
    r"(?:_ld_(?P<lda>\d+)_(?P<ldb>\d+)_(?P<ldc>\d+))?(?:_rw_(?P<rowwise>[01]))?(?:_bias_(?P<bias>\w+))?"
)
_SIZES = ("m", "n", "k", "batch", "lda", "ldb", "ldc")
_TYPE_NAMES = {
    "fp64": "double", "fp32": "float", "tf32": "tf32", "fp16": "Half", "bf16": "BFloat16",
    "fp8": "Float8_e4m3fn", "bf8": "Float8_e5m2", "fp8_fnuz": "Float8_e4m3fnuz", "bf8_fnuz": "Float8_e5m2fnuz",
    "complex64": "c10::complex<float>", "complex128": "c10::complex<double>",
}  # fmt: skip


def parse_signature(operation: str, parameters: str) -> Problem:
    kind, sizes = _OPERATION.fullmatch(operation), _PARAMETERS.fullmatch(parameters)
    if kind is None:
        raise RowError(f"{operation[:60]!r} is not one of TunableOp's GEMMs")
    if sizes is None:
        raise RowError(f"{parameters[:60]!r} is not a signature such as tn_200_100_20_ld_20_20_200")
    scaled = kind[1] == "ScaledGemm"
    types = [values.dtype("dtype", name) for name in _TYPE.findall(kind[2])]
    if len(types) != (3 if scaled else 1):
        raise RowError(f"{operation[:60]!r} names the wrong number of types")
    scaling = ("row" if sizes["rowwise"] == "1" else "tensor") if scaled else None
    return from_blas(
        sizes["transposes"],
        **{name: values.integer(name, sizes[name]) for name in _SIZES if sizes[name]},
        **dict(zip(("a_type", "b_type", "c_type"), types if scaled else types * 3, strict=True)),
        scale_a=scaling,
        scale_b=scaling,
        epilogue="bias" if kind[1] == "GemmAndBias" or sizes["bias"] not in (None, "None") else None,
    )


def signature(problem: Problem) -> tuple[str, str] | None:
    """As today's PyTorch spells it; None for a problem that TunableOp cannot describe."""
    if (
        not isinstance(problem, Gemm)
        or not set(problem.dtypes) <= set(_TYPE_NAMES)
        or problem.epilogue not in ("", "bias")
    ):
        return None
    transposes, call = to_blas(problem)
    types = [_TYPE_NAMES[call[name]] for name in ("a_type", "b_type", "c_type")]
    batch = f"_B_{problem.batch}" if problem.batch > 1 else ""
    parameters = "{}_{m}_{n}_{k}{}_ld_{lda}_{ldb}_{ldc}".format(transposes.lower(), batch, **call)
    if problem.scale_a != "none":
        operation = f"ScaledGemmTunableOp_{'_'.join(types)}_{transposes}"
        parameters += f"_rw_{int(problem.scale_a == 'row')}_bias_{types[2] if problem.epilogue else None}"
    else:
        kind = "GemmStridedBatched" if batch else "GemmAndBias" if problem.epilogue else "Gemm"
        operation = f"{kind}TunableOp_{types[0]}_{transposes}"
    # A signature holds neither batch strides nor alignment.
    described = problem.replace(stride_a=None, stride_b=None, stride_c=None, align=16)
    return (operation, parameters) if parse_signature(operation, parameters) == described else None


def hipblaslt_release(validators: Mapping[str, str]) -> str:
    """HIPBLASLT_VERSION is a number, a dash, and the revision that hipBLASLt's own files carry."""
    return validators.get("HIPBLASLT_VERSION", "").partition("-")[2]


def validators_of(toolchain: str) -> dict[str, str]:
    return dict(pair.partition("=")[::2] for pair in toolchain.split(","))


def _instance(name: str, validators: Mapping[str, str], arch: str) -> Instance:
    match = re.fullmatch(r"Gemm_(Hipblaslt|Rocblas)_(?:[NT]{2}_)?(-?\d{1,12})", name)
    if match is None:
        return foreign_instance("torch", "gemm", values.label("solution", name, 100))
    if match[1] == "Hipblaslt":
        return hipblaslt.solution(hipblaslt_release(validators), arch, int(match[2]))
    traits = {"release": validators.get("ROCBLAS_VERSION", ""), "arch": arch}
    return foreign_instance("rocblas", "gemm", f"rocblas_{match[2]}", {"solution_index": int(match[2]), **traits})


def _separator(source: Source) -> str:
    first = _FIRST.search(source.head_text)
    return first[1] if first else ""


def _rows(source: Source) -> Iterator[tuple[int, list[str]]]:
    separator = _separator(source)
    for number, line in source.lines():
        with source.row(number):
            cells = split(line.lstrip("\ufeff"), separator)
            if any(cells):
                yield number, [*cells, "", "", ""]


def _results(source: Source) -> Iterator[Measurement]:
    separator = _separator(source)
    numbers = Numbers(source, separator, (line for line in source.head[:2000] if "TunableOp" in line))
    validators: dict[str, str] = {}
    in_results = False
    for number, (operation, parameters, solution, time_ms, *_) in _rows(source):
        if operation.lower() == "validator":
            # Joined files each bring their own.
            if in_results:
                validators, in_results = {}, False
            validators[parameters] = solution
            continue
        with source.row(number):
            problem = parse_signature(operation, parameters)
            in_results = True
            if not time_ms:
                raise RowError("has no time, so it cannot be ranked" if solution else "is untuned")
            time_us = 1000 * values.number("time", numbers.plain(number, "time", time_ms))
            device = source.device(validators.get("GCN_ARCH_NAME", ""))
            toolchain = ",".join(f"{name}={value}" for name, value in validators.items())
            yield imported(
                device,
                problem,
                _instance(solution, validators, device.partition("-")[0]),
                PROTOCOL,
                time_us,
                toolchain=toolchain and values.label("the list of validators", toolchain, 200),
                cells={"operation": operation, "parameters": parameters, "solution": solution},
            )


def _calls(source: Source) -> Iterator[tuple[tuple[str, str], Problem]]:
    for number, (operation, parameters, *_) in _rows(source):
        if operation.lower() != "validator":
            with source.row(number):
                yield (operation, parameters), parse_signature(operation, parameters)


def _workload(source: Source) -> Iterator[Call]:
    return ((problem, 1) for _, problem in _calls(source))


def recorded(source: Source) -> Signatures:
    return dict(_calls(source))


def signatures_of(problems: Iterable[Problem], recorded: Signatures) -> dict[Problem, list[tuple[str, str]]]:
    """As they were recorded, or else as PyTorch would spell them; none for a problem that it cannot describe."""
    found: dict[Problem, list[tuple[str, str]]] = {problem: [] for problem in problems}
    for key, problem in recorded.items():
        found.get(problem, []).append(key)
    return {problem: keys or list(filter(None, [signature(problem)])) for problem, keys in found.items()}


def signature_of_result(result: Measurement) -> tuple[str, str]:
    cells = cells_of(result)
    return cells.get("operation", ""), cells.get("parameters", "")


def has_workspace_for(result: Measurement) -> bool:
    return result.workspace_bytes is not None and result.workspace_bytes <= MAX_WORKSPACE_BYTES


def winning_rows(own: Iterable[Measurement], searched: Iterable[Measurement], recorded: Signatures) -> list[Line]:
    """From TunableOp's results and those of our search of its hipBLASLt release, each with a problem's best first.

    The two are timed differently. So the search's winner replaces only a hipBLASLt solution, which took part in it.
    """
    found: dict[Problem, Measurement] = {}
    for result in searched:
        found.setdefault(result.problem, result)
    rows: dict[tuple[str, str], Line] = {}

    def add(key: tuple[str, str], solution: str, result: Measurement) -> None:
        rows.setdefault(key, (*key, solution, result.time_us or 0))

    tuned = set()
    for result in own:
        cells = cells_of(result)
        tuned.add(result.problem)
        if cells.keys() >= {"operation", "parameters", "solution"}:
            solution = cells["solution"]
            if result.instance.library == hipblaslt.LIBRARY and result.problem in found:
                result = found[result.problem]
                solution = f"{solution.rpartition('_')[0]}_{result.instance.traits['solution_index']}"
            add((cells["operation"], cells["parameters"]), solution, result)
    # Older builds leave the leading dimensions out, and put the transposes in a solution's name.
    short = any("_ld_" not in parameters for _, parameters in rows)
    lettered = any(re.match("Gemm_Hipblaslt_[NT]", solution) for _, _, solution, _ in rows.values())
    # A problem that TunableOp has tuned may have been recorded under another signature too.
    for problem, keys in signatures_of(found, recorded).items():
        result = found[problem]
        for operation, parameters in (key for key in keys if key in recorded or problem not in tuned):
            transposes = f"{operation[-2:]}_" if lettered else ""
            solution = f"Gemm_Hipblaslt_{transposes}{result.instance.traits['solution_index']}"
            add((operation, parameters.partition("_ld_")[0] if short else parameters), solution, result)
    return list(rows.values())


def write_results(toolchain: str, rows: Iterable[Line], out: TextIO) -> None:
    out.writelines(f"Validator,{name},{value}\n" for name, value in validators_of(toolchain).items())
    out.writelines(f"{op},{parameters},{solution},{time_us / 1000:.6g}\n" for op, parameters, solution, time_us in rows)


def _has_results(source: Source) -> bool:
    separator = _separator(source)
    rows = (line for line in source.head if "TunableOp_" in line or "validator" in line.lower())
    return bool(separator) and any(re.match(r"[ \"]*[A-Za-z\d]", "".join(row.split(separator)[2:3])) for row in rows)


RESULTS = Format("TunableOp results", _has_results, results=_results, workload=_workload)
UNTUNED = Format("TunableOp untuned list", _separator, workload=_workload)
