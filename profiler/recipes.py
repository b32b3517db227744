"""The data that a problem is checked on."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from math import sqrt

from ..kernels.dtypes import DTYPES
from ..kernels.problem import Problem
from ..kernels.tensor import Tensor

_INDEX_SEEDS = 4
# bf16 holds every integer up to 256, so sums of this spread mostly show an error of one.
_VISIBLE_SPREAD = 128


class Rigour(IntEnum):
    """Each takes in those before it."""

    RANDOM = 0  # for a large probe, which is there for its tiles
    EXACT = 1  # for a problem that is timed
    EXTREME = 2  # for a small probe: extreme scales and infinities, which show at any size


@dataclass(frozen=True, slots=True)
class Recipe:
    exact: bool  # inputs are -1, 0 or 1, and only the output's rounding is allowed
    index_seed: int = 0
    density: float = 1.0
    variant: int = 0
    extreme: int = 0  # 1 or -1: whether the first scale is huge or tiny. Later ones alternate
    infinite: tuple[str, ...] = ()  # the inputs that hold a few infinities

    @property
    def description(self) -> str:
        seed = f", index seed {self.index_seed}" if self.index_seed else ""
        scales = " with extreme scales" if self.extreme else ""
        infinite = f" with infinities in {', '.join(self.infinite)}" if self.infinite else ""
        return f"{'exact' if self.exact else 'random'} data{scales}{infinite}{seed}"


def terms_per_result(problem: Problem) -> int:
    """The length of the sum behind one result, on average."""
    return max(problem.flops // (2 * sum(tensor.elements for tensor in problem.tensors() if tensor.written)), 1)


def recipes(problem: Problem, rigour: Rigour = Rigour.EXACT) -> list[Recipe]:
    """All but those with infinities. The first is random data at the typical load, which is also what gets timed."""
    found, tensors = [Recipe(exact=False)], problem.tensors()
    if rigour >= Rigour.EXACT:
        # Dense signs, because a zero hides the term that it multiplies.
        found.append(Recipe(exact=True))
        if any(tensor.role == "index" for tensor in tensors):
            found += [Recipe(exact=seed % 2 == 1, index_seed=seed) for seed in range(1, _INDEX_SEEDS + 1)]
        # With few outputs and a long sum, every one of them may be too large to show a dropped term.
        terms = terms_per_result(problem)
        density = min(1.0, _VISIBLE_SPREAD / sqrt(terms))
        if terms > _VISIBLE_SPREAD and density * sum(tensor.elements for tensor in tensors if tensor.written) < 16:
            found += [Recipe(exact=True, variant=1), Recipe(exact=True, variant=2)]
            found += [Recipe(exact=True, density=density, variant=3)]
    if rigour >= Rigour.EXTREME and any(tensor.role == "scale" for tensor in tensors):
        found += [Recipe(exact=True, extreme=1), Recipe(exact=True, extreme=-1)]
    return found


def scale_factors(tensors: Sequence[Tensor], extreme: int) -> dict[str, float]:
    """A power of two for all of each scale tensor, which keeps exact sums exact.

    They alternate between huge and tiny, so that results stay in range and only a kernel's own steps can leave it.
    """
    # Weights may be dequantised to the activations' type.
    read = [DTYPES[tensor.dtype] for tensor in tensors if tensor.role != "output"]
    halves = [dtype for dtype in read if dtype.bits == 16]
    factors = {}
    for at, scale in enumerate(tensor for tensor in tensors if tensor.role == "scale"):
        limits = [dtype.scale_exponent for dtype in (DTYPES[scale.dtype], *halves) if dtype.scale_exponent]
        factors[scale.name] = 2.0 ** (min([scale.extreme_exponent, *limits]) * extreme * (-1) ** at)
    return factors


def may_be_zero(tensors: Sequence[Tensor], scale: Tensor) -> bool:
    """A group of zeros in an input has a scale of zero, unless the scale's type lacks one."""
    owners = [tensor for tensor in tensors if tensor.scales and tensor.scales.name == scale.name]
    return bool(owners) and not any(t.written for t in owners) and scale.elements > 1 and scale.dtype != "e8m0"


def may_be_infinite(tensor: Tensor) -> bool:
    """fp8 has no infinity, and gets a NaN."""
    is_float = DTYPES[tensor.dtype].bits >= 8 and not DTYPES[tensor.dtype].is_integer
    return is_float and tensor.role in ("input", "updated") and tensor.contents is None and tensor.span > 1


def infinite_offsets(tensor: Tensor) -> set[int]:
    """The first, middle and last element of one slice, such as a row or an image.

    A kernel that reads past the end of the slice before, or ahead of the one after, meets them.
    """
    (stride, size), *inner = sorted(
        ((stride, size) for size, stride in zip(tensor.shape, tensor.strides, strict=True) if size > 1), reverse=True
    )
    middle, last = sum(step * (count // 2) for step, count in inner), sum(step * (count - 1) for step, count in inner)
    return {stride * (size // 2) + offset for offset in (0, middle, last)}
