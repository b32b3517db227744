"""import, export and coverage."""

import csv
import gzip
import json
import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rigs import samples
from rigs.cli import tilepick
from rigs.samples import results, workload
from tilepick.api.service import Service
from tilepick.dispatcher.records import ImportOptions, MeasurementQuery
from tilepick.kernels.errors import TilepickError
from tilepick.tuning_db import results as storage

DEVICE = ("--device", "gfx942-304")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TILEPICK_DB", f"sqlite:///{tmp_path}/db")
    monkeypatch.setenv("TILEPICK_REFIT", "0")
    monkeypatch.delenv("TILEPICK_URL", raising=False)
    for name, text in (samples.RESULTS | samples.WORKLOADS).items():
        (tmp_path / name).write_text(text)
    return tmp_path


def winners(text):
    return {(m.device, m.problem, m.instance, m.time_us) for m in results(text)[0] if m.outcome == "ok"}


def test_an_import_is_served_and_repeatable():
    first, again = (json.loads(tilepick("import", *samples.RESULTS, *DEVICE, "--json").out) for _ in range(2))
    assert (
        [report["added"] for report in first] == [report["duplicates"] for report in again] == [4, 2, 3, 5, 2, 4, 1, 2]
    )
    assert not any(report["added"] for report in again)
    answer = tilepick("select", "gemm:m=1000,n=3000,k=500,dtype=fp8_fnuz", "--device", "gfx942-304-mi300x").out
    assert "80.00 us  ck/DeviceGemmXdlUniversal" in answer and "imported" in answer and "32x128x64" not in answer


def test_one_bad_file_imports_none():
    failed = tilepick("import", "aiter", "timings", check=False)
    assert failed.code == 1 and "timings: does not name its GPU" in failed.err
    assert "no result" in tilepick("export", "--format", "aiter", check=False).err


@settings(max_examples=30, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.integers(1, 400))
def test_a_file_that_fails_late_leaves_nothing(folder, monkeypatch, missing):
    monkeypatch.setattr(storage, "BATCH_ROWS", 50)
    monkeypatch.setattr("tilepick.formats.source.HEAD_CHARACTERS", 100)
    rows = "".join(f"{m},64,64,fp16,{'k' * 40}{m % 7},{m}.5\n" for m in range(1, 400))
    (folder / "cut").write_bytes(gzip.compress(f"m,n,k,dtype,instance,time_us\n{rows}".encode())[:-missing])
    service = Service.open(os.environ["TILEPICK_DB"])
    with pytest.raises(TilepickError, match="cut short"):
        service.import_file(folder / "cut", ImportOptions(device="gfx942-304"))
    assert list(service.measurements(MeasurementQuery())) == []
    service.close()


@pytest.mark.parametrize("kind", ["tunableop", "hipblaslt"])
def test_a_file_of_winners_comes_back_unchanged(kind):
    tilepick("import", "aiter", "tunableop", "hipblaslt", *DEVICE)
    exported, original = tilepick("export", "--format", kind).out.splitlines(), samples.RESULTS[kind].splitlines()
    assert exported[:5] == original[:5] and sorted(exported) == sorted(original)


def test_aiter_gets_one_winner_a_key_in_its_own_tables(folder):
    (folder / "slower").write_text(samples.AITER.replace("12.5625", "20").replace("9.25", "30").replace("_v3", "_v1"))
    tilepick("import", "slower", "aiter", "aiter_bf16", "timings", *DEVICE)
    assert "--aiter-table" in tilepick("export", "--format", "aiter", "--unmerged", check=False).err
    tilepick("export", "--format", "aiter", "--unmerged", "--out", "tables")
    for name, text in (("a8w8_tuned_gemm.csv", samples.AITER), ("bf16_tuned_gemm.csv", samples.AITER_BF16)):
        exported = (folder / "tables" / name).read_text()
        assert winners(exported) == winners(text)
        up_to_the_time = {line.rsplit(",", 4)[0] for line in exported.splitlines()}
        assert up_to_the_time <= {line.rsplit(",", 4)[0] for line in text.splitlines()}
        assert len(exported.splitlines()) == 3


