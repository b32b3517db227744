"""Covers of the instance spaces: few instances that between them make every choice."""

from contextlib import suppress
from functools import cache
from itertools import combinations, product
from typing import Literal, get_args, get_origin

from rigs.sampling import shuffled
from tilepick.kernels.errors import FieldError
from tilepick.kernels.ops.gemm import Gemm
from tilepick.kernels.problem import make_problem, operations
from tilepick.kernels.targets import TARGETS
from tilepick.profiler.checkup import cover

LAYOUTS = ("rcr", "rrr", "crr", "ccr")
FUSIONS = (
    {},
    {"epilogue": "bias+gelu+residual"},
    {"epilogue": "scale+swiglu"},
    {"scale_a": "row", "scale_b": "row", "epilogue": "relu"},
    {"scale_a": "block128", "scale_b": "block128", "out_dtype": "fp32"},
)


@cache
def specialisations(op):
    """Those of the operation's examples, and those that differ from one of them in one compiled field."""
    kind = operations()[op]
    specs = [example.specialisation for example in kind.examples()]
    found = dict.fromkeys(specs)
    for name in kind.compiled:
        values = [*(getattr(spec, name) for spec in specs), *_listed_values(kind.model_fields[name].annotation)]
        for example, value in product(kind.examples(), dict.fromkeys(values)):
            with suppress(FieldError):
                found[make_problem(op, {**example.fields, name: value}).specialisation] = None
    return list(found)


def _listed_values(annotation):
    return (False, True) if annotation is bool else get_args(annotation) if get_origin(annotation) is Literal else ()


def family_kernels(op, arch):
    """The instances of those specialisations by family, in the seed's order."""
    families = {}
    for kernel in shuffled(kernel for spec in specialisations(op) for kernel in spec.kernels(TARGETS[arch])):
        families.setdefault(kernel.family, []).append(kernel)
    return families


def code_paths(kernel):
    """The traits that select code, and not only its sizes."""
    return {(name, value if isinstance(value, str | bool) else value > 1) for name, value in kernel.traits.items()}


def full_cover(kernels):
    """Of one family: each configuration once, and each code path under each value of each compiled field."""

    def features(kernel):
        fields = [(name, getattr(kernel.spec, name)) for name in kernel.spec.compiled]
        return {kernel.configuration, *product(code_paths(kernel), fields)}

    return cover(kernels, features)


def gemm_kernels(arch):
    """Every instance for each dtype, layout and kind of epilogue."""
    dtypes = ("bf16", "fp16", "fp32", "int8", "fp8_fnuz" if arch == "gfx942" else "fp8")
    for dtype, layout, fusion in product(dtypes, LAYOUTS, FUSIONS):
        if "scale_a" not in fusion or dtype in ("int8", "fp8", "fp8_fnuz"):
            yield from Gemm(m=2, n=2, k=2, dtype=dtype, layout=layout, **fusion).kernels(TARGETS[arch])


def choices(kernel):
    """The independent choices behind an instance. A tiling fixes several traits at once."""
    spec = kernel.spec
    tiling = [value for name, value in kernel.traits.items() if name not in ("block_k", "split_k", "chiplets")]
    return {
        ("tiling", *tiling, kernel.stage_bytes),
        ("dtype", spec.dtype),
        ("layout", spec.layout),
        ("fusion", spec.epilogue, spec.scale_a),
        ("split", kernel.split_k > 1),
    }


def pairwise(arch):
    """Instances in which each two choices meet at least once."""
    kernels = [kernel for kernel in gemm_kernels(arch) if kernel.split_k <= 2]
    return cover(kernels, lambda kernel: {frozenset(pair) for pair in combinations(choices(kernel), 2)})
