"""The daemon's worker against the real service, with a scripted device and a line that can be cut."""

import threading
from collections import Counter
from contextlib import closing
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rigs.processes import wait_until
from rigs.replay_workers import DEVICE, ReplayStation, identity, problems
from rigs.service import serving
from tilepick.api.service import Service
from tilepick.api.settings import Settings
from tilepick.client.http import Client
from tilepick.dispatcher.records import Job, Lease, MeasurementQuery
from tilepick.dispatcher.refusals import Unauthorized, Unavailable
from tilepick.kernels.cache import CacheUnusable
from tilepick.kernels.device import parse_device
from tilepick.kernels.errors import TilepickError
from tilepick.kernels.runtimes import LocalDevice
from tilepick.kernels.toolchain.compiler import MissingCompiler
from tilepick.kernels.toolchain.manifest import DamagedBundle
from tilepick.profiler.daemon.crew import Crew
from tilepick.profiler.daemon.node import Node
from tilepick.profiler.daemon.spool import HEADER, Spool, SpoolTaken
from tilepick.profiler.daemon.worker import DeviceWorker, Pace
from tilepick.profiler.errors import DeviceBusy, NodeFault, NotInstalled, Stopped

QUICK = Pace(idle_s=0.01, busy_s=0.01, fault_s=0.01, announce_s=0.01, retry_s=0.02, gather_s=0.01)


class Scripted(ReplayStation):
    """Raises `trouble` while it is set, and calls `midway` between the screening and the finals."""

    def __init__(self, midway=lambda stop: None, trouble=None):
        super().__init__()
        self.midway, self.trouble = midway, trouble
        self.made = []
        self.holds_memory = False

    def check(self):
        if self.trouble:
            raise self.trouble

    def close(self):
        self.holds_memory = False

    def tune(self, problem, snapshot, exhaustive, stop):
        self.holds_memory = True
        self.check()
        for group in super().tune(problem, snapshot, exhaustive, stop):
            if group[0].stage == "final":
                self.midway(stop)
            self.made += group
            yield group


class Line:
    """The service, or `failure` while that is set. With `deaf`, calls arrive but their answers do not."""

    def __init__(self, service):
        self.service, self.failure, self.deaf = service, None, False
        self.calls = Counter()

    def __getattr__(self, name):
        def call(*arguments, **options):
            self.calls[name] += 1
            failure = self.failure
            answer = getattr(self.service, name)(*arguments, **options) if self.deaf or not failure else None
            if failure:
                raise failure
            return answer

        return call


def hang(stop):
    assert stop.wait(120)
    raise Stopped


@pytest.fixture
def service(tmp_path):
    with closing(Service.open(f"sqlite:///{tmp_path}/t.db", settings=Settings(refit=False))) as opened:
        yield opened


@pytest.fixture
def hire(service, tmp_path):
    spools = []

    def make(station, name="node", line=service, pace=QUICK):
        spools.append(Spool(tmp_path / name))
        worker = DeviceWorker(line, station, identity(name), spools[-1], pace)
        worker.spool = spools[-1]
        return worker

    yield make
    for spool in spools:
        spool.close()


def submit(service, count=1):
    ids = [job.id for job in service.submit(DEVICE.name, Counter(problems(count)))]
    return lambda: service.jobs(ids)[0] if count == 1 else service.jobs(ids)


def stored(service):
    return sorted(result.detail for result in service.measurements(MeasurementQuery()))


def made(*stations):
    return sorted(result.detail for station in stations for result in station.made)


def test_workers_share_a_queue_and_exit_when_it_is_empty(service, hire):
    jobs, stations = submit(service, 8), [Scripted(), Scripted()]
    with Crew([hire(each, f"gpu{index}") for index, each in enumerate(stations)], exit_when_empty=True) as crew:
        assert crew.wait(120)
    assert {job.state for job in jobs()} == {"done"}
    assert stored(service) == made(*stations)
    assert {worker.state for worker in service.workers()} == {"stopped"}


