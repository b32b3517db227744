"""When to fit a device's predictor again, and whether the new one is any better."""

import logging
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import log, sqrt

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from ...kernels.device import Device, parse_device
from ...kernels.instance import OWN_LIBRARY, content_id
from ...kernels.problem import operations
from ..snapshot import Snapshot, Table
from .examples import Coverage, Example, Field, Judge, examples, place
from .features import identity
from .model import UNTESTED_ERROR, UNTESTED_LOSS, Model, Network, Ranges
from .training import Corpus, Recipe, Trainer

GROWTH = 1.1  # of the measurements, between fits
# These bound a fit's time and memory; the limits of instances still come from every problem.
MAX_EXAMPLES = 16_000
MAX_ENTRIES = 1_000_000
MAX_SCORED = 400
MAX_STEPS = 7000
HELD_OUT = 0.15
LEAST_KIN = 6  # with fewer (N, K) pairs, holding one out says nothing
LEAST_FOR_CONTENDERS = 100
CLOSE = 0.003  # of the predicted best, in log time


def due(snapshot: Snapshot) -> list[tuple[str, str]]:
    """The (device, operation) pairs whose model is missing or behind."""
    return [
        (device, op)
        for device, table in sorted(snapshot.tables.items())
        for op, count in sorted(table.counts.items())
        if op in operations()
        and (
            (model := snapshot.models.get((device, op))) is None
            or count > GROWTH * model.measurements
            or model.revocations != _revocations(snapshot)
            or model.instances != foreign_instances(snapshot, device, op)
        )
    ]


def limits(snapshot: Snapshot, device: str, op: str) -> Ranges:
    """Where other libraries' instances have run."""
    coverage = Coverage()
    with _optional(device):
        for example in examples(snapshot, parse_device(device), op):
            coverage.add(example)
    return coverage.ranges


def refit(
    snapshot: Snapshot, device: Device | str, op: str, on_limits: Callable[[Ranges], None] | None = None
) -> Model:
    """The model to store. It keeps the present network unless a new one does at least as well.

    `on_limits` is told where other libraries' instances have run, which is known long before the network is.
    """
    known = parse_device(device) if isinstance(device, str) else device
    previous = snapshot.models.get((known.name, op), Model())
    revocations = _revocations(snapshot)
    if previous.revocations != revocations:
        previous = Model()  # it may have learned from a node that is no longer trusted
    return replace(
        fit(examples(snapshot, known, op), known, previous, on_limits),
        measurements=snapshot.tables.get(known.name, Table()).counts.get(op, 0),
        instances=foreign_instances(snapshot, known.name, op),
        revocations=revocations,
    )


def fit(
    seen: Iterable[Example],
    device: Device,
    previous: Model | None = None,
    on_limits: Callable[[Ranges], None] | None = None,
) -> Model:
    coverage = Coverage()
    kept: list[Example] = []
    with _optional(device.name):
        kept = sample(map(coverage.add, seen))
    model = replace(previous or Model(), ranges=coverage.ranges, own_protocols=coverage.own_protocols)
    if on_limits is not None:
        on_limits(model.ranges)
    # On matrices this small, BLAS's threads spend many times longer waiting for each other than working.
    with threadpool_limits(1, "blas"), _optional(device.name):
        model = _trained(model, kept, device) if kept else model
    return model


@contextmanager
def _optional(device: str) -> Iterator[None]:
    """Selection works without a new network, so a fit that fails stops neither a command nor the other fits."""
    try:
        yield
    except Exception:
        logging.getLogger("tilepick.predictor").exception("a predictor of %s could not be fitted", device)


