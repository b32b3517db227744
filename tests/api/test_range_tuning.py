"""Ranges from the job to the answer, and the loop of misses that ends in them."""

import io
import random
from contextlib import closing
from itertools import pairwise
from statistics import geometric_mean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rigs.cli import tilepick
from rigs.modelled import DEVICE, ModelledStation, drain, vendor
from rigs.selecting import added, gemm, result
from rigs.service import SETTINGS, worker
from tilepick.api.service import Service
from tilepick.client import Dispatcher
from tilepick.dispatcher.intervals import table_of
from tilepick.dispatcher.records import ImportOptions, Revocation
from tilepick.dispatcher.refusals import Forbidden
from tilepick.dispatcher.selection import UNCONSTRAINED, Constraints, select
from tilepick.dispatcher.snapshot import Policy
from tilepick.dispatcher.storage import load_snapshot
from tilepick.kernels.errors import FieldError
from tilepick.kernels.problem import parse_key
from tilepick.kernels.ranges import MAX_TIMED, parse_tunable

LAYER = parse_tunable("gemm:m=1..8192,n=4096,k=2048,dtype=bf16")
SMALL = parse_tunable("gemm:m=1..64,n=512,k=256,dtype=bf16")
HEADS = "heads=8,kv_heads=2,head_dim=64,dtype=bf16"


@pytest.fixture
def local(tmp_path):
    with closing(Service.open(f"sqlite:///{tmp_path}/tuning.db", settings=SETTINGS)) as service:
        yield service


def tune(backend, wanted, station=None):
    backend.submit(DEVICE.name, {wanted: 1})
    drain(backend, station or ModelledStation())
    return load_snapshot(backend.snapshot(DEVICE.name).content)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    with closing(Service.open(f"sqlite:///{tmp_path_factory.mktemp('range')}/t.db", settings=SETTINGS)) as service:
        return tune(service, LAYER)


def sources(backend, *problems):
    return [answer["source"] for answer in backend.select(DEVICE.name, problems)]


def test_a_range_goes_through_the_queue_and_answers_for_its_sizes_alone(backend):
    tune(backend, SMALL)
    assert sources(backend, gemm(21), gemm(64), gemm(65), gemm(21, lda=512)) == ["range", "measured", *["default"] * 2]
    (answer,) = backend.select(DEVICE.name, [gemm(21)])
    (first, last), (below, above) = answer["evidence"]["interval"]["m"], answer["evidence"]["between"]["m"]
    assert below < first <= 21 <= last <= above and answer["verified"] and answer["launch"]
    assert [job.state for job in backend.submit(DEVICE.name, {SMALL: 1})] == ["done"]


@pytest.mark.parametrize(
    "key",
    [
        "moe:tokens={},experts=4,top_k=2,hidden=256,intermediate=128",
        "norm:rows={},columns=256,residual=true",
        "conv:n={},c=64,h=8,w=8,k=64,filter=3,pad=1",
        "grouped_gemm:groups=4,m={},n=64,k=64",
        "rotary:tokens={},heads=4,head_dim=64",
        "kv_write:tokens={},heads=4,kv_heads=2,head_dim=64",
    ],
    ids=lambda key: key.partition(":")[0],
)
def test_each_operation_has_ranges(local, key):
    tune(local, parse_tunable(key.format("1..64") + ",dtype=bf16"))
    found = sources(local, *(parse_key(key.format(size) + ",dtype=bf16") for size in range(1, 66)))
    assert set(found[:-1]) == {"measured", "range"} and found[-1] not in ("measured", "range")


