"""Column-major BLAS calls. They compute the transposed product, so their A is our B and their m our n."""

from collections.abc import Callable, Mapping
from typing import Any

from ..kernels.dtypes import DTYPES
from ..kernels.errors import FieldError
from ..kernels.ops.gemm import Gemm
from ..kernels.problem import Problem, make_problem
from . import values
from .report import RowError

_SWAPPED = {
    "m": "n", "n": "m", "k": "k", "batch": "batch", "lda": "ldb", "ldb": "lda", "ldc": "ldc",
    "stride_a": "stride_b", "stride_b": "stride_a", "stride_c": "stride_c", "scale_a": "scale_b", "scale_b": "scale_a",
    "a_type": "b_dtype", "b_type": "dtype", "c_type": "out_dtype", "epilogue": "epilogue", "a_format": "b_format",
}  # fmt: skip
_ORDERS = {"N": "r", "T": "c", "C": "c"}
SCALINGS = {"0": "none", "1": "tensor", "2": "row", "3": "block32"}
_SCALING_SPELLINGS = SCALINGS | {"": "none", "false": "none", "true": "tensor", "s": "tensor", "v": "row"}
# hipBLASLt's gelu is the tanh approximation.
ACTIVATIONS = {"relu": "relu", "gelu": "gelu_tanh", "swish": "silu", "sigmoid": "sigmoid", "clamp": "clamp"}


def from_blas(transposes: str, **fields: Any) -> Problem:
    """`transposes` is transA then transB, and the fields have BLAS's meaning."""
    if len(transposes) != 2 or not set(transposes.upper()) <= set(_ORDERS):
        raise RowError(f"transA and transB: {transposes[:20]!r} is not two of N, T and C")
    layout = "".join(_ORDERS[letter] for letter in reversed(transposes.upper())) + "r"
    swapped = {_SWAPPED[name]: value for name, value in fields.items() if value is not None}
    return make_problem("gemm", {**swapped, "layout": layout})


def to_blas(problem: Gemm) -> tuple[str, dict[str, Any]]:
    """The inverse of `from_blas`, with every default spelled out."""
    types = dict(zip(("dtype", "b_dtype", "out_dtype"), problem.dtypes, strict=True))
    ours = {**dict(problem), **problem.strides, **types}
    transposes = "".join("N" if order == "r" else "T" for order in problem.layout[1::-1])
    return transposes, {theirs: ours[name] for theirs, name in _SWAPPED.items()}


def from_arguments(arguments: Mapping[str, str], native: Callable[[str], str], default_type: str) -> Problem:
    """A call as hipBLASLt and rocBLAS name its parts in commands, profiles and results; the names in lower case."""

    def size(*names: str) -> int | None:
        return next((values.integer(name, arguments[name]) for name in names if arguments.get(name)), None)

    def dtype(*names: str) -> str:
        text = next((arguments[name] for name in (*names, "precision") if arguments.get(name)), default_type)
        return native(values.dtype(names[0], text))

    if values.flag("swizzle_b", arguments.get("swizzle_b", "")):
        raise RowError("swizzled activations (swizzleB) have no problem key")
    types = _computed(arguments.get("compute_type", ""), dtype("a_type"), dtype("b_type"), dtype("d_type", "c_type"))
    return from_blas(
        arguments.get("transa", "N") + arguments.get("transb", "N"),
        **{name: values.integer(name, arguments.get(name, "")) for name in "mnk"},
        **dict(zip(("a_type", "b_type", "c_type"), types, strict=True)),
        batch=size("batch_count"),
        lda=size("lda") or None,
        ldb=size("ldb") or None,
        ldc=size("ldd", "ldc") or None,
        stride_a=size("stride_a"),
        stride_b=size("stride_b"),
        stride_c=size("stride_d", "stride_c") or None,
        scale_a=_scaling(arguments, "scalea"),
        scale_b=_scaling(arguments, "scaleb"),
        epilogue=_epilogue(arguments),
        a_format="preshuffled" if values.flag("swizzle_a", arguments.get("swizzle_a", "")) else None,
    )


