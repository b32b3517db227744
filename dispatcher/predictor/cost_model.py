"""What follows from sizes and traits alone: tile counts, waves, and an analytical cost.

Every quantity is a logarithm, so that products are sums, and all candidates are costed by one matrix product.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from math import log
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ...kernels.cost_hints import CostHints
from ...kernels.device import Device
from ...kernels.dtypes import DTYPES
from ...kernels.instance import OWN_LIBRARY, Trait
from ...kernels.problem import Extents, Problem
from ...kernels.targets import Target, Unit
from ..catalogue import catalogue

Floats = NDArray[np.float32]
Traits = Mapping[str, Trait]


class Named(Protocol):
    """What a predictor sees of an instance. It needs no id, which for our own would cost a hash of the source."""

    @property
    def library(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def traits(self) -> Traits: ...


LAUNCH_US = 2.0
# The unit that the model's factors were fitted to. Stored networks have learned to correct the cost as it is.
_FITTED_REGISTERS, _FITTED_THREADS = 65536, 2048

# The rows of the basis: those that depend on both sides, on the problem, and on the instance.
TILED = ("tiles_m", "tiles_n", "steps", "waves", "rounds")
SIZES = Extents._fields
FIXED = ("block_m", "block_n", "block_k", "split_k", "multiply", "load", "wait", "store", "reduce", "byte", "launch")
BASIS = TILED + SIZES + FIXED


def _products(*terms: str) -> Floats:
    """Each term, such as "a b / c", as a row of exponents over the basis."""
    rows = np.zeros((len(terms), len(BASIS)), np.float32)
    for row, term in zip(rows, terms, strict=True):
        above, _, below = term.partition("/")
        for names, sign in ((above, 1), (below, -1)):
            for name in names.split():
                row[BASIS.index(name)] += sign
    return rows


# Times in microseconds. They overlap in part, so the cost is their Euclidean norm: between their sum and the largest.
COSTS = _products(
    "waves steps multiply",
    "waves steps load",
    "rounds steps wait",
    "waves store",
    "batch m n reduce",
    "batch m k byte",
    "batch n k byte",
    "launch",
)
# What a network would otherwise have to find for itself: waste at the edges, and how full the last wave is.
RATIOS = _products(
    "tiles_m block_m / m",
    "tiles_n block_n / n",
    "steps block_k split_k / k",
    "batch tiles_m tiles_n split_k",
    "batch tiles_m tiles_n split_k / waves",
    "batch tiles_m tiles_n split_k / rounds",
    "waves / rounds",
    "waves steps multiply",
    "waves steps load",
    "rounds steps wait",
)


@lru_cache(maxsize=256)
def rates(target: Target, operand_bytes: float) -> Unit:
    """The target's compute unit, with its peak for operands of this width."""
    unit = target.unit
    if target.platform == "host":
        return unit
    # Matrix cores double their rate for 8-bit operands, and lose far more than half of it on wide ones.
    return unit._replace(flops_per_us=unit.flops_per_us * (2 / operand_bytes) ** (1 if operand_bytes <= 2 else 2.5))


@lru_cache(maxsize=1024)
def element_bytes(problem: Problem) -> float:
    return DTYPES[problem.tensors()[0].dtype].bits / 8


def floor_us(problem: Problem, device: Device) -> float:
    """A roofline estimate, for when nothing is known of the instance."""
    unit = rates(device.target, element_bytes(problem.specialisation))
    multiply_us = problem.flops / unit.flops_per_us
    return LAUNCH_US + max(multiply_us, problem.traffic_bytes / unit.memory_bytes_per_us) / device.units


def number(traits: Traits, name: str, default: float) -> float:
    """A trait as a size. Imports may hold anything under any name."""
    value = traits.get(name)
    return float(value) if isinstance(value, int | float) and 1 <= value <= 1 << 20 else default


def _hints(instance: Named, spec: Problem, device: Device) -> CostHints:
    kernel = catalogue(spec, device).by_name.get(instance.name) if instance.library == OWN_LIBRARY else None
    return CostHints() if kernel is None else kernel.cost_hints


