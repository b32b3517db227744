import gc
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from rigs import selecting
from rigs.selecting import DEVICE, gemm, result, snapshot_of
from rigs.service import SETTINGS, eventually, serving
from tilepick.api.service import Service
from tilepick.client import Dispatcher
from tilepick.client import dispatcher as module
from tilepick.client.http import Client
from tilepick.dispatcher.deltas import apply_delta, attempts, dump_delta
from tilepick.dispatcher.records import BuildRecord, Revocation
from tilepick.dispatcher.refusals import Unavailable
from tilepick.dispatcher.results import Results
from tilepick.dispatcher.selection import select
from tilepick.dispatcher.snapshot import Snapshot
from tilepick.dispatcher.storage import dump_snapshot
from tilepick.kernels.errors import FieldError, TilepickError
from tilepick.kernels.problem import operations

HOUR_S = 3600


@pytest.fixture
def service(tmp_path):
    with closing(Service.open(f"sqlite:///{tmp_path}/tuning.db", settings=SETTINGS)) as service:
        service.add([result("a", 10)])
        yield service


@pytest.fixture
def connect(service, tmp_path):
    token = service.create_token("tests", "read").secret
    with serving(service) as url:
        yield lambda **options: Dispatcher.connect(
            url, DEVICE.name, token=token, cache=tmp_path, **{"refresh_s": HOUR_S, **options}
        )


def name(dispatcher):
    return dispatcher.gemm(16, 512, 256).instance.name


def queued(service):
    service.flush_misses()
    return {job.problem.m: job.calls for job in service.list_jobs(DEVICE.name, "queued")}


def test_every_spelling_meets_the_same_row():
    dispatcher = Dispatcher(snapshot_of(result("a", 1)), DEVICE.name)
    answers = [
        dispatcher.gemm(16, 512, 256),
        dispatcher.gemm(m=16, n=512, k=256, dtype="bf16", lda=256, batch=1),
        dispatcher.operation("gemm", m="16", n=512, k=256, dtype="bf16"),
        dispatcher.select(gemm()),
    ]
    assert {(each.instance.name, each.source) for each in answers} == {("a", "measured")}
    assert dispatcher.gemm(16, 512, 256) is answers[0]
    assert dispatcher.gemm(16, 512, 256, lda=512).source == "default"


@pytest.mark.parametrize("op", operations())
def test_each_operation_is_a_method(op):
    problem = operations()[op].examples()[0]
    answer = getattr(Dispatcher(Snapshot(), DEVICE), op)(**problem.fields)
    assert answer.instance == select(Snapshot(), DEVICE, problem).instance


def test_mistakes_are_named(tmp_path):
    with pytest.raises(FieldError, match=r"^m: "):
        Dispatcher(Snapshot(), DEVICE).gemm(0, 1, 1)
    with pytest.raises(FieldError, match=r"^determinstic: "):
        Dispatcher(Snapshot(), DEVICE, determinstic=True)
    (tmp_path / "notes").write_text("not a snapshot at all, however long")
    with pytest.raises(TilepickError, match="notes: this is not a tilepick snapshot"):
        Dispatcher.load(tmp_path / "notes")


def test_a_saved_snapshot_loads_for_its_device(tmp_path):
    Dispatcher(snapshot_of(result("a", 1)), DEVICE).save(tmp_path / "saved")
    loaded = Dispatcher.load(tmp_path / "saved")
    assert (loaded.device, name(loaded)) == (DEVICE, "a")
    assert name(Dispatcher.load(tmp_path / "saved", library="tilepick")) != "a"


def test_a_flood_of_shapes_from_many_threads_is_answered_alike_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(module, "MAX_ANSWERS", 100)
    dispatcher, rows = Dispatcher(Snapshot(), DEVICE), [*range(1, 400)] * 3
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda m: dispatcher.gemm(m, 512, 256).instance, rows))
    assert answers == [select(dispatcher.snapshot, DEVICE, gemm(m)).instance for m in rows]
    assert len(dispatcher._slots) <= 100


