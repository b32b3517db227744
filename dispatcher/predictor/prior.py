"""The networks that ship with tilepick, for a device that has too few results to teach its own.

Each is in priors/ARCH-OP.model; `benchmarks/fit_prior.py` makes them.
"""

from functools import cache, lru_cache
from pathlib import Path

from ...kernels.device import Device
from ...kernels.instance import OWN_LIBRARY, content_id
from ...kernels.problem import Problem
from ..catalogue import catalogue
from .model import UNTESTED_LOSS, Model, Network

KNOWN_SHARE = 0.6  # of a specialisation's instances, whose traits the network has to have seen


@lru_cache(maxsize=256)
def shipped(spec: Problem, device: Device) -> Network | None:
    if (network := _read(f"{device.arch}-{spec.op}.model")) is None:
        return None
    kernels = catalogue(spec, device).kernels
    known = sum(content_id(OWN_LIBRARY, "", kernel.traits) in network.rows for kernel in kernels)
    return network if known > KNOWN_SHARE * len(kernels) else None


@cache
def _read(name: str) -> Network | None:
    path = Path(__file__).with_name("priors") / name
    return Model.from_bytes(path.read_bytes()).network if path.exists() else None


def outdoes(fitted: Network, prior: Network | None, problem: Problem) -> bool:
    """Whether a device's own network is the better guide to our instances on this problem.

    One that has seen a few layers picks worse for other sizes than no learning at all.
    """
    is_better = fitted.loss != UNTESTED_LOSS if prior is None else fitted.loss < prior.loss
    return is_better and fitted.has_seen(problem.extents)
