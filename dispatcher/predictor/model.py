"""A learned predictor for one device and operation, as plain data, and the scoring of candidates with it."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from math import hypot, log
from typing import NamedTuple

import numpy as np

from ...kernels.instance import Instance
from ...kernels.problem import Extents, Problem
from ..archive import instance_to_plain, pack, unpacked
from ..checked_sizes import CheckedSizes
from .cost_model import Floats, Named
from .features import Vocabulary, labelled

# Raise this when the features, the analytical cost or the layers change. Weights of another form are left unused.
FORM = 1
UNTESTED_ERROR, UNTESTED_LOSS = 0.5, 0.08  # of a network that had too few layers to hold any out


class Range(NamedTuple):
    """Where another library's instance is known to run."""

    instance: Instance
    multiples: Mapping[str, int]  # each field has always been a multiple of this
    fields: frozenset[str]  # the fields that have ever differed from their defaults
    needs_workspace: bool  # or it is not known
    checked: CheckedSizes | None = None  # narrows it to what has been verified; never stored

    def admits(self, problem: Problem) -> bool:
        if self.checked is not None and not self.checked.covers(problem):
            return False
        multiples = self.instance.multiples
        if multiples is None:
            if not self.fields.issuperset(problem.fields):
                return False
            multiples = self.multiples
        values = problem.__dict__
        for name, multiple in multiples.items():
            value = values.get(name)
            # A flag such as `causal` is an int to Python, but no size.
            if type(value) is int and multiple > 1 and value % multiple:
                return False
        return True


# By specialisation and protocol, the best covered protocol first. Our own instances need no entry.
Ranges = Mapping[str, Mapping[str, Sequence[Range]]]


@dataclass(frozen=True, eq=False)
class Network:
    """Two towers and a small joint network, which corrects the analytical cost. `training` describes the weights."""

    vocabulary: Vocabulary
    identities: Sequence[str]  # the rows of the weights "own"
    weights: Mapping[str, Floats]
    time_error: float  # the typical error of a logarithm of time, on held-out shapes
    loss: float  # the mean share of the best that was lost on them
    seen: Sequence[Sequence[int]]  # the least and the greatest Extents in training
    # By specialisation, protocol and library: the identities that have been close to the best for some problem.
    contenders: Mapping[str, Mapping[str, Mapping[str, Sequence[int]]]] = field(default_factory=dict)

    def embed(self, named: Sequence[Named], identities: Sequence[str]) -> Floats:
        embeddings = self.vocabulary.of_traits([labelled(each) for each in named]) @ self.weights["traits"]
        embeddings += self.weights["traits_bias"]
        for embedding, name in zip(embeddings, identities, strict=True):
            if (row := self.rows.get(name)) is not None:
                embedding += self.weights["own"][row]
        return embeddings

    def uncertainty(self, problem: Problem) -> float:
        """A standard error, as a share of the time. It grows with the distance from the sizes that were seen."""
        bounded = zip(problem.extents, *self.seen, strict=True)
        return hypot(self.time_error, *(0.25 * log(max(low / size, size / high, 1)) for size, low, high in bounded))

    def has_seen(self, extents: Extents) -> bool:
        """Whether they are within a factor of two of the sizes that it was trained on."""
        batch, m, n, k = extents
        (batch0, m0, n0, k0), (batch1, m1, n1, k1) = self.seen
        return (
            m0 <= 2 * m <= 4 * m1
            and n0 <= 2 * n <= 4 * n1
            and k0 <= 2 * k <= 4 * k1
            and batch0 <= 2 * batch <= 4 * batch1
        )

    @cached_property
    def rows(self) -> dict[str, int]:
        return {name: row for row, name in enumerate(self.identities)}


@dataclass(frozen=True, eq=False)
class Model:
    network: Network | None = None
    ranges: Ranges = field(default_factory=dict)
    own_protocols: Sequence[str] = ()  # those under which our own instances were timed
    measurements: int = 0  # how many the device had of this operation at the time
    instances: int = 0  # and how many of other libraries' instances
    sequence: int = 0  # of the newest measurement that the network has seen
    revocations: str = ""  # a digest of those in force at the time

    @property
    def fitted(self) -> bool:
        """False while it holds only the limits that an import stored."""
        return self.network is not None or self.measurements > 0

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
                "form": FORM,
                "vocabulary": asdict(self.network.vocabulary),
                "identities": list(self.network.identities),
                "shapes": {name: weights.shape for name, weights in self.network.weights.items()},
                "time_error": self.network.time_error,
                "loss": self.network.loss,
                "seen": self.network.seen,
                "contenders": self.network.contenders,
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
            plain = header["network"]
            if plain is not None and plain.get("form") != FORM:
                header["measurements"] = 0  # which makes a new fit due
            elif plain is not None:
                shapes = zip(plain["shapes"].items(), blocks, strict=True)
                weights = {name: np.frombuffer(block, "<f4").reshape(shape).copy() for (name, shape), block in shapes}
                vocabulary = Vocabulary(**plain["vocabulary"])
                rest = [plain[name] for name in ("time_error", "loss", "seen", "contenders")]
                network = Network(vocabulary, plain["identities"], weights, *rest)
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