def test_misses_are_reported_once_with_their_calls(service, connect):
    with connect() as dispatcher:
        for m in (16, 16, 7, 7, 7):
            dispatcher.gemm(m, 512, 256)
        assert not dispatcher.refresh()
        dispatcher.gemm(7, 512, 256)
    assert queued(service) == {7: 4}


def test_a_refresh_answers_again_only_what_can_have_changed(service, connect):
    def answers():
        return [dispatcher.gemm(m, 512, 256) for m in (16, 32)]

    with connect() as dispatcher:
        known, _ = answers()
        service.add([result("a", 20, gemm(32))])
        assert dispatcher.refresh()
        assert answers()[0] is known
        assert [each.source for each in answers()] == ["measured"] * 2
        service.add([result("a", None, gemm(64), outcome="wrong", reproduced=True)])
        assert dispatcher.refresh()
        assert [each.source for each in answers()] == ["default"] * 2


def test_an_answer_that_becomes_a_miss_reports_only_its_later_calls(service, connect):
    with connect() as dispatcher:
        assert [name(dispatcher) for _ in range(3)] == ["a"] * 3
        service.add([result("a", None, gemm(64), outcome="wrong", reproduced=True)])
        assert dispatcher.refresh()
        assert name(dispatcher) != "a"
    assert queued(service)[16] == 1


def test_new_results_arrive_in_the_background_and_the_thread_ends_with_the_dispatcher(service, connect):
    before = set(threading.enumerate())
    dispatcher = connect(refresh_s=0.05)
    (thread,) = [each for each in set(threading.enumerate()) - before if each.name == "tilepick-refresh"]
    assert name(dispatcher) == "a"
    service.add([result("b", 5)])
    eventually(lambda dispatcher=dispatcher: name(dispatcher) == "b")
    del dispatcher
    eventually(lambda: gc.collect() >= 0 and not thread.is_alive())


def test_pinned_ranks_keep_their_answer_until_it_is_barred(service, connect):
    service.add([result("a", 10, node="n"), result("second", 11, node="n")])
    service.create_snapshot("release")
    with connect(snapshot="release") as named, connect() as pinned, connect() as live:
        pinned.pin()
        ranks = named, pinned, live
        for news, names in [
            (result("b", 5), ["a", "a", "b"]),
            (result("a", None, gemm(3), outcome="wrong", reproduced=True), ["second", "second", "b"]),
        ]:
            service.add([news])
            eventually(lambda names=names: [(rank.refresh(), name(rank))[1] for rank in ranks] == names)


def test_the_copy_serves_while_the_service_is_down(service, tmp_path):
    with serving(service) as url:
        running = Dispatcher.connect(url, DEVICE, cache=tmp_path, refresh_s=HOUR_S)
    with running, Dispatcher.connect(url, DEVICE, cache=tmp_path, refresh_s=HOUR_S) as restarted:
        with pytest.raises(Unavailable):
            running.refresh()
        assert name(running) == name(restarted) == "a"
    with pytest.raises(Unavailable, match="no usable copy"):
        Dispatcher.connect(url, DEVICE, cache=tmp_path / "elsewhere")


FORKING = """
import os, sys, time
from tilepick.client import Dispatcher
with Dispatcher.connect(sys.argv[1], sys.argv[2], refresh_s=0.02, cache=sys.argv[3]) as dispatcher:
    dispatcher.gemm(7, 512, 256)
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
    else:
        dispatcher.gemm(9, 512, 256)
        print("forked", flush=True)
        for _ in range(3000):
            if dispatcher.gemm(16, 512, 256).instance.name == "b":
                break
            time.sleep(0.02)
        else:
            sys.exit("the child never refreshed")
"""


FORKING_IN_AN_EXCHANGE = """
import os, sys, threading, time
from tilepick.client import Dispatcher
from tilepick.client.http import Client
lock, entered = threading.Lock(), threading.Event()
def slow(*arguments, **options):
    with lock:
        entered.set()
        time.sleep(0.3)
with Dispatcher.connect(sys.argv[1], sys.argv[2], refresh_s=0.02, cache=sys.argv[3]):
    Client.snapshot = slow
    entered.wait()
    if not (child := os.fork()):
        os._exit(lock.locked())
    assert os.waitpid(child, 0)[1] == 0, "the child inherited a held lock"
"""


