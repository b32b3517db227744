"""What 0.1.0 stored. That release wrote the files in saved/0.1.0, from part of a real run on an H100.

They hold two tuned problems, a promoted snapshot, and a revocation of the first problem's winner. The spool holds a
third problem's results, whose job is still running.
"""

import gzip
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from rigs.releases import edit_launches, edit_sources, same_code
from rigs.service import SETTINGS, result
from tilepick.api.service import Service
from tilepick.client import Dispatcher
from tilepick.dispatcher.archive import unpacked
from tilepick.dispatcher.records import Filters, MeasurementQuery, Revocation
from tilepick.dispatcher.results import RECORD
from tilepick.dispatcher.storage import load_snapshot
from tilepick.kernels.device import parse_device
from tilepick.kernels.problem import parse_key
from tilepick.kernels.released import launched_as_released
from tilepick.profiler.daemon.spool import Spool

SAVED = Path(__file__).parent / "saved/0.1.0"
H100 = "sm90-132-h100"
PROBLEMS = [parse_key(f"gemm:m={m},n=4096,k=4096,dtype=bf16") for m in (1, 16, 64)]
WINNERS = [
    "gemm_bf16_hopper_16x64x128_s5_w4_k2_single_block_swap_stream",
    "gemm_bf16_hopper_16x64x128_s5_w4_k2_single_block_swap_stream_deep",
    "gemm_bf16_hopper_64x32x128_s9_w4_single_async_stream_deep",
]
REVOKED = "gemm_bf16_hopper_8x64x256_s6_w4_k2_single_block_swap_eager_stream_deep"
REVOKED_AS = "49e7dbf72140ce37637f"
KERNELS = {kernel.name: kernel for kernel in PROBLEMS[0].kernels(parse_device(H100).target)}


@pytest.fixture(params=["database", "export to sqlite", "export to postgresql", "export merged"])
def opened(request, tmp_path, new_database, monkeypatch):
    edit_sources(monkeypatch)
    url = new_database("postgresql" if "postgresql" in request.param else "sqlite")
    if request.param == "database":
        Path(url.removeprefix("sqlite:///")).write_bytes(gzip.decompress((SAVED / "h100.db.gz").read_bytes()))
    with closing(Service.open(url, settings=SETTINGS)) as service:
        if request.param == "export merged":
            service.add([result("a", 1.0)])
        if request.param != "database":
            service.import_file(SAVED / "h100.export.gz")
        yield service


def answers(service, snapshot="live", problems=PROBLEMS[:2]):
    return [(a["source"], a["instance"]["name"]) for a in service.select(H100, problems, Filters(snapshot=snapshot))]


def build(service):
    service.add_builds(same_code(service.measurements(MeasurementQuery(library="tilepick"))))


@pytest.mark.parametrize("snapshot", ["live", "monday"])
def test_its_timings_carry_over_once_the_code_is_known_to_be_the_same(opened, snapshot):
    assert answers(opened, snapshot) == [("stale", name) for name in WINNERS[:2]]
    build(opened)
    assert answers(opened, snapshot) == [("measured", name) for name in WINNERS[:2]]
    (guess,) = opened.select(H100, [PROBLEMS[0].replace(m=3)], Filters(snapshot=snapshot, library="tilepick"))
    assert guess["verified"] and guess["instance"]["name"] != REVOKED


def test_they_do_not_if_the_launch_has_changed(opened, monkeypatch):
    build(opened)
    edit_launches(monkeypatch, type(KERNELS[REVOKED]))
    for answer in opened.select(H100, PROBLEMS[:2]):
        assert (answer["source"], answer["verified"]) == ("stale", False)
        assert "launch has changed" in answer["evidence"]["stale_because"]


