import json
import random
from itertools import pairwise
from statistics import median

import pytest

from rigs.modelled import ModelledStation
from rigs.selecting import DEVICE, added, gemm, other, result, snapshot_of
from tilepick.dispatcher.predictor.fitting import refit
from tilepick.dispatcher.results import joint_toolchain
from tilepick.dispatcher.selection import Constraints, NoInstance, select
from tilepick.dispatcher.snapshot import Policy, Snapshot
from tilepick.kernels.device import parse_device
from tilepick.kernels.instance import foreign_instance
from tilepick.kernels.problem import make_problem, operations

KERNELS = [kernel for kernel in gemm().kernels(DEVICE.target) if kernel.supports(gemm())]
PLAIN = [kernel for kernel in KERNELS if not kernel.workspace(gemm())]
SPLIT = next(kernel for kernel in KERNELS if kernel.workspace(gemm()))


def answer(snapshot, problem=None, device=DEVICE, **constraints):
    selection = select(snapshot, device, problem or gemm(), Constraints(**constraints))
    return selection.instance.name, selection.source


def fitted(snapshot, device=DEVICE):
    return snapshot.with_models({(device.name, "gemm"): refit(snapshot, device, "gemm")})


def probed(kernels, **fields):
    return [result(kernel.instance, None, gemm(67, 131, 203), stage="probe", **fields) for kernel in kernels]


def test_sources_are_preferred_in_order():
    snapshot = snapshot_of(result("old", 1, toolchain="zero"), result("x", 1, gemm(99)))
    assert answer(Snapshot())[1] == "default"
    assert answer(snapshot) == ("old", "stale")
    snapshot = added(snapshot, result("theirs", 2, stage="import", protocol="aiter"))
    assert answer(snapshot) == ("theirs", "imported")
    assert select(snapshot, DEVICE, gemm()).is_miss, "the import must not hide that a retune is owed"
    assert answer(added(snapshot, result("ours", 3))) == ("ours", "measured")


def test_protocols_are_listed_side_by_side_and_never_ranked_together():
    snapshot = snapshot_of(
        result("a", 10), result("b", 12), result("hot", 1, stage="import", protocol="aiter", toolchain="")
    )
    served = json.loads(json.dumps(select(snapshot, DEVICE, gemm()).to_json()))
    assert [each["instance"]["name"] for each in (served, *served["alternatives"])] == ["a", "b"]
    assert [(o["protocol"], o["time_us"]) for o in served["evidence"]["other_protocols"]] == [("aiter", 1)]


def test_a_tool_that_ran_later_does_not_hide_the_winner_that_can_be_launched():
    snapshot = snapshot_of(result("ours", 10, protocol="cold-graph-1"), result("tool", 1, protocol="hipblaslt-bench"))
    assert answer(snapshot) == ("ours", "measured")


def test_the_vendor_competes_and_the_gain_over_it_is_given():
    vendor = other("default", "vendor")
    snapshot = snapshot_of(result("a", 10), result(vendor, 15, toolchain=joint_toolchain("one", "torch-1")))
    assert select(snapshot, DEVICE, gemm()).evidence["gain_over_vendor"] == 1.5
    snapshot = added(snapshot, result("a", 10), result(vendor, 5, toolchain=joint_toolchain("one", "torch-1")))
    assert answer(snapshot) == ("default", "measured")
    upgraded = snapshot.with_policy(Policy(libraries={(DEVICE.name, "vendor"): frozenset({"torch-2"})}))
    assert answer(upgraded) == ("default", "stale"), "what lost to the earlier version has beaten no version"
    assert answer(snapshot.with_policy(Policy(toolchains={DEVICE.name: "two"})))[1] == "stale"


@pytest.mark.parametrize("outcome", ["wrong", "crashed", "timed_out", "unsupported"])
def test_a_failure_never_wins(outcome):
    assert answer(snapshot_of(result("a", 1), result("b", 2), result("a", 1, outcome=outcome)))[0] == "b"


