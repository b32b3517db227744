"""Problems and traits as vectors. The vocabulary is learned from the data, so no operation or library is special."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import log1p

import numpy as np
from numpy.typing import NDArray

from ...kernels.instance import OWN_LIBRARY, Trait, content_id
from ...kernels.problem import Extents, Problem
from .cost_model import Floats, Named, Traits

MAX_WORDS = 256
MAX_TRAITS = 64
# Alignment counts up to this power of two; loads and tiles are no wider.
ALIGNED = 128
# A field with no more values than this is more a choice than a size, and each value gets a feature.
FEW_VALUES = 12

Word = tuple[str, Trait]


def identity(instance: Named) -> str:
    """What shares a learned embedding. Ours share it across specialisations and edits of the source."""
    return content_id(instance.library, "" if instance.library == OWN_LIBRARY else instance.name, dict(instance.traits))


def labelled(instance: Named) -> Traits:
    return {**instance.traits, "library": instance.library}


@dataclass(frozen=True)
class Vocabulary:
    sizes: Sequence[str]  # the problems' numeric fields
    choices: Sequence[Word]  # fields with a value, and ("protocol", its name)
    numbers: Sequence[str]  # numeric traits
    words: Sequence[Word]  # traits with a value, and ("library", its name)

    @classmethod
    def learn(cls, problems: Sequence[Problem], protocols: Iterable[str], traits: Sequence[Traits]) -> "Vocabulary":
        names = list(type(problems[0]).model_fields)
        fields = [{name: problem.__dict__[name] for name in names} for problem in problems]
        sizes, choices = _varying(fields)
        # Those that repeat an extent, as GEMM's do, would only cost time.
        extents = {tuple(column) for column in zip(*(problem.extents for problem in problems), strict=True)}
        sizes = [name for name in sizes if tuple(each[name] for each in fields) not in extents]
        choices = [
            (name, value) for name, value in choices if name in sizes or not isinstance(value, int) or value is True
        ]
        choices += _varying([{"protocol": protocol} for protocol in protocols])[1]
        return cls(sizes, choices, *_varying(traits))

    @cached_property
    def _places(self) -> dict[str, dict[Trait, int]]:
        places: dict[str, dict[Trait, int]] = {}
        for index, (name, value) in enumerate(self.choices):
            places.setdefault(name, {})[value] = index
        return places

    def of_problem(self, problem: Problem, extents: Extents, protocol: str) -> list[float]:
        batch, m, n, k = extents
        vector = [log1p(m), log1p(n), log1p(k), log1p(batch), _ALIGNMENT[m % ALIGNED], _ALIGNMENT[n % ALIGNED]]
        vector.append(_ALIGNMENT[k % ALIGNED])
        values = problem.__dict__
        for name in self.sizes:
            value = values.get(name) or 0
            # A real number, such as attention's scale, has no alignment.
            vector += (
                (log1p(abs(value)), _ALIGNMENT[value % ALIGNED]) if type(value) is int else (_magnitude(value), 0.0)
            )
        if self.choices:
            chosen = [0.0] * len(self.choices)
            for name, places in self._places.items():
                if (place := places.get(values.get(name, protocol))) is not None:
                    chosen[place] = 1.0
            vector += chosen
        return vector

    def of_traits(self, traits: Sequence[Traits]) -> Floats:
        rows = [
            [_magnitude(each.get(name)) for name in self.numbers]
            + [each.get(name) == value for name, value in self.words]
            for each in traits
        ]
        return np.array(rows, np.float32).reshape(len(traits), len(self.numbers) + len(self.words))


_ALIGNMENT = [float((size & -size or ALIGNED).bit_length()) for size in range(ALIGNED)]


def _magnitude(value: object) -> float:
    return log1p(abs(value)) if isinstance(value, int | float) and abs(value) < 1e30 else 0.0


def _varying(records: Sequence[Traits]) -> tuple[list[str], list[Word]]:
    """The numeric names that vary, and the commonest values of those that are text or have few values."""
    values: dict[str, Counter[Trait]] = {}
    for record in records:
        for name, value in record.items():
            if isinstance(value, bool | int | float | str) and value == value:  # not None, and not NaN
                values.setdefault(name, Counter())[value] += 1
    numbers: list[str] = []
    words: list[tuple[int, str, Trait]] = []
    for name, counts in sorted(values.items()):
        if max(counts.values()) == len(records):
            continue
        numeric = not any(isinstance(value, str | bool) for value in counts)
        if numeric:
            numbers.append(name)
        if not numeric or len(counts) <= FEW_VALUES:
            words += [(count, name, value) for value, count in counts.items()]
    words.sort(key=lambda word: (-word[0], word[1], str(word[2])))
    return numbers[:MAX_TRAITS], [(name, value) for _, name, value in words[:MAX_WORDS]]


def trait_places(traits: Sequence[Traits]) -> NDArray[np.float64]:
    """Coordinates for each instance, centred, where a trait that differs adds about 1 to the squared distance."""
    numbers, words = _varying(traits)
    words = [(name, value) for name, value in words if name not in numbers]
    places = Vocabulary((), (), numbers, words).of_traits(traits).astype(np.float64)
    places -= places.mean(axis=0)
    places[:, : len(numbers)] /= 2 * places[:, : len(numbers)].std(axis=0) + 1e-9
    places[:, len(numbers) :] *= 0.5**0.5
    return places
