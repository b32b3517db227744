"""A database outlives the package that added an operation or an epilogue, and a replica may be a release behind."""

import httpx
import pytest
from sqlalchemy import update

from rigs.cli import tilepick
from rigs.service import DEVICE, SETTINGS, gemm, serving, tune, worker
from tilepick.api.service import Service
from tilepick.dispatcher.records import MeasurementQuery
from tilepick.tuning_db import schema

STRANGE_KEYS = {1: "rms_norm:rows=1,columns=8,dtype=bf16", 2: "gemm:m=2,n=8,k=8,dtype=bf16,epilogue=leaky"}


@pytest.fixture
def reopened(service, url):
    for m in (1, 2, 3):
        tune(service, gemm(m), {"a": 5.0, "bb": 6.0})
    service.submit(DEVICE, {gemm(1): 1000, gemm(2): 1000, gemm(4): 1}, retune=True)
    with service.database.write() as connection:
        for table in (schema.jobs, schema.problems):
            for m, key in STRANGE_KEYS.items():
                connection.execute(update(table).where(table.c.key == gemm(m).key).values(key=key))
        connection.execute(update(schema.instances).where(schema.instances.c.name == "bb").values(op="rms_norm"))
    again = Service.open(url, settings=SETTINGS)
    yield again
    again.close()


def test_their_jobs_do_not_block_the_queue(reopened):
    assert reopened.claim(worker()).job.problem == gemm(4)
    assert reopened.queue()[0].parked == 2


def test_everything_else_is_still_listed(reopened):
    assert {job.problem for job in reopened.list_jobs()} == {gemm(3), gemm(4)}
    assert [each.problem for _, each in reopened.measurement_page(MeasurementQuery(), 0, 1)] == [gemm(3)]
    assert [each.problem for each in reopened.measurements(MeasurementQuery())] == [gemm(3)] * 2
    with serving(reopened) as address, httpx.Client(base_url=address, timeout=60) as web:
        for path in ("/", "/queue", f"/device?device={DEVICE}", "/v1/jobs", "/v1/instances"):
            assert web.get(path).status_code == 200, path
        assert web.get("/v1/compare/snapshots?before=live&after=live").json()["problems"] == 1


def test_commands_say_how_to_define_their_operation(reopened, url, tmp_path):
    place = "--db", url, "--device", DEVICE
    assert "TILEPICK_OPERATIONS" in tilepick("select", STRANGE_KEYS[1], *place, check=False).err
    assert "left out the results of rms_norm" in tilepick("codegen", "--out", tmp_path, *place, check=False).err
