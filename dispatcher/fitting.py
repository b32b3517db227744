"""When to fit a device's predictor again, and whether the new one is any better."""

import hashlib
import random
from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import sqrt

import numpy as np

from ..kernels.device import Device, parse_device
from ..kernels.instance import Instance, content_id
from ..kernels.problem import operations
from .examples import Coverage, Example, examples
from .model import Model, Network, Scorer
from .physics import Floats
from .snapshot import Snapshot
from .training import Corpus, Recipe, Trainer

GROWTH = 1.1  # of the measurements, between fits
# These bound a fit's time and memory; the limits of instances still come from every problem.
MAX_EXAMPLES = 16_000
MAX_ENTRIES = 1_000_000
MAX_SCORED = 400
HELD_OUT = 0.15
LEAST_KIN = 8  # with fewer (N, K) pairs, holding one out says nothing
UNTESTED_ERROR, UNTESTED_LOSS = 0.5, 0.08


def due(snapshot: Snapshot) -> list[tuple[str, str]]:
    """The (device, operation) pairs whose model is missing or behind."""
    revocations = _revocations(snapshot)
    return [
        (device, op)
        for device, table in sorted(snapshot.tables.items())
        for op, count in sorted(table.counts.items())
        if op in operations()
        and (
            (model := snapshot.models.get((device, op))) is None
            or count > GROWTH * model.measurements
            or model.revocations != revocations
        )
    ]


def refit(snapshot: Snapshot, device: Device | str, op: str) -> Model:
    """The model to store. It keeps the present network unless a new one does at least as well."""
    known = parse_device(device) if isinstance(device, str) else device
    previous = snapshot.models.get((known.name, op), Model())
    revocations = _revocations(snapshot)
    if previous.revocations != revocations:
        previous = Model()  # it may have learned from a node that is no longer trusted
    table = snapshot.tables.get(known.name)
    model = fit(examples(snapshot, known, op), known, previous)
    return replace(model, measurements=table.counts.get(op, 0) if table else 0, revocations=revocations)


def fit(seen: Iterable[Example], device: Device, previous: Model | None = None, seed: int = 0) -> Model:
    previous = previous or Model()
    coverage = Coverage()
    sample = _sample(seen, coverage)
    model = replace(previous, ranges=coverage.ranges, own_protocols=coverage.own_protocols)
    if not sample:
        return model
    corpus = Corpus(sample, device)
    recipe = recipe_for(corpus, seed)
    trainer = Trainer(corpus, recipe)
    out = held_out(sample, HELD_OUT, "fit")
    time_error, loss = UNTESTED_ERROR, UNTESTED_LOSS
    if out.any():
        trainer.train(np.flatnonzero(~out), recipe.steps * 2 // 3, recipe.rate)
        trial = trainer.network(time_error, loss)
        unseen = _some([example for example, held in zip(sample, out, strict=True) if held])
        errors, losses = _score(trial, unseen, device)
        # A few easy shapes must not make the search trust the model.
        loss = (sum(losses) + 2 * UNTESTED_LOSS) / (len(losses) + 2)
        time_error = sqrt((sum(error**2 for error in errors) + UNTESTED_ERROR**2) / (len(errors) + 1))
        # Only on what neither has seen can the two be compared as predictors.
        new_to_both = [example for example in unseen if example.sequence > previous.sequence]
        if _clearly_worse(trial, previous.network, new_to_both, device):
            return model
        trainer.train(np.arange(len(sample)), recipe.steps // 3, recipe.rate / 2)
    else:
        trainer.train(np.arange(len(sample)), recipe.steps, recipe.rate)
    network = trainer.network(time_error, loss)
    finite = all(np.isfinite(weights).all() for weights in network.weights.values())
    if not finite or _clearly_worse(network, previous.network, _some(sample), device):
        return model
    return replace(model, network=network, sequence=max(example.sequence for example in sample))


def recipe_for(corpus: Corpus, seed: int = 0) -> Recipe:
    problems = len(corpus.counts)
    return Recipe(steps=int(np.clip(12 * problems, 150, 6000)), tower=32 if problems < 2000 else 128, seed=seed)


def held_out(seen: Sequence[Example], share: float, salt: str) -> np.typing.NDArray[np.bool_]:
    """Whole (N, K) pairs, by a hash, so that a pair stays on its side as the data grows."""
    places = {kin: place(kin, salt) for kin in {example.kin for example in seen}}
    out = np.array([places[example.kin] < share for example in seen], bool)
    return out if len(places) >= LEAST_KIN and not out.all() else np.zeros(len(seen), bool)


def place(kin: tuple[int, int], salt: str) -> float:
    return int.from_bytes(hashlib.sha256(f"{salt}{kin}".encode()).digest()[:6]) / (1 << 48)


def _sample(seen: Iterable[Example], coverage: Coverage) -> list[Example]:
    """A uniform sample of bounded size, in one pass."""
    chance = random.Random(0)
    sample: list[tuple[float, Example]] = []
    entries, threshold = 0, 1.0
    for example in seen:
        coverage.add(example)
        if (draw := chance.random()) < threshold:
            sample.append((draw, example))
            entries += len(example.entries)
        if len(sample) > MAX_EXAMPLES or (entries > MAX_ENTRIES and len(sample) > 8):
            threshold *= 0.9
            sample = [pair for pair in sample if pair[0] < threshold]
            entries = sum(len(kept.entries) for _, kept in sample)
    return [example for _, example in sample]


def _some(seen: Sequence[Example]) -> Sequence[Example]:
    return seen[:: -(-len(seen) // MAX_SCORED)]


def _score(network: Network | None, seen: Sequence[Example], device: Device) -> tuple[list[float], list[float]]:
    """For each example, the error in the winner's log time; and where there was a choice, the share that it lost."""
    scorers: dict[tuple[str, str], tuple[Scorer, dict[str, int]]] = {}
    pools: dict[tuple[str, str], dict[Instance, None]] = {}
    for example in seen:
        pool = pools.setdefault((example.problem.specialisation.key, example.protocol), {})
        pool.update(dict.fromkeys(entry.instance for entry in example.entries))
    errors, losses = [], []
    for example in seen:
        spec = example.problem.specialisation
        scope = spec.key, example.protocol
        if scope not in scorers:
            places = {instance.id: index for index, instance in enumerate(pools[scope])}
            scorers[scope] = Scorer(list(pools[scope]), spec, device, network, example.protocol), places
        scorer, places = scorers[scope]
        scores = scorer(example.problem)[[places[entry.instance.id] for entry in example.entries]]
        best_us = example.entries[0].time_us
        errors.append(float(scores[0] - np.log(best_us)))
        if len(scores) > 1:
            losses.append(1 - best_us / example.entries[_pessimal_argmin(scores)].time_us)
    return errors, losses


def _pessimal_argmin(scores: Floats) -> int:
    """Entries come fastest first, so a tie must not go to the first."""
    return len(scores) - 1 - int(scores[::-1].argmin())


def _clearly_worse(new: Network, old: Network | None, seen: Sequence[Example], device: Device) -> bool:
    """Whether it loses more, by over one standard error. With no old network the rival is the analytical cost."""
    extra = np.subtract(_score(new, seen, device)[1], _score(old, seen, device)[1])
    return len(extra) >= 4 and bool(extra.mean() > extra.std() / sqrt(len(extra)))


def _revocations(snapshot: Snapshot) -> str:
    return content_id(sorted(snapshot.policy.revoked_nodes))
