"""Claims against instances, from the tuner that makes them to the one that checks them, on the cpu."""

from dataclasses import replace
from importlib import import_module

import pytest

from rigs.planted import Mended, PlantedProvider, Theirs
from rigs.selecting import added
from tilepick.dispatcher.snapshot import Snapshot
from tilepick.dispatcher.standing import barred
from tilepick.kernels.cache import CodeCache
from tilepick.kernels.ops.gemm import Gemm
from tilepick.kernels.runtimes import local_devices
from tilepick.profiler.errors import NotInstalled
from tilepick.profiler.providers import Provider
from tilepick.profiler.providers.own import KernelCandidate
from tilepick.profiler.tuner import Tuner

PROBLEM = Gemm(m=8, n=16, k=64, dtype="bf16")
(CPU,) = local_devices("cpu")


@pytest.fixture(scope="module")
def tuner():
    with Tuner(CPU, CodeCache(), []) as tuner:
        yield tuner


@pytest.fixture
def tune(tuner):
    def tune(provider, snapshot, node):
        tuner.providers, tuner.node = [provider], node
        tuner.probed.clear()
        results = [result for group in tuner.tune(PROBLEM, snapshot) for result in group]
        return results, added(snapshot, *results)

    return tune


def timed(results):
    return {result.instance.name.partition("planted_")[2] for result in results if result.stage == "final"}


@pytest.mark.slow
def test_another_node_lifts_a_false_bar_and_confirms_a_true_one(tune, tuner):
    provider = PlantedProvider("none", "odd_sizes")
    results, _ = tune(provider, Snapshot(), "first")
    sound = next(result for result in results if result.instance.name.endswith("none"))
    snapshot = added(Snapshot(), *results, replace(sound, outcome="wrong", reproduced=True))
    assert len(barred(snapshot, tuner.toolchain)) == 2
    with pytest.raises(NotInstalled, match="tilepick bars"):
        tune(provider, snapshot, "first")

    results, snapshot = tune(provider, snapshot, "second")
    assert timed(results) == {"none"}
    assert {(claim.run.instance.traits["fault"], claim.confirmed) for claim in snapshot.claims} == {("odd_sizes", True)}
    results, _ = tune(provider, snapshot, "third")
    assert {result.instance.traits["fault"] for result in results} == {"none"}


def test_a_kernel_that_is_fixed_is_tried_again_on_the_problem_that_it_failed(tune):
    class Fixed(PlantedProvider):
        def candidates(self, problem, site):
            return [KernelCandidate(Mended(target=CPU.device.target, spec=problem.specialisation, fault="odd_sizes"))]

    results, snapshot = tune(PlantedProvider("odd_sizes"), Snapshot(), "node")
    failed = results[-1]
    assert failed.reproduced
    results, _ = tune(Fixed(), snapshot, "node")
    assert (results[0].problem, results[0].instance, results[0].outcome) == (failed.problem, failed.instance, "ok")
    assert timed(results) == {"odd_sizes"}


class TheirProvider(Provider):
    library = "theirs"

    def __init__(self, fault):
        self.fault = fault

    def source_hash(self):
        return f"source-{self.fault}"

    def candidates(self, problem, site):
        return [Theirs(problem, self.fault)]


@pytest.mark.slow
def test_a_providers_bar_falls_when_its_source_is_fixed_and_not_when_it_is_only_edited(tune, tuner):
    _, snapshot = tune(TheirProvider("odd_sizes"), Snapshot(), "node")
    for fault in ("odd_sizes", "skips_a_tile"):
        with pytest.raises(NotInstalled, match="barred"):
            tune(TheirProvider(fault), snapshot, "node")
    results, snapshot = tune(TheirProvider("none"), snapshot, "node")
    assert timed(results) == {"theirs"} and not barred(snapshot, tuner.toolchain)


class Raising(Theirs):
    def supports(self, problem):
        raise KeyError("lda")


def test_a_candidate_whose_supports_raises_costs_only_itself(tune):
    class Both(PlantedProvider):
        def candidates(self, problem, site):
            return [Raising(problem, "none"), *super().candidates(problem, site)]

    assert timed(tune(Both("none"), Snapshot(), "node")[0]) == {"none"}
    with pytest.raises(NotInstalled, match="planted_theirs raised KeyError"):
        tune(Both(), Snapshot(), "node")


def test_an_edit_of_any_file_of_a_providers_package_changes_its_hash(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    hashes = set()
    for number, kernel in enumerate(["one", "one", "two"]):
        (folder := tmp_path / f"package{number}").mkdir()
        (folder / "__init__.py").touch()
        (folder / "offer.py").write_text("from tilepick.profiler.providers import Provider\nclass P(Provider): ...")
        (folder / "kernel.cu").write_text(kernel)
        hashes.add(import_module(f"package{number}.offer").P().source_hash())
    assert len(hashes) == 2
