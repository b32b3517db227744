"""Results and how they change over time, on both databases, in process and over HTTP."""

import gzip
from contextlib import closing
from datetime import UTC, datetime

import pytest

from rigs.service import DEVICE, SETTINGS, gemm, instance, result, tune, worker
from tilepick.api.service import Service
from tilepick.api.settings import Settings
from tilepick.dispatcher.predictor.fitting import due
from tilepick.dispatcher.records import Filters, ImportOptions, MeasurementQuery, Revocation
from tilepick.dispatcher.refusals import Conflict, Forbidden, NotFound
from tilepick.dispatcher.storage import load_snapshot
from tilepick.kernels.errors import TilepickError
from tilepick.tuning_db import results

NEW = worker("w2", toolchain="new")


def answer(backend, problem=None, device=DEVICE, **filters):
    (selection,) = backend.select(device, [problem or gemm()], Filters(**filters))
    return selection["source"], selection["instance"] and selection["instance"]["name"]


def test_every_field_comes_back(backend):
    date = datetime(2026, 5, 4, 3, 2, 1, 123456, UTC)
    full = {"samples_us": (1.25, 1.1, 1.3), "error": 0.5, "workspace_bytes": 1 << 40, "code_hash": "c", "node": "né"}
    given = [
        result("a'); DROP TABLE jobs; --\t\\N", 1.1, gemm(1 << 33, n=1, k=1), date=date, **full),
        result("b", None, outcome="wrong", reproduced=True, detail="line 1\nline 2"),
    ]
    assert backend.add(given).added == 2
    assert backend.add(given).duplicates == 2
    found = list(backend.measurements(MeasurementQuery()))
    assert found == given
    assert (found[1].instance.traits, found[1].instance.multiples) == ({"block_m": 32}, {})
    assert list(backend.measurements(MeasurementQuery(outcome="wrong", problem=gemm().key, library="ck"))) == given[1:]


def test_an_import_is_whole_or_nothing_and_repeatable(backend, tmp_path, monkeypatch):
    monkeypatch.setattr(results, "BATCH_ROWS", 70)
    rows = "".join(f"{m},512,256,fp64,k{i},{m + i}.5\n" for i in range(3) for m in range(1, 201))
    path = tmp_path / "timings.csv.gz"
    whole = gzip.compress(f"m,n,k,dtype,instance,time_us\n{rows}0,1,1,fp64,k,1\n".encode())
    options = ImportOptions(device="gfx942-304")
    path.write_bytes(whole[:-6])
    with pytest.raises(TilepickError):
        backend.import_file(path, options)
    assert backend.devices() == []
    path.write_bytes(whole)
    first, second = backend.import_file(path, options), backend.import_file(path, options)
    assert (first.added, first.duplicates, second.added, second.duplicates) == (600, 0, 0, 600)
    assert [line for line, _ in first.left] == [602]
    assert answer(backend) == ("imported", "k0")


def test_devices_stay_apart(backend):
    tune(backend, gemm(), {"a": 1.0})
    assert answer(backend) == ("measured", "a")
    for other in ("gfx942-304-mi325x", "gfx942-80", "gfx942-304"):
        assert answer(backend, device=other)[0] not in ("measured", "imported")


def test_a_new_toolchain_makes_results_stale_and_queues_retunes(backend):
    tune(backend, gemm(), {"a": 10.0, "b": 12.0})
    tune(backend, gemm(2), {"a": 5.0})
    for upgraded in (NEW, worker("w3", toolchain="new")):
        backend.announce(upgraded)
    assert answer(backend) == ("stale", "a")
    assert answer(backend, toolchain="old") == ("measured", "a")
    assert backend.claim(worker()) is None
    while lease := backend.claim(NEW):
        problem = lease.job.problem
        times = {"a": 20.0, "b": 12.5} if problem == gemm() else {"a": 4.0}
        backend.report(lease, 0, [result(name, us, problem, toolchain="new") for name, us in times.items()])
        backend.finish(lease)
    assert answer(backend) == ("measured", "b")
    assert answer(backend, toolchain="old") == ("measured", "a")

    report = backend.compare_toolchains("old", "new")
    assert (report.problems, report.slower, report.faster, report.switched) == (2, 1, 1, 1)
    assert [change.speedup for change in report.changes] == [0.8, 1.25]
    with pytest.raises(NotFound, match="old"):
        backend.compare_toolchains("olde", "new")

    # Callers still on the old toolchain have their misses tuned by the daemons that are too.
    backend.report_misses(DEVICE, {gemm(3): 1}, "old")
    backend.behind.flush_misses()
    assert backend.claim(NEW) is None
    assert backend.claim(worker()).job.problem == gemm(3)

    # The upgrade is rolled back, and the old results count again with no retune.
    for name in ("w2", "w3"):
        backend.announce(worker(name))
    assert answer(backend) == ("measured", "a")
    assert backend.list_jobs(state="queued") == []


def test_a_new_release_retunes_only_what_is_missed(backend):
    for m in (1, 2):
        tune(backend, gemm(m), {"a": 1.0})
    upgraded = worker(release="next")
    assert backend.claim(upgraded) is None
    backend.report_misses(DEVICE, {gemm(2): 1})
    backend.behind.flush_misses()
    assert backend.claim(upgraded).job.problem == gemm(2)


def test_a_new_release_on_the_old_toolchain_does_not_undo_an_upgrade(backend):
    for each in (worker(), worker("w3", toolchain="new")):
        backend.announce(each)
    tune(backend, gemm(), {"a": 1.0}, NEW)
    backend.announce(worker(release="next"))
    assert answer(backend) == ("measured", "a")


