"""GEMM's instances."""

from collections.abc import Iterable

from ...families.weights import tiled_reads
from ...kernel import Kernel
from ...prepass import Wrapped
from ...scalings import is_weight_only
from ...targets import Target
from .hopper_space import hopper_space
from .microscaled import MicroscaledGemm
from .persistent import PersistentGemm
from .problem import Gemm
from .requantise import Requantise
from .skinny import skinny_space
from .tiled import TiledGemm
from .weight_only import WeightOnlyGemm


def space(spec: Gemm, target: Target) -> Iterable[Kernel]:
    for kernel in _families(spec, target):
        if spec.scale_c == "none" or kernel.traits.get("store") == "quantising":
            yield kernel
        elif not isinstance(kernel, Wrapped):
            yield Requantise().wrap(kernel)


def _families(spec: Gemm, target: Target) -> Iterable[Kernel]:
    (a, b, _), c = spec.dtypes, spec.result_dtype
    scalings = {spec.scale_a, spec.scale_b}
    raw_sums = (a, c) == ("int8", "int32") and scalings == {"none"} and not spec.epilogue
    readable = tiled_reads(spec.b_format, target) and (spec.b_format == "plain" or spec.layout == "rcr")
    plain = a == b and readable and scalings <= {"none", "tensor", "row", "block128"} and spec.fused.compilable
    if spec.b_format == "fragments" and spec.scale_a == "none" and c == a and spec.fused.compilable:
        yield from hopper_space(spec, target)
    if plain and (raw_sums or c in ("fp16", "bf16", "fp32")):
        yield from hopper_space(spec, target)
        yield from skinny_space(spec, target)
        yield from TiledGemm.space(spec, target)
        yield from PersistentGemm.space(spec, target)
    if (
        spec.microscaled
        and readable
        and spec.layout == "rcr"
        and c in ("fp16", "bf16", "fp32")
        and spec.fused.compilable
    ):
        yield from MicroscaledGemm.space(spec, target)
    linear = readable and (spec.layout, spec.scale_a) == ("rcr", "none")
    if linear and is_weight_only(a, b, spec.scale_b) and c in (a, "fp32") and spec.fused.compilable:
        yield from WeightOnlyGemm.space(spec, target)