def _trained(model: Model, kept: Sequence[Example], device: Device) -> Model:
    """The model with a new network, unless that is worse than the one it has."""
    corpus = Corpus(kept, device)
    recipe = recipe_for(corpus)
    trainer = Trainer(corpus, recipe)
    out = _held_out(kept)
    time_error, loss = UNTESTED_ERROR, UNTESTED_LOSS
    if out.any():
        trainer.train(np.flatnonzero(~out), recipe.steps // 2, recipe.rate)
        trial = trainer.network(time_error, loss)
        unseen = _some([example for example, held in zip(kept, out, strict=True) if held])
        errors, losses = _score(trial, unseen, device)
        # A few easy shapes must not make the search trust the model.
        loss = (sum(losses) + UNTESTED_LOSS) / (len(losses) + 1)
        time_error = sqrt((sum(error**2 for error in errors) + UNTESTED_ERROR**2) / (len(errors) + 1))
        # Only on what neither has seen can the two be compared as predictors.
        new_to_both = [example for example in unseen if example.sequence > model.sequence]
        if _clearly_worse(trial, model.network, new_to_both, device):
            return model
    trainer.train(np.arange(len(kept)), recipe.steps - trainer.steps, recipe.rate)
    network = trainer.network(time_error, loss)
    if not all(np.isfinite(weights).all() for weights in network.weights.values()):
        return model
    network = replace(network, contenders=_contenders(network, kept, device))
    if _clearly_worse(network, model.network, _some(kept), device):
        return model
    return replace(model, network=network, sequence=max(example.sequence for example in kept))


def recipe_for(corpus: Corpus) -> Recipe:
    problems = len(corpus.counts)
    # A few dozen problems can be learned by heart, which predicts worse than no learning at all.
    scarcity = min(max(50 / problems, 0.1), 1)
    return Recipe(
        steps=min(max(20 * problems, 150), MAX_STEPS),
        tower=32 if problems < 2000 else 128,
        jitter=scarcity,
        decay=0.1 + 0.9 * scarcity,
        own_decay=0.5 + 4.5 * scarcity,
        contest=0.02 + 0.08 * scarcity,
    )


def sample(seen: Iterable[Example]) -> list[Example]:
    """A uniform sample of bounded size, in one pass."""
    chance = random.Random(0)
    drawn: list[tuple[float, Example]] = []
    entries, threshold = 0, 1.0
    for example in seen:
        if (draw := chance.random()) < threshold:
            drawn.append((draw, example))
            entries += len(example.entries)
        if len(drawn) > MAX_EXAMPLES or (entries > MAX_ENTRIES and len(drawn) > LEAST_KIN):
            threshold *= 0.9
            drawn = [pair for pair in drawn if pair[0] < threshold]
            entries = sum(len(kept.entries) for _, kept in drawn)
    return [example for _, example in drawn]


def _contenders(
    network: Network, seen: Sequence[Example], device: Device
) -> dict[str, dict[str, dict[str, list[int]]]]:
    """Of each large scope, the instances that the network ever puts near their library's best."""
    field, problems = Field(seen), Counter(example.scope for example in seen)
    judge = Judge(field, device, network)
    contenders: dict[str, dict[str, dict[str, list[int]]]] = {}
    for scope, instances in field.instances.items():
        if problems[scope] < LEAST_FOR_CONTENDERS or len(instances) < LEAST_FOR_CONTENDERS:
            continue
        libraries, members = np.unique([instance.library for instance in instances], return_inverse=True)
        close = np.zeros(len(instances), bool)
        for example in (example for example in seen if example.scope == scope):
            scores, timed = judge(example), field.places(example)
            leaders = np.full(len(libraries), np.inf, scores.dtype)
            np.minimum.at(leaders, members, scores)
            close |= scores <= leaders[members] + CLOSE
            close[timed[scores[timed].argmin()]] = True  # the others may be unable to run this problem
        rows = contenders.setdefault(scope[0], {})[scope[1]] = {}
        for index in np.flatnonzero(close):
            rows.setdefault(instances[index].library, []).append(network.rows[identity(instances[index])])
    return contenders


def _held_out(seen: Sequence[Example]) -> NDArray[np.bool_]:
    kin = [example.kin for example in seen]
    order = sorted(set(kin), key=lambda pair: place(pair, "fit"))
    chosen = set(order[: round(HELD_OUT * len(order))] if len(order) >= LEAST_KIN else ())
    return np.array([pair in chosen for pair in kin], bool)


def _some(seen: Sequence[Example]) -> Sequence[Example]:
    return seen[:: -(-len(seen) // MAX_SCORED)]


def _score(network: Network | None, seen: Sequence[Example], device: Device) -> tuple[list[float], list[float]]:
    """For each example, the error in the winner's log time; and where there was a choice, the share that it lost."""
    field = Field(seen)
    judge = Judge(field, device, network)
    errors, losses = [], []
    for example in seen:
        scores = judge(example)
        errors.append(float(scores[field.places(example)[0]]) - log(example.entries[0].time_us))
        if len(example.entries) > 1:
            losses.append(1 - field.share(example, scores))
    return errors, losses


def _clearly_worse(new: Network, old: Network | None, seen: Sequence[Example], device: Device) -> bool:
    """Whether it loses more, by over one standard error. With no old network the rival is the analytical cost."""
    extra = np.subtract(_score(new, seen, device)[1], _score(old, seen, device)[1])
    return len(extra) >= 4 and bool(extra.mean() > extra.std() / sqrt(len(extra)))


def _revocations(snapshot: Snapshot) -> str:
    return content_id(sorted(snapshot.policy.revoked_nodes))


def foreign_instances(snapshot: Snapshot, device: str, op: str) -> int:
    """A new one cannot be predicted before a model holds its limits, however few its results."""
    if (counts := snapshot.derived.get(("foreign", device))) is None:
        instances = [snapshot.instances[index] for index in {i for i, _ in snapshot.tables.get(device, Table()).firsts}]
        counts = snapshot.derived["foreign", device] = Counter(i.op for i in instances if i.library != OWN_LIBRARY)
    return int(counts[op])
