import json
import random
from contextlib import suppress
from dataclasses import replace
from math import log
from statistics import mean

import numpy as np
import pytest

from rigs.cli import tilepick
from rigs.selecting import DEVICE, TILES, added, gemm, imported, other, result, shapes, snapshot_of, times_of
from tilepick.dispatcher.predictor import fitting, model
from tilepick.dispatcher.predictor.evaluation import splits
from tilepick.dispatcher.predictor.examples import examples
from tilepick.dispatcher.predictor.fitting import due, refit
from tilepick.dispatcher.predictor.scoring import Scorer
from tilepick.dispatcher.predictor.training import Corpus, Recipe, Trainer
from tilepick.dispatcher.selection import select
from tilepick.dispatcher.snapshot import Policy
from tilepick.kernels.errors import FieldError
from tilepick.kernels.instance import foreign_instance
from tilepick.kernels.problem import make_problem, operations

SCOPE = DEVICE.name, "gemm"
SEEN, UNSEEN = shapes(random.Random(0), 110), shapes(random.Random(1), 60)


def fitted(snapshot):
    return snapshot.with_models({SCOPE: refit(snapshot, *SCOPE)})


def mean_share(snapshot):
    picks = [(times_of(problem), select(snapshot, DEVICE, problem).instance.id) for problem in UNSEEN]
    return mean(min(times_us.values()) / times_us[pick] for times_us, pick in picks)


@pytest.fixture(scope="module")
def trained():
    return fitted(snapshot_of(*imported(SEEN)))


def test_it_learns_what_the_analytical_cost_does_not_know(trained):
    analytical = trained.with_models({SCOPE: replace(trained.models[SCOPE], network=None)})
    assert mean_share(analytical) < 0.85 and mean_share(trained) > 0.97


def test_a_prediction_has_a_time_and_an_uncertainty_that_grows_with_distance(trained):
    selections = [select(trained, DEVICE, problem) for problem in UNSEEN]
    errors = [log(s.time_us / times_of(s.problem)[s.instance.id]) for s in selections]
    assert {s.source for s in selections} == {"predicted"} and np.std(errors) < 0.1
    assert mean(abs(error) < 2 * s.evidence["uncertainty"] for error, s in zip(errors, selections, strict=True)) > 0.85
    far = select(trained, DEVICE, gemm(1 << 17, 1 << 17, 256, "fp64"))
    assert far.evidence["uncertainty"] > 3 * selections[0].evidence["uncertainty"]


def test_the_winner_does_not_depend_on_how_many_alternatives_are_wanted(trained):
    for problem in UNSEEN:
        assert select(trained, DEVICE, problem, top=1).instance == select(trained, DEVICE, problem, top=50).instance


def test_the_shortlist_is_dropped_when_one_of_it_is_gone(trained):
    network, spec = trained.models[SCOPE].network, SEEN[0].specialisation
    contenders = Scorer(TILES, spec, DEVICE, network, "p").contenders
    assert 0 < len(contenders) < len(TILES) / 2
    assert not Scorer([tile for tile in TILES if tile != TILES[contenders[0]]], spec, DEVICE, network, "p").contenders


@pytest.mark.slow
def test_it_learns_from_winners_alone():
    assert mean_share(fitted(snapshot_of(*imported(SEEN, keep=1)))) > 0.9


def test_it_learns_instances_that_have_no_traits():
    times = [(gemm(m, 64 * m % 1024 + 64), name, us) for m in range(1, 41) for name, us in (("few", m), ("many", 20))]
    snapshot = fitted(snapshot_of(*(result(name, us, problem, stage="import") for problem, name, us in times)))
    assert [select(snapshot, DEVICE, gemm(m, 2048)).instance.name for m in (5, 37)] == ["few", "many"]


def test_a_worse_refit_is_not_used_but_new_limits_are(trained, monkeypatch):
    monkeypatch.setattr(fitting, "recipe_for", lambda corpus: Recipe(steps=4))
    newcomer = other("newcomer")
    refitted = refit(added(trained, result(newcomer, 1e6, SEEN[0], stage="import")), *SCOPE)
    assert refitted.network is trained.models[SCOPE].network
    assert newcomer in [each.instance for each in refitted.ranges[SEEN[0].specialisation.key]["p"]]


def test_a_refit_is_due_after_growth_a_new_instance_or_a_revocation(trained):
    assert due(snapshot_of(result("a", 1))) == [SCOPE]
    assert due(trained) == due(added(trained, *imported(UNSEEN[:2]))) == []
    assert due(added(trained, *imported(UNSEEN[:20]))) == due(added(trained, result("new", 1))) == [SCOPE]
    assert due(trained.with_policy(Policy(revoked_nodes=frozenset({"n"})))) == [SCOPE]


def test_weights_of_another_release_are_set_aside_and_fitted_again(trained, monkeypatch):
    stored = trained.models[SCOPE].to_bytes()
    monkeypatch.setattr(model, "FORM", model.FORM + 1)
    later = trained.with_models({SCOPE: model.Model.from_bytes(stored)})
    assert due(later) == [SCOPE] and select(later, DEVICE, UNSEEN[0]).evidence["model"] == "analytical"


