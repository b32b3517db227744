"""The contents of the routing tensors, by seed. Each function has its tensor's name.

Seed 0 is timed: each token chooses its experts at random, as a balanced router does. The others are hard cases.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .problem import MAX_EXPERTS, Moe

_TYPICAL, _ONE_CHOICE, _EMPTY_EXPERTS, _TIES = range(4)  # any later seed is skewed

# All of bf16's numbers from 1/4 to 4, with both signs. Libraries break ties as they like, so the timed load has none.
_BF16_SIZES = np.outer(2.0 ** np.arange(-2, 2), 1 + np.arange(128) / 128).ravel()
_DISTINCT = np.concatenate((-_BF16_SIZES[::-1], _BF16_SIZES))


def logits(problem: Moe, seed: int) -> NDArray[Any]:
    random, shape = np.random.default_rng(seed), (problem.tokens, problem.experts)
    if seed == _TYPICAL:
        values = _DISTINCT[np.linspace(MAX_EXPERTS - 1, 0, problem.experts).astype(int)]
        return random.permuted(np.broadcast_to(values, shape), axis=1)
    if seed == _ONE_CHOICE:
        return np.broadcast_to(random.normal(-2, 1, problem.experts), shape)
    if seed == _TIES:
        return random.choice([-1.0, -0.0, 0.0], shape)
    values = random.normal(0, 1, shape) + random.normal(0, 1, problem.experts)
    if seed == _EMPTY_EXPERTS:
        values[:, random.permutation(problem.experts)[: (problem.experts - problem.top_k + 1) // 2]] = -np.inf
        return values
    # A softmax that does not take off the largest logit overflows.
    return values + (100 if problem.routing == "softmax" else -4)


def routing_bias(problem: Moe, seed: int) -> NDArray[Any]:
    random = np.random.default_rng([seed, 1])
    if seed == _TIES:
        return random.choice([0.0, 0.25], problem.experts)
    # A large bias would make the timed load uneven.
    return random.uniform(-1, 1, problem.experts) * (0.001 if seed == _TYPICAL else 0.2)


def topk_ids(problem: Moe, seed: int) -> NDArray[Any]:
    random, ids = np.random.default_rng([seed, 2]), _largest(problem, seed)
    if seed == _ONE_CHOICE:
        ids[:] = ids[0, 0]
    elif seed > _ONE_CHOICE:
        # Engines give -1 to the tokens that pad a batch.
        skipped = random.random(ids.shape) < 0.2
        skipped[1::4] = True
        ids[skipped] = random.choice([-1, -1, problem.experts, -(2**31), 2**31 - 1], skipped.sum())
    return ids


def topk_weights(problem: Moe, seed: int) -> NDArray[Any]:
    ids = topk_ids(problem, seed)
    weights = np.random.default_rng([seed, 3]).uniform(0.25, 1.75, ids.shape) / problem.top_k
    return np.where((ids >= 0) & (ids < problem.experts), weights, np.nan)


def expert_map(problem: Moe, seed: int) -> NDArray[Any]:
    """This rank's experts are spread evenly from the busiest down, so that it gets its share of even a few tokens."""
    load = np.bincount(_largest(problem, seed).ravel(), minlength=problem.experts)
    own = np.argsort(-load, kind="stable")[np.arange(problem.local) * problem.experts // problem.local]
    places = np.full(problem.experts, -1)
    places[own] = np.random.default_rng([seed, 4]).permutation(problem.local)
    return places


def _largest(problem: Moe, seed: int) -> NDArray[Any]:
    return np.argsort(-logits(problem, seed), axis=1, kind="stable")[:, : problem.top_k]
