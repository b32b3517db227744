"""Another library's winner is launched from PyTorch."""

import ctypes
import runpy
from pathlib import Path

import pytest

from rigs.pytorch import assert_close, device_of, draw, snapshot_for, torch, tp
from tilepick.client import Dispatcher
from tilepick.kernels.instance import foreign_instance
from tilepick.kernels.problem import parse_key
from tilepick.profiler.providers import Candidate, Provider, TorchCandidate

PROBLEM = parse_key("gemm:m=4,n=16,k=64,dtype=fp32")
EXAMPLE = runpy.run_path(str(Path(__file__).parents[3] / "examples/provider/split_k_provider.py"))


class Marker:
    """These are wrong on purpose, so that their results show who ran."""

    instance = foreign_instance("marked", "gemm", "marker")
    toolchain = "marker-1"


class ByAddress(Marker, Candidate):
    def workspace(self, problem):
        return 4 * problem.m * problem.n

    def bind(self, runtime, problem, addresses):
        size = self.workspace(problem)
        copies = [(addresses["workspace"], addresses["a"]), (addresses["c"], addresses["workspace"])]
        return lambda: [ctypes.memmove(to, source, size) for to, source in copies]


class InPlace(Marker, TorchCandidate):
    def call(self, torch, problem, tensors):
        def fill():
            tensors["c"].copy_(tensors["a"][0, 0].view(4, 16))

        return fill


class OtherLayout(Marker, TorchCandidate):
    def call(self, torch, problem, tensors):
        return lambda: tensors["a"][0, 0].view(4, 16).t().double().contiguous().t()


def install(monkeypatch, winner, offered, edit=""):
    class Installed(Provider):
        library = winner.instance.library

        def candidates(self, problem, site):
            return offered

        def source_hash(self):
            return edit

    monkeypatch.setattr("tilepick.client.torch.choices.launching_providers", lambda: [Installed])
    tp.use(Dispatcher(snapshot_for([PROBLEM], device_of("cpu"), winner=winner), "cpu"))


def operands():
    return draw(2, 2, 64, dtype=torch.float32), draw(16, 64, dtype=torch.float32)


@pytest.mark.parametrize("kind", [ByAddress, InPlace, OtherLayout])
def test_each_kind_of_candidate_gets_each_calls_tensors(launches, monkeypatch, kind):
    install(monkeypatch, kind(), [kind()])
    for x, weight in (operands(), operands()):
        output = tp.linear(x, weight)
        assert torch.equal(output, x[0, 0].view(2, 2, 16)) and output.is_contiguous()


def test_the_example_providers_winner(launches, monkeypatch):
    winner, calls = EXAMPLE["SplitK"](4), []
    install(monkeypatch, winner, [EXAMPLE["SplitK"](2), winner])
    monkeypatch.setattr(torch, "bmm", lambda a, b: (calls.append(len(a)), a @ b)[1])
    x, weight = operands()
    assert_close(tp.linear(x, weight), x @ weight.t())
    assert calls == [4]


@pytest.mark.parametrize("trouble", ["no provider", "has 'marker-2'", "has 'marker-1 edited'"])
def test_a_winner_that_is_absent_or_changed_is_not_launched(launches, monkeypatch, trouble):
    changed = InPlace()
    changed.toolchain = "marker-2" if "2" in trouble else "marker-1"
    install(monkeypatch, InPlace(), [] if trouble == "no provider" else [changed], "edited" * ("edited" in trouble))
    x, weight = operands()
    with pytest.warns(UserWarning, match=trouble):
        assert_close(tp.linear(x, weight), x @ weight.t())


def test_a_winner_that_may_vary_is_not_launched_where_that_is_forbidden(launches, monkeypatch):
    install(monkeypatch, InPlace(), [InPlace()])
    x, weight = operands()
    torch.use_deterministic_algorithms(True)
    try:
        assert_close(tp.linear(x, weight), x @ weight.t())
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(tp.linear(x, weight), x[0, 0].view(2, 2, 16))
