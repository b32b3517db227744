"""The vLLM plug-in from outside. in_engine.py has the tests that need the engine."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from rigs.configs import KNOWN, REAL, calls, only
from rigs.manual import ROOT, installed
from tilepick.client.vllm import register
from tilepick.kernels import vllm_engine


def test_it_imports_nothing_while_its_variable_is_unset():
    script = "import sys; from tilepick.client.vllm import register; register(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert {name for name in modules if name.startswith(("tilepick.", "torch", "numpy"))} == {
        "tilepick.client",
        "tilepick.client.vllm",
    }


def test_another_release_is_left_alone(monkeypatch, caplog):
    monkeypatch.setenv("TILEPICK_VLLM", "model.snapshot")
    monkeypatch.setattr(vllm_engine, "release", lambda: "0.360.1")
    register()
    assert caplog.messages == ["tilepick is off: it is made for vLLM 0.36, and this is 0.360.1"]


def test_a_setting_that_changes_vllms_kernels_makes_another_installation(monkeypatch):
    def installation(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return vllm_engine.installation.__wrapped__()

    assert installation() == installation(VLLM_LOGGING_LEVEL="DEBUG") != installation(VLLM_ROCM_USE_AITER="1")


def test_tune_leaves_out_what_the_plug_in_leaves_to_vllm():
    def tuned(config, **options):
        return calls(config, tokens=2, device="sm90-132", engine="vllm", **options)

    deepseek = tuned(REAL["deepseek-v3"], tensor_parallel=8)
    assert not only("attention", deepseek) and not [key for key in only("gemm", deepseek) if "n=256," in key]
    assert sorted("routing=given" in key for key in only("moe", deepseek)) == [False, True]
    (shared_out,) = only("moe", tuned(KNOWN["qwen3_moe"], tensor_parallel=2, expert_parallel=True))
    assert "routing=given" in shared_out and "local_experts" in shared_out
    assert not only("moe", tuned(REAL["gpt-oss"]))


def test_over_an_fp8_cache_tune_has_fp8_queries_and_no_cache_write():
    plain, narrow = (
        calls(KNOWN["llama"], tokens=2, device="sm90-132", engine="vllm", fp8_cache=each) for each in (False, True)
    )
    assert only("kv_write", plain) and not only("kv_write", narrow)
    assert ["dtype=fp8" in key for key in only("attention", narrow)] == [True] * 4


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_in_the_real_engine(tmp_path):
    if find_spec("vllm") is None:
        pytest.skip("needs vLLM")
    environment = os.environ | installed(tmp_path, (ROOT / "pyproject.toml").read_text(), tmp_path)
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "--show-capture=no",
        f"--basetemp={tmp_path / 'runs'}",
    ]
    # Not from the root, where our folder `kernels` would hide the package of that name that Transformers imports.
    done = subprocess.run(
        [*command, Path(__file__).with_name("in_engine.py")],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
