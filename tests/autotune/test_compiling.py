"""Compiling for an H100 in forks, with a driver that only names its target."""

import os
import time
from functools import partial
from types import SimpleNamespace

import pytest

from tilepick.kernels.libraries import triton_jit

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402


@pytest.mark.slow
def test_kernels_reach_tritons_cache_and_a_refusal_costs_one(monkeypatch, tmp_path):
    def fill(y, BLOCK: tl.constexpr):
        tl.store(y + tl.arange(0, BLOCK), 1.0)

    target = GPUTarget("cuda", 90, 32)
    driver = SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel = triton.JITFunction(fill)
    errors = triton_jit.compile_ahead([partial(kernel[(1,)], torch.empty(64), block) for block in (32, 33, 64, 33)])
    assert [bool(error) for error in errors] == [False, True, False, True] and "power of 2" in errors[1]
    hits = []
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda cache_hit, **_: hits.append(cache_hit))
    assert kernel.warmup(torch.empty(64), 64, grid=(1,)).asm["cubin"] and hits == [True]


def test_a_compiler_that_dies_or_straggles_costs_one_kernel(monkeypatch):
    monkeypatch.setattr(triton_jit, "LEAST_PATIENCE_S", 0.1)
    jobs = {str(at): int for at in range(6)} | {"dies": partial(os._exit, 1), "hangs": partial(time.sleep, 600)}
    errors = triton_jit.run_forked(jobs)
    assert errors.pop("dies") == "its process crashed" and "still at work" in errors.pop("hangs")
    assert errors == dict.fromkeys("012345", "")
