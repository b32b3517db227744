"""What attention's tensors hold where random numbers will not do. Seed 0 is the typical load, which is timed."""

import random
from itertools import accumulate
from math import log, sqrt
from typing import Any

from ...launch import ceil_div

_LOWEST = {"fp16": -65504.0, "bf16": -(2 - 2**-7) * 2.0**127}


def lengths(count: int, longest: int, total: int, seed: int) -> list[int]:
    """Lengths with this sum. The first is as long as it may be; past seed 0 the second is as short, often empty."""
    generator = random.Random(seed)
    drawn = []
    for left in range(count, 0, -1):
        least, most = max(0, total - (left - 1) * longest), min(longest, total)
        if left == count:
            length = most
        elif seed and left == count - 1:
            length = least
        else:
            length = min(max(round(total / left * generator.uniform(0.5, 1.5)), least), most)
        drawn.append(length)
        total -= length
    return drawn


def starts(count: int, longest: int, total: int, seed: int) -> list[int]:
    return list(accumulate(lengths(count, longest, total, seed), initial=0))


def cache_lengths(problem: Any, seed: int) -> list[int]:
    batch, longest = problem.batch, problem.seq_kv
    return lengths(batch, longest, ceil_div(batch * longest * 4, 7) if seed else batch * problem.typical_keys, seed)


def page_table(problem: Any, seed: int) -> list[int]:
    pages, gap = problem.pages, [-1] * (problem.table_ld - problem.pages)
    order = random.Random(seed).sample(range(problem.batch * pages), problem.batch * pages)
    rows = [page for first in range(0, len(order), pages) for page in gap + order[first : first + pages]]
    return rows[len(gap) :]


def slopes(heads: int, seed: int) -> list[float]:
    """ALiBi's own, which halve every eighth of the heads."""
    return [2 ** (-8 * (head + 1) / heads) for head in range(heads)]


def log_sums(problem: Any, seed: int) -> Any:
    """For the backward pass, which takes them as given: large enough that no weight overflows."""
    import numpy as np

    largest_score = problem.softmax_scale * min(problem.head_dim, 7 * sqrt(problem.head_dim))
    batches, tokens, heads = problem.sizes("q")
    return (
        log(problem.seq_kv) + max(largest_score - 7, 0) + np.random.default_rng(seed).random(batches * tokens * heads)
    )


def mask(problem: Any, seed: int) -> Any:
    """Seed 0 is a causal batch that is padded on the right, or a bias if each head has its own mask.

    The others are stretches that start and end anywhere, some empty. Under even seeds some have holes and a bias.
    """
    import numpy as np

    generator, (batch, heads, queries, keys) = np.random.default_rng(seed), problem.mask_shape
    columns, rows = np.arange(keys), (batch, heads, queries, 1)
    if seed:
        middle = generator.integers(keys, size=(batch, heads, 1, 1)) + np.arange(queries)[:, None] // 2
        first, end = (middle + sign * generator.integers(-2, keys // (1 + seed % 3) + 1, size=rows) for sign in (-1, 1))
        irregular = generator.random(rows) < 0.03 * (seed % 2 == 0)
        holes = irregular & (generator.random((*rows[:3], keys)) < 0.3)
    else:
        kept = np.array(lengths(batch, keys, ceil_div(3 * batch * keys, 4) if batch > 1 else keys, 0))
        first, end = np.zeros(rows), np.clip(np.arange(keys - queries, keys)[:, None] + 1, 1, kept.reshape(-1, 1, 1, 1))
        irregular, holes = np.full(rows, heads > 1), np.zeros(rows, bool)
    values = np.broadcast_to((columns >= first) & (columns < end) & ~holes, problem.mask_shape)
    if problem.mask == "additive":
        hidden = np.full(rows, -np.inf, np.float32)
        # Models also hide keys with the lowest finite number, which does so only beside a key that is seen.
        if seed == 3 and problem.sees_all_keys and problem.softmax_scale * problem.head_dim < 1000:
            hidden[values.any(-1)] = _LOWEST.get(problem.out_type, -np.inf)
        bias = irregular * generator.standard_normal(values.shape, np.float32) if irregular.any() else np.float32(0)
        values = np.where(values, bias, hidden)
    lines = np.pad(values.reshape(-1, keys), ((0, 0), (problem.mask_ld - keys, 0))).ravel()
    return lines[problem.mask_ld - keys :]
