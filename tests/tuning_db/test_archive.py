import gzip
import io
import tracemalloc
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rigs.service import DEVICE, SETTINGS, gemm, instance, result, tune, worker
from tilepick.api.service import Service
from tilepick.dispatcher.records import ImportOptions, MeasurementQuery, Revocation
from tilepick.dispatcher.refusals import Refused, TooLarge
from tilepick.kernels.errors import TilepickError
from tilepick.tuning_db import archive


def fill(service):
    tune(service, gemm(), {"a": 1.1, "b": 2.0, "c": 0.5})
    service.add([result("d\\\t", 0.1 + 0.2, gemm(2), samples_us=(0.3, 0.31), error=0.25, detail="x\n'")])
    service.revoke(Revocation(kind="instance", name=instance("c").id))
    service.create_snapshot("first")
    service.promote("first")
    service.create_token("ci", "admin")
    service.submit(DEVICE, {gemm(3): 1, gemm(4): 7})
    return service.claim(worker())


def exported(service):
    out = io.BytesIO()
    service.export_database(out)
    return out.getvalue()


def load(service, content, **options):
    return service.import_stream(io.BytesIO(content), "export.gz", ImportOptions(**options))


@pytest.mark.parametrize(
    "kinds", [("sqlite", "postgresql"), ("postgresql", "sqlite"), ("sqlite", "sqlite")], ids="-".join
)
def test_a_whole_database_moves_without_loss(kinds, new_database):
    source, target = (Service.open(new_database(kind), settings=SETTINGS) for kind in kinds)
    with closing(source), closing(target):
        lease = fill(source)
        content = exported(source)
        assert load(target, content, with_tokens=True).added == 4
        assert gzip.decompress(exported(target)) == gzip.decompress(content)
        assert target.snapshot(DEVICE) == source.snapshot(DEVICE)
        assert load(target, content, with_tokens=True).duplicates == 4
        # Work goes on where it stood, and new rows get new ids.
        assert target.report(lease, 0, [result("e", 1.0, lease.job.problem)]).added == 1
        tune(target, gemm(5), {"f": 1.0}, by=worker("w2", toolchain="new"))


def test_an_export_merges_into_a_database_in_use_and_its_tokens_stay_out(backend, new_database, tmp_path):
    path = tmp_path / "export.gz"
    with closing(Service.open(new_database("sqlite"), settings=SETTINGS)) as source:
        fill(source)
        path.write_bytes(exported(source))
    tune(backend, gemm(9), {"z": 1.0})
    imported = backend.import_file(path)
    assert imported.added == 4
    assert "--with-tokens" in imported.summary[-1]
    assert "ci" not in [token.name for token in backend.tokens()]
    assert [each["instance"]["name"] for each in backend.select(DEVICE, [gemm(), gemm(9)])] == ["a", "z"]
    assert b'"measurements": 5' in gzip.decompress(exported(backend))


def test_a_damaged_export_imports_nothing(service, new_database):
    with closing(Service.open(new_database("sqlite"), settings=SETTINGS)) as source:
        fill(source)
        content = exported(source)
    lines = gzip.decompress(content).splitlines(keepends=True)
    cut = st.integers(1, len(content) - 1).map(lambda end: content[:end])
    gap = st.integers(1, len(lines) - 1).map(lambda index: b"".join(lines[:index] + lines[index + 1 :]))

    @settings(max_examples=25, deadline=None, derandomize=True, database=None)
    @given(cut | gap | st.just(b"".join(lines).replace(b'"schema": "0', b'"schema": "9')))
    def check(damaged):
        with pytest.raises(TilepickError):
            load(service, damaged)
        assert list(service.measurements(MeasurementQuery())) == service.snapshots() == []

    check()


HEADER = b'{"format": "tilepick database", "schema": "0001"}\n'


@pytest.mark.parametrize(
    ("start", "filler", "refusal"),
    [
        (b"", b" ", "over the limit of 64 MiB"),
        (b'{"table": "snapshots", "rows": [', b"[],", "3,000,000 values"),
        (b"", b"\n", "damaged"),
    ],
    ids=["one long line", "many values", "blank lines"],
)
def test_a_small_file_that_unpacks_to_gigabytes_is_refused_in_little_memory(new_database, start, filler, refusal):
    bomb = gzip.compress(HEADER + start) + gzip.compress(filler * (1 << 20)) * 5000
    with closing(Service.open(new_database("sqlite"), settings=SETTINGS)) as service:
        tracemalloc.start()
        try:
            with pytest.raises(Refused, match=refusal):
                load(service, bomb)
            assert tracemalloc.get_traced_memory()[1] < 100 << 20
        finally:
            tracemalloc.stop()


def test_a_snapshots_line_may_be_longer_and_only_an_upload_has_a_limit_in_all(new_database, monkeypatch, tmp_path):
    source, target = (Service.open(new_database("sqlite"), settings=SETTINGS) for _ in range(2))
    with closing(source), closing(target):
        source.add(result("a", 1.0, gemm(m)) for m in range(1, 200))
        source.create_snapshot("large")
        monkeypatch.setattr(archive, "_LINE_ROWS", 10)
        monkeypatch.setattr(archive, "MAX_LINE_BYTES", 2000)
        monkeypatch.setattr("tilepick.api.service.results.MAX_BYTES", 10_000)
        (tmp_path / "export").write_bytes(exported(source))
        with pytest.raises(TooLarge, match="10,000 bytes"):
            load(target, exported(source))
        assert target.import_file(tmp_path / "export").added == 199
        assert target.snapshot(DEVICE, "large") == source.snapshot(DEVICE, "large")


def test_others_can_write_while_an_imported_file_is_being_read(service):
    def write_meanwhile(_):
        written.append(service.add([result("b", 1.0, gemm(len(written) + 1))]).added)

    written = []
    table = io.BytesIO(b"m,n,k,dtype,instance,time_us\n1,1,1,bf16,a,1\n" + b"\n" * 5000)
    assert service.import_stream(table, "a.csv", ImportOptions(device=DEVICE), write_meanwhile).added == 1
    assert written == [1, 1]
