"""A search among configurations that take far longer to compile than to time, such as a Triton kernel's.

It asks for whole batches, which compile in parallel, and starts from what did well on the nearest problems, which is
compiled already. It goes on for as long as it gains.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from math import inf, log, log1p

import numpy as np
from threadpoolctl import threadpool_limits

from ..dispatcher.predictor.features import trait_places
from ..kernels.instance import Trait
from .surrogate import COLD_SPREAD, KNEE, Doubles, Surrogate

BATCH = 16
INHERITED = 24  # of the best on the nearest problems
NEAREST = 4  # problems
# Configurations in a row that gain nothing, after which the search ends.
COLD_PATIENCE, INFORMED_PATIENCE = 48, 16
LEAST_GAIN = 1.01
_UNLIKE = 3.0  # the distance between two values that are no sizes; that of two sizes is their ratio's logarithm

Times = Mapping[int, float]  # microseconds, by a configuration's place
Screen = Callable[[Sequence[int]], Sequence[float | None]]


def distance(one: Mapping[str, object], other: Mapping[str, object]) -> float:
    """Between two problems' fields."""

    def apart(a: object, b: object) -> float:
        return abs(log1p(abs(a)) - log1p(abs(b))) if type(a) is int and type(b) is int else _UNLIKE * (a != b)

    return sum(apart(one.get(name), other.get(name)) for name in one.keys() | other.keys())


def expected_gaps(others: Iterable[tuple[float, Times]]) -> dict[int, float]:
    """How far each configuration should be from the best, in log time, given other problems' distances and times."""
    nearest = sorted((each for each in others if each[1]), key=lambda each: each[0])[:NEAREST]
    sums: dict[int, list[float]] = {}
    for far, times_us in nearest:
        weight, best_us = (0.1 + far) ** -2, min(times_us.values())
        for index, time_us in times_us.items():
            total = sums.setdefault(index, [0.0, 0.0])
            total[0] += weight * log(time_us / best_us)
            total[1] += weight
    return dict(sorted(((index, gap / weight) for index, (gap, weight) in sums.items()), key=lambda pair: pair[1]))


def explore(
    traits: Sequence[Mapping[str, Trait]], screen: Screen, gaps: Mapping[int, float], first: Sequence[int] = ()
) -> dict[int, float]:
    """The times of the configurations that were tried and ran. `gaps` is from `expected_gaps`."""
    places = trait_places(traits)
    tried = np.zeros(len(traits), bool)
    times_us: dict[int, float] = {}

    def run(indices: Iterable[int]) -> int:
        fresh = [index for index in dict.fromkeys(indices) if not tried[index]]
        tried[fresh] = True
        times_us.update({index: us for index, us in zip(fresh, screen(fresh), strict=True) if us})
        return len(fresh)

    opening = run(_spread(places, [*first, *list(gaps)[:INHERITED]], BATCH))
    patience, idle = INFORMED_PATIENCE if gaps else COLD_PATIENCE, 0
    if opening >= BATCH + COLD_PATIENCE:  # as many as a whole search, so only the winner's neighbours are left to try
        idle = patience
    if not tried.all():
        surrogate = Surrogate(_prior(places, gaps), places, COLD_SPREAD, informed=bool(gaps))
        steps = _steps(traits)
    while not tried.all():
        best_us = min(times_us.values(), default=inf)
        if not times_us:
            run(_spread(places, np.flatnonzero(tried).tolist(), int(tried.sum()) + BATCH))
            continue
        near = ~tried & (np.abs(steps - steps[min(times_us, key=times_us.__getitem__)]).sum(axis=1) <= 1)
        if idle >= patience and not near.any():
            break
        # A failure counts as a middling time: some hold a region of failures, and some lie next to the winner.
        middling_us = float(np.median(list(times_us.values())))
        with threadpool_limits(1):  # on matrices this small, more threads only wait for each other
            surrogate.update(dict.fromkeys(np.flatnonzero(tried).tolist(), middling_us) | times_us)
            batch = sorted(np.flatnonzero(near).tolist(), key=surrogate.mean.__getitem__)[:BATCH]
            batch += surrogate.propose(~tried & ~near, BATCH - len(batch))[0]
        idle += run(batch)
        if min(times_us.values()) * LEAST_GAIN < best_us:
            idle = 0
    return times_us


def _spread(places: Doubles, chosen: Sequence[int], count: int) -> list[int]:
    """These, and up to `count` in all, each drawn the likelier the further it is from those before."""
    found, random = list(dict.fromkeys(chosen)), np.random.default_rng(0)
    gaps = np.full(len(places), 1e3)
    for at in range(min(max(count, len(found)), len(places))):
        if at == len(found):
            gaps[found] = 0
            found.append(int(random.choice(len(places), p=gaps / gaps.sum())))
        gaps = np.minimum(gaps, np.square(places - places[found[at]]).sum(axis=1) + 1e-9)
    return found


def _prior(places: Doubles, gaps: Mapping[int, float]) -> Doubles:
    """The expected gaps, carried over to the configurations that no other problem has timed."""
    surrogate = Surrogate(np.zeros(len(places)), places, COLD_SPREAD, informed=False)
    with threadpool_limits(1):
        surrogate.update({index: float(np.exp(gap)) for index, gap in gaps.items()})
    prior: Doubles = KNEE * np.expm1(np.clip(surrogate.mean / KNEE, -1, 5))
    return prior


def _steps(traits: Sequence[Mapping[str, Trait]]) -> Doubles:
    """Coordinates in which the next larger or smaller value of one trait, or any other word, is at most 1 away."""
    columns = []
    for name in dict.fromkeys(name for each in traits for name in each):
        values = [each.get(name, 0) for each in traits]
        if any(isinstance(value, str) for value in values):
            columns += [[0.5 * (value == word) for value in values] for word in set(values)]
        else:
            columns.append(np.unique(values, return_inverse=True)[1].tolist())
    return np.array(columns, np.float64).reshape(len(columns), len(traits)).T
