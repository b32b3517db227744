import subprocess

import pytest

from rigs.cli import tilepick
from rigs.planted import planted
from rigs.processes import TILEPICK
from tilepick.cli import doctor
from tilepick.kernels.ops.gemm import Gemm
from tilepick.kernels.problem import operations
from tilepick.kernels.targets import TARGETS
from tilepick.profiler.checkup import cover, parts


def test_it_shows_the_machine_and_verifies_the_cpu():
    report = tilepick("doctor", "--device", "cpu", "--gemm", "1x1x1").out
    for expected in (
        "AMD",
        "NVIDIA",
        "compilers",
        "verified    gemm, tiled family",
        "timing      ok",
        "baseline",
        "All is well",
    ):
        assert expected in report


def test_a_wrong_kernel_is_named_and_fails_the_command(monkeypatch):
    (wrong,) = planted(Gemm(m=4, n=8, k=8, dtype="bf16"), "odd_sizes")
    monkeypatch.setattr(doctor, "choose_kernels", lambda problems, target: [wrong])
    finished = tilepick("doctor", "--device", "cpu", check=False)
    assert finished.code == 1 and f"FAILED      {wrong.name}: wrong" in finished.out
    assert "All is well" not in finished.out


@pytest.mark.slow
def test_a_pytorch_that_does_not_work_fails_the_command(tmp_path, monkeypatch):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("raise RuntimeError('No HIP GPUs are available')")
    (tmp_path / "torch/version.py").write_text("__version__ = '2.9.0'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    arguments = ["doctor", "--device", "cpu", "--gemm", "1x1x1"]
    finished = subprocess.run([*TILEPICK, *arguments], capture_output=True, text=True)
    assert finished.returncode == 1 and "No HIP GPUs are available" in finished.stdout


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["gfx942", "gfx1201", "sm90"])
def test_the_sample_is_small_and_reaches_every_family_atom_and_pipeline(arch):
    examples = [example for kind in operations().values() for example in kind.examples()]
    kernels = [kernel for example in examples for kernel in example.kernels(TARGETS[arch])]

    def kinds(chosen):
        return {(k.spec.op, k.family, trait, k.traits.get(trait)) for k in chosen for trait in ("atom", "pipeline")}

    sample = cover(kernels, parts)
    assert kinds(sample) == kinds(kernels) and len(sample) < 20 * len(operations())