@pytest.mark.parametrize("time_us", [0, -1, float("nan"), float("inf"), None])
def test_an_impossible_time_never_wins(time_us):
    assert answer(snapshot_of(result("a", time_us), result("b", 2)))[0] == "b"


def test_a_reproduced_wrong_result_bars_the_instance_everywhere_and_in_old_snapshots():
    old = snapshot_of(result("fast", 1), result("slow", 2))
    once = added(old, result("fast", None, gemm(99), outcome="wrong", node="n"))
    twice = added(old, result("fast", None, gemm(99), outcome="wrong", node="n", reproduced=True))
    assert [answer(each)[0] for each in (old, once, twice, old.under(twice))] == ["fast", "fast", "slow", "slow"]
    assert answer(twice.subset(DEVICE, [gemm().key]))[0] == "slow"
    assert answer(twice.with_policy(Policy(revoked_nodes=frozenset({"n"}))))[0] == "fast"


def test_revoking_can_be_taken_back():
    snapshot = snapshot_of(result("a", 3, node="good"), result("b", 1, node="bad"))
    for policy in (Policy(revoked_nodes=frozenset({"bad"})), Policy(frozenset({other("b").id}))):
        revoked = snapshot.with_policy(policy)
        assert (answer(revoked)[0], answer(revoked.with_policy(Policy()))[0]) == ("a", "b")


def test_two_toolchains_are_served_at_once_and_a_late_result_does_not_undo_the_upgrade():
    snapshot = snapshot_of(result("a", 1), result("a", 1, gemm(99)), result("b", 2, toolchain="two"), result("a", 1))
    assert answer(snapshot) == ("b", "measured")
    assert answer(snapshot, toolchain="one") == ("a", "measured")
    assert answer(snapshot, gemm(99)) == ("a", "stale")


def test_devices_stay_apart_and_borrowing_is_labelled():
    snapshot = fitted(snapshot_of(result("a", 1)))
    assert answer(snapshot) == ("a", "measured")
    for name in ("gfx942-304-mi325x", "gfx942-80", "gfx942-304"):
        selection = select(snapshot, parse_device(name), gemm())
        assert (selection.source, selection.verified) == ("predicted", False)
        assert selection.evidence["model_device"] == DEVICE.name
    assert answer(snapshot, device=parse_device("gfx90a-104"))[1] == "default"
    family = snapshot_of(result("a", 1, device="gfx942-304"))
    assert answer(family) == ("a", "imported")
    assert answer(family, device=parse_device("gfx942-80"))[1] == "default"


def test_constraints_filter_and_change_nothing_for_others():
    snapshot = snapshot_of(
        result(other("atomic", deterministic=False), 1, workspace_bytes=0),
        result(other("unknown", "triton"), 2),
        result(SPLIT.instance, 3),
        result(PLAIN[0].instance, 4),
    )
    assert answer(snapshot, deterministic=True)[0] == SPLIT.name
    assert answer(snapshot, deterministic=True, max_workspace=0)[0] == PLAIN[0].name
    assert answer(snapshot, libraries=frozenset({"triton"}))[0] == "unknown"
    bundled = frozenset({PLAIN[0].source_hash})
    assert answer(snapshot, libraries=frozenset({"tilepick"}), launchable=bundled)[0] == PLAIN[0].name
    with pytest.raises(NoInstance, match="constraints"):
        answer(snapshot, libraries=frozenset({"triton"}), max_workspace=0)
    assert answer(snapshot)[0] == "atomic"


def test_a_guess_obeys_the_workspace_limit_whatever_was_asked_before():
    snapshot, problem = Snapshot(), gemm(16, 128, 1 << 16)
    needs = [
        select(snapshot, DEVICE, problem, Constraints(max_workspace=limit)).launch["workspace_bytes"]
        for limit in (1 << 30, 0, None)
    ]
    assert needs[1] == 0 < needs[0] == needs[2]