def test_the_new_launch_of_block_scales_is_noticed_and_costs_other_gemms_nothing():
    def holds(fields):
        kernels = parse_key(f"gemm:m=16,n=256,k=256,{fields}").kernels(parse_device(H100).target)
        kernel = next(each for each in kernels if each.family == "hopper" and not each.traits["realign"])
        return launched_as_released(kernel, kernel.instance)

    assert holds("dtype=bf16") and holds("dtype=fp8,scale_a=tensor,scale_b=tensor")
    assert not holds("dtype=fp8,scale_a=block128,scale_b=block128")


def test_its_revocation_holds_and_its_id_can_still_be_typed(opened):
    assert [each.name for each in opened.revocations()] == [KERNELS[REVOKED].id]
    opened.reinstate(Revocation(kind="instance", name=REVOKED_AS))
    assert answers(opened)[0][1] == answers(opened, "monday")[0][1] == REVOKED
    assert {each.instance.name for each in opened.measurements(MeasurementQuery(instance=REVOKED_AS))} == {REVOKED}
    opened.revoke(Revocation(kind="instance", name=REVOKED_AS))
    assert answers(opened)[0][1] == WINNERS[0]


@pytest.mark.parametrize("opened", ["database"], indirect=True)
def test_its_spool_is_delivered(opened, tmp_path):
    (tmp_path / "spool").write_bytes(gzip.decompress((SAVED / "h100.spool.gz").read_bytes()))
    with closing(Spool(tmp_path / "spool")) as spool:
        spool.deliver(opened)
    build(opened)
    assert answers(opened, problems=PROBLEMS[2:]) == [("measured", WINNERS[2])]
    assert {job.state for job in opened.list_jobs()} == {"done"}


def test_its_snapshot_file_opens_with_its_winners_and_its_revocation(monkeypatch):
    edit_sources(monkeypatch)
    dispatcher = Dispatcher.load(SAVED / "h100.snapshot")
    assert [(a.source, a.instance.name) for a in map(dispatcher.select, PROBLEMS[:2])] == [
        ("stale", name) for name in WINNERS[:2]
    ]
    assert dispatcher.snapshot.policy.revoked_instances == {KERNELS[REVOKED].id}


@pytest.mark.parametrize("opened", ["database"], indirect=True)
def test_a_caller_that_is_still_on_it_is_sent_the_results_that_it_had(opened):
    def as_it_reads(content):
        with unpacked("snapshot", content) as (header, blocks):
            rows = np.frombuffer(blocks[1], RECORD.descr[:-2]).tolist()
            named = [(at, header["instances"][i], header["origins"][o], *rest) for at, i, o, *rest in rows]
            return repr(named), header["tables"], REVOKED_AS in header["revoked_instances"]

    build(opened)
    for name in ("live", "monday"):
        content = opened.snapshot(H100, name).content
        assert as_it_reads(content) == as_it_reads((SAVED / "h100.snapshot").read_bytes())
        assert Dispatcher(load_snapshot(content), H100).select(PROBLEMS[0]).source == "measured"


def test_ids_of_one_instance_from_before_and_after_an_edit_become_one(new_database):
    path = Path((url := new_database("sqlite")).removeprefix("sqlite:///"))
    path.write_bytes(gzip.decompress((SAVED / "h100.db.gz").read_bytes()))
    with closing(sqlite3.connect(path)) as old, old:
        (row,) = old.execute("SELECT id FROM instances WHERE key = ?", [REVOKED_AS]).fetchone()
        columns = "NULL, 'twin', name, library, op, description"
        twin = old.execute(f"INSERT INTO instances SELECT {columns} FROM instances WHERE id = {row}")
        old.execute(f"UPDATE measurements SET instance_id = {twin.lastrowid} WHERE instance_id = {row} AND time_us > 0")
        old.execute("INSERT INTO revocations VALUES ('instance', 'twin', '', 0)")
    with closing(Service.open(url, settings=SETTINGS)) as service:
        (revocation,) = service.revocations()
        service.reinstate(revocation)
        history = service.measurements(MeasurementQuery(instance=KERNELS[REVOKED].id))
        assert {each.source_hash for each in history} == {REVOKED_AS, "twin"}