def test_a_fork_waits_for_a_refresh_in_progress(service, tmp_path):
    with serving(service) as url:
        subprocess.run([sys.executable, "-c", FORKING_IN_AN_EXCHANGE, url, DEVICE.name, tmp_path], check=True)


def test_a_forked_child_refreshes_and_reports_by_itself(service, tmp_path):
    environment = {**os.environ, "TILEPICK_TOKEN": service.create_token("tests", "read").secret}
    with serving(service) as url:
        command = [sys.executable, "-c", FORKING, url, DEVICE.name, tmp_path]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout.readline() == "forked\n"
            service.add([result("b", 5)])
        assert process.returncode == 0
        assert queued(service) == {7: 1, 9: 1}


def test_a_caller_with_the_daemons_bundle_gets_their_results_whatever_other_compiler_they_have(tmp_path):
    (tmp_path / "manifest.json").write_text(
        json.dumps({"version": 1, "target": "gfx942", "toolchain": "one", "instances": [], "programs": {}})
    )
    for toolchain, source in (("one+two", "measured"), ("one", "measured"), ("two", "stale")):
        snapshot = selecting.snapshot_of(selecting.result("a", 1, toolchain=toolchain))
        assert Dispatcher(snapshot, selecting.DEVICE, bundles=tmp_path).select(selecting.gemm()).source == source


@pytest.fixture
def downloads(monkeypatch):
    sizes, fetch = [], Client.snapshot

    def counted(*arguments, **options):
        if served := fetch(*arguments, **options):
            sizes.append(len(served.content))
        return served

    monkeypatch.setattr(Client, "snapshot", counted)
    return sizes


def test_a_refresh_fetches_only_what_is_new_even_from_a_new_node(service, connect, downloads):
    service.add([result("a", 10, gemm(m, k=64), node="old") for m in range(1, 2000)])
    with connect() as dispatcher:
        known = dispatcher.gemm(16, 512, 256)
        service.add([result("a", 20, gemm(32), node="new")])
        assert dispatcher.refresh() and dispatcher.gemm(32, 512, 256).source == "measured"
        assert dispatcher.gemm(16, 512, 256) is known
        assert len(downloads) == 2 and downloads[1] < downloads[0] / 50


def test_a_dispatcher_ends_with_the_services_snapshot_whatever_has_changed(service, connect):
    build = BuildRecord(instance=result("a").instance.id, source_hash="s", toolchain="t", code_hash="c", node="n")
    with connect() as dispatcher:
        for change in (
            lambda: service.create_snapshot("early"),
            lambda: service.add([result("a", 9, node="n"), result("b", 5, gemm(3), device=DEVICE.family.name)]),
            lambda: service.add_builds([build]),
            lambda: service.revoke(Revocation(kind="node", name="n")),
            lambda: service.reinstate(Revocation(kind="node", name="n")),
            lambda: service.prune(delete=True),
            lambda: service.promote("early"),
            service.roll_back,
        ):
            change()
            dispatcher.refresh()
            assert dump_snapshot(dispatcher.snapshot) == service.snapshot(DEVICE.name).content


def test_results_that_are_stored_out_of_order_cost_a_second_delta():
    first, late, last = (Results.of([(at, result("a", at, gemm(at)))]) for at in (1000, 1001, 1002))
    held, whole = Snapshot().with_results(first, last), Snapshot().with_results(first, late, last)
    applied = [apply_delta(held, dump_delta(whole, since)) for since in attempts(held)]
    assert applied[0] is None and dump_snapshot(applied[1]) == dump_snapshot(whole)


def test_the_copy_on_disk_has_a_bar_at_once_and_new_results_by_the_close(service, connect, tmp_path):
    with connect() as dispatcher:
        (copy,) = tmp_path.glob("*.snapshot")
        service.add([result("a", None, gemm(64), outcome="wrong", reproduced=True)])
        assert dispatcher.refresh() and name(Dispatcher.load(copy)) != "a"
        service.add([result("b", 5)])
        dispatcher.refresh()
    assert name(Dispatcher.load(copy)) == "b"