def test_an_aiter_export_keeps_every_row_that_aiter_ships_and_nothing_beats(folder, monkeypatch):
    def table(*rows, first="gfx942,304"):
        lines = [f"{first},{m},64,64,ck,1,0,{us},a8w8_blockscale_{kernel},1,1,0.0\n" for m, kernel, us in rows]
        device = "gfx,cu_num" if "gfx" in first else "cu_num"
        return f"{device},M,N,K,libtype,kernelId,splitK,us,kernelName,tflops,bw,errRatio\n" + "".join(lines)

    configs = folder / "site" / "aiter" / "configs"
    (configs / "model_configs").mkdir(parents=True)
    shipped = [(1, "only", 5), (2, "slower", 9), (3, "faster", 2), (4, "retimed", 1), (5, "pinned", 0), (6, "hangs", 1)]
    (configs / "a8w8_blockscale_tuned_gemm.csv").write_text(table(*shipped))
    older = table((2, "slower", 8), (7, "of_a_model", 5), first="304")
    (configs / "model_configs" / "a8w8_blockscale_tuned_gemm_llama.csv").write_text(older)
    (configs / "model_configs" / "a8w8_blockscale_untuned_gemm_llama.csv").write_text("M,N,K\n9,64,64\n")
    (folder / "new").write_text(table(*((m, "ours", 4) for m in (2, 3, 4, 5, 8)), (4, "retimed", 6), (6, "hangs", 1)))
    tilepick("import", "new")
    (hanging,) = results(table((6, "hangs", 1)))[0]
    tilepick("revoke", "--instance", hanging.instance.id)

    refused = tilepick("export", "--format", "aiter", check=False)
    assert "aiter is not installed" in refused.err and (refused.code, refused.out) == (1, "")
    assert "holds none" in tilepick("export", "--format", "aiter", "--aiter-configs", "site", check=False).err
    named = tilepick("export", "--format", "aiter", "--aiter-configs", configs)
    monkeypatch.syspath_prepend(folder / "site")
    assert tilepick("export", "--format", "aiter") == named and "AITER_REBUILD=1" in named.err
    rows = sorted(csv.DictReader(named.out.splitlines()), key=lambda row: row["M"])
    assert {(row["gfx"], row["cu_num"]) for row in rows} == {("gfx942", "304")}
    kept = " ".join(f"{row['M']}:{row['kernelName'].removeprefix('a8w8_blockscale_')}" for row in rows)
    assert kept == "1:only 2:ours 3:faster 4:ours 5:pinned 7:of_a_model 8:ours"


def test_an_export_holds_one_release(folder):
    (folder / "newer").write_text(samples.HIPBLASLT.replace("0a1b2c3d", "ffff").replace(",104,", ",900,"))
    tilepick("import", "hipblaslt", "newer")
    newest = tilepick("export", "--format", "hipblaslt")
    assert newest.out == (folder / "newer").read_text() and "0a1b2c3d" in newest.err
    assert tilepick("export", "--format", "hipblaslt", "--release", "0a1b").out == samples.HIPBLASLT


def test_a_timings_export_keeps_any_problem_and_no_formula(folder):
    text = samples.TIMINGS.replace("small", "=1+1")
    (folder / "timings").write_text(text)
    tilepick("import", "timings", "find_db", *DEVICE)
    exported = tilepick("export", "--format", "timings").out
    assert winners(exported) == winners(text) | winners(samples.FIND_DB)
    assert ",'=1+1," in exported


def test_untuned_lists_leave_out_what_is_tuned_and_start_with_the_most_time(folder):
    (folder / "wanted").write_text("M,N,K,calls\n1,64,64,1\n100,200,20,9\n4096,4096,4096,2\n")
    tilepick("import", "tunableop", *DEVICE)
    assert tilepick("export", "--format", "tunableop-untuned", "wanted", *DEVICE).out.splitlines() == [
        "GemmTunableOp_BFloat16_TN,tn_4096_4096_4096_ld_4096_4096_4096",
        "GemmTunableOp_BFloat16_TN,tn_64_1_64_ld_64_64_64",
    ]
    (folder / "lists").mkdir()
    tilepick("export", "--format", "aiter-untuned", "log", *DEVICE, "--out", "lists")
    listed = {
        key
        for path in (folder / "lists").iterdir()
        for key in workload(path.read_text(), path.name, device=DEVICE[1])[0]
    }
    assert listed == {key for key in workload(samples.LOG, device=DEVICE[1])[0] if "layout" not in key}