def test_a_worker_takes_only_its_own_jobs_and_names_few_in_a_claim(service, hire, monkeypatch):
    monkeypatch.setattr("tilepick.profiler.daemon.worker.LOT_JOBS", 2)
    jobs, claim, named = submit(service, 6), service.claim, []
    monkeypatch.setattr(service, "claim", lambda worker, only: named.append(len(only)) or claim(worker, only))
    hire(Scripted()).run(exit_when_empty=True, only=[job.id for job in jobs()[:5]])
    assert [job.state for job in jobs()] == ["done"] * 5 + ["queued"]
    assert max(named) == 2


def test_an_idle_worker_holds_no_device_memory(service, hire):
    job, station = submit(service), Scripted()
    with Crew([hire(station)]):
        wait_until(lambda: job().state == "done" and not station.holds_memory)


def test_results_are_reported_as_they_come_and_a_stop_hands_the_job_back(service, hire):
    job, station = submit(service), Scripted(hang)
    with Crew([hire(station)]):
        wait_until(lambda: stored(service))
        assert job().state == "running"
    assert (job().state, job().attempts) == ("queued", 0)
    assert stored(service) == made(station)


def test_heartbeats_go_on_during_a_long_candidate(service, hire):
    service.settings = Settings(lease_s=0.1, refit=False)
    job, line = submit(service), Line(service)
    station = Scripted(lambda stop: wait_until(lambda: line.calls["heartbeat"] >= 3))
    hire(station, line=line).run(exit_when_empty=True)
    assert job().state == "done"


@pytest.mark.parametrize("deaf", [False, True])
def test_results_outlast_an_outage_and_a_restart(service, hire, deaf):
    job, line = submit(service), Line(service)

    def cut(stop):
        line.failure, line.deaf = Unavailable("away"), deaf

    station = Scripted(cut)
    worker = hire(station, line=line)
    with Crew([worker]):
        wait_until(lambda: worker.spool.ending)
    worker.spool.close()
    assert job().state == "running"
    successor = Scripted()
    hire(successor).run(exit_when_empty=True)
    assert (job().state, successor.made) == ("done", [])
    assert stored(service) == made(station)


def test_a_batch_job_gives_up_on_a_service_that_stays_away(service, hire):
    line = Line(service)
    line.failure = Unavailable("away")
    with pytest.raises(Unavailable):
        hire(Scripted(), line=line, pace=replace(QUICK, give_up_s=0)).run(exit_when_empty=True)
    assert line.calls["claim"] == 2


def test_a_revoked_token_ends_the_daemon_and_loses_nothing(service, hire):
    job, line = submit(service), Line(service)

    def revoke(stop):
        line.failure = Unauthorized("revoked")

    station = Scripted(revoke)
    worker = hire(station, line=line)
    with pytest.raises(Unauthorized):
        worker.run()
    worker.spool.close()
    hire(Scripted()).run(exit_when_empty=True)
    assert job().state == "done"
    assert {each.detail for each in station.made if each.stage == "screen"} <= set(stored(service))


def test_a_zombie_drops_its_job_and_goes_on(service, hire):
    service.settings = Settings(lease_s=0.05, refit=False)
    job, line, rival = submit(service), Line(service), Scripted()

    def oversleep(stop):
        line.failure = Unavailable("away")
        other = hire(rival, "rival")
        with Crew([other]):
            wait_until(lambda: job().state == "done")
        line.failure = None
        hang(stop)

    hire(Scripted(oversleep), line=line).run(exit_when_empty=True)
    assert (job().state, job().worker) == ("done", "rival")
    assert set(made(rival)) <= set(stored(service))


