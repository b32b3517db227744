import csv
import json

import pytest

from rigs.cli import tilepick
from tilepick.kernels.instance import foreign_instance
from tilepick.kernels.measurement import Measurement
from tilepick.kernels.ops.gemm import Gemm
from tilepick.kernels.targets import TARGETS
from tilepick.profiler import suite
from tilepick.profiler.bench import Ceilings, Contest, summarise
from tilepick.profiler.suite import standard_suite


def test_bench_prints_and_saves_a_row_a_problem(tmp_path):
    path = tmp_path / "bench.csv"
    arguments = ["--gemm", "8x64x64", "--gemm", "96x64x64", "gemm:m=8,n=8,k=8,dtype=fp64"]
    finished = tilepick("bench", *arguments, "--device", "cpu", "--csv", path, check=False)
    assert finished.code == 1 and "1 of 3 problems have no time of ours" in finished.err
    assert "gemm, M <= 64" in finished.out and "gemm, 64 < M <= 512" in finished.out
    rows = list(csv.DictReader(path.read_text().splitlines()))
    assert [row["problem"] for row in rows] == [f"gemm:m={m},n=64,k=64,dtype=bf16" for m in (8, 96)]
    assert all(
        float(row["ours_us"]) > 0 and float(row["floor_us"]) > 0 and row["instance"] in finished.out for row in rows
    )


@pytest.mark.slow
def test_the_suite_ends_in_one_table_and_a_file_that_imports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(suite, "_HOST", suite._HOST[:1])  # the others add only compiling
    report = tilepick("bench", "--device", "cpu").out
    (export,) = tmp_path.iterdir()
    assert export.name in report and "geometric means" not in report
    db = ["--db", f"sqlite:///{tmp_path}/elsewhere.db"]
    tilepick("import", export, *db)
    for problem in standard_suite(TARGETS["x86v3"]):
        answer = json.loads(tilepick("select", problem.key, "--device", "cpu", "--json", *db).out)
        assert answer["source"] == "measured" and problem.key in report


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx950", "gfx1201", "sm90"])
def test_the_suite_runs_on_the_matrix_cores(arch):
    for problem in standard_suite(TARGETS[arch]):
        kernels = problem.kernels(TARGETS[arch])
        assert any(kernel.traits.get("atom") != "fma" and kernel.supports(problem) for kernel in kernels), problem


def test_means_are_geometric_and_skip_what_the_vendor_did_not_run():
    def timed(m, ours_us, vendor_us):
        problem = Gemm(m=m, n=1000, k=1000, dtype="bf16")
        ours, vendor = (
            time_us
            and Measurement("sm90-132", problem, foreign_instance("x", "gemm", "x"), "ok", "final", "p", time_us)
            for time_us in (ours_us, vendor_us)
        )
        return Contest(problem, ours, vendor, [])

    ceilings = Ceilings(bytes_per_us=1e12, flops_per_us={"bf16": 2e6})  # the floor is M microseconds
    (row,) = summarise([timed(1, 2, 16), timed(2, 4, 2), timed(4, 8, None)], ceilings)
    assert (row.count, row.speedup, row.worst_speedup, row.over_floor) == pytest.approx((3, 2, 0.5, 2))