def test_coverage_ranks_by_time_at_stake(folder):
    (folder / "wanted").write_text("M,N,K,calls\n8,64,64,1\n100,200,20,9\n512,512,512,5000\n")
    tilepick("import", "tunableop", *DEVICE)
    report = json.loads(tilepick("coverage", "wanted", *DEVICE, "--json").out)
    assert [each["problem"][:10] for each in report["problems"] if each["is_miss"]] == ["gemm:m=512", "gemm:m=8,n"]
    assert report["sources"]["imported"] == {"problems": 1, "calls": 9, "time_us": pytest.approx(9 * 35.1)}
    assert "Worth tuning next (2)" in tilepick("coverage", "wanted", *DEVICE).out


def test_coverage_fits_no_predictor_and_says_so(monkeypatch):
    monkeypatch.delenv("TILEPICK_REFIT")
    tilepick("import", "tunableop", *DEVICE)
    assert "not fitted" not in tilepick("coverage", "tunableop", *DEVICE).err
    for _ in range(2):
        assert "predictor of gemm is not fitted" in tilepick("coverage", "--gemm", "8x64x64", *DEVICE).err
    tilepick("select", "--gemm", "8x64x64", *DEVICE)
    assert "not fitted" not in tilepick("coverage", "--gemm", "8x64x64", *DEVICE).err


def test_coverage_with_no_workload_ranks_the_misses():
    assert "no miss" in tilepick("coverage", *DEVICE, check=False).err
    tilepick("select", "--gemm", "8x64x64", *DEVICE)
    assert "gemm:m=8,n=64,k=64,dtype=bf16" in tilepick("coverage", *DEVICE).out


def test_a_config_gives_ranges_and_a_list_for_another_tuner_their_powers_of_two():
    def keys(*options):
        report = json.loads(tilepick("coverage", "config", *options, *DEVICE, "--json").out)
        return {each["problem"] for each in report["problems"]}

    assert "gemm:m=1..8192,n=768,k=512,dtype=fp16" in keys()
    assert {"gemm:m=3,n=768,k=512,dtype=fp16", "gemm:m=8..32,n=768,k=512,dtype=fp16"} <= keys("--tokens", "3,8..32")
    assert "tokens" in tilepick("coverage", "config", "--tokens", "9..2", *DEVICE, check=False).err
    listed = tilepick(
        "export", "--format", "aiter-untuned", "--aiter-table", "bf16", "config", *DEVICE
    ).out.splitlines()
    assert {int(row.split(",")[0]) for row in listed if ",768,512," in row} == {1 << power for power in range(14)}


def test_a_config_takes_the_tensor_parallel_size():
    report = json.loads(tilepick("coverage", "config", "--tp", "2", "--tokens", "4", *DEVICE, "--json").out)
    assert any("hidden=512,intermediate=768," in each["problem"] for each in report["problems"])


def test_a_whole_database_moves(folder):
    tilepick("import", "hipblaslt")
    tilepick("export", "--out", "all")
    other = ("--db", f"sqlite:///{folder}/other")
    tilepick("import", "all", *other)
    assert tilepick("export", "--format", "hipblaslt", *other).out == samples.HIPBLASLT
    for command in (["import", "aiter", "all"], ["evaluate", "all"], ["coverage", "all", *DEVICE]):
        assert "all: is a whole database" in tilepick(*command, check=False).err


def test_a_long_list_of_devices_is_refused_and_not_cut_short():
    devices = ",".join(f"gfx942-{units}" for units in range(100, 130))
    assert "error: device:" in tilepick("import", "hipblaslt", "--device", devices, check=False).err