def test_the_intervals_cover_the_range_and_nearly_match_exact_tuning(tuned):
    table, station = table_of(tuned, DEVICE, LAYER, UNCONSTRAINED), ModelledStation()
    intervals = table.intervals(tuned)
    assert len(LAYER.ladder.axes["m"]) < len(table.range.axes["m"]) <= MAX_TIMED
    assert (intervals[0].first, intervals[-1].last) == ((1,), (8192,))
    assert all(below.last[0] + 1 == above.first[0] for below, above in pairwise(intervals))
    shares = []
    for m in random.Random(0).sample(range(1, 8193), 100):
        answer, times_us = select(tuned, DEVICE, LAYER.at((m,))), station.times_us(LAYER.at((m,)))
        assert answer.beats_baseline and not answer.is_miss
        shares.append(min(times_us.values()) / times_us[answer.instance.id])
    assert geometric_mean(shares) > 0.99


def test_each_size_has_a_launchable_answer_which_is_the_same_by_the_short_way(tuned):
    dispatcher = Dispatcher(tuned, DEVICE)
    for m in range(1, 8193):
        quick, problem = dispatcher.gemm(m, 4096, 2048), LAYER.at((m,))
        assert quick.source in ("range", "measured") and quick.kernel.supports(problem)
        if m % 61 == 0:
            assert quick.to_json() == select(tuned, DEVICE, problem, top=1).to_json()


def test_a_sizes_own_results_go_before_its_range(tuned):
    winner = select(tuned, DEVICE, LAYER.at((5001,))).instance
    failed = result(winner, None, LAYER.at((5002,)), outcome="crashed", protocol="replay")
    dispatcher = Dispatcher(added(tuned, failed, result("exact", 1, LAYER.at((5003,)))), DEVICE)
    answers = [dispatcher.gemm(m, 4096, 2048) for m in (5001, 5002, 5003)]
    assert [each.source for each in answers] == ["range", "range", "measured"]
    assert [each.instance == winner for each in answers] == [True, False, False]


@settings(max_examples=15, deadline=None)
@given(st.integers(1, 8192))
def test_revocations_and_constraints_hold_in_a_range(tuned, m):
    problem = LAYER.at((m,))
    winner = select(tuned, DEVICE, problem).instance
    assert select(tuned.with_policy(Policy(frozenset([winner.id]))), DEVICE, problem).instance != winner
    limited = select(tuned, DEVICE, problem, Constraints(frozenset(["tilepick"]), deterministic=True, max_workspace=0))
    assert limited.kernel.deterministic and limited.kernel.workspace(problem) == 0
    assert select(tuned, DEVICE, problem, Constraints(toolchain="two")).source in ("stale", "default")


def test_the_vendors_cliff_is_not_taken_for_a_win_at_other_sizes(local):
    def vendor_us(problem, best_us):
        return best_us * (2 if problem.m == 32 else 0.9)

    snapshot = tune(local, SMALL, ModelledStation(vendor_us))
    assert [m for m in range(1, 65) if select(snapshot, DEVICE, gemm(m)).instance != vendor()] == [32]
    assert not select(snapshot, DEVICE, gemm(31), Constraints(frozenset(["tilepick"]))).beats_baseline


@pytest.mark.parametrize("sizes", ["batch=1..16,seq_q=1,seq_kv=1..2048", "seq_q=1..2048,seq_kv=seq_q,causal=true"])
def test_attention_ranges_over_its_batch_and_lengths(local, sizes):
    wanted = parse_tunable(f"attention:{sizes},{HEADS}")
    snapshot = tune(local, wanted, ModelledStation(thinning=1))
    assert len(list(table_of(snapshot, DEVICE, wanted, UNCONSTRAINED).range.points())) <= MAX_TIMED
    chance = random.Random(0)
    for _ in range(30):
        problem = wanted.at(tuple(chance.randint(axis[0], axis[-1]) for axis in wanted.axes.values()))
        answer = select(snapshot, DEVICE, problem)
        assert answer.source in ("range", "measured") and answer.launch and answer.beats_baseline


def test_a_worker_reports_only_on_its_own_range(local):
    local.submit(DEVICE.name, {SMALL: 1})
    lease = local.claim(worker())
    with pytest.raises(Forbidden):
        local.report(lease, 0, [result("a", 100, gemm(65))])
    with pytest.raises(Forbidden):
        local.finish(lease, tuned=LAYER.key)


