"""The ckProfiler and hipblaslt-bench providers against stand-ins, and the manual's provider."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from rigs import amd_tools, samples
from rigs.cli import tilepick
from rigs.manual import installed
from tilepick.api.service import Service
from tilepick.formats.ck_commands import commands
from tilepick.kernels.cache import CodeCache
from tilepick.kernels.device import parse_device
from tilepick.kernels.problem import parse_key
from tilepick.kernels.runtimes import LocalDevice
from tilepick.profiler.errors import Stopped
from tilepick.profiler.providers import Site, installed_providers
from tilepick.profiler.providers.ck import CkProvider
from tilepick.profiler.providers.hipblaslt import HipblasltProvider
from tilepick.profiler.tuner import Tuner

ROOT = Path(__file__).parents[2]
MI300X = LocalDevice(parse_device("gfx942-304-mi300x"), 1)
LINEAR = "gemm:m=100,n=200,k=20,dtype=bf16"
CONV = "conv:n=2,c=32,h=14,w=12,k=64,filter_h=3,filter_w=5,stride_h=2,pad_h=1,pad_w=2,groups=4,dtype=fp16"
CK_COMMANDS = {
    LINEAR: "gemm_universal 2 1 1 1 0 1 100 200 20 20 20 200 0 5 1000 512",
    "gemm:m=9,n=16,k=32,dtype=fp8_fnuz,layout=rrr,lda=48": "gemm_universal 7 0 1 1 0 1 9 16 32 48 16 16 0 5 1000 512",
    "gemm:m=8,n=16,k=32,dtype=fp16,layout=crr": "gemm 1 2 1 1 0 1 8 16 32 8 16 16 5 30",
    # gemm_universal would swap these M and N.
    "gemm:m=16,n=12,k=32,dtype=fp16": "gemm 1 1 1 1 0 1 16 12 32 32 32 12 5 30",
    "gemm:m=4,n=8,k=16,dtype=fp32,layout=crr,batch=3": "batched_gemm 0 2 1 1 0 1 4 8 16 4 8 8 64 128 32 3",
    "grouped_gemm:groups=2,m=16,n=8,k=16,dtype=fp16": "grouped_gemm 1 1 1 1 0 1 8,8 8,8 16,16 16,16 16,16 8,8 1,2,4,8",
    CONV: "grouped_conv_fwd 1 1 0 1 1 0 1 2 4 2 16 8 3 5 14 12 2 1 1 1 1 2 1 2",
}


@pytest.fixture
def calls(tmp_path, monkeypatch):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "4,6")
    monkeypatch.setenv("HIPBLASLT_TUNING_FILE", "the user's")
    return amd_tools.install(tmp_path, monkeypatch)


def measure(provider, key, stop=None):
    site = Site(MI300X, CodeCache(), stop or threading.Event())
    assert provider.measures(parse_key(key), site)
    return list(provider.measure(parse_key(key), site))


def best(found):
    return min((m for m in found if m.outcome == "ok"), key=lambda m: m.time_us)


@pytest.mark.parametrize("key", CK_COMMANDS)
def test_cks_wrong_best_never_wins_and_its_log_imports_to_the_same_results(calls, key):
    found = measure(CkProvider(), key)
    assert calls.read_text() == f"6 {CK_COMMANDS[key]}\n"
    assert {m.instance.traits["block_m"] for m in found if m.outcome == "wrong"} == {32}
    assert {m.instance.traits["block_m"] for m in found if m.outcome == "ok"} == {128}
    assert len({m.instance.id for m in found}) == len(found)
    traits = best(found).instance.traits
    assert (traits["variant"], traits["split_k"] * best(found).time_us) == (1, 40)

    command = f"ckProfiler {CK_COMMANDS[key]}"
    log = subprocess.run(command.split(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
    for text in [f"+ {command}\n{log}", *([log] if "ckProfiler gemm" in command else [])]:
        assert [(m.problem, m.instance, m.time_us) for m in samples.results(text * 2)[0]] == [
            (m.problem, m.instance, m.time_us) for m in found * 2
        ]


@pytest.mark.parametrize(
    "key",
    [
        LINEAR + ",epilogue=bias",
        LINEAR + ",out_dtype=fp32",
        "gemm:m=8,n=8,k=8,dtype=fp8",
        "gemm:m=65536,n=65536,k=8,dtype=fp16",
        CONV + ",direction=backward_data",
        "attention:seq_q=8,seq_kv=8,heads=1,head_dim=64,dtype=fp16",
    ],
)
def test_ck_is_not_asked_for_another_problem_than_ours(key):
    assert commands(parse_key(key), lambda dtype: dtype.replace("fp8", "fp8_fnuz"), 512) == []


def test_neither_runs_where_it_is_missing_or_the_gpu_is_not_amds(calls, monkeypatch):
    def measuring(local):
        return [
            each.measures(parse_key(LINEAR), Site(local, CodeCache())) for each in (CkProvider(), HipblasltProvider())
        ]

    assert measuring(LocalDevice(parse_device("sm90-132"))) == [False, False]
    monkeypatch.setenv("PATH", "/nowhere")
    monkeypatch.setenv("ROCM_PATH", "/nowhere")
    assert measuring(MI300X) == [False, False]


def test_a_crash_keeps_only_what_was_verified(calls, monkeypatch, caplog):
    monkeypatch.setenv("STAND_IN_FAULT", "crash")
    assert [(m.outcome, m.time_us) for m in measure(CkProvider(), CONV)] == [("ok", 80), ("wrong", None)]
    assert "exited with 134" in caplog.text


def test_a_hang_ends_at_the_deadline_or_on_request(calls, monkeypatch, caplog):
    monkeypatch.setenv("STAND_IN_FAULT", "hang")
    (stop := threading.Event()).set()
    with pytest.raises(Stopped):
        measure(CkProvider(), CONV, stop)
    monkeypatch.setenv("TILEPICK_TOOL_TIMEOUT_S", "0.3")
    assert all(m.time_us != 40 for m in measure(CkProvider(), CONV))
    assert "ran for over 0.3 s" in caplog.text


def test_hipblaslt_keeps_verified_finalists_with_its_own_choice_among_them(calls, monkeypatch):
    monkeypatch.setenv("STAND_IN_FAULT", "crash")
    key = "gemm:m=32,n=64,k=16,dtype=fp8_fnuz,scale_a=row,scale_b=tensor,epilogue=bias+gelu_tanh,lda=48"
    found = measure(HipblasltProvider(), key)
    outcomes = [(m.instance.traits["solution_index"], m.outcome, len(m.samples_us)) for m in found]
    assert outcomes == [(101, "wrong", 0), *((index, "ok", 7) for index in (100, 102, 104, 105, 106))]
    assert best(found).instance.traits.items() >= {"block_m": 64, "block_n": 128, "split_k": 2}.items()
    assert calls.read_text().startswith("6 -m 64 -n 32 -k 16 --lda 16 --ldb 48 --ldc 64 ")
    assert not HipblasltProvider().measures(parse_key(LINEAR + ",epilogue=swiglu"), Site(MI300X, CodeCache()))


def test_a_user_gets_better_files_than_they_brought(calls, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEPICK_DB", f"sqlite:///{tmp_path}/db")
    monkeypatch.setenv("TILEPICK_REFIT", "0")
    for name in ("hipblaslt", "tunableop"):
        (tmp_path / name).write_text(samples.RESULTS[name])
        tilepick("import", tmp_path / name, "--device", "gfx942-304")
    service = Service.open(os.environ["TILEPICK_DB"])
    with Tuner(MI300X, CodeCache(), installed_providers(["ck", "hipblaslt"])) as tuner:
        service.add(m for group in tuner.tune(parse_key(LINEAR)) for m in group)
    service.close()
    device = ("--device", MI300X.device.name)

    overrides = tilepick("export", "--format", "hipblaslt", *device).out
    assert [m.instance.traits["solution_index"] for m in samples.results(overrides)[0]] == [102, 77]
    assert overrides.splitlines()[1] == samples.HIPBLASLT.splitlines()[1]
    expected = samples.TUNABLEOP.replace("Gemm_Hipblaslt_104,0.0351", "Gemm_Hipblaslt_102,0.02")
    assert tilepick("export", "--format", "tunableop", *device).out.splitlines()[:6] == expected.splitlines()[:6]
    assert '"split_k": 2' in tilepick("select", LINEAR, *device, "--library", "ck", "--json").out


@pytest.mark.parametrize(("release", "solution"), [("new", 102), ("old", 104)])
def test_pytorch_gets_no_solution_that_may_need_more_workspace_than_it_gives(
    calls, tmp_path, monkeypatch, release, solution
):
    monkeypatch.setenv("STAND_IN_FAULT", release)
    monkeypatch.setenv("TILEPICK_DB", f"sqlite:///{tmp_path}/db")
    monkeypatch.setenv("TILEPICK_REFIT", "0")
    (tmp_path / "theirs").write_text(samples.TUNABLEOP)
    tilepick("import", tmp_path / "theirs", "--device", "gfx942-304")
    service = Service.open(os.environ["TILEPICK_DB"])
    service.add(measure(HipblasltProvider(), LINEAR))
    service.close()
    exported = tilepick("export", "--format", "tunableop", "--device", MI300X.device.name)
    assert f",Gemm_Hipblaslt_{solution}," in exported.out and "Gemm_Hipblaslt_108" not in exported.out
    assert ("more workspace" in exported.err) == (release == "old")


def test_the_manual_shows_the_example_as_it_is():
    manual = (ROOT / "docs/providers.md").read_text()
    assert (ROOT / "examples/provider/split_k_provider.py").read_text() in manual


@pytest.mark.slow
def test_the_manuals_provider_is_found_verified_and_served(tmp_path):
    pytest.importorskip("torch")
    example = ROOT / "examples/provider"
    environment = os.environ | installed(tmp_path, (example / "pyproject.toml").read_text(), example)
    environment["TILEPICK_DB"] = f"sqlite:///{tmp_path}/db"
    command = ["tune", "--gemm", "8x64x512", "--dtype", "fp32", "--device", "cpu", "--library", "split_k"]
    done = subprocess.run(
        [sys.executable, "-m", "tilepick.cli.main", *command], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0 and "split_k/split_k_" in done.stdout, done.stderr