@pytest.mark.parametrize(
    ("trouble", "state"),
    [
        (DeviceBusy("in use"), "waiting"),
        (NodeFault("lost"), "faulted"),
        (TilepickError("no compiler"), "faulted"),
        (CacheUnusable("full"), "faulted"),
    ],
)
def test_a_device_in_trouble_is_reported_and_blames_nothing(service, hire, trouble, state):
    job, line, station = submit(service), Line(service), Scripted(trouble=trouble)
    with Crew([hire(station, line=line)]):
        wait_until(lambda: line.calls["announce"] > 3)
        assert service.queue()[0].starved == f"node is {state} ({trouble})"
        assert (job().state, job().attempts, line.calls["claim"]) == ("queued", 0, 1)
        assert not stored(service)
        assert not station.holds_memory
        station.trouble = None
        wait_until(lambda: job().state == "done")


@pytest.mark.parametrize("trouble", [CacheUnusable, DamagedBundle])
def test_a_full_cache_or_a_damaged_bundle_never_costs_an_attempt(service, hire, trouble):
    def fill(stop):
        tries.append(1)
        if len(tries) < 8:
            raise trouble("again")

    job, tries = submit(service), []
    with Crew([hire(Scripted(fill))]):
        wait_until(lambda: job().state in ("done", "parked"))
    assert job().state == "done"


def test_a_spool_that_cannot_be_written_hands_the_job_back(service, hire, monkeypatch):
    def full(entry):
        raise OSError("No space left on device")

    job, worker = submit(service), hire(Scripted(lambda stop: monkeypatch.setattr(worker.spool, "_write", full)))
    with pytest.raises(OSError, match="No space"):
        worker.run()
    assert (job().state, job().attempts, service.workers()[0].state) == ("queued", 0, "faulted")


def test_a_worker_whose_times_cannot_be_true_is_set_aside(service, hire):
    class Hasty(Scripted):
        def tune(self, *arguments):
            for group in super().tune(*arguments):
                yield [replace(result, time_us=0.001) for result in group]

    job = submit(service)
    service.announce(identity("sound"))
    with pytest.raises(NodeFault, match="no kernel can"):
        hire(Hasty(), pace=replace(QUICK, fault_s=60)).run(exit_when_empty=True)
    assert (job().state, job().attempts, stored(service)) == ("queued", 0, [])


def test_the_other_devices_finish_the_queue_when_one_fails(service, hire):
    jobs = submit(service, 3)
    broken = hire(Scripted(trouble=NodeFault("lost")), "broken")
    sound = hire(Scripted(lambda stop: wait_until(lambda: service.queue()[0].workers == 1 < len(service.workers()))))
    with pytest.raises(NodeFault), Crew([broken, sound], exit_when_empty=True) as crew:
        assert crew.wait(120)
    assert {job.state for job in jobs()} == {"done"}


@pytest.mark.parametrize("poison", [TilepickError("too large"), ZeroDivisionError("a bug"), NodeFault("hung")])
def test_a_poisonous_job_is_parked_with_its_reason(service, hire, poison):
    def swallow(stop):
        raise poison

    job = submit(service)
    with Crew([hire(Scripted(swallow))]):
        wait_until(lambda: job().state == "parked")
    assert str(poison) in job().reason


@pytest.mark.parametrize("lack", [NotInstalled("no instance"), MissingCompiler("no reference")])
def test_a_node_without_the_instances_leaves_the_job_to_another(service, hire, lack):
    class Bare(Scripted):
        def tune(self, *arguments):
            raise lack

    job = submit(service)
    service.announce(identity("able"))
    hire(Bare(), "bare").run(exit_when_empty=True)
    assert (job().state, job().attempts) == ("queued", 0)
    hire(Scripted(), "able").run(exit_when_empty=True)
    assert job().state == "done"


@pytest.mark.slow
def test_a_node_without_the_operation_leaves_the_job_and_takes_the_next(service, hire, monkeypatch):
    jobs = submit(service, 2)
    service.announce(identity("able"))
    strange = jobs()[0]
    read = Lease.model_validate_json

    def read_without_it(content):
        return read(content.replace(b'"gemm"', b'"added"') if read(content).job.id == strange.id else content)

    monkeypatch.setattr(Lease, "model_validate_json", read_without_it)
    token = service.create_token("bare", "worker").secret
    with serving(service) as url, closing(Client(url, token)) as client:
        hire(Scripted(), "bare", line=client).run(exit_when_empty=True)
    assert [job.state for job in jobs()] == ["queued", "done"]
    assert "unknown operation 'added'" in jobs()[0].reason
    hire(Scripted(), "able").run(exit_when_empty=True)
    assert jobs()[0].state == "done"


