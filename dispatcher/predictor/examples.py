"""A snapshot's rankings as what a predictor learns from and is scored on."""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...kernels.device import Device
from ...kernels.instance import OWN_LIBRARY, Instance
from ...kernels.problem import Problem
from ..ranking import Entry, findings
from ..records import read_key
from ..snapshot import Snapshot
from .model import Network, Range
from .scoring import Scorer

# No kernel asks for more alignment than this, so a size that is a multiple of it says nothing against another.
MAX_MULTIPLE = 1024


@dataclass(frozen=True, slots=True)
class Example:
    """One problem's times under one protocol."""

    problem: Problem
    protocol: str
    entries: Sequence[Entry]  # fastest first
    sequence: int

    @property
    def kin(self) -> tuple[int, int]:
        """Problems that differ only in M flatter any model, so they are held out together."""
        _, _, n, k = self.problem.extents
        return n, k

    @property
    def scope(self) -> tuple[str, str]:
        """Examples of one scope have the same instances to choose from."""
        return self.problem.specialisation.key, self.protocol


def place(unit: object, salt: str) -> float:
    """A fixed position from 0 to 1, so that what is held out stays so as the data grows."""
    return int.from_bytes(hashlib.sha256(f"{salt}{unit}".encode()).digest()[:6]) / (1 << 48)


def examples(
    snapshot: Snapshot, device: Device, op: str, libraries: Collection[str] | None = None
) -> Iterator[Example]:
    """The device's own, in order of key. Of one protocol's rankings the preferred counts, stale or not."""
    for key in sorted(key for key in snapshot.keys(device.name) if key.startswith(f"{op}:")):
        if (problem := read_key(key)) is None:
            continue
        protocols = set()
        for ranking in findings(snapshot, device, problem).rankings:
            if ranking.device == device.name and ranking.protocol not in protocols:
                protocols.add(ranking.protocol)
                entries = [entry for entry in ranking.entries if not libraries or entry.instance.library in libraries]
                if entries:
                    entries.sort(key=lambda entry: entry.time_us)
                    yield Example(problem, ranking.protocol, entries, ranking.sequence)


class Field:
    """Every instance that the examples of each scope have between them."""

    def __init__(self, seen: Iterable[Example]) -> None:
        by_id: dict[tuple[str, str], dict[str, Instance]] = {}
        for example in seen:
            by_id.setdefault(example.scope, {}).update((e.instance.id, e.instance) for e in example.entries)
        # In order of id, so that a tie in a score does not go to whoever was fastest.
        self.instances = {scope: [found[id] for id in sorted(found)] for scope, found in by_id.items()}
        self._places = {scope: {id: index for index, id in enumerate(sorted(found))} for scope, found in by_id.items()}

    def places(self, example: Example) -> list[int]:
        places = self._places[example.scope]
        return [places[entry.instance.id] for entry in example.entries]

    def share(self, example: Example, scores: NDArray[np.floating]) -> float:
        """Of the best speed, for the timed instance with the least score."""
        places = np.array(self.places(example))
        return example.entries[0].time_us / example.entries[int(np.lexsort((places, scores[places]))[0])].time_us


class Judge:
    """A network's log times for all of an example's field."""

    def __init__(self, field: Field, device: Device, network: Network | None) -> None:
        self._field = field
        self._device = device
        self._network = network
        self._scorers: dict[tuple[str, str], Scorer] = {}

    def __call__(self, example: Example) -> NDArray[np.floating]:
        if example.scope not in self._scorers:
            instances, spec = self._field.instances[example.scope], example.problem.specialisation
            self._scorers[example.scope] = Scorer(instances, spec, self._device, self._network, example.protocol)
        scorer = self._scorers[example.scope]
        scores = scorer(example.problem)
        if (brief := scorer.briefly(example.problem)) is not None:
            # Selection takes the best contender if it can run the problem, and only otherwise looks at the rest.
            scores[scorer.contenders[brief.argmin()]] = scores.min() - 1e-3
        return scores


class Coverage:
    """Gathers where each of other libraries' instances has run."""

    def __init__(self) -> None:
        self._fields: dict[tuple[str, str], dict[Instance, int]] = {}
        self._numbers: dict[str, int] = {}
        self._problems: Counter[str] = Counter()
        self._own: dict[str, int] = {}

    def add(self, example: Example) -> Example:
        # One lane of bits a field, so that a problem joins an instance's record in one OR. Bit 0 says that the field
        # was set, and the rest hold its lowest bits. Lane 0 is for the workspace.
        problem, bits = example.problem, 0
        given = problem.fields
        for name in type(problem).model_fields:
            value = problem.__dict__[name]
            if name in given or type(value) is int:
                low = 1 if name in problem.unaligned else value % MAX_MULTIPLE if type(value) is int else 0
                bits |= (low << 1 | (name in given)) << _LANE * self._numbers.setdefault(name, len(self._numbers) + 1)
        records = self._fields.setdefault(example.scope, {})
        self._problems[example.protocol] += 1
        for entry in example.entries:
            if entry.instance.library == OWN_LIBRARY:
                self._own[example.protocol] = max(example.sequence, self._own.get(example.protocol, 0))
            else:
                records[entry.instance] = records.get(entry.instance, 0) | bits | (entry.workspace_bytes != 0)
        return example

    @property
    def own_protocols(self) -> list[str]:
        """The latest first."""
        return sorted(self._own, key=self._own.__getitem__, reverse=True)

    @property
    def ranges(self) -> dict[str, dict[str, list[Range]]]:
        ranges: dict[str, dict[str, list[Range]]] = {}
        for spec, protocol in sorted(self._fields, key=lambda scope: (-self._problems[scope[1]], scope)):
            if records := sorted(self._fields[spec, protocol].items(), key=lambda record: record[0].id):
                ranges.setdefault(spec, {})[protocol] = [self._range(*record) for record in records]
        return ranges

    def _range(self, instance: Instance, bits: int) -> Range:
        lanes = {name: bits >> _LANE * number & (1 << _LANE) - 1 for name, number in self._numbers.items()}
        lows = {name: lane >> 1 for name, lane in lanes.items()}
        given = frozenset(name for name, lane in lanes.items() if lane & 1)
        multiples = {name: low & -low or MAX_MULTIPLE for name, low in lows.items() if not low & 1 and lanes[name]}
        return Range(instance, multiples, given, bool(bits & 1))


_LANE = MAX_MULTIPLE.bit_length()
