"""A learned predictor for one device and operation, as plain data, and the scoring of candidates with it."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from math import exp, hypot
from typing import NamedTuple, Protocol

import numpy as np

from ..kernels.device import Device
from ..kernels.instance import Instance
from ..kernels.problem import Problem
from . import physics
from .archive import instance_to_plain, pack, unpacked
from .features import Vocabulary, identity, labelled
from .physics import BASIS, Floats, Traits


class Named(Protocol):
    """What a predictor sees of an instance. It needs no id, which for our own would cost a hash of the source."""

    @property
    def library(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def traits(self) -> Traits: ...


class Range(NamedTuple):
    """Where another library's instance is known to run."""

    instance: Instance
    multiples: Mapping[str, int]  # each field has always been a multiple of this
    fields: frozenset[str]  # the fields that have ever differed from their defaults
    needs_workspace: bool  # or it is not known

    def admits(self, problem: Problem) -> bool:
        declared = self.instance.multiples
        if declared is None and not self.fields.issuperset(problem.fields):
            return False
        return fits(problem, self.multiples if declared is None else declared)


def fits(problem: Problem, multiples: Mapping[str, int]) -> bool:
    values = problem.__dict__
    for name, multiple in multiples.items():
        value = values.get(name)
        if isinstance(value, int) and multiple > 1 and value % multiple:
            return False
    return True


@dataclass(frozen=True, eq=False)
class Network:
    """Two towers and a small joint network, which corrects the analytical cost. `training` describes the weights."""

    vocabulary: Vocabulary
    identities: Sequence[str]  # the rows of the weights "own"
    weights: Mapping[str, Floats]
    time_error: float  # the typical error of a logarithm of time, on held-out shapes
    loss: float  # the mean share of the best that was lost on them

    def embed(self, named: Sequence[Named]) -> Floats:
        traits = [labelled(each.library, each.traits) for each in named]
        embeddings = self.vocabulary.of_traits(traits) @ self.weights["traits"] + self.weights["traits_bias"]
        for embedding, each in zip(embeddings, named, strict=True):
            if (row := self._rows.get(identity(each.library, each.name, each.traits))) is not None:
                embedding += self.weights["own"][row]
        return embeddings

    def uncertainty(self, problem: Problem) -> float:
        """A standard error, as a share of the time. It grows with the distance from the sizes that were seen."""
        sizes = np.array(self.vocabulary.of_problem(problem, "")[:4])
        low, high = self.weights["seen"]
        return hypot(self.time_error, 0.25 * float(np.linalg.norm(sizes - np.clip(sizes, low, high))))

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {name: row for row, name in enumerate(self.identities)}


@dataclass(frozen=True, eq=False)
class Model:
    network: Network | None = None
    # By specialisation and protocol, the best covered protocol first. Our own instances need no entry.
    ranges: Mapping[str, Mapping[str, Sequence[Range]]] = field(default_factory=dict)
    own_protocols: Sequence[str] = ()  # those under which our own instances were timed
    measurements: int = 0  # how many the device had of this operation at the time
    instances: int = 0  # and how many of other libraries' instances
    sequence: int = 0  # of the newest measurement that the network has seen
    revocations: str = ""  # a digest of those in force at the time

    @cached_property
    def id(self) -> str:
        return hashlib.sha256(self.to_bytes()).hexdigest()[:20]

    def to_bytes(self) -> bytes:
        return self._bytes

    @cached_property
    def _bytes(self) -> bytes:
        instances: dict[Instance, int] = {}
        ranges = {
            spec: {
                protocol: [
                    [instances.setdefault(r.instance, len(instances)), r.multiples, sorted(r.fields), r.needs_workspace]
                    for r in group
                ]
                for protocol, group in groups.items()
            }
            for spec, groups in self.ranges.items()
        }
        network, blocks = None, []
        if self.network is not None:
            network = {
                "vocabulary": asdict(self.network.vocabulary),
                "identities": list(self.network.identities),
                "shapes": {name: weights.shape for name, weights in self.network.weights.items()},
                "time_error": self.network.time_error,
                "loss": self.network.loss,
            }
            blocks = [weights.astype("<f4").tobytes() for weights in self.network.weights.values()]
        header = {
            "network": network,
            "instances": [instance_to_plain(instance) for instance in instances],
            "ranges": ranges,
            "own_protocols": list(self.own_protocols),
            "measurements": self.measurements,
            "instance_count": self.instances,
            "sequence": self.sequence,
            "revocations": self.revocations,
        }
        return pack("model", header, blocks)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Model":
        with unpacked("model", data) as (header, blocks):
            network = None
            if (plain := header["network"]) is not None:
                shapes = zip(plain["shapes"].items(), blocks, strict=True)
                weights = {name: np.frombuffer(block, "<f4").reshape(shape).copy() for (name, shape), block in shapes}
                vocabulary = Vocabulary(**plain["vocabulary"])
                network = Network(vocabulary, plain["identities"], weights, plain["time_error"], plain["loss"])
            instances = [Instance(*plain) for plain in header["instances"]]
            ranges = {
                spec: {
                    protocol: [
                        Range(instances[i], multiples, frozenset(fields), needs)
                        for i, multiples, fields, needs in group
                    ]
                    for protocol, group in groups.items()
                }
                for spec, groups in header["ranges"].items()
            }
            history = header["measurements"], header["instance_count"], header["sequence"], header["revocations"]
            return cls(network, ranges, header["own_protocols"], *history)


class Scorer:
    """Ranks a fixed list of candidates of one specialisation. With no network, by the analytical cost alone.

    This is on the path of every new shape, where each NumPy call costs about as much as its arithmetic.
    """

    def __init__(
        self, named: Sequence[Named], spec: Problem, device: Device, network: Network | None = None, protocol: str = ""
    ) -> None:
        self._network = network
        self._protocol = protocol
        self._described = physics.columns([each.traits for each in named], device, physics.element_bytes(spec))
        embeddings = network.embed(named).T if network else np.empty((0, len(named)))
        # Below the basis: the analytical cost, the embedding, and a row of ones that takes the tower's output.
        self._blank = physics.blank_basis(self._described, len(embeddings) + 2)
        self._blank[len(BASIS) + 1 : -1] = embeddings
        self._blank[-1] = 1

    def __call__(self, problem: Problem) -> Floats:
        """The logarithm of each candidate's expected time in microseconds."""
        batch, m, n, k = problem.extents
        basis = self._blank.copy()
        physics.fill_basis(basis, self._described, np.array(((m,), (n,), (k,), (batch,)), np.float32))
        cost = physics.log_cost(basis)
        if self._network is None:
            return cost * np.float32(0.5)
        basis[len(BASIS)] = cost
        w = self._network.weights
        features = np.array([*self._network.vocabulary.of_problem(problem, self._protocol), 1], np.float32)
        tower = np.maximum(np.dot(w["tower1"], features), 0)
        tower = np.maximum(np.dot(w["tower2"], tower) + w["tower2_bias"], 0)
        heads = np.dot(w["heads"], np.concatenate((tower, features)))
        first = w["first"].copy()
        first[:, -1] = heads[: len(first)]
        first[-1, len(BASIS) + 1 : -1] = heads[len(first) :]
        joint = np.dot(first, basis)
        second = np.dot(w["second"], np.maximum(joint[:-1], 0))
        scores: Floats = np.dot(w["output"], np.maximum(second, 0)) + joint[-1]
        return scores


def time_us(log_time: float) -> float:
    return exp(min(log_time, 50.0))
