"""Stand-ins for ckProfiler and hipblaslt-bench. They compute nothing; STAND_IN_FAULT makes them misbehave."""

import os
import shlex
import sys
from pathlib import Path

PROGRAMS = {"ckProfiler": "ck_profiler.py", "hipblaslt-bench": "hipblaslt_bench.py"}


def install(folder, monkeypatch):
    """Put both on PATH. Returns the file in which each run leaves its device and arguments."""
    calls = folder / "calls.txt"
    for name, script in PROGRAMS.items():
        command = shlex.join([sys.executable, "-I", "-S", "-u", str(Path(__file__).with_name(script))])
        record = f'echo "$HIP_VISIBLE_DEVICES $*" >> {shlex.quote(str(calls))}'
        (folder / name).write_text(f'#!/bin/sh\n{record}\nexec {command} "$@"\n')
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    return calls


def install_ck(root, monkeypatch):
    """A ROCm whose CK is ck_factory.hpp, and whose compiler is the host's. Its instances run on the cpu device."""
    headers = root / "include/ck/library/tensor_operation_instance/gpu"
    for folder in (headers, root / "lib", root / "llvm/bin"):
        folder.mkdir(parents=True)
    for name in ("gemm", "gemm_universal", "grouped_gemm_fixed_nk", "grouped_convolution_forward"):
        (headers / f"{name}.hpp").symlink_to(Path(__file__).with_name("ck_factory.hpp"))
    for name in ("gemm", "conv"):
        (root / f"lib/libdevice_{name}_operations.a").write_text("!<arch>\n")
    without_hip = "s/-x hip --cuda-host-only -nogpulib//; s/--rocm-path=[^ ]*//"
    (root / "llvm/bin/clang++").write_text(f'#!/bin/sh\nexec c++ $(echo "$@" | sed "{without_hip}")\n')
    (root / "llvm/bin/clang++").chmod(0o755)
    monkeypatch.setenv("ROCM_PATH", str(root))
    monkeypatch.setattr("tilepick.kernels.libraries.ck.provider.runs_ck", lambda site: True)
