"""Another library's instance is verified only for the kind of sizes that it was probed on."""

import pytest

from rigs.numpy_candidates import Fussy, Offering
from rigs.selecting import DEVICE, added, gemm, other, result, snapshot_of
from tilepick.dispatcher.checked_sizes import CheckedSizes
from tilepick.dispatcher.predictor.fitting import refit
from tilepick.dispatcher.selection import Constraints, NoInstance, select
from tilepick.kernels.cache import CodeCache
from tilepick.kernels.ops.attention import Attention
from tilepick.kernels.runtimes import local_devices
from tilepick.profiler.tuner import Tuner

TUNED = gemm(16, 64, 256, "fp64")  # which no instance of ours can run


def fitted(snapshot, device=DEVICE):
    return snapshot.with_models({(device.name, "gemm"): refit(snapshot, device, "gemm")})


def verified(snapshot, problem, device=DEVICE):
    return select(snapshot, device, problem).verified


def test_the_smallest_probe_vouches_for_nothing_larger():
    instance = other("skips_tail", "tail", multiples={"k": 1})
    snapshot = snapshot_of(result(instance, None, gemm(1, 1, 1, "fp64"), stage="probe"), result(instance, 5, TUNED))
    assert verified(fitted(snapshot), TUNED) and not verified(fitted(snapshot), TUNED.replace(k=200))
    probed = added(snapshot, result(instance, None, gemm(145, 273, 1160, "fp64"), stage="probe"))
    assert [verified(fitted(probed), TUNED.replace(k=k)) for k in (200, 40_000, 204)] == [True, True, False]


def test_probes_of_another_specialisation_or_toolchain_do_not_count():
    instance, ragged = other("any", "theirs", multiples={}), gemm(145, 273, 1153, "fp64")
    elsewhere = [
        result(instance, None, ragged, stage="probe", toolchain="older"),
        result(instance, None, ragged.replace(layout="rrr"), stage="probe"),
    ]
    assert not verified(fitted(snapshot_of(*elsewhere, result(instance, 5, TUNED))), TUNED.replace(k=200))


def test_an_imported_winner_is_verified_only_where_its_probes_reach():
    instance, odd = other("any", "theirs"), TUNED.replace(k=201)
    imports = [result(instance, 5, problem, stage="import") for problem in (TUNED, odd)]
    snapshot = snapshot_of(*imports, result(instance, None, gemm(145, 273, 1152, "fp64"), stage="probe"))
    assert verified(snapshot, TUNED) and not verified(snapshot, odd)


@pytest.mark.parametrize(
    ("changes", "covered"),
    [
        ({"seq_q": 5000, "seq_kv": 99_999}, True),
        ({"scale": 0.5}, True),
        ({"scale": 3}, False),
        ({"batch": 2}, False),
        ({"causal": True}, False),
        ({"window": 9}, False),
        ({"q_token_stride": 512}, False),
    ],
    ids=str,
)
def test_each_field_has_to_be_met(changes, covered):
    plain = Attention(seq_q=203, seq_kv=531, heads=3, head_dim=64, dtype="bf16")
    checked = CheckedSizes([plain, plain.replace(scale=0.01), plain.replace(scale=2)], plain.specialisation)
    assert checked.covers(plain.replace(**changes)) == covered


def test_what_tuning_one_problem_verifies():
    (local,), problem = local_devices("cpu"), TUNED.replace(dtype="fp32")
    candidates = {
        "right": Fussy(takes="batch == 1"),
        "wrong": Fussy(takes="batch == 1", fault="end_of_k"),
        # It refuses only once it runs, so no probe that would show its fault is found.
        "elusive": Fussy(takes="batch == 1 and m <= 16", late=True, fault="end_of_k"),
    }
    with Tuner(local, CodeCache(), [Offering(*candidates.values())]) as tuner:
        results = [each for group in tuner.tune(problem, exhaustive=True) for each in group]

    def answer(name, **changes):
        snapshot = fitted(snapshot_of(*(r for r in results if r.instance == candidates[name].instance)), local.device)
        return select(snapshot, local.device, problem.replace(**changes), Constraints(frozenset({"numpy"})))

    assert answer("right", k=200).verified and answer("right", m=5001, n=7, k=33_333).verified
    assert not answer("right", k=200, batch=2).verified and not answer("right", lda=300).verified
    assert not answer("elusive", k=200).verified
    with pytest.raises(NoInstance):
        answer("wrong", k=200)
