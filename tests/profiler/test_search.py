import random
from statistics import mean

import pytest

from rigs.releases import built, edit_sources, ran
from rigs.selecting import DEVICE, TILES, added, gemm, other, result, shapes, snapshot_of, times_of
from tilepick.dispatcher.predictor.fitting import refit
from tilepick.dispatcher.selection import Constraints, select
from tilepick.dispatcher.snapshot import Snapshot
from tilepick.kernels.device import parse_device
from tilepick.kernels.problem import parse_key
from tilepick.profiler.replay import ReplayRunner
from tilepick.profiler.search import search

PROBLEM = gemm(8, 512, 8192, "fp64")


def run(times_us, candidates=TILES, snapshot=None, problem=PROBLEM, **options):
    runner = ReplayRunner(times_us, noise=0.003)
    found = search(problem, DEVICE, candidates, runner, snapshot, **options)
    return found, list(runner.measurements(DEVICE.name, problem))


def staged(measurements, stage):
    return [each.instance for each in measurements if each.stage == stage]


@pytest.mark.slow
def test_it_finds_nearly_the_best_and_gets_cheaper_with_a_model():
    snapshot, costs = Snapshot(), []
    for seed in (0, 1):
        shares, screened = [], []
        for problem in shapes(random.Random(seed), 40):
            times_us = times_of(problem)
            found, measurements = run(times_us, snapshot=snapshot, problem=problem)
            snapshot = added(snapshot, *measurements)
            shares.append(min(times_us.values()) / times_us[select(snapshot, DEVICE, problem).instance.id])
            screened.append(found.screened)
        assert mean(shares) > 0.99
        costs.append(mean(screened))
        snapshot = snapshot.with_models({(DEVICE.name, "gemm"): refit(snapshot, DEVICE, "gemm")})
    assert costs[0] < len(TILES) / 4 and costs[1] < costs[0] / 2


def test_exhaustive_times_each_once_and_drops_losers_after_one_sample():
    times_us = times_of(PROBLEM)
    found, measurements = run(times_us, exhaustive=True)
    assert sorted(each.id for each in staged(measurements, "screen")) == sorted(times_us)
    assert times_us[found.winner.id] == min(times_us.values())
    assert sum(len(each.samples_us) == 1 for each in measurements) > len(TILES) / 2
    assert 1 <= len(staged(measurements, "final")) <= 4


def test_the_incumbent_and_the_vendor_are_always_in_the_finals():
    vendor, slowest = other("default", "vendor"), max(TILES, key=lambda tile: times_of(PROBLEM)[tile.id])
    snapshot = snapshot_of(result(slowest, 1, PROBLEM, toolchain=""))
    _, measurements = run(times_of(PROBLEM) | {vendor.id: 1e5}, [*TILES, vendor], snapshot)
    finals = staged(measurements, "final")
    assert (finals[0], finals[-1]) == (slowest, vendor)


def test_a_lucky_brief_timing_does_not_win():
    times_us = times_of(PROBLEM)
    lucky = max(TILES, key=lambda tile: times_us[tile.id])

    class Disturbed(ReplayRunner):
        def screen(self, instances, cutoff_us):
            brief_us = super().screen(instances, cutoff_us)
            fake_us = min(times_us.values()) / 1.1
            return [fake_us if each == lucky else time_us for each, time_us in zip(instances, brief_us, strict=True)]

    runner = Disturbed(times_us, noise=0.003)
    found = search(PROBLEM, DEVICE, TILES, runner, exhaustive=True)
    served = select(snapshot_of(*runner.measurements(DEVICE.name, PROBLEM)), DEVICE, PROBLEM).instance
    assert served == found.winner and times_us[served.id] < 1.02 * min(times_us.values())


def test_a_barred_instance_is_not_run():
    best = run(times_of(PROBLEM))[0].winner
    snapshot = snapshot_of(result(best, None, outcome="wrong", reproduced=True))
    assert best not in staged(run(times_of(PROBLEM), snapshot=snapshot)[1], "screen")


def test_callers_with_constraints_get_a_measured_answer_too():
    steady, rival = (
        other("steady", traits={"block_m": 4096}, deterministic=True),
        other("rival", "triton", {"warps": 1}),
    )
    _, measurements = run(times_of(PROBLEM) | {steady.id: 1e4, rival.id: 1e4}, [*TILES, steady, rival])
    snapshot = snapshot_of(*measurements)
    assert select(snapshot, DEVICE, PROBLEM, Constraints(deterministic=True)).instance == steady
    assert select(snapshot, DEVICE, PROBLEM, Constraints(frozenset({"triton"}))).instance == rival


@pytest.mark.parametrize("working", [0, 1])
def test_it_goes_on_past_failures(working):
    found, _ = run(times_of(PROBLEM, TILES[len(TILES) - working :]))
    assert (found.winner, found.screened) == (TILES[-1] if working else None, len(TILES))


def test_when_the_finalists_fail_the_next_best_is_timed():
    class Flaky(ReplayRunner):
        def final(self, instances):
            return [None if instance.name == "a" else 20 for instance in instances]

    a, b = other("a"), other("b")
    assert search(PROBLEM, DEVICE, [a, b], Flaky({a.id: 10, b.id: 20})).winner == b


def test_no_candidates():
    assert run({}, [])[0].winner is None


@pytest.mark.parametrize("since", ["new code", "new toolchain", "no baseline", "slower code"])
def test_after_an_upgrade_the_earlier_winner_is_timed_again_and_the_rest_only_if_it_has_slowed(monkeypatch, since):
    kernels = [kernel for kernel in gemm().kernels(DEVICE.target) if kernel.supports(gemm())]
    winner, vendor = next(kernel for kernel in kernels if kernel.traits["split_k"] == 1), other("default", "vendor")
    earlier = [ran(winner, 10), *(ran(kernel, 20, stage="screen") for kernel in kernels[-5:])]
    snapshot = snapshot_of(*earlier, *[result(vendor, 15)] * (since != "no baseline"))
    if "code" in since:
        edit_sources(monkeypatch)
        snapshot = built(snapshot, winner, code="changed")
    times_us = {kernel.id: 20 for kernel in kernels} | {vendor.id: 15, winner.id: 12 if "slower" in since else 10.2}
    candidates = [*(kernel.instance for kernel in kernels), vendor]
    toolchain = "two" if "toolchain" in since else "one"
    found = search(gemm(), DEVICE, candidates, ReplayRunner(times_us), snapshot, toolchain=toolchain)
    assert found.winner == winner.instance
    assert found.screened >= 24 if "slower" in since else found.screened == 2


@pytest.mark.parametrize("schedule", ["even", "planned"])
def test_every_schedule_is_tried_though_no_model_favours_it(schedule):
    fields = "batch=64,seq_q=1024,seq_kv=8192,heads=32,kv_heads=8,head_dim=128,dtype=bf16,causal=true,page_size=16"
    problem, device = parse_key(f"attention:{fields},varlen=true,q_tokens=1087"), parse_device("sm90-132")
    candidates = [kernel.instance for kernel in problem.kernels(device.target)]
    times_us = {each.id: 100 if each.traits["schedule"] == schedule else 200 for each in candidates}
    found = search(problem, device, candidates, ReplayRunner(times_us), brief=True)
    assert found.winner.traits["schedule"] == schedule
