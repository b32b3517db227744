"""Fitting the network, in NumPy: it is small enough that a framework's overhead would outweigh its arithmetic.

    problem -> tower ----------------------+-------------------+
    instance -> embedding (traits + own) --+-> two joint layers -+-> log time, less the analytical cost
    both -> tiles, waves, waste, cost -----+

The tower also weighs the embedding directly, which is all that an instance with no traits has.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import cos, log, pi
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...kernels.device import Device
from . import cost_model
from .cost_model import BASIS, Floats
from .examples import Example
from .features import Vocabulary, identity, labelled
from .model import Network

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Recipe:
    steps: int = 4000
    problems: int = 16  # in one step; more where there are fewer instances
    slots: int = 32  # instances of each
    # The widths of the layers. The joint ones are paid for once a candidate in every prediction.
    tower: int = 32
    embedding: int = 12
    joint: int = 46
    second: int = 32
    rate: float = 0.01
    decay: float = 0.2
    own_decay: float = 1.0  # strong, so that what traits can explain is shared between instances
    temperature: float = 0.05  # instances within about this share of the best count as winners
    contest: float = 0.02  # the weight of naming the winner, beside that of the times within a problem
    level: float = 0.1  # and of a problem's overall time
    absent: float = 0.3  # how far an instance that was not timed counts as a loser
    jitter: float = 0.1
    seed: int = 0


# The joint layers' inputs, as rows over the basis and the analytical cost.
_INPUTS = np.zeros((len(BASIS) + len(cost_model.RATIOS) + 1, len(BASIS) + 1), np.float32)
_INPUTS[: len(BASIS) + 1] = np.eye(len(BASIS) + 1)
_INPUTS[len(BASIS) + 1 :, :-1] = cost_model.RATIOS


class Corpus:
    """Examples in arrays. A column is an instance with an operand size; a pool is the columns that could compete."""

    def __init__(self, examples: Sequence[Example], device: Device) -> None:
        identities: dict[str, int] = {}
        traits: list[cost_model.Traits] = []
        places: dict[tuple[str, float], int] = {}
        owners: list[int] = []
        described: list[list[float]] = []
        pools: dict[tuple[str, str], dict[int, None]] = {}
        columns: list[int] = []
        shared: dict[tuple[int, float], int] = {}
        for example in examples:
            spec = example.problem.specialisation
            operand_bytes = cost_model.element_bytes(spec)
            start = len(columns)
            for entry in example.entries:
                instance = entry.instance
                if (column := places.get((instance.id, operand_bytes))) is None:
                    owner = identities.setdefault(identity(instance), len(traits))
                    if owner == len(traits):
                        traits.append(labelled(instance))
                    column = places[instance.id, operand_bytes] = shared.setdefault((owner, operand_bytes), len(owners))
                    if column == len(owners):
                        owners.append(owner)
                        described.append(cost_model.describe(instance, spec, device))
                columns.append(column)
            pools.setdefault(example.scope, {}).update(dict.fromkeys(columns[start:]))
        problems = [example.problem for example in examples]
        self.vocabulary = Vocabulary.learn(problems, {example.protocol for example in examples}, traits)
        self.identities = list(identities)
        self.traits = self.vocabulary.of_traits(traits)
        self.features = np.array(
            [self.vocabulary.of_problem(e.problem, e.problem.extents, e.protocol) for e in examples], np.float32
        )
        self.sizes = np.array([problem.extents for problem in problems], np.float32)
        self.owners = np.array(owners)
        self.described = np.array(described, np.float32)
        self.counts = np.array([len(example.entries) for example in examples])
        self.starts = np.cumsum(self.counts) - self.counts
        self.columns = np.array(columns)
        self.log_times = np.log([entry.time_us for e in examples for entry in e.entries]).astype(np.float32)
        sizes = np.array([len(pool) for pool in pools.values()])
        numbers = {scope: number for number, scope in enumerate(pools)}
        pool_of = [numbers[example.scope] for example in examples]
        self.pool_counts, self.pool_starts = sizes[pool_of], (np.cumsum(sizes) - sizes)[pool_of]
        self.pool_columns = np.array([column for pool in pools.values() for column in pool])

    def basis(self, chosen: Integers, columns: Integers) -> Floats:
        """The basis and the analytical cost, for each slot of each chosen example."""
        described = self.described[columns.ravel()].T
        basis, fill = cost_model.prepare_basis(described, np.repeat(self.sizes[chosen], columns.shape[1], axis=0).T)
        fill()
        return basis


@dataclass(frozen=True)
class _Batch:
    chosen: Integers
    columns: Integers  # examples x slots, the winner first
    log_times: Floats
    timed: NDArray[np.bool_]
    absent: NDArray[np.bool_]  # in the pool but never timed here: a likely loser, or unable to run the problem


class Trainer:
    def __init__(self, corpus: Corpus, recipe: Recipe) -> None:
        self.corpus = corpus
        self.recipe = recipe
        self._random = np.random.default_rng(recipe.seed)
        self._slots = int(min(recipe.slots, corpus.pool_counts.max()))
        sample = self._draw(np.arange(len(corpus.counts)), 256)
        self._input_scale = _standardiser((_INPUTS @ corpus.basis(sample.chosen, sample.columns)).T)
        self._feature_scale, self._trait_scale = _standardiser(corpus.features), _standardiser(corpus.traits)
        self._features = _scaled(corpus.features, self._feature_scale)
        self._traits = _scaled(corpus.traits, self._trait_scale)
        features, tower, joint, embedding = corpus.features.shape[1], recipe.tower, recipe.joint, recipe.embedding
        # A shape, and the gain of its initial values. What reaches the output starts at 0: the analytical cost.
        layout: dict[str, tuple[tuple[int, ...], float]] = {
            "tower1": ((features, tower), 1.4), "tower1_bias": ((tower,), 0),
            "tower2": ((tower, tower), 1.4), "tower2_bias": ((tower,), 0),
            "shift": ((tower + features, joint), 0.5), "shift_bias": ((joint,), 0),
            "direct": ((tower + features, embedding + 1), 0), "direct_bias": ((embedding + 1,), 0),
            "traits": ((corpus.traits.shape[1], embedding), 0.7), "own": ((len(corpus.identities), embedding), 0),
            "joint": ((len(_INPUTS) + embedding, joint), 1),
            "second": ((joint, recipe.second), 1.4), "second_bias": ((recipe.second,), 0),
            "output": ((recipe.second,), 0),
        }  # fmt: skip
        ends = np.cumsum([np.prod(shape) for shape, _ in layout.values()])
        self._values, self._slopes, self._mean, self._square, self._decay = np.zeros((5, ends[-1]), np.float32)

        def views(flat: Floats) -> dict[str, Floats]:
            parts = zip(layout.items(), np.split(flat, ends[:-1]), strict=True)
            return {name: part.reshape(shape) for (name, (shape, _)), part in parts}

        self._weights, self._gradients = views(self._values), views(self._slopes)
        for name, decay in views(self._decay).items():
            shape, gain = layout[name]
            self._weights[name][...] = self._random.normal(0, gain / max(shape[0], 1) ** 0.5, shape)
            decay[...] = 0 if name.endswith("bias") else recipe.own_decay if name == "own" else recipe.decay
        self._weights["own"][...] = self._random.normal(0, 0.05, self._weights["own"].shape)
        gaps = sample.log_times[:, 0] - corpus.basis(sample.chosen, sample.columns[:, :1])[-1] / 2
        self._weights["direct_bias"][-1] = np.median(gaps) / _DIRECT
        self.steps = 0

    def train(self, among: Integers, steps: int, rate: float) -> None:
        """AdamW, with a short warm-up and a cosine decay."""
        problems = self.recipe.problems * self.recipe.slots // max(self._slots, 8)
        for step in range(steps):
            self._differentiate(self._draw(among, problems), self.recipe.jitter)
            self.steps += 1
            pace = rate * min(1, (step + 1) / 50) * (1 + cos(pi * step / steps)) / 2
            self._mean += 0.1 * (self._slopes - self._mean)
            # The constant keeps idle weights clear of denormal numbers, which are many times slower.
            self._square += 0.01 * (self._slopes**2 + 1e-20 - self._square)
            correction = (1 - 0.99**self.steps) ** 0.5 / (1 - 0.9**self.steps)
            self._values -= pace * (
                correction * self._mean / (np.sqrt(self._square) + 1e-8) + self._decay * self._values
            )
            if step % 128 == 0:
                self._mean[np.abs(self._mean) < 1e-20] = 0
                self._values[np.abs(self._values) < 1e-12] = 0

    def _draw(self, among: Integers, count: int) -> _Batch:
        corpus, slots = self.corpus, np.arange(self._slots)
        chosen = among[self._random.integers(len(among), size=count)]
        counts, chance = corpus.counts[chosen, None], self._random.random((count, self._slots))
        # Of a long ranking, mostly the head: that is where the choice is made.
        ranks = np.where(counts > self._slots, (counts * chance**2).astype(np.int64), slots)
        ranks[:, 0] = 0
        timed = ranks < counts
        entries = corpus.starts[chosen, None] + ranks * timed
        columns = corpus.columns[entries]
        absent = ~timed
        if absent.any():
            others = corpus.pool_columns[
                corpus.pool_starts[chosen, None] + (chance * corpus.pool_counts[chosen, None]).astype(np.int64)
            ]
            absent &= ~(others[:, :, None] == columns[:, None, : counts.max()]).any(axis=2)
            columns = np.where(timed, columns, others)
        return _Batch(chosen, columns, corpus.log_times[entries], timed, absent)

    def log_times(self, example: int) -> Floats:
        """What the weights now say of an example's first instances."""
        batch = self._draw(np.array([example]), 1)
        return self._differentiate(batch, jitter=0)[batch.timed]

    def _differentiate(self, batch: _Batch, jitter: float) -> Floats:
        """Set the gradients, and return the scores. Jitter on the problem's features keeps the tower smooth."""
        w, g = self._weights, self._gradients
        count, slots = batch.columns.shape
        basis = self.corpus.basis(batch.chosen, batch.columns)
        owners = self.corpus.owners[batch.columns.ravel()]
        features, traits = self._features[batch.chosen], self._traits[owners]
        features = features + jitter * self._random.standard_normal(features.shape, np.float32)

        tower1 = np.maximum(features @ w["tower1"] + w["tower1_bias"], 0)
        tower2 = np.maximum(tower1 @ w["tower2"] + w["tower2_bias"], 0)
        summary = np.hstack((tower2, features))
        direct = _DIRECT * (summary @ w["direct"] + w["direct_bias"])
        embeddings = traits @ w["traits"] + w["own"][owners]
        inputs = np.hstack((_scaled(basis.T @ _INPUTS.T, self._input_scale), embeddings))
        joint = (inputs @ w["joint"]).reshape(count, slots, -1) + (summary @ w["shift"] + w["shift_bias"])[:, None]
        joint = np.maximum(joint, 0).reshape(count * slots, -1)
        second = np.maximum(joint @ w["second"] + w["second_bias"], 0)
        by_problem = embeddings.reshape(count, slots, -1)
        scores = (_DIRECT * (second @ w["output"]) + basis[-1] / 2).reshape(count, slots)
        scores += (by_problem @ direct[:, :-1, None])[:, :, 0] + direct[:, -1:]

        d_scores = self._slope(scores, batch)
        d_flat = _DIRECT * d_scores.ravel()
        g["output"][...] = d_flat @ second
        d_second = np.outer(d_flat, w["output"]) * (second > 0)
        self._layer("second", joint, d_second)
        d_joint = d_second @ w["second"].T * (joint > 0)
        g["joint"][...] = inputs.T @ d_joint
        d_embeddings = d_joint @ w["joint"][len(_INPUTS) :].T
        d_embeddings += (d_scores[:, :, None] * direct[:, None, :-1]).reshape(count * slots, -1)
        g["traits"][...] = traits.T @ d_embeddings
        cells = (owners[:, None] * d_embeddings.shape[1] + np.arange(d_embeddings.shape[1])).ravel()
        g["own"].ravel()[...] = np.bincount(cells, d_embeddings.ravel(), g["own"].size)
        d_shift = d_joint.reshape(count, slots, -1).sum(axis=1)
        d_direct = _DIRECT * np.hstack(((d_scores[:, None] @ by_problem)[:, 0], d_scores.sum(axis=1, keepdims=True)))
        self._layer("shift", summary, d_shift)
        self._layer("direct", summary, d_direct)
        width = self.recipe.tower
        d_tower2 = (d_shift @ w["shift"][:width].T + d_direct @ w["direct"][:width].T) * (tower2 > 0)
        self._layer("tower2", tower1, d_tower2)
        self._layer("tower1", features, d_tower2 @ w["tower2"].T * (tower1 > 0))
        return np.asarray(scores)

    def _layer(self, name: str, inputs: Floats, slopes: Floats) -> None:
        np.matmul(inputs.T, slopes, out=self._gradients[name])
        np.matmul(np.ones(len(slopes), np.float32), slopes, out=self._gradients[f"{name}_bias"])

    def _slope(self, scores: Floats, batch: _Batch) -> Floats:
        """Of the loss: a Huber loss on log times, mostly within a problem, and a cross-entropy on who wins."""
        recipe = self.recipe
        gaps = batch.log_times - batch.log_times[:, :1]
        weights = (np.exp(-2 * gaps) + 0.05) * batch.timed
        weights /= weights.sum(axis=1, keepdims=True)
        errors = scores - batch.log_times
        level = (weights * errors).sum(axis=1, keepdims=True)
        within = weights * np.clip((errors - level) / recipe.temperature, -1, 1)
        slope = within + weights * (recipe.level * np.clip(level / 0.1, -1, 1) - within.sum(axis=1, keepdims=True))
        wanted = _shares(np.where(batch.timed, -gaps / recipe.temperature, -np.inf))
        entered = np.where(batch.timed, 0, np.where(batch.absent, log(recipe.absent), -np.inf))
        slope += recipe.contest / recipe.temperature * (wanted - _shares(entered - scores / recipe.temperature))
        return np.asarray(slope, np.float32)

    def network(self, time_error: float, loss: float) -> Network:
        """The weights with every scaling folded in, in the form that `Scorer` multiplies."""
        w = {name: values.astype(np.float64) for name, values in self._weights.items()}
        tower, joint, embedding, inputs = self.recipe.tower, self.recipe.joint, self.recipe.embedding, len(_INPUTS)
        tower1, tower1_bias = _unscaled(w["tower1"], w["tower1_bias"], self._feature_scale)
        traits, traits_bias = _unscaled(w["traits"], 0, self._trait_scale)
        physical, physical_bias = _unscaled(w["joint"][:inputs], w["shift_bias"], self._input_scale)
        # The first layer has two more rows: a constant, for the second's bias, and what bypasses the joint layers.
        first = np.zeros((joint + 2, len(BASIS) + 1 + embedding + 1))
        first[:joint, :-1] = np.hstack((physical.T @ _INPUTS, w["joint"][inputs:].T))
        first[-1, len(BASIS)] = 0.5
        # The tower's outputs: the first layer's last column, then the bypass row's weights for the embedding.
        direct, direct_bias = _DIRECT * np.roll(w["direct"], 1, axis=1), _DIRECT * np.roll(w["direct_bias"], 1)
        heads = np.hstack((w["shift"], np.zeros((len(direct), 1)), direct))
        skip, heads_bias = _unscaled(heads[tower:], np.hstack((physical_bias, 1, direct_bias)), self._feature_scale)
        seen = [[int(size) for size in bound(self.corpus.sizes, axis=0)] for bound in (np.min, np.max)]
        folded = {
            "tower1": np.vstack((tower1, tower1_bias)).T,
            "tower2": np.vstack((w["tower2"], w["tower2_bias"])).T,
            "heads": np.vstack((heads[:tower], skip, heads_bias)).T,
            "traits": traits,
            "traits_bias": traits_bias,
            "own": w["own"],
            "first": first,
            "second": np.vstack((w["second"], w["second_bias"])).T,
            "output": np.hstack((1, _DIRECT * w["output"])),
        }
        weights = {name: np.ascontiguousarray(values, np.float32) for name, values in folded.items()}
        return Network(self.corpus.vocabulary, self.corpus.identities, weights, time_error, loss, seen)


# Adam moves every weight at one pace, and differences that matter are a few percent.
_DIRECT = 0.1

_Scale = tuple[Floats, Floats]


def _standardiser(rows: Floats) -> _Scale:
    spread = rows.std(axis=0)
    # What never varied gets no weight, and what hardly did is not blown up.
    return rows.mean(axis=0), np.where(spread > 1e-3, 1 / np.maximum(spread, 0.3), 0).astype(np.float32)


def _scaled(rows: Floats, scale: _Scale) -> Floats:
    return (rows - scale[0]) * scale[1]


def _unscaled(weights: NDArray[Any], bias: NDArray[Any] | float, scale: _Scale) -> tuple[NDArray[Any], NDArray[Any]]:
    raw = weights * scale[1][:, None]
    return raw, bias - scale[0] @ raw


def _shares(logits: NDArray[Any]) -> NDArray[Any]:
    odds: NDArray[Any] = np.exp(np.maximum(logits - logits.max(axis=1, keepdims=True), -25))
    shares: NDArray[Any] = odds / odds.sum(axis=1, keepdims=True)
    return shares
