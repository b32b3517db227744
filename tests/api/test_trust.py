"""What one node can and cannot do to a fleet, on both databases, in process and over HTTP."""

from dataclasses import replace

import httpx
import pytest

from rigs.cli import tilepick
from rigs.dashboard import Page
from rigs.service import DEVICE, SETTINGS, gemm, instance, result, serving, tune, worker
from tilepick.api.metrics import Metrics
from tilepick.api.service import Service
from tilepick.client import Dispatcher
from tilepick.dispatcher.records import Filters, MeasurementQuery, Revocation
from tilepick.dispatcher.refusals import Conflict, NotFound
from tilepick.kernels.instance import foreign_instance

VENDOR = foreign_instance("vendor", "gemm", "default", multiples={})
WITH_TORCH = {"libraries": {"tilepick": "", "vendor": "torch-2"}}


def answer(backend, problem=None, **filters):
    (selection,) = backend.select(DEVICE, [problem or gemm()], Filters(count_miss=False, **filters))
    return selection["source"], selection["instance"]["name"]


def work(backend, by, *results, ending="done"):
    lease = backend.claim(by)
    backend.report(lease, 0, results)
    backend.finish(lease, ending, "" if ending == "done" else "trouble")


def vendor(time_us, version="torch-2", problem=None):
    return replace(result("", time_us, problem, toolchain=f"old with {version}"), instance=VENDOR)


def states(backend):
    return [job.state for job in backend.list_jobs()]


@pytest.mark.parametrize("stray", [{"toolchain": "new"}, {"release": "next"}, {"toolchain": "new", "state": "faulted"}])
@pytest.mark.parametrize("fleet", ["idle", "stopped"])
def test_a_stray_node_changes_nothing_for_the_others(backend, stray, fleet):
    tune(backend, gemm(), {"a": 1.0})
    for name in ("w1", "w2"):
        backend.announce(worker(name, state=fleet))
    backend.announce(worker("stray", **stray))
    assert (answer(backend), states(backend)) == (("measured", "a"), ["done"])
    backend.submit(DEVICE, {gemm(2): 1})
    backend.announce(worker())
    assert backend.claim(worker("stray", **stray)) is None
    assert backend.claim(worker()).job.problem == gemm(2)


def test_a_lone_machine_upgrades_and_goes_back_with_nothing_left_to_do(backend):
    tune(backend, gemm(), {"a": 1.0})
    backend.announce(worker(toolchain="new"))
    assert (answer(backend)[0], states(backend)) == ("stale", ["queued"])
    backend.announce(worker())
    assert (answer(backend)[0], states(backend)) == ("measured", ["done"])


def test_another_version_of_pytorch_on_one_node_stales_nothing_and_going_back_works(backend):
    def retune(problem, name, version):
        backend.submit(DEVICE, {problem: 1}, retune=True)
        work(backend, worker(name), vendor(20, version, problem), result("ours", 30, problem))

    retune(gemm(), "fleet", "torch-2")
    retune(gemm(2), "stray", "torch-1")
    assert answer(backend) == ("measured", "default")
    retune(gemm(2), "fleet", "torch-3")
    assert answer(backend) == ("stale", "default")
    retune(gemm(2), "fleet", "torch-2")
    assert answer(backend) == ("measured", "default")


@pytest.mark.parametrize("comes", ["before", "after"])
def test_a_node_that_has_the_baseline_is_given_what_was_tuned_without(backend, comes):
    able = worker("able", **WITH_TORCH)
    if comes == "before":
        backend.announce(able)
    tune(backend, gemm(), {"ours": 30.0})
    assert backend.claim(worker()) is None
    assert states(backend) == ["queued" if comes == "before" else "done"]
    assert "vendor's default" in backend.list_jobs()[0].reason
    work(backend, able, vendor(10), result("ours", 30))
    assert (answer(backend), states(backend), backend.claim(able)) == (("measured", "default"), ["done"], None)


