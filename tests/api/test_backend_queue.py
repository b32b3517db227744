"""The queue's contract, on both databases, in process and over HTTP."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from sqlalchemy import update

from rigs.service import DEVICE, gemm, result, tune, worker
from tilepick.api import misses
from tilepick.dispatcher.records import Filters, MeasurementQuery
from tilepick.dispatcher.refusals import Forbidden, LeaseLost
from tilepick.kernels.targets import find_target
from tilepick.tuning_db import leases, schema


def expire(backend):
    with backend.behind.database.write() as connection:
        connection.execute(update(schema.jobs).where(schema.jobs.c.state == "running").values(expires_at=0))
        leases.reap(connection, backend.behind.settings.max_attempts)


def stored(backend):
    return list(backend.measurements(MeasurementQuery()))


def state(backend, job):
    return backend.jobs([job.id])[0].state


def test_a_miss_is_answered_then_tuned_then_measured(backend):
    problem = gemm(dtype="bf16")
    (first,) = backend.select(DEVICE, [problem])
    assert (first["source"], first["verified"]) == ("default", False)
    assert first["launch"]["steps"]
    backend.select(DEVICE, [problem, problem])
    backend.select(DEVICE, [problem], Filters(count_miss=False))
    backend.behind.flush_misses()
    lease = backend.claim(worker())
    assert (lease.job.problem, lease.job.requested) == (problem, False)
    backend.report(lease, 0, [result("slow", 9.0, problem), result("fast", 4.0, problem)])
    backend.finish(lease)
    (second,) = backend.select(DEVICE, [problem])
    assert (second["source"], second["instance"]["name"], second["time_us"]) == ("measured", "fast", 4.0)
    assert backend.jobs([lease.job.id])[0].calls == 3


def test_requests_come_first_then_time_at_stake(backend):
    small, large, hot, asked = gemm(1), gemm(1 << 16), gemm(2), gemm(3)
    backend.report_misses(DEVICE, {small: 1, large: 1, hot: 10**6})
    backend.behind.flush_misses()
    backend.submit(DEVICE, {asked: 1})
    assert backend.claim(worker("other", device="gfx942-304-mi325x")) is None
    assert [backend.claim(worker()).job.problem for _ in range(4)] == [asked, hot, large, small]
    assert backend.claim(worker()) is None


def test_repeated_calls_change_nothing(backend):
    assert backend.submit(DEVICE, {gemm(): 5}) == backend.submit(DEVICE, {gemm(): 5})
    lease = backend.claim(worker())
    assert backend.report(lease, 0, [result("a", 1.0)]).added == 1
    assert backend.report(lease, 0, [result("a", 1.0)]).duplicates == 1
    backend.finish(lease)
    backend.finish(lease)
    assert backend.report(lease, 0, [result("a", 1.0)]).duplicates == 1
    with pytest.raises(LeaseLost):
        backend.report(lease, 1, [result("a", 1.0)])
    assert [(m.node, m.date is not None) for m in stored(backend)] == [("node-w1", True)]
    assert backend.submit(DEVICE, {gemm(): 5})[0].state == "done"
    assert backend.submit(DEVICE, {gemm(): 5}, retune=True)[0].state == "queued"


def test_a_job_whose_workers_are_never_heard_from_is_parked_in_the_end(backend):
    (job,) = backend.submit(DEVICE, {gemm(): 1})
    for _ in range(9):
        assert backend.claim(worker())
        expire(backend)
    assert state(backend, job) == "parked"


def test_an_exhaustive_request_is_not_satisfied_by_a_search(backend):
    (job,) = backend.submit(DEVICE, {gemm(): 1})
    search = backend.claim(worker())
    backend.submit(DEVICE, {gemm(): 1}, exhaustive=True)
    backend.finish(search)
    again = backend.claim(worker())
    assert (search.job.exhaustive, again.job.exhaustive) == (False, True)
    backend.report(again, 0, [result("a", 1.0)])
    backend.finish(again)
    assert backend.submit(DEVICE, {gemm(): 1}, exhaustive=True)[0].state == state(backend, job) == "done"


def test_a_late_worker_keeps_its_job_but_a_zombie_is_fenced_off(backend):
    (job,) = backend.submit(DEVICE, {gemm(): 1})
    zombie = backend.claim(worker())
    expire(backend)
    backend.report(zombie, 0, [result("a", 2.0)])
    assert backend.claim(worker("w2")) is None
    expire(backend)
    heir = backend.claim(worker("w2"))
    for call in (backend.heartbeat, backend.finish, lambda lease: backend.report(lease, 1, [result("b", 1.0)])):
        with pytest.raises(LeaseLost):
            call(zombie)
    backend.heartbeat(heir)
    backend.finish(heir)
    assert state(backend, job) == "done"
    assert [m.instance.name for m in stored(backend)] == ["a"]


def test_a_poisonous_job_is_parked_and_a_node_fault_costs_no_attempt(backend):
    (job,) = backend.submit(DEVICE, {gemm(): 1})
    for _ in range(4):
        backend.finish(backend.claim(worker()), "released", "the GPU is lost")
    backend.claim(worker())  # whose answer never arrives
    expire(backend)
    backend.heartbeat(backend.claim(worker()))
    expire(backend)
    for _ in range(2):
        backend.finish(backend.claim(worker()), "failed", "out of memory\0")
    assert [(parked.id, parked.reason) for parked in backend.list_jobs(state="parked")] == [(job.id, "out of memory?")]
    backend.select(DEVICE, [gemm()])
    backend.behind.flush_misses()
    assert backend.claim(worker()) is None
    assert backend.submit(DEVICE, {gemm(): 1})[0].state == "queued"


def test_a_declined_job_waits_for_a_node_that_can_do_it(backend):
    job, other = backend.submit(DEVICE, {gemm(64): 1000, gemm(1): 1})
    backend.announce(worker("W1"))
    for name in ("w1", "w2", "w3", "w4"):
        lease = backend.claim(worker(name))
        assert lease.job.id == job.id
        backend.finish(lease, "declined", "not in the bundle")
        backend.finish(lease, "declined", "not in the bundle")
    assert backend.claim(worker(), [job.id]) is None
    assert backend.claim(worker()).job.id == other.id
    taken = backend.claim(worker("W1")).job
    assert (taken.id, taken.attempts) == (job.id, 0)


@pytest.mark.parametrize("last", ["declines", "stopped", "faulted"])
def test_a_job_that_no_node_is_left_for_is_parked(backend, last):
    (job,) = backend.submit(DEVICE, {gemm(): 1})
    backend.announce(worker("w2"))
    backend.finish(backend.claim(worker()), "declined", "not in the bundle")
    assert (backend.claim(worker()), state(backend, job)) == (None, "queued")
    if last == "declines":
        backend.finish(backend.claim(worker("w2")), "declined", "nor in this one")
    else:
        backend.announce(worker("w2", state=last))
        assert backend.claim(worker()) is None
    (parked,) = backend.list_jobs(state="parked")
    assert parked.reason.endswith("[declined by node-w2]" if last == "declines" else "bundle [declined by node-w1]")
    backend.submit(DEVICE, {gemm(): 1})
    assert backend.claim(worker()).job.id == job.id


def test_a_worker_reports_only_on_its_job(backend):
    backend.submit(DEVICE, {gemm(1): 1, gemm(2): 1})
    mine, theirs = backend.claim(worker()), backend.claim(worker("w2"))
    own, other = mine.job.problem, gemm(dtype="fp32")
    with pytest.raises(LeaseLost):
        backend.report(theirs.model_copy(update={"fence": mine.fence}), 0, [result("a", 1.0, theirs.job.problem)])
    for stray in (
        result("a", 1.0, theirs.job.problem),
        result("a", 1.0, own, device="gfx942-80"),
        replace(result("a", None, other, stage="probe"), instance=other.kernels(find_target("gfx942"))[0].instance),
    ):
        with pytest.raises(Forbidden):
            backend.report(mine, 0, [result("a", 1.0, own), stray])
    assert stored(backend) == []
    backend.report(mine, 0, [result("a", None, gemm(67), stage="probe", node="somebody else")])
    assert [m.node for m in stored(backend)] == ["node-w1"]


def test_many_workers_lose_and_double_nothing(backend):
    backend.submit(DEVICE, {gemm(m): 1 for m in range(1, 25)})

    def work(name):
        while lease := backend.claim(worker(name)):
            backend.report(lease, 0, [result(each, 1.0, lease.job.problem) for each in ("a", "b")])
            backend.finish(lease)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, "uvwxyz"))
    assert sorted((m.problem.m, m.instance.name) for m in stored(backend)) == [
        (m, i) for m in range(1, 25) for i in "ab"
    ]


def test_a_starved_queue_says_why(backend):
    backend.submit(DEVICE, {gemm(): 1})
    assert backend.queue()[0].starved == f"no daemon is running for {DEVICE}"
    backend.announce(worker(state="waiting", detail="process 7 uses the GPU"))
    assert backend.queue()[0].starved == "w1 is waiting (process 7 uses the GPU)"
    backend.submit(DEVICE, {gemm(2): 1})
    backend.claim(worker())
    (status,) = backend.queue()
    assert (status.queued, status.running, status.workers, status.starved) == (1, 1, 1, "")
    assert [(w.state, w.alive) for w in backend.workers()] == [("working", True)]
    backend.announce(worker(state="stopped"))
    assert not backend.workers()[0].alive


def test_a_flood_is_bounded_and_spares_what_matters(backend):
    service = backend.behind
    service.settings = service.settings.model_copy(update={"max_misses": 10, "range_after": 0})
    if service._chores:  # which may flush between the two reports, and has its own copy
        service._chores._settings = service.settings
    tuned = tune(backend, gemm(1), {"a": 1.0})
    (asked,) = backend.submit(DEVICE, {gemm(2): 1})
    backend.report_misses(DEVICE, {gemm(1): 1, gemm(3): 10**6} | {gemm(m): 1 for m in range(10, 60)})
    backend.report_misses("gfx942-1", {gemm(m): 10**9 for m in range(10, 60)})
    service.flush_misses()
    jobs = backend.list_jobs()
    assert len(jobs) == 12
    assert {job.device for job in jobs} == {DEVICE}
    assert {tuned.problem, asked.problem, gemm(3)} < {job.problem for job in jobs}


def test_a_flood_of_devices_does_not_crowd_out_a_real_one(service, monkeypatch):
    monkeypatch.setattr(misses, "MAX_SCOPES", 3)
    service.announce(worker())
    service.replica.refresh()
    for device in [*(f"gfx90a-{units}" for units in range(1, 10)), DEVICE]:
        service.report_misses(device, {gemm(): 1})
    service.flush_misses()
    assert (len(service.list_jobs()), len(service.list_jobs(DEVICE)), service.misses.dropped) == (3, 1, 7)


def test_a_size_that_was_only_probed_is_not_counted_as_a_problem(backend):
    backend.add([result("a", 1.0), result("a", None, gemm(17), stage="probe"), result("a", None, stage="probe")])
    assert [status.problems for status in backend.devices()] == [1]