def _computed(compute: str, *types: str) -> tuple[str, ...]:
    if types[:2] != ("fp32", "fp32"):
        return types
    if "xf32" in compute or compute == "x":
        return tuple("tf32" if name == "fp32" else name for name in types)
    if "f16" in compute:
        raise RowError(f"fp32 that is computed as {compute[:40]} has no problem key")
    return types


def _scaling(arguments: Mapping[str, str], name: str) -> str:
    code = arguments.get(name, "").lower()
    if code not in _SCALING_SPELLINGS:
        raise RowError(f"{name}: the scale format {code[:20]!r} has no problem key")
    return _SCALING_SPELLINGS[code]


def _epilogue(arguments: Mapping[str, str]) -> str:
    def on(name: str) -> bool:
        return values.flag(name, arguments.get(name, ""))

    activation = arguments.get("activation_type", "").lower()
    if activation not in (*ACTIVATIONS, "none", ""):
        raise RowError(f"activation_type: unknown activation {activation[:20]!r}")
    stages = {
        "scale": values.number("alpha", arguments.get("alpha", "1")) != 1,
        "scale_n": on("scalealpha_vector"),
        "bias": on("bias_vector"),
        "residual": values.number("beta", arguments.get("beta", "0")) != 0,
        "scale_c": on("scalec"),
        "aux": on("use_e"),
        ACTIVATIONS.get(activation, ""): activation in ACTIVATIONS,
        "gradient": on("gradient"),
        "amax": on("amaxd"),
        "scale_d": on("scaled"),
    }
    return "+".join(stage for stage, present in stages.items() if present)


def to_arguments(problem: Problem, native: Callable[[str], str]) -> dict[str, str] | None:
    """hipblaslt-bench's options for a problem, with `true` for a switch; None if they cannot describe it."""
    if not isinstance(problem, Gemm):
        return None
    transposes, call = to_blas(problem)
    stages = problem.epilogue.split("+")
    scalings = {scaling: code for code, scaling in SCALINGS.items()}
    output = _type_name(call["c_type"])
    arguments = {
        **{name: call[name] for name in ("m", "n", "k", "lda", "ldb", "ldc", "stride_a", "stride_b", "stride_c")},
        **{"ldd": call["ldc"], "stride_d": call["stride_c"], "batch_count": call["batch"]},
        **{"transA": transposes[0], "transB": transposes[1]},
        **{name: _type_name(call[name]) for name in ("a_type", "b_type")},
        **{"c_type": output, "d_type": output},
        "compute_type": {"tf32": "xf32_r", "fp64": "f64_r", "int8": "i32_r"}.get(problem.dtype, "f32_r"),
        "alpha": 2 if "scale" in stages else 1,
        "beta": int("residual" in stages),
        "activation_type": next((name for name, stage in ACTIVATIONS.items() if stage in stages), "none"),
        **{f"scale{x.upper()}": scalings.get(call[f"scale_{x}"], "0") for x in "ab" if call[f"scale_{x}"] != "none"},
        **({"bias_vector": "true", "bias_type": output} if "bias" in stages else {}),
    }
    spelled = {name: str(value) for name, value in arguments.items()}
    try:
        described = from_arguments({name.lower(): value for name, value in spelled.items()}, native, "")
    except (RowError, FieldError):
        return None
    return spelled if described == problem else None


def _type_name(dtype: str) -> str:
    """As the benchmark programs spell a real type."""
    special = {"tf32": "f32", "bf16": "bf16", "bf8": "bf8", "bf8_fnuz": "bf8_fnuz", "fp8_fnuz": "f8_fnuz"}
    return special.get(dtype, f"{dtype[0]}{DTYPES[dtype].bits}") + "_r"