def test_a_range_is_exported_and_merged(local, tmp_path):
    tune(local, SMALL)
    local.export_database(export := io.BytesIO())
    with closing(Service.open(f"sqlite:///{tmp_path}/other.db", settings=SETTINGS)) as other:
        other.add([result("a", 100, gemm(k=64))])
        for _ in range(2):
            other.import_stream(io.BytesIO(export.getvalue()), "export", ImportOptions())
        assert sources(other, gemm(21)) == ["range"]
        assert len(other.replica.live.table(DEVICE.name).ranges) == 1


def miss(service, *problems, calls=1):
    service.replica.catch_up()
    service.report_misses(DEVICE.name, dict.fromkeys(problems, calls))
    service.flush_misses()
    return [job.problem for job in service.list_jobs(state="queued")]


def test_first_misses_are_tuned_exactly_then_their_range_and_then_only_what_repays(service):
    station = ModelledStation()
    for m in (3, 5, 7):
        assert miss(service, gemm(m)) == [gemm(m)]
        drain(service, station)
    assert miss(service, gemm(11), gemm(13)) == miss(service, gemm(21), calls=10**9) == [SMALL]
    drain(service, station)
    assert miss(service, *map(gemm, range(1, 65))) == []
    assert miss(service, gemm(21), calls=10**9) == [gemm(21)]
    drain(service, station)
    assert miss(service, gemm(100)) == [SMALL.with_axes([(1, 512)])]


def test_a_dispatcher_reports_only_the_sizes_of_a_range_that_are_called_often(tuned):
    class Listener:
        following, calls = True, None

        def report(self, calls, toolchain):
            self.calls = calls
            return True

    dispatcher = Dispatcher(tuned, DEVICE)
    dispatcher._subscription = listener = Listener()
    for m in [*range(1, 500), *[8001] * 20_000]:
        dispatcher.gemm(m, 4096, 2048)
    dispatcher._report(listener)
    dispatcher._subscription = None
    assert listener.calls == {LAYER.at((8001,)): 20_000}


def test_a_range_is_tuned_again_after_its_node_is_revoked_or_the_toolchain_changes(local):
    tune(local, SMALL)
    local.revoke(Revocation(kind="node", name="node"))
    drain(local, station := ModelledStation(), node="second")
    assert station.tuned == [SMALL] and sources(local, gemm(21)) == ["range"]
    local.announce(worker("third", toolchain="two"))
    assert sources(local, gemm(21)) == ["default"]
    assert miss(local, gemm(21), gemm(32)) == [SMALL]


def test_growing_lengths_make_a_few_jobs_in_all(local):
    station = ModelledStation(thinning=3)
    for length in range(40, 700, 20):
        miss(local, *(parse_key(f"attention:seq_q=1,seq_kv={length + step},{HEADS}") for step in range(20)))
        drain(local, station)
    assert [each.axes for each in station.tuned] == [{"seq_kv": (1, 256)}, {"seq_kv": (1, 2048)}]


def test_a_layer_that_cannot_range_gets_a_bounded_number_of_jobs(local):
    assert len(miss(local, *(gemm(16, lda=256 + 8 * step) for step in range(200)))) == MAX_TIMED


def test_the_commands_show_a_range(local):
    tune(local, SMALL)
    place = "--db", local.address, "--device", DEVICE.name
    assert "17.." in tilepick("select", "--gemm", "9..40x512x256", *place).out
    assert "no results that hold" in tilepick("select", "--gemm", "65..99x512x256", *place).out
    assert f"only in parts, as {SMALL.key};" in tilepick("select", "--gemm", "1..65x512x256", *place).out
    assert "Nothing is unmeasured" in tilepick("coverage", SMALL.key, *place).out
    assert "m=1..65" in tilepick("coverage", "--gemm", "1..65x512x256", *place).out


def test_a_question_about_a_range_is_told_to_give_one_size(backend):
    with pytest.raises(FieldError, match="m: give one size"):
        backend.select(DEVICE.name, [SMALL])