@pytest.mark.parametrize("asked", ["missed", "submitted"])
def test_a_new_version_of_a_library_retunes_its_stale_winners_once(backend, asked):
    def work(version):
        lease = backend.claim(worker())
        if version is not None:
            backend.report(lease, 0, [result("a", 1.0, lease.job.problem, toolchain=f"old with ck-{version}")])
        backend.finish(lease)

    def ask():
        backend.behind.replica.catch_up()
        if asked == "submitted":
            backend.submit(DEVICE, {gemm(): 1, gemm(2): 1})
        else:
            backend.report_misses(DEVICE, {gemm(): 1, gemm(2): 1})
            backend.behind.flush_misses()
        return [job.problem for job in backend.list_jobs(state="queued")]

    for version, problem in enumerate([gemm(), gemm(2)]):
        backend.submit(DEVICE, {problem: 1})
        work(version)
    assert ask() == [gemm()]
    assert answer(backend) == ("stale", "a")
    backend.behind.flush_misses()
    work(1 if asked == "submitted" else None)  # a node that lacks the library must not make the misses loop
    assert ask() == []


def test_snapshots_are_kept_compared_promoted_and_rolled_back(backend):
    tune(backend, gemm(), {"a": 10.0})
    assert backend.create_snapshot("monday") == backend.create_snapshot("monday")
    tune(backend, gemm(), {"a": 10.0, "b": 5.0})
    for name in ("monday", "live"):
        with pytest.raises(Conflict):
            backend.create_snapshot(name)
    assert answer(backend, snapshot="monday") == ("measured", "a")
    assert [(c.before.name, c.after.name, c.speedup) for c in backend.compare_snapshots("monday", "live").changes] == [
        ("a", "b", 2.0)
    ]
    assert answer(backend)[1] == "b"
    backend.promote("monday")
    assert (answer(backend)[1], answer(backend, snapshot="live")[1]) == ("a", "b")
    assert load_snapshot(backend.snapshot(DEVICE).content).count == 1
    assert [snapshot.promoted for snapshot in backend.snapshots()] == [True]
    assert backend.roll_back().name == "live"
    assert answer(backend)[1] == "b"
    with pytest.raises(Conflict):
        backend.roll_back()
    for call in (backend.promote, lambda name: answer(backend, snapshot=name)):
        with pytest.raises(NotFound):
            call("tuesday")


def test_bars_and_revocations_reach_old_snapshots(backend):
    tune(backend, gemm(), {"a": 1.0, "b": 2.0, "c": 3.0})
    backend.create_snapshot("old")
    backend.promote("old")
    assert answer(backend)[1] == "a"
    backend.add([result("a", None, gemm(99), outcome="wrong", reproduced=True)])
    assert answer(backend)[1] == "b"
    revocation = Revocation(kind="instance", name=instance("b").id, reason="hangs")
    backend.revoke(revocation)
    assert (answer(backend)[1], answer(backend, snapshot="live")[1]) == ("c", "c")
    assert backend.revocations() == [revocation]
    backend.reinstate(revocation)
    assert answer(backend)[1] == "b"
    with pytest.raises(NotFound):
        backend.revoke(Revocation(kind="instance", name="misspelt"))


def test_a_revoked_node_loses_its_results_and_its_jobs(backend):
    bad = worker("bad")
    tune(backend, gemm(), {"a": 5.0, "b": 9.0})
    tune(backend, gemm(), {"a": 5.0, "b": 1.0}, by=bad)
    tune(backend, gemm(2), {"a": 1.0})
    assert answer(backend)[1] == "b"
    backend.revoke(Revocation(kind="node", name=bad.node))
    assert answer(backend) == ("measured", "a")
    assert {m.node for m in backend.measurements(MeasurementQuery())} == {"node-w1"}
    assert [job.problem for job in backend.list_jobs(state="queued")] == [gemm()]
    with pytest.raises(Forbidden, match="revoked"):
        backend.claim(bad)


def test_a_snapshot_is_sent_only_when_it_has_changed(backend):
    tune(backend, gemm(), {"a": 1.0})
    served = backend.snapshot(DEVICE)
    tune(backend, gemm(), {"a": 1.0}, by=worker("w3", device="gfx90a-104"))
    assert backend.snapshot(DEVICE, etag=served.etag) is None
    tune(backend, gemm(2), {"a": 1.0})
    assert len(load_snapshot(backend.snapshot(DEVICE, etag=served.etag).content).keys(DEVICE)) == 2
    assert list(load_snapshot(backend.snapshot(DEVICE, problem=gemm(2)).content).keys(DEVICE)) == [gemm(2).key]


def test_an_imported_library_answers_new_shapes_as_the_import_returns_and_is_fitted_when_needed(new_database, tmp_path):
    url = new_database("sqlite")
    path = tmp_path / "timings.csv"
    path.write_text("m,n,k,dtype,instance,time_us\n16,512,256,fp64,a,2\n32,512,256,fp64,a,3\n")
    with closing(Service.open(url, settings=SETTINGS)) as unfitting:
        with closing(Service.open(url, settings=Settings(refit=True))) as command:
            command.import_file(path, ImportOptions(device="gfx942-304"))
        assert answer(unfitting, gemm(48)) == ("default", "a")
        assert due(unfitting.replica.live) == [("gfx942-304", "gemm")]
        ragged, scaled = unfitting.select(DEVICE, [gemm(7), gemm(dtype="fp32")], Filters(library=("custom",)))
        assert "as aligned as" in ragged["detail"]
        assert scaled["detail"].endswith("there are results for dtype=fp64")
        with closing(Service.open(url, settings=Settings(refit=True))) as command:
            assert answer(command, gemm(48), device="gfx942-80") == ("predicted", "a")