@pytest.mark.filterwarnings("error")
def test_odd_traits_do_no_harm():
    odd = [{"block_m": "wide"}, {"block_m": -1, "split_k": 0}, {"stages": float("nan")}, {"warps": 10**400, "x": 1e300}]
    results = [result(other(f"{i}", traits=t), 1 + i, gemm(m)) for i, t in enumerate(odd) for m in (1, 2)]
    selection = select(fitted(snapshot_of(*results)), DEVICE, gemm(3))
    assert selection.instance.name == "0" and 0.5 < selection.time_us < 2


def varied(op, chance):
    """Valid problems in which each field takes every kind of value that it can."""
    kind, problems = operations()[op], set()
    values = [None, True, False, 0, 1, 2, 3, 64, 4096, 1 << 30, -1, 1e-9, 0.5, 1.0, 30.0]
    for name in kind.model_fields:
        for value in values:
            with suppress(FieldError):
                problems.add(make_problem(op, {**chance.choice(kind.examples()).fields, name: value}))
    return sorted(problems | set(kind.examples()), key=str)


@pytest.mark.parametrize("op", operations())
def test_any_mix_of_valid_problems_is_fitted_and_answered(op, monkeypatch, caplog):
    monkeypatch.setattr(fitting, "recipe_for", lambda corpus: Recipe(steps=4))
    monkeypatch.setattr(fitting, "_clearly_worse", lambda *_: False)
    chance = random.Random(0)
    problems, rivals = varied(op, chance), [foreign_instance("ck", op, name, multiples={}) for name in "ab"]
    snapshot = snapshot_of(*(result(each, chance.uniform(1e9, 2e9), p) for p in problems for each in rivals))
    fit = refit(snapshot, DEVICE, op)
    assert not caplog.records
    for problem in varied(op, chance):
        assert np.isfinite(Scorer(rivals, problem.specialisation, DEVICE, fit.network, "p")(problem)).all()
    assert fit.network is not None


def test_a_fit_that_fails_stops_no_command_and_is_not_repeated(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(fitting, "Corpus", lambda *_: 1 / 0)
    (tmp_path / "t.csv").write_text("m,n,k,dtype,instance,time_us\n64,64,64,fp64,theirs,5\n")
    here = ["--db", f"sqlite:///{tmp_path}/tuning.db"]
    tilepick("import", tmp_path / "t.csv", "--device", DEVICE.name, *here)
    for _ in range(2):
        assert "theirs" in tilepick("select", "gemm:m=128,n=64,k=64,dtype=fp64", "--device", DEVICE.name, *here).out
    tilepick("snapshots", "create", "monday", *here)
    assert caplog.text.count("could not be fitted") == 1


def test_the_folded_network_computes_what_was_trained():
    seen = list(examples(snapshot_of(*imported(SEEN[:5], keep=20)), DEVICE, "gemm"))
    trainer = Trainer(Corpus(seen, DEVICE), Recipe())
    trainer.train(np.arange(len(seen)), 60, 0.01)
    for index, example in enumerate(seen):
        instances = [entry.instance for entry in example.entries]
        scorer = Scorer(instances, example.problem.specialisation, DEVICE, trainer.network(0, 0), "p")
        np.testing.assert_allclose(scorer(example.problem), trainer.log_times(index), atol=1e-3)


def test_what_is_held_out_is_really_unseen():
    problems = [gemm(m, 64 * n, 64 * k) for m in (1, 2) for n in range(1, 9) for k in range(1, 9)]
    seen = list(examples(snapshot_of(*(result("a", 1, problem) for problem in problems)), DEVICE, "gemm"))
    by_pairs, by_sizes = list(splits(seen, "pairs", 5)), list(splits(seen, "sizes", 5))
    assert sorted(e.problem.key for _, test in by_pairs for e in test) == sorted(p.key for p in problems)
    assert all(not {e.kin for e in train} & {e.kin for e in test} for train, test in by_pairs)
    assert by_sizes
    for train, test in by_sizes:
        assert not {size for e in train for size in e.kin} & {size for e in test for size in e.kin}


def test_evaluate_scores_a_file_and_a_database_alike(tmp_path):
    path, database = tmp_path / "timings.csv", f"sqlite:///{tmp_path}/tuning.db"
    rows = [
        [r.problem.m, r.problem.n, r.problem.k, "fp64", r.instance.name, r.time_us, *r.instance.traits.values()]
        for r in imported(SEEN[:16], keep=60)
    ]
    lines = ["m,n,k,dtype,instance,time_us,block_m,block_n,split_k,stages", *(",".join(map(str, r)) for r in rows)]
    path.write_text("\n".join(lines))
    assert "no timings" in tilepick("evaluate", "--db", database, check=False).err
    tilepick("import", path, "--device", DEVICE.name, "--db", database)
    (report,) = json.loads(tilepick("evaluate", "--db", database, "--folds", 2, "--json").out)
    by_name = {each["selector"]: each for each in report["selectors"]}
    assert by_name["predictor"]["problems"] == 16
    assert 1 >= by_name["predictor"]["mean"] > by_name["single instance"]["mean"] >= by_name["single instance"]["worst"]
    table = tilepick("evaluate", path, "--device", DEVICE.name, "--folds", 2).out
    assert f"{by_name['predictor']['mean']:.2%}" in table and "nearest shape" in table