def test_guesses_use_what_passed_on_this_device_and_toolchain():
    unproven = select(Snapshot(), DEVICE, gemm())
    assert not unproven.verified and unproven.launch["steps"]
    favourite, good = unproven.kernel, unproven.alternatives[0].kernel
    snapshot = snapshot_of(*probed([favourite, good]), *probed([favourite], outcome="wrong"))
    selection = select(snapshot, DEVICE, gemm())
    assert (selection.kernel, selection.verified) == (good, True)
    assert not select(snapshot, DEVICE, gemm(), Constraints(toolchain="two")).verified
    assert not select(snapshot, parse_device("gfx942-80"), gemm()).verified


@pytest.mark.parametrize("device", ["gfx942-304-mi300x", "sm90-132-h100"])
def test_tuning_a_few_problems_leaves_the_others_answers_as_good_as_an_empty_databases(device):
    station = ModelledStation(device=parse_device(device), thinning=1)
    tuned = [gemm(1, n, 4096) for n in (4096, 6144, 14336)]
    results = [each for problem in tuned for group in station.tune(problem, None, False, None) for each in group]
    snapshot = snapshot_of(*results)
    snapshot = snapshot.with_models({(device, "gemm"): refit(snapshot, device, "gemm")})
    for m in (2, 40, 300, 5000):
        before, after = (select(each, station.device, gemm(m, 4096, 4096)) for each in (Snapshot(), snapshot))
        assert after.source == "default" and after.time_us <= 1.01 * before.time_us
        assert after.verified == any(each.instance == after.instance for each in results)
        assert select(snapshot, station.device, after.problem, Constraints(any_verified=True)).verified


def test_the_shipped_prior_ranks_the_gemms_that_it_was_fitted_to():
    h100 = parse_device("sm90-132-h100")
    decode, prefill = (select(Snapshot(), h100, gemm(m, 4096, 4096, epilogue="bias")) for m in (8, 4096))
    assert decode.evidence["model"] == "prior" and decode.instance.traits["block_m"] <= 16
    assert prefill.instance.traits["block_m"] >= 128 and 150 < prefill.time_us < 250
    assert select(Snapshot(), h100, gemm(dtype="fp32")).evidence["model"] == "analytical"


def test_a_guess_is_never_what_failed_on_this_very_problem():
    favourite = select(Snapshot(), DEVICE, gemm()).kernel
    snapshot = snapshot_of(result(favourite.instance, None, outcome="crashed", stage="screen"))
    assert select(snapshot, DEVICE, gemm()).kernel is not favourite


def test_nor_what_an_import_says_failed_on_it():
    runs = result("a", 1, gemm(1), stage="import"), result("a", None, stage="import", outcome="wrong")
    snapshot = fitted(snapshot_of(*runs))
    assert answer(snapshot, gemm(2)) == ("a", "predicted")
    assert answer(snapshot)[1] == "default"


@pytest.mark.parametrize("layout", ["rcr", "crr"])
def test_the_answer_is_launchable_for_every_m(layout):
    kernels = gemm(layout=layout).kernels(DEVICE.target)
    timed = [result(k.instance, 5 + i, gemm(layout=layout)) for i, k in enumerate(kernels) if k.supports(gemm())]
    snapshot = fitted(snapshot_of(*probed(kernels), *timed))
    for m in range(1, 8193):
        problem = gemm(m, layout=layout)
        selection = select(snapshot, DEVICE, problem, top=1)
        assert selection.verified and selection.kernel.supports(problem)


def test_another_librarys_instance_is_predicted_only_for_shapes_like_those_it_ran():
    def names(problem):
        try:
            selection = select(snapshot, DEVICE, problem, Constraints(frozenset({"ck"})), top=9)
        except NoInstance:
            return set()
        assert (selection.source, selection.verified) == ("predicted", False)
        return {each.instance.name for each in (selection, *selection.alternatives)}

    declared = other("declared", multiples={"k": 8})
    runs = [("tiled", gemm(16, 512, 256)), ("tiled", gemm(33, 768, 64)), (declared, gemm()), ("any", gemm(1, 3, 5))]
    snapshot = fitted(snapshot_of(*(result(name, 1, problem, stage="import") for name, problem in runs)))
    assert names(gemm(7, 256, 192)) == {"tiled", "declared", "any"}
    assert names(gemm(7, 128, 192)) == names(gemm(7, 256, 32)) == {"declared", "any"}
    assert names(gemm(7, 256, 33)) == {"any"}
    assert names(gemm(7, 256, 192, batch=2)) == names(gemm(7, 256, 192, lda=193)) == {"declared"}
    assert names(gemm(7, 256, 192, "fp16")) == set()


