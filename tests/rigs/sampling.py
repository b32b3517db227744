"""Covers too large for every run are sampled. TILEPICK_TEST_SEED chooses the sample; `make test-cover` takes all."""

import os
from hashlib import blake2b

SEED = os.environ.get("TILEPICK_TEST_SEED", "0")
FULL = os.environ.get("TILEPICK_TEST_COVER") == "full"


def shuffled(items, name=lambda kernel: kernel.target.arch + kernel.name):
    """In the seed's order. It goes by names, so that a new item moves no other."""
    return sorted(items, key=lambda item: blake2b(f"{SEED} {name(item)}".encode()).digest())


def sampled(kernels, most):
    return list(kernels) if FULL else shuffled(kernels)[:most]
