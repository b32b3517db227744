"""What the search expects of each candidate: a Gaussian process over the error of the predictor.

Instances with like traits are mispredicted alike, so one timing moves its neighbours, and the unexplored keep a wide
spread, which is what makes the search try them. How much each trait matters is learned from the timings themselves.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from math import pi, sqrt

import numpy as np
from numpy.typing import NDArray

from ..dispatcher.candidates import model_of
from ..dispatcher.predictor.features import labelled, trait_places
from ..dispatcher.predictor.model import Network
from ..dispatcher.predictor.prior import outdoes, shipped
from ..dispatcher.predictor.scoring import Scorer
from ..dispatcher.snapshot import Snapshot
from ..kernels.device import Device
from ..kernels.instance import OWN_LIBRARY, Instance
from ..kernels.problem import Problem

Doubles = NDArray[np.float64]

# Gaps to the best, in log time, are compressed beyond this: how slow a loser is should not sway the leaders.
KNEE = 0.07
# Standard deviations of a gap, before any timing.
COLD_SPREAD = 0.2  # of the analytical cost
LEAST_SPREAD = 0.04
OWN_SHARE = 0.1  # of the spread, which an instance shares with no other
INFORMED_LOSS = 0.05  # a model that loses less than this on held-out shapes earns a shorter search
LEARNING_STEPS = 8
REACH = 8.0  # the squared distance between instances that differ in every trait
LEASH = 1.0  # the precision of each setting's logarithm about its usual value


class Surrogate:
    def __init__(self, log_times: Doubles, places: Doubles, spread: float, *, informed: bool) -> None:
        self.informed = informed
        self._prior = _compressed(log_times)
        self.mean = self._prior  # of each candidate's gap; only differences mean anything
        self._places = np.column_stack((places, self._prior / (2 * self._prior.std() + 1e-9)))
        self._slope_spread = 2 * spread
        # Logarithms of variances: shared between neighbours, additive in the traits, own; then each trait's weight.
        count = self._places.shape[1]
        self._usual = np.log([spread**2, spread**2, (OWN_SHARE * spread) ** 2, *[REACH / count] * count])
        self._settings = self._usual.copy()
        self._factors = np.empty((0, len(log_times)))  # rows of the Cholesky factor, one a timing
        self._best = np.inf

    def update(self, times_us: Mapping[int, float]) -> None:
        """Take in all the timings so far, by candidate."""
        if not times_us:
            return
        seen = np.array(list(times_us))
        errors = _compressed(np.log(list(times_us.values()))) - self._prior[seen]
        if len(seen) >= 8:
            self._learn(seen, errors)
        covariance = self._covariance(seen)
        whitener = np.linalg.inv(np.linalg.cholesky(covariance[:, seen]))
        self._factors = whitener @ covariance
        self.mean = self._prior + (whitener @ errors) @ self._factors
        self._best = 0.0

    def propose(self, allowed: NDArray[np.bool_], count: int) -> tuple[list[int], float]:
        """A varied batch with the most expected gain, and that of its first."""
        allowed, factors, best = allowed.copy(), self._factors, self._best
        shared, additive, own, *weights = np.exp(self._settings)
        variance = 1 + shared + own + additive * self._places**2 @ weights + (self._slope_spread * self._prior) ** 2
        variance -= np.square(factors).sum(axis=0)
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
            covariance = self._covariance(np.array([index]))[0] - factors[:, index] @ factors
            factor = covariance / sqrt(covariance[index])
            variance, factors = variance - factor**2, np.vstack((factors, factor))
            best = min(best, self.mean[index])
        return batch, float(first_gain)

    def _covariance(self, rows: NDArray[np.int64]) -> Doubles:
        """Of some candidates with all. Besides the traits' parts, the prediction's offset and slope are unknown."""
        shared, additive, own = np.exp(self._settings[:3])
        products, distances = _geometry(self._places[rows], self._places, np.exp(self._settings[3:]))
        covariance: Doubles = shared * (1 + distances) * np.exp(-distances) + additive * products
        covariance += 1 + np.outer(self._slope_spread**2 * self._prior[rows], self._prior)
        covariance[np.arange(len(rows)), rows] += own
        return covariance

    def _learn(self, seen: NDArray[np.int64], errors: Doubles) -> None:
        """Move the settings up the marginal likelihood, on a leash from the usual ones."""
        places, prior = self._places[seen], self._prior[seen]
        fixed = 1 + np.outer(self._slope_spread**2 * prior, prior)
        for _ in range(LEARNING_STEPS):
            shared, additive, own = np.exp(self._settings[:3])
            weights = np.exp(self._settings[3:])
            products, distances = _geometry(places, places, weights)
            decay = shared * np.exp(-distances)
            near = (1 + distances) * decay
            inverse = np.linalg.inv(fixed + near + additive * products + own * np.eye(len(seen)))
            pulls = inverse @ errors
            surprise = np.outer(pulls, pulls) - inverse
            strain = surprise * decay
            by_trait = (places * ((strain + additive * surprise) @ places)).sum(axis=0) - strain.sum(axis=0) @ places**2
            parts = (surprise * near).sum(), additive * (surprise * products).sum(), own * np.trace(surprise)
            slope = np.concatenate((parts, weights * by_trait)) / 2 - LEASH * (self._settings - self._usual)
            self._settings += np.clip(0.25 * slope, -0.3, 0.3)


def _geometry(rows: Doubles, columns: Doubles, weights: Doubles) -> tuple[Doubles, Doubles]:
    """Weighted inner products and distances."""
    products = rows * weights @ columns.T
    squares = (rows**2 @ weights)[:, None] + columns**2 @ weights - 2 * products
    return products, np.sqrt(np.maximum(squares, 0))


def _compressed(log_times: Doubles) -> Doubles:
    gaps: Doubles = KNEE * np.log1p((log_times - log_times.min()) / KNEE)
    return gaps


def _expected_gain(lead: Doubles, variance: Doubles) -> Doubles:
    # A logistic stands in for the normal distribution: NumPy has no erf, and timings have heavy tails anyway.
    width = np.sqrt(np.maximum(variance, 1e-12)) * sqrt(3) / pi
    gain: Doubles = width * np.logaddexp(0, lead / width)
    return gain


class Prior:
    """What is expected of one specialisation's candidates before any is timed."""

    def __init__(self, snapshot: Snapshot, device: Device, spec: Problem, candidates: Sequence[Instance]) -> None:
        model, protocol = model_of(snapshot, device, spec, candidates)
        self._fitted = model.network if model else None
        mostly_ours = 2 * sum(each.library == OWN_LIBRARY for each in candidates) > len(candidates)
        self._shipped = shipped(spec, device) if mostly_ours else None
        self._scorer = cache(lambda network: Scorer(candidates, spec, device, network, protocol))
        self._rows = {candidate.id: row for row, candidate in enumerate(candidates)}
        self._places = trait_places([labelled(each) for each in candidates])

    def times_us(self, problem: Problem) -> dict[str, float]:
        """By id."""
        return dict(zip(self._rows, np.exp(self._scorer(self._network(problem))(problem)).tolist(), strict=True))

    def surrogate(self, problem: Problem, candidates: Sequence[Instance]) -> Surrogate:
        rows, network = [self._rows[candidate.id] for candidate in candidates], self._network(problem)
        log_times, places = self._scorer(network)(problem)[rows].astype(np.float64), self._places[rows]
        if network is None:
            return Surrogate(log_times, places, COLD_SPREAD, informed=False)
        spread = min(LEAST_SPREAD + 1.5 * network.loss, COLD_SPREAD)
        # A shipped network is of another board, and perhaps of another epilogue.
        return Surrogate(log_times, places, spread, informed=network is self._fitted and network.loss < INFORMED_LOSS)

    def _network(self, problem: Problem) -> Network | None:
        fitted, prior = self._fitted, self._shipped
        return fitted if prior is None or (fitted and outdoes(fitted, prior, problem)) else prior
