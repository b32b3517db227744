"""A stand-in ROCm installation: the HIP library over the simulator, and a compiler that builds twins for it."""

import os
import shlex
import sys
from pathlib import Path

from rigs.simulator.build import SimulatorCache, library, machine_library
from tilepick.kernels.targets import TARGETS
from tilepick.kernels.toolchain.compiler import find_compiler
from tilepick.kernels.toolchain.program import Program

BANNER = "AMD clang version 22.0.0git (https://github.com/RadeonOpenCompute/llvm-project roc-7.2.0 26014 0000000)"


def install_rocm(root, arch):
    """Fill a folder, and return the environment under which a process sees one GPU of that architecture."""
    tools = find_compiler("host")
    hip = library("libamdhip64.so", ["hip_library.cpp"], [machine_library()])
    for folder in ("lib", "llvm/bin"):
        (root / folder).mkdir(parents=True)
    (root / "lib/libamdhip64.so").symlink_to(hip)
    twin = [sys.executable, "-m", __name__, arch]
    settings = [f"PYTHONPATH={Path(__file__).parents[2]}", f"TILEPICK_CACHE={SimulatorCache().folder}"]
    scripts = {
        "clang": f'[ "$1" = --version ] && exec echo "{BANNER}"\nexec {shlex.join(tools.clang)} "$@"',
        "ld.lld": f'{shlex.join(tools.linker)} "$@" && exec env {shlex.join([*settings, *twin])}',
    }
    for name, script in scripts.items():
        (root / "llvm/bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (root / "llvm/bin" / name).chmod(0o755)
    return {
        **os.environ,
        "ROCM_PATH": str(root),
        "LD_LIBRARY_PATH": str(root / "lib"),
        "TILEPICK_HIP_COMPILER": "rocm",
        "SIMULATED_GPU": arch,
        # The code objects carry a trailer, which must not get into anyone's real cache.
        "TILEPICK_CACHE": str(root / "cache"),
    }


def attach_twin(arch):
    """Runs in the compiler's scratch folder, once the real code object is linked."""
    twin = SimulatorCache().get(Program(TARGETS[arch], Path("program.cpp").read_text()))
    with Path("program.hsaco").open("ab") as file:
        file.write(f"{arch}\0{twin.path}\0".encode())


if __name__ == "__main__":
    attach_twin(*sys.argv[1:])
