"""How good predictions are, on problems that the predictor has not seen, beside two selectors that need no model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ...kernels.device import Device
from .examples import Example, Field, Judge, place
from .fitting import fit
from .model import Model

# pairs: whole (N, K) pairs. sizes: neither N nor K occurs in training. problems: single ones, whose neighbours stay.
HoldOut = Literal["pairs", "sizes", "problems"]
SELECTORS = ("predictor", "nearest shape", "single instance", "analytical")

Scores = NDArray[np.floating]


@dataclass(frozen=True)
class Quality:
    """Shares of the best instance's speed. A pick is made among the instances that were timed for the problem."""

    selector: str
    problems: int  # held out
    compared: int  # of those, with two or more timings; the shares are None without any
    mean: float | None
    geometric_mean: float | None
    tenth_percentile: float | None
    worst: float | None
    names_winner: float  # how often the pick among all instances, timed here or not, is the very best

    @classmethod
    def of(cls, selector: str, shares: Sequence[float], hits: Sequence[bool]) -> "Quality":
        if not shares:
            return cls(selector, len(hits), 0, None, None, None, None, float(np.mean(hits)))
        figures = np.mean(shares), np.exp(np.log(shares).mean()), np.percentile(shares, 10), min(shares)
        mean, geometric_mean, tenth, worst = map(float, figures)
        return cls(selector, len(hits), len(shares), mean, geometric_mean, tenth, worst, float(np.mean(hits)))


def splits(seen: Sequence[Example], hold_out: HoldOut, folds: int) -> Iterator[tuple[list[Example], list[Example]]]:
    """What to learn from and what to score, for each fold that has both."""
    for fold in range(folds):
        if hold_out == "sizes":
            # A third of the values go, which leaves four ninths of the problems to learn from.
            unseen = [sum(place(size, f"sizes {fold}") < 1 / 3 for size in example.kin) for example in seen]
        else:
            units: list[object] = [example.kin if hold_out == "pairs" else example.problem.key for example in seen]
            order = sorted(set(units), key=lambda unit: place(unit, "evaluate"))
            chosen = set(order[fold::folds])
            unseen = [2 * (unit in chosen) for unit in units]
        train = [example for example, count in zip(seen, unseen, strict=True) if count == 0]
        test = [example for example, count in zip(seen, unseen, strict=True) if count == 2]
        if train and test:
            yield train, test


def evaluate(
    seen: Sequence[Example],
    device: Device,
    hold_out: HoldOut = "pairs",
    folds: int = 5,
    learn: Callable[[Sequence[Example], Device], Model] = fit,
    progress: Callable[[], None] = lambda: None,
) -> list[Quality]:
    """One for each of SELECTORS; none if there is too little to hold anything out."""
    field = Field(seen)
    shares: dict[str, list[float]] = {name: [] for name in SELECTORS}
    hits: dict[str, list[bool]] = {name: [] for name in SELECTORS}
    for train, test in splits(seen, hold_out, folds):
        baselines = _Baselines(train, field)
        learned, analytical = Judge(field, device, learn(train, device).network), Judge(field, device, None)
        selectors: list[Callable[[Example], Scores]] = [learned, baselines.nearest, baselines.single, analytical]
        for name, selector in zip(SELECTORS, selectors, strict=True):
            for example in test:
                scores = selector(example)
                hits[name].append(int(scores.argmin()) == field.places(example)[0])
                if len(example.entries) > 1:
                    shares[name].append(field.share(example, scores))
        progress()
    return [Quality.of(name, shares[name], hits[name]) for name in SELECTORS if hits[name]]


class _Baselines:
    def __init__(self, train: Sequence[Example], field: Field) -> None:
        self._field = field
        self._examples: dict[tuple[str, str], list[Example]] = {}
        self._totals = {scope: np.zeros(len(instances)) for scope, instances in field.instances.items()}
        for example in train:
            self._examples.setdefault(example.scope, []).append(example)
            self._totals[example.scope][field.places(example)] -= _shares(example)
        self._points = {scope: np.array([_point(e) for e in group]) for scope, group in self._examples.items()}

    def single(self, example: Example) -> Scores:
        """By the sum of shares in training."""
        return self._totals[example.scope] / (1 + len(self._examples.get(example.scope, ())))

    def nearest(self, example: Example) -> Scores:
        """The ranking of the nearest problem in log space, then the single instance's order."""
        scores = self.single(example)
        if example.scope in self._points:
            distances = np.square(self._points[example.scope] - _point(example)).sum(axis=1)
            neighbour = self._examples[example.scope][int(distances.argmin())]
            scores[self._field.places(neighbour)] = -1 - _shares(neighbour)
        return scores


def _shares(example: Example) -> Scores:
    return np.array([example.entries[0].time_us / entry.time_us for entry in example.entries])


def _point(example: Example) -> Scores:
    values = [getattr(example.problem, name) for name in type(example.problem).model_fields]
    point: Scores = np.log([max(value, 0.5) if isinstance(value, int) else 1 for value in values])
    return point
