"""Expected times of a list of candidates. This is on the path of every new shape."""

import struct
from collections.abc import Callable, Sequence
from math import exp

import numpy as np

from ...kernels.device import Device
from ...kernels.problem import Extents, Problem
from . import cost_model
from .cost_model import BASIS, Floats, Named
from .features import identity
from .model import Network

_Pass = Callable[[Problem, Extents], Floats]


class Scorer:
    """For one specialisation. With no network, by the analytical cost alone. Safe across threads."""

    def __init__(
        self, named: Sequence[Named], spec: Problem, device: Device, network: Network | None = None, protocol: str = ""
    ) -> None:
        described = cost_model.columns(named, spec, device)
        self.contenders: list[int] = []
        if network is None:
            self._everyone = _Passes(lambda: _analytical(described))
            return
        identities = [identity(each) for each in named]
        embeddings = network.embed(named, identities).T
        self._everyone = _Passes(lambda: _learned(described, embeddings, network, protocol))
        # Most instances never come close to winning. Leaving them out is sound only if all those that do are here.
        libraries = {each.library for each in named}
        listed = network.contenders.get(spec.key, {}).get(protocol, {})
        wanted = {network.identities[row] for library in libraries for row in listed.get(library, ())}
        if libraries <= listed.keys() and wanted <= set(identities):
            few = self.contenders = [index for index, name in enumerate(identities) if name in wanted]
            self._few = _Passes(lambda: _learned(described[:, few].copy(), embeddings[:, few], network, protocol))
            self._has_seen = network.has_seen

    def __call__(self, problem: Problem) -> Floats:
        """The logarithm of each candidate's time in microseconds."""
        return self._everyone.run(problem, problem.extents)

    def briefly(self, problem: Problem) -> Floats | None:
        """The same for the `contenders` only; None if there are none, or the sizes lie beyond what picked them."""
        if not self.contenders:
            return None
        extents = problem.extents
        return self._few.run(problem, extents) if self._has_seen(extents) else None


def time_us(log_time: float) -> float:
    return exp(min(log_time, 50.0))


class _Passes:
    """A pass has buffers of its own, since a NumPy call that allocates costs double. Threads get one each."""

    def __init__(self, make: Callable[[], _Pass]) -> None:
        self._make = make
        self._idle: list[_Pass] = []

    def run(self, problem: Problem, extents: Extents) -> Floats:
        try:
            forward = self._idle.pop()
        except IndexError:
            forward = self._make()
        scores = forward(problem, extents)
        self._idle.append(forward)
        return scores


def _analytical(described: Floats) -> _Pass:
    sizes = np.empty((4, 1), np.float32)
    basis, fill = cost_model.prepare_basis(described, sizes)

    def forward(_: Problem, extents: Extents) -> Floats:
        sizes[:, 0] = extents
        fill()
        cost: Floats = basis[len(BASIS)] * np.float32(0.5)
        return cost

    return forward


def _learned(described: Floats, embeddings: Floats, network: Network, protocol: str) -> _Pass:
    weights, encode = network.weights, network.vocabulary.of_problem
    to_tower1, to_tower2, to_heads = weights["tower1"].dot, weights["tower2"].dot, weights["heads"].dot
    to_second, to_scores = weights["second"].dot, weights["output"].dot
    (width, features), count = weights["tower1"].shape, described.shape[1]

    # One vector holds the tower's output, the features with a 1 for the biases, and the sizes.
    vector = np.ones(width + features + 4, np.float32)
    tower2, inputs, summary = vector[:width], vector[width:-4], vector[:-4]
    pack, memory, offset = struct.Struct(f"{features + 4}f").pack_into, vector.data, 4 * width
    tower1_and_one = np.ones(width + 1, np.float32)
    tower1 = tower1_and_one[:-1]

    # Below the basis and its cost come the embedding and a row of ones, whose weights are the tower's to set.
    basis, fill = cost_model.prepare_basis(described, vector[-4:, None], len(embeddings) + 1)
    basis[len(BASIS) + 1 : -1], basis[-1] = embeddings, 1
    first = weights["first"].copy()
    heads = np.empty(len(weights["heads"]), np.float32)
    shifts, new_shifts = first[:, -1], heads[: len(first)]
    direct, new_direct = first[-1, len(BASIS) + 1 : -1], heads[len(first) :]

    # The first layer's last row bypasses the rest, so it lies next to the second layer, and one product sums them.
    layers = np.empty((len(first) + len(weights["second"]), count), np.float32)
    joint, hidden = layers[: len(first)], layers[: len(first) - 1]
    second, last = layers[len(first) :], layers[len(first) - 1 :]
    zeros1, zeros2, zeros3 = np.zeros_like(tower1), np.zeros_like(hidden), np.zeros_like(second)
    maximum, to_joint = np.maximum, first.dot

    def forward(problem: Problem, extents: Extents) -> Floats:
        pack(memory, offset, *encode(problem, extents, protocol), 1, *extents)
        fill()
        maximum(to_tower1(inputs, tower1), zeros1, out=tower1)
        maximum(to_tower2(tower1_and_one, tower2), zeros1, out=tower2)
        to_heads(summary, heads)
        shifts[...], direct[...] = new_shifts, new_direct
        to_joint(basis, joint)
        maximum(to_second(maximum(hidden, zeros2, out=hidden), second), zeros3, out=second)
        scores: Floats = to_scores(last)
        return scores

    return forward