def test_a_flag_that_an_instance_ran_with_is_not_taken_for_an_unaligned_size():
    def causal(tokens):
        sizes = {"seq_q": tokens, "seq_kv": tokens, "heads": 8, "head_dim": 64}
        return make_problem("attention", {**sizes, "dtype": "bf16", "causal": True})

    snapshot = snapshot_of(result(foreign_instance("ck", "attention", "fmha"), 1, causal(1024), stage="import"))
    snapshot = snapshot.with_models({(DEVICE.name, "attention"): refit(snapshot, DEVICE, "attention")})
    assert answer(snapshot, causal(2048), libraries=frozenset({"ck"})) == ("fmha", "predicted")


def retuned(snapshot, chance, noise, **true_us):
    samples = {name: tuple(us * chance.lognormvariate(0, noise) for _ in range(7)) for name, us in true_us.items()}
    return added(snapshot, *(result(name, median(each), samples_us=each) for name, each in samples.items()))


@pytest.mark.parametrize("noise", [0.002, 0.01, 0.03, 0.1])
@pytest.mark.parametrize("seed", range(3))
def test_equal_kernels_hardly_ever_swap(noise, seed):
    chance, snapshot, winners = random.Random(seed), Snapshot(), []
    for _ in range(100):
        snapshot = retuned(snapshot, chance, noise, a=10, b=10)
        winners.append(answer(snapshot)[0])
    assert sum(before != after for before, after in pairwise(winners)) <= 2


@pytest.mark.parametrize(("noise", "retunes"), [(0.002, 1), (0.01, 1), (0.03, 5)])
@pytest.mark.parametrize("seed", range(3))
def test_a_real_gain_is_taken(noise, retunes, seed):
    chance = random.Random(seed)
    snapshot = retuned(Snapshot(), chance, noise, a=10)
    for _ in range(retunes):
        snapshot = retuned(snapshot, chance, noise, a=10, b=9.5)
    assert answer(snapshot)[0] == "b"


def test_a_lucky_brief_timing_does_not_unseat_a_finalist():
    assert answer(snapshot_of(result("a", 10), result("b", 9, stage="screen")))[0] == "a"


def test_time_at_stake_grows_with_the_work_and_with_ignorance():
    small, large = (select(Snapshot(), DEVICE, gemm(size, size, size)) for size in (256, 8192))
    stale = select(snapshot_of(result("a", small.time_us)), DEVICE, gemm(), Constraints(toolchain="two"))
    assert 0 < stale.stake_us < small.stake_us < large.stake_us / 20


@pytest.mark.parametrize("device", ["cpu", "sm90-132-h100", "gfx1100-96"])
@pytest.mark.parametrize("op", operations())
def test_every_operation_has_a_default(op, device):
    problem = operations()[op].examples()[0]
    selection = select(Snapshot(), parse_device(device), problem)
    assert selection.source == "default" and selection.kernel.supports(problem)
    assert 0 < selection.to_json()["time_us"] < 1e6


def test_the_default_suits_the_shape():
    h100 = parse_device("sm90-132-h100")
    decode, prefill = (select(Snapshot(), h100, gemm(m, 4096, 4096)).instance.traits for m in (1, 8192))
    assert decode["block_m"] <= 32 and prefill["block_m"] >= 128 and prefill["split_k"] == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("sizes", [(1, 1, 1), (1 << 36, 1, 1), (1, 1, 1 << 36), (1 << 18, 1 << 18, 1 << 18)])
def test_extreme_sizes_get_a_finite_answer(sizes):
    snapshot = fitted(snapshot_of(result(other("a", multiples={}), 1)))
    json.dumps(select(snapshot, DEVICE, gemm(*sizes)).to_json(), allow_nan=False)
