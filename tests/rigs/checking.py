"""Checking kernels in the test's own process."""

from contextlib import closing
from functools import cache

import pytest

from tilepick.kernels.cache import CodeCache
from tilepick.kernels.runtimes import local_devices, local_gpus
from tilepick.profiler.recipes import Rigour
from tilepick.profiler.verify import Verifier, check

DEVICES = ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)]


@cache
def runtime(device="cpu"):
    """The open `cpu` or `gpu`. Skips the test where there is no GPU."""
    if device == "gpu" and not local_gpus():
        pytest.skip("needs a GPU")
    return local_devices(device)[0].open(CodeCache())


def assert_right(problem, kernels=None, on=None, **options):
    """Every kernel that supports the problem (by default all of its space) meets the reference, and one does.

    As in tuning, only probes get extreme scales and infinities.
    """
    on = on or runtime()
    options.setdefault("rigour", Rigour.EXTREME if problem in problem.probes() else Rigour.EXACT)
    found = check(on, problem, problem.kernels(on.target) if kernels is None else kernels, **options)
    assert found, f"no kernel supports {problem}"
    failures = [f"{name}: {verdict.detail}" for name, verdict in found.items() if verdict.outcome != "ok"]
    assert not failures, "\n".join([problem.key, *failures])
    return found


def verdicts(problem, *candidates, rigour=Rigour.EXACT, device="cpu"):
    on = runtime(device)
    with closing(Verifier(on, problem, problem.reference(on.target), rigour=rigour)) as verifier:
        return [verifier.verify(candidate, confirm=False) for candidate in candidates]
