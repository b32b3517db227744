"""Times at the sizes of a range that lie between those that were timed.

A tiled kernel takes as long for the first size of a wave as for the last, so its time follows the steps of the
analytical model. The vendor may have a better kernel for each size, so its time is taken to grow only with the work.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..kernels.device import Device
from ..kernels.instance import OWN_LIBRARY, VENDOR_LIBRARY, Instance
from ..kernels.kernel import Kernel
from ..kernels.problem import Problem
from ..kernels.ranges import ProblemRange, Sizes
from .catalogue import catalogue
from .predictor import cost_model
from .ranking import Entry

BRIEF_HANDICAP = 1.015  # on a time that is no finalist's, and so more likely to be lucky
MARGIN = 1.01  # by which a winner has to be expected to beat the vendor
# The vendor's cliffs come and go from one size to the next. Should it have none, a winner may lose this much to it.
RISK = 1.02

Doubles = NDArray[np.float64]


class Option(NamedTuple):
    """An instance for some sizes of a gap."""

    instance: Instance
    kernel: Kernel | None
    time_us: float  # estimated, at the last of them
    gain_over_vendor: float | None  # a cautious estimate
    entry: Entry  # its result at the end of the gap

    @property
    def is_vendor(self) -> bool:
        return self.instance.library == VENDOR_LIBRARY


class Gap:
    """Of the instances that were timed at its largest sizes. Arrays have a column for each."""

    def __init__(
        self,
        tuned: ProblemRange,
        device: Device,
        corners: Mapping[Sizes, Mapping[str, Entry]],
        cliffs: Mapping[Sizes, float],
    ) -> None:
        """`corners` go from the smallest sizes to the largest. `cliffs` say how far the vendor is off its trend."""
        self._range = tuned
        self._corners = np.array(list(corners))
        self._entries = entries = list(corners[max(corners)].values())
        own = catalogue(tuned.largest, device)
        self._kernels = [own.find(e.instance) if e.instance.library == OWN_LIBRARY else None for e in entries]
        self._is_vendor = np.array([entry.instance.library == VENDOR_LIBRARY for entry in entries])
        self._model = cost_model.stepped([entry.instance for entry in entries], tuned.specialisation, device)
        problems = list(map(tuned.at, corners))
        self._flops = problems[0].flops, problems[-1].flops
        modelled = self._model(problems)
        times_us = np.array([[_time_us(found.get(e.instance.id)) for e in entries] for found in corners.values()])
        # Where one was not timed it is taken to be mispredicted as at the end, and no faster than that corner's best.
        best_us = np.array([[min(entry.time_us for entry in found.values())] for found in corners.values()])
        guessed_us = np.maximum(modelled * times_us[-1] / modelled[-1], BRIEF_HANDICAP * best_us)
        self._times_us = np.where(np.isnan(times_us), np.where(self._is_vendor, best_us, guessed_us), times_us)
        self._errors = self._times_us / modelled
        self._trend_us = self._times_us / np.array([[cliffs[sizes]] for sizes in corners])

    def estimates(self, steps: Sequence[tuple[Sizes, ...]]) -> Iterator[list[Option]]:
        """For each step, given as its first and last sizes."""
        points = [sizes for step in steps for sizes in step]
        problems = list(map(self._range.at, points))
        weights = self._weights(points, problems)
        smooth_us = weights @ self._times_us
        stepped_us = self._model(problems) * (weights @ self._errors)
        times_us = np.where(self._is_vendor, smooth_us, np.maximum(stepped_us, smooth_us))
        gains: list[list[float | None]] = [[None] * len(self._entries)] * len(steps)
        if self._is_vendor.any():
            expected, least = (
                (each[:, self._is_vendor].min(axis=1, keepdims=True) / times_us).reshape(len(steps), 2, -1)
                for each in (smooth_us, weights @ self._trend_us)
            )
            cautious = np.minimum(expected.mean(axis=1) / MARGIN, RISK * least.min(axis=1))
            gains = np.where(self._is_vendor, expected.mean(axis=1), cautious).tolist()
        for step_us, step_gains in zip(times_us[1::2].tolist(), gains, strict=True):
            yield [
                Option(kernel.instance if kernel else entry.instance, kernel, time_us, gain, entry)
                for entry, kernel, time_us, gain in zip(self._entries, self._kernels, step_us, step_gains, strict=True)
            ]

    def _weights(self, points: Sequence[Sizes], problems: Sequence[Problem]) -> Doubles:
        """Of each corner at each point. Along a lone axis they follow the work, which may grow as a square."""
        low, high, (least, most) = self._corners[0], self._corners[-1], self._flops
        if len(low) == 1 and least < most:
            shares = np.array([[(problem.flops - least) / (most - least)] for problem in problems])
        else:
            shares = np.where(low < high, (np.array(points) - low) / np.maximum(high - low, 1), 1)
        weights: Doubles = np.where(self._corners == high, shares[:, None], 1 - shares[:, None]).prod(axis=2)
        return weights


def _time_us(entry: Entry | None) -> float:
    if entry is None:
        return np.nan
    is_brief = entry.stage != "final" and entry.instance.library != VENDOR_LIBRARY
    return entry.time_us * (BRIEF_HANDICAP if is_brief else 1)