def test_results_that_the_service_refuses_fail_the_job_and_not_the_daemon(service, hire):
    class Confused(Scripted):
        def tune(self, *arguments):
            for group in super().tune(*arguments):
                yield [replace(result, device="sm90-132") for result in group]

    job = submit(service)
    hire(Confused()).run(exit_when_empty=True)
    assert job().state == "parked"
    assert "refused" in job().reason


def test_a_daemon_that_was_killed_gives_its_job_back_at_once(service, hire, tmp_path):
    job = submit(service)
    with closing(Spool(tmp_path / "node")) as spool:
        spool.begin(service.claim(identity("node")))
    hire(Scripted()).run(exit_when_empty=True)
    assert job().state == "done"


def test_each_device_gets_one_worker_and_only_one_daemon(service, tmp_path):
    node = Node("host", libraries=["tilepick"], spool_folder=tmp_path)
    first, second, third = (LocalDevice(parse_device("cpu"), ordinal) for ordinal in range(3))
    with node.workers(service, [first, second, second], QUICK) as workers:
        assert [worker.identity.name for worker in workers] == ["host/0", "host/1", "host/1#1"]
        with node.workers(service, [third], QUICK) as others:
            assert others[0].identity.name == "host/2"
        with pytest.raises(SpoolTaken), node.workers(service, [third, second], QUICK):
            pass


def test_a_spool_has_one_owner_and_leaves_no_empty_file(tmp_path):
    with closing(Spool(tmp_path / "spool")), pytest.raises(SpoolTaken):
        Spool(tmp_path / "spool")
    assert not list(tmp_path.iterdir())


def test_a_later_releases_spool_is_left_untouched(tmp_path):
    (tmp_path / "spool").write_bytes(content := b"tilepick spool 3\n{}\n")
    with pytest.raises(TilepickError, match="not a spool that this release reads"):
        Spool(tmp_path / "spool")
    assert (tmp_path / "spool").read_bytes() == content


class Ledger(dict):
    """Batches by number, of which the first stands, as in the service."""

    def report(self, lease, sequence, measurements):
        self.setdefault(sequence, [each.detail for each in measurements])

    def finish(self, *arguments):
        pass


@settings(derandomize=True, max_examples=40, deadline=None)
@given(sends=st.lists(st.booleans(), min_size=1, max_size=8), kept=st.floats(0, 1), rubbish=st.binary(max_size=9))
def test_a_journal_cut_anywhere_doubles_nothing_and_keeps_every_whole_line(tmp_path_factory, sends, kept, rubbish):
    path, service = tmp_path_factory.mktemp("spool") / "spool", Ledger()
    problem = problems(1)[0]
    results = next(ReplayStation().tune(problem, None, True, threading.Event()))[: len(sends)]
    job = Job(
        id=1, device=DEVICE.name, problem=problem, toolchain="", state="running", requested=True, exhaustive=False,
        calls=1, stake_us=1, attempts=1, worker="node", reason="", queued=0,
    )  # fmt: skip
    with closing(Spool(path)) as spool:
        spool.begin(Lease(job=job, fence="fence", lease_s=1))
        for result, send in zip(results, sends, strict=True):
            spool.add([result])
            if send:
                spool.send_results(service)
    journal = path.read_bytes()
    journal = journal[: len(HEADER) + round(kept * (len(journal) - len(HEADER)))]
    path.write_bytes(journal + b"\0" + rubbish)

    with closing(Spool(path)) as spool:
        if spool.lease:
            spool.end("failed")
            spool.deliver(service)
    delivered = [tag for batch in service.values() for tag in batch]
    assert delivered == [result.detail for result in results[: len(delivered)]]
    assert len(delivered) >= journal.rpartition(b"\n")[0].count(b'"results"')
