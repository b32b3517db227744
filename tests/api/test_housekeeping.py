"""What operators may delete: jobs, named snapshots and superseded results."""

import random
from contextlib import closing

import pytest

from rigs.cli import tilepick
from rigs.service import DEVICE, SETTINGS, gemm, result, tune, worker
from tilepick.api.service import Service
from tilepick.dispatcher.records import Filters, MeasurementQuery
from tilepick.dispatcher.refusals import Conflict, LeaseLost, NotFound


def test_a_cancelled_job_leaves_the_queue_and_its_worker_but_keeps_its_results(backend):
    done = tune(backend, gemm(1), {"a": 1.0})
    jobs = backend.submit(DEVICE, {gemm(2): 9, gemm(3): 1})
    lease = backend.claim(worker())
    backend.report(lease, 0, [result("a", 1.0, gemm(2))])
    assert {job.id for job in backend.cancel([done.id, *(job.id for job in jobs), 999])} == {job.id for job in jobs}
    with pytest.raises(LeaseLost):
        backend.heartbeat(lease)
    assert [job.id for job in backend.list_jobs()] == [done.id]
    assert len(list(backend.measurements(MeasurementQuery()))) == 2


def test_a_deleted_snapshot_is_gone_and_its_name_is_free(backend):
    def winner():
        return backend.select(DEVICE, [gemm()], Filters(snapshot="monday"))[0]["instance"]["name"]

    tune(backend, gemm(), {"a": 2.0})
    backend.create_snapshot("monday")
    backend.promote("monday")
    assert winner() == "a"
    with pytest.raises(Conflict):
        backend.delete_snapshot("monday")
    backend.promote("live")
    backend.delete_snapshot("monday")
    for call in (winner, lambda: backend.delete_snapshot("monday")):
        with pytest.raises(NotFound):
            call()
    tune(backend, gemm(), {"b": 1.0})
    backend.create_snapshot("monday")
    assert (winner(), backend.roll_back().name) == ("b", "live")


def test_pruning_changes_no_answer_and_reaches_every_replica(service, url):
    chance, problems = random.Random(0), [gemm(m) for m in range(1, 13)]
    for toolchain in ("old", "old", "new", "new", "new"):
        service.add(
            result(name, chance.uniform(10, 10.3), problem, stage=stage, toolchain=toolchain)
            for problem in problems
            for stage in ("screen", "final")
            for name in "abc"
        )

    def answers(toolchain):
        return service.select(DEVICE, problems, Filters(toolchain=toolchain, top=9))

    before = answers("old"), answers("new")
    with closing(Service.open(url, settings=SETTINGS)) as replica:
        counted = replica.prune()
        assert counted.superseded > counted.kept and replica.replica.live.count == 360
        assert service.prune(delete=True) == counted
        assert (answers("old"), answers("new")) == before
        assert replica.prune().kept == counted.kept == len(list(service.measurements(MeasurementQuery())))
    service.prune(other_toolchains=True, delete=True)
    assert answers("new") == before[1] and {answer["source"] for answer in answers("old")} == {"stale"}


def test_the_commands_delete_nothing_unasked(tmp_path):
    db = "--db", f"sqlite:///{tmp_path}/tuning.db"
    with closing(Service.open(db[1], settings=SETTINGS)) as service:
        service.add([result("a", time_us) for time_us in (1.0, 2.0)])
        service.submit(DEVICE, {gemm(2): 1, gemm(3): 1})
        service.create_snapshot("monday")
    assert tilepick("prune", *db).out == tilepick("prune", *db).out and "1 of 2" in tilepick("prune", *db).out
    assert "Deleted 1 " in tilepick("prune", "--delete", *db).out
    assert (
        tilepick("jobs", "cancel", *db, check=False).code == tilepick("jobs", "cancel", 9, *db, check=False).code == 1
    )
    assert "m=3" in tilepick("jobs", "list", *db).out
    assert "Cancelled 2" in tilepick("jobs", "cancel", "--state", "queued", *db).out
    tilepick("snapshots", "delete", "monday", *db)
    assert "no snapshots" in tilepick("snapshots", "list", *db).out


def test_jobs_are_listed_unfinished_first_under_ids_that_cancel_takes(tmp_path):
    db = "--db", f"sqlite:///{tmp_path}/tuning.db"
    with closing(Service.open(db[1], settings=SETTINGS)) as service:
        tune(service, gemm(1 << 20), {"a": 1e6})
        service.submit(DEVICE, {gemm(m): 1 for m in range(2, 1003)})
        last = max(job.id for job in service.list_jobs(limit=2000))
    first = tilepick("jobs", "list", *db)
    assert "done" not in first.out and "first 100" in first.err
    every = tilepick("jobs", "list", "--limit", 1002, *db)
    assert "done" in every.out.splitlines()[-1] and not every.err
    assert last >= 1000 and f"\n{last} " in every.out
