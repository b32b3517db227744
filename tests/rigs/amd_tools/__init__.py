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