def test_what_a_node_tuned_without_our_instances_goes_to_one_that_has_them(backend):
    backend.submit(DEVICE, {gemm(): 1})
    limited = worker("limited", libraries={"vendor": "torch-2"})
    work(backend, limited, vendor(30))
    assert (answer(backend), states(backend), backend.claim(limited)) == (("measured", "default"), ["done"], None)
    able = worker("able", **WITH_TORCH)
    work(backend, able, vendor(30), result("ours", 10))
    assert (answer(backend), states(backend), backend.claim(able)) == (("measured", "ours"), ["done"], None)


@pytest.mark.parametrize("last", ["leaves", "declined", "failed"])
def test_a_job_whose_follow_up_comes_to_nothing_is_still_done(backend, last):
    able = worker("able", **WITH_TORCH)
    backend.announce(able)
    tune(backend, gemm(), {"ours": 30.0})
    if last == "leaves":
        backend.announce(worker("able", state="stopped", **WITH_TORCH))
        backend.claim(worker())
    while last != "leaves" and (lease := backend.claim(able)):
        backend.finish(lease, last)
    assert states(backend) == ["done"]


def test_tune_runs_again_once_the_machine_has_another_provider(backend):
    tune(backend, gemm(), {"a": 1.0}, worker(libraries={"mine": "1"}))
    assert backend.submit(DEVICE, {gemm(): 1})[0].state == "done"
    backend.announce(worker(libraries={"mine": "2"}))
    assert backend.submit(DEVICE, {gemm(): 1})[0].state == "queued"


def accuse(backend, name="bad"):
    backend.submit(DEVICE, {gemm(): 1}, retune=True)
    wrong = result("a", None, outcome="wrong", stage="screen", reproduced=True, detail="3 elements wrong")
    work(backend, worker(name), wrong, result("b", 2.0))


def test_a_bar_takes_effect_at_once_is_shown_and_is_rechecked_by_another_node(backend, caplog):
    tune(backend, gemm(), {"a": 1.0, "b": 2.0})
    backend.create_snapshot("monday")
    accuse(backend)
    assert answer(backend, snapshot="monday") == ("measured", "b")
    (bar,) = backend.bars()
    assert (bar.name, bar.node, bar.effect, bar.detail, bar.confirmed) == (
        "a",
        "node-bad",
        "barred",
        "3 elements wrong",
        False,
    )
    assert "node-bad reports a" in caplog.text and "which bars it" in caplog.text
    assert (
        f'tilepick_bars{{device="{DEVICE}",effect="barred",node="node-bad"}} 1'
        in Metrics(backend.behind).text().decode()
    )
    assert backend.claim(worker("bad")) is None
    work(backend, worker(), result("a", None, stage="probe"))
    assert (answer(backend, snapshot="monday"), answer(backend)) == (("measured", "a"),) * 2
    assert (backend.bars(), states(backend)) == ([], ["done"])


def test_a_bar_that_a_second_node_confirms_goes_to_no_third_and_can_be_lifted(backend):
    tune(backend, gemm(), {"a": 1.0, "b": 2.0})
    backend.announce(worker("third"))
    accuse(backend)
    backend.bars()
    work(backend, worker(), result("a", None, outcome="wrong", stage="probe", reproduced=True))
    assert ({bar.confirmed for bar in backend.bars()}, states(backend)) == ({True}, ["done"])
    backend.lift(instance("a").id)
    assert (answer(backend), backend.bars()) == (("measured", "a"), [])
    with pytest.raises(NotFound):
        backend.lift(instance("a").id)


def test_what_a_node_tunes_under_a_bar_of_its_own_is_rechecked_too(backend):
    backend.announce(worker())
    accuse(backend)
    backend.bars()
    tune(backend, gemm(2), {"b": 2.0}, worker("bad"))
    assert states(backend) == ["queued"] * 2


def test_and_also_if_that_bar_falls_before_the_node_reports(backend):
    backend.announce(worker())
    accuse(backend)
    backend.bars()
    (job,) = backend.submit(DEVICE, {gemm(2): 1})
    lease = backend.claim(worker("bad"), [job.id])
    work(backend, worker(), result("a", 1.0), result("b", 2.0))
    assert backend.bars() == []
    backend.report(lease, 0, [result("b", 2.0, gemm(2))])
    backend.finish(lease)
    assert backend.claim(worker()).job.problem == gemm(2)


