"""Samples of the GEMM instance space."""

from itertools import combinations, product

from tilepick.kernels.ops.gemm import Gemm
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
