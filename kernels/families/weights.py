"""Weights that kernels read through memory/weights.hpp."""

from ..dtypes import DTYPES
from ..quantisation import Quantisation
from ..scalings import FRAGMENTS
from ..targets import Target

_MOST_ELEMENTS = 1 << 36  # so that a matrix's scales can be counted in 32 bits


def format_type(quantisation: Quantisation) -> str:
    """Its WeightFormat."""
    scale = "void" if quantisation.group is None else DTYPES[quantisation.scale_dtype].cpp
    rows, depth = quantisation.group_shape(3)[1:]
    flags = (isinstance(quantisation.zero_point, str), quantisation.packing == FRAGMENTS)
    parameters = (DTYPES[quantisation.dtype].cpp, scale, rows, depth, *(str(flag).lower() for flag in flags))
    name = f"WeightFormat<{', '.join(map(str, parameters))}>"
    in_strips = quantisation.packing not in (None, FRAGMENTS)
    return f"InStrips<{name}, {str(quantisation.scales_transposed).lower()}>" if in_strips else name


def tiled_reads(weight_format: str, target: Target) -> bool:
    """Whether the tiled family has instances for that order. Strips gain only on CDNA; the host has them to test on."""
    suits_strips = target.platform == "host" or any(name.startswith("cdna") for name in target.features)
    return weight_format == "plain" or (weight_format == "strips" and suits_strips)


def streamable(quantisation: Quantisation | None) -> bool:
    """Whether pipelines/streamed.hpp takes them. It scales uint4 after multiplying 128 along K at a time."""
    if quantisation is None or quantisation.packing == FRAGMENTS:
        return False
    return quantisation.dtype == "fp4" or (quantisation.dtype == "uint4" and quantisation.group_shape(3)[2] % 128 == 0)


def weights_limit(quantisation: Quantisation, n: int, k: int, strides: int = 0) -> str | None:
    """Why weights [n, k] cannot be dequantised as they are loaded, if so. `strides` is theirs, or-ed together."""
    if (k | strides) * DTYPES[quantisation.dtype].bits % 128:
        return "it needs the rows and strides of the weights to be multiples of 16 bytes"
    if n | k >= 1 << 30 or n * k >= _MOST_ELEMENTS:
        return "it counts the weights' rows, depth and scales in 32 bits"
    return None