def test_a_lone_nodes_claim_is_rechecked_by_the_next_node_to_come(backend):
    accuse(backend)
    assert states(backend) == ["done"]
    assert backend.claim(worker()).job.problem == gemm()


def test_revoking_a_node_reaches_a_pinned_client_and_the_commands_show_the_bar(new_database, tmp_path):
    service = Service.open(db := new_database("sqlite"), settings=SETTINGS)
    tune(service, gemm(), {"a": 1.0, "b": 2.0})
    with serving(service) as url, Dispatcher.connect(url, DEVICE, cache=tmp_path) as pinned:

        def served():
            service.replica.catch_up()
            pinned.refresh()
            return pinned.select(gemm()).instance.name

        pinned.pin()
        accuse(service)
        assert served() == "b"
        assert "node-bad" in tilepick("status", "--db", db).out.partition("Bars:")[2]
        assert "3 elements wrong" in tilepick("bars", "--db", db).out
        (row,) = Page(httpx.get(url).text).rows("bars")
        assert (row[0], row[1], row[3]) == ("a", "barred", "node-bad")
        service.revoke(revocation := Revocation(kind="node", name="node-bad"))
        assert served() == "a"
        service.reinstate(revocation)
        assert served() == "b"
        tilepick("bars", "--lift", instance("a").id, "--db", db)
        assert served() == "a"


def test_an_impossible_time_is_refused_and_what_that_node_did_before_is_checked(backend):
    large = gemm(4096, n=4096, k=4096)
    backend.announce(worker())
    tune(backend, gemm(), {"a": 9.0}, worker("liar"))
    backend.submit(DEVICE, {large: 1})
    lease = backend.claim(worker("liar"))
    with pytest.raises(Conflict, match=r"node-liar reported .* for b"):
        backend.report(lease, 0, [result("a", 200.0, large), result("b", 0.2, large)])
    backend.finish(lease, "failed")  # as a daemon of 0.1.0 goes on
    assert len(list(backend.measurements(MeasurementQuery()))) == 1
    assert backend.claim(worker("liar")) is None
    taken = [backend.claim(worker()).job for _ in range(2)]
    assert [(each.problem, each.attempts) for each in taken] == [(large, 0), (gemm(), 0)]


@pytest.mark.parametrize(("time_us", "then"), [(8.0, "done"), (2.0, "queued")])
def test_a_time_that_contradicts_another_nodes_is_rechecked(backend, time_us, then):
    tune(backend, gemm(), {"a": 5.0, "b": 9.0})
    tune(backend, gemm(), {"a": 5.0, "b": time_us}, worker("fast"))
    assert states(backend) == [then]
    if then == "queued":
        work(backend, worker(), result("a", 5.0), result("b", 9.0))
    assert (answer(backend), states(backend)) == (("measured", "a"), ["done"])


def test_a_job_that_fails_on_one_node_waits_for_another(backend):
    backend.submit(DEVICE, {gemm(): 1})
    backend.announce(worker("sound"))
    work(backend, worker(), ending="failed")
    assert backend.claim(worker()) is None
    assert backend.claim(worker("sound"))


@pytest.mark.parametrize("ending", ["failed", "declined"])
def test_a_new_node_revives_a_parked_job(backend, ending):
    backend.submit(DEVICE, {gemm(): 1})
    while lease := backend.claim(worker()):
        backend.finish(lease, ending)
    assert states(backend) == ["parked"]
    assert backend.claim(worker("new")).job.attempts == 0


def test_a_job_that_fails_everywhere_does_not_tour_the_fleet(backend):
    backend.submit(DEVICE, {gemm(): 1})
    tried = set()
    for name in "abcdef":
        while lease := backend.claim(worker(name)):
            tried.add(name)
            backend.finish(lease, "failed")
        backend.announce(worker(name, state="stopped"))
    assert (tried, states(backend)) == (set("abc"), ["parked"])
