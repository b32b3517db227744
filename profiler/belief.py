"""What the search expects of each candidate: a Gaussian process over the error of the predictor's log time.

Instances with like traits, or a like fit to the problem, are mispredicted alike. So one timing moves its neighbours,
and the unexplored keep a wide spread, which is what makes the search try them.
"""

from collections.abc import Sequence
from math import log, pi, sqrt

import numpy as np
from numpy.typing import NDArray

from ..dispatcher.candidates import model_of
from ..dispatcher.features import labelled, trait_distances
from ..dispatcher.model import Scorer
from ..dispatcher.snapshot import Snapshot
from ..kernels.device import Device
from ..kernels.instance import Instance
from ..kernels.problem import Problem

Doubles = NDArray[np.float64]

# Standard deviations of a log time.
NOISE = 0.01
COLD_SPREAD = 0.25  # of the analytical cost, which is all there is for an instance that the model has not seen
LEAST_SPREAD = 0.04
OWN_SHARE = 0.15  # of the variance, which an instance shares with no other
# A time this far over the best says only "slow"; taken in full it would drag down good neighbours.
WORST_GAP = log(2.0)


class Belief:
    def __init__(self, mean: Doubles, spread: Doubles, places: Doubles, *, informed: bool) -> None:
        self.mean = mean
        self.informed = informed
        self._spread = spread
        self._places = places
        # All times share an unknown offset of variance 1, since only their ratios are predicted well.
        self._variance = spread**2 + 1
        self._factors = np.empty((0, len(mean)))  # rows of the Cholesky factor, one an observation
        self._best = np.inf

    def observe(self, index: int, time_us: float) -> None:
        value = min(log(time_us), max(self._best + WORST_GAP, self.mean[index]))
        factor, scale = self._factor(index, self._factors)
        self.mean = self.mean + factor * (value - self.mean[index]) / scale
        self._variance = self._variance - factor**2
        self._factors = np.vstack((self._factors, factor))
        self._best = min(self._best, value)

    def propose(self, allowed: NDArray[np.bool_], count: int) -> tuple[list[int], float]:
        """A varied batch with the most expected gain, and that of its first."""
        allowed = allowed.copy()
        variance, factors, best = self._variance, self._factors, self._best
        batch: list[int] = []
        first_gain = np.inf
        for _ in range(min(count, int(allowed.sum()))):
            gains = _expected_gain(best - self.mean, variance) if best < np.inf else -self.mean
            index = int(np.where(allowed, gains, -np.inf).argmax())
            if not batch and best < np.inf:
                first_gain = gains[index]
            batch.append(index)
            allowed[index] = False
            # The rest of the batch is chosen as if this one had come out as expected.
            factor, _ = self._factor(index, factors)
            variance, factors = variance - factor**2, np.vstack((factors, factor))
            best = min(best, self.mean[index])
        return batch, float(first_gain)

    def _factor(self, index: int, factors: Doubles) -> tuple[Doubles, float]:
        closeness = (1 - OWN_SHARE) * np.exp(-np.abs(self._places - self._places[index]).sum(axis=1))
        closeness[index] = 1
        covariance = 1 + self._spread * self._spread[index] * closeness - factors[:, index] @ factors
        scale = sqrt(covariance[index] + NOISE**2)
        return covariance / scale, scale


def _expected_gain(lead: Doubles, variance: Doubles) -> Doubles:
    # A logistic stands in for the normal distribution: NumPy has no erf, and timings have heavy tails anyway.
    width = np.sqrt(np.maximum(variance, 1e-12)) * sqrt(3) / pi
    gain: Doubles = width * np.logaddexp(0, lead / width)
    return gain


def prior(snapshot: Snapshot, device: Device, problem: Problem, candidates: Sequence[Instance]) -> Belief:
    model, protocol = model_of(snapshot, device, problem.specialisation, candidates)
    scorer = Scorer(candidates, problem.specialisation, device, model.network if model else None, protocol)
    mean = scorer(problem).astype(np.float64)
    spread = np.full(len(candidates), COLD_SPREAD)
    informed = False
    if model is not None and model.network is not None:
        spread[:] = np.clip(LEAST_SPREAD + 3 * model.network.loss, 0, COLD_SPREAD)
        informed = model.network.loss < 0.03
    places = trait_distances([labelled(each.library, each.traits) for each in candidates])
    return Belief(mean, spread, places, informed=informed)