def describe(instance: Named, spec: Problem, device: Device) -> list[float]:
    """An instance's column: its three divisors of the sizes, its two of the block count, then the FIXED logarithms.

    The plain factors were fitted to H100 timings of two unrelated kernel libraries. Any trait may be missing.
    """
    traits, hints, operand_bytes = instance.traits, _hints(instance, spec, device), element_bytes(spec)
    unit, target = rates(device.target, operand_bytes), device.target
    m, n, k = number(traits, "block_m", 128), number(traits, "block_n", 128), number(traits, "block_k", 64)
    split, stages, warps = number(traits, "split_k", 1), number(traits, "stages", 2), number(traits, "warps", 4)
    step_bytes = (m + n) * k * operand_bytes
    resident, efficiency = 1.0, 1.0
    if target.platform != "host":
        threads = warps * target.wave_size
        registers = m * n + 48 * threads
        by_memory = target.shared_bytes // (stages * step_bytes)
        resident = max(1, min(by_memory, _FITTED_REGISTERS // registers, _FITTED_THREADS // threads))
        # Small tiles starve the matrix cores, and accumulators that outgrow the registers spill.
        rows = n if hints.transposed else m
        efficiency = min(1, warps / 4) * min(1, rows / 64) ** 0.5 * min(1, 200 * threads / (m * n)) ** 2
        efficiency *= hints.atom_speed

    # The parts of a split meet in memory and a second launch, unless they form a cluster.
    in_cluster, cluster_m, cluster_n = hints.split_in_cluster, hints.cluster_m, hints.cluster_n
    units = device.units * _reach(unit, int(cluster_m * cluster_n * (split if in_cluster else 1)), resident)
    parts_in_memory = 0 if in_cluster or split == 1 else split
    tile_us = 16 * m * n / unit.load_bytes_per_us * (1.3 if in_cluster and split > 1 else 1)
    if hints.stream_k:
        # It evens out the waves as a deep split would, and shares only the tiles at the seams.
        split, parts_in_memory, tile_us = 8, 2, tile_us / 8
    launches = 1 + 2 * (parts_in_memory > 0) + hints.extra_launches
    load_bytes = (m / cluster_n**0.25 + n / cluster_m**0.25) * k * operand_bytes * hints.load_cost
    memory_bytes_per_us = unit.memory_bytes_per_us * device.units
    times_us = (
        2 * m * n * k / (unit.flops_per_us * efficiency),
        load_bytes / unit.load_bytes_per_us,
        unit.step_us / max(stages - 1, 1),
        tile_us * hints.store_cost,
        max(32 * parts_in_memory / memory_bytes_per_us, 1e-9),
        operand_bytes / memory_bytes_per_us,
        LAUNCH_US * launches,
    )
    slots = 1.0001 * units / split  # a hair more, so that rounding cannot turn a wave that is exactly full into two
    divisors = [m, n, k * split, slots, slots * resident]
    return divisors + [log(value) for value in (m, n, k, split, *times_us)]


def _reach(unit: Unit, cluster: int, resident: float) -> float:
    """The share of the units that clusters of this size can fill: a cluster cannot span two groups of units."""
    if cluster <= 2:
        return 1.0
    return 0.95 if resident > 1 else unit.cluster_reach[cluster - 1]


def columns(instances: Sequence[Named], spec: Problem, device: Device) -> Floats:
    described = [describe(each, spec, device) for each in instances]
    return np.array(described, np.float32).reshape(len(instances), len(TILED) + len(FIXED)).T.copy()


def prepare_basis(described: Floats, sizes: Floats, extra_rows: int = 0) -> tuple[Floats, Callable[[], None]]:
    """A basis, and a call that fills it in for whatever `sizes` then holds: Extents in one column, or one a candidate.

    The row after the basis gets twice the logarithm of the analytical time in microseconds. Then come spare rows.
    """
    rows = np.zeros((len(BASIS) + 1 + extra_rows, described.shape[1]), np.float32)
    varying, basis, cost = rows[: len(TILED + SIZES)], rows[: len(BASIS)], rows[len(BASIS)]
    basis[len(varying) :] = described[len(TILED) :]
    tiles, waves, extents, matrix = rows[:3], rows[3:5], rows[5:9], rows[6:9]
    tiles_m, tiles_n, _, blocks, rounds, batch = rows[:6]
    per_tile, per_wave = described[:3], described[3:5]
    squares = np.empty((len(COSTS), described.shape[1]), np.float32)
    to_squares, to_sum = (2 * COSTS).dot, np.ones(len(COSTS), np.float32).dot
    ceil, divide, multiply, exp, logarithm = np.ceil, np.divide, np.multiply, np.exp, np.log

    def fill() -> None:
        extents[...] = sizes
        ceil(divide(matrix, per_tile, tiles), tiles)
        rounds[...] = multiply(multiply(tiles_m, tiles_n, blocks), batch, blocks)
        ceil(divide(waves, per_wave, waves), waves)
        logarithm(varying, varying)
        logarithm(to_sum(exp(to_squares(basis, squares), squares), cost), cost)

    return rows, fill


def stepped(instances: Sequence[Named], spec: Problem, device: Device) -> Callable[[Sequence[Problem]], Floats]:
    """A call that gives each instance's analytical time on each of some problems, with all the steps that M makes."""
    described, hints = columns(instances, spec, device), [_hints(each, spec, device) for each in instances]
    block_m, empty_cost = described[0], np.array([each.empty_cost for each in hints])
    heights = block_m * [each.cluster_m for each in hints]

    def times_us(problems: Sequence[Problem]) -> Floats:
        extents = np.array([problem.extents for problem in problems], np.float32)
        sizes, m = np.repeat(extents, len(instances), axis=0).T, extents[:, 1:2]
        sizes[1] = (np.ceil(m / heights) * heights).ravel()
        basis, fill = prepare_basis(np.tile(described, len(problems)), sizes)
        fill()
        whole_us = np.exp(basis[len(BASIS)] / 2).reshape(len(problems), -1)
        found: Floats = whole_us * (1 + empty_cost * (-m % block_m) / block_m)
        return found

    return times_us
