"""How long a target's GEMM instances take to compile, and to build again with nothing changed.

python benchmarks/compile_time.py [--target gfx942]
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tilepick.kernels.toolchain.manifest import Bundle


def build(target, folder):
    """Wall and CPU seconds of the whole command."""
    command = [sys.executable, "-m", "tilepick.cli.main", "build", "--target", target, "--op", "gemm"]
    environment = os.environ | {"TILEPICK_CACHE": str(folder / "cache")}
    start_s, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([*command, "--out", folder / "bundle"], env=environment, check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.perf_counter() - start_s, sum(after[:2]) - sum(before[:2])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", action="append", help="May be repeated. Default: gfx942.")
    for target in parser.parse_args().target or ["gfx942"]:
        with tempfile.TemporaryDirectory() as scratch:
            cold_wall_s, cold_cpu_s = build(target, Path(scratch))
            warm_wall_s, warm_cpu_s = min(build(target, Path(scratch)) for _ in range(3))
            manifest = Bundle(Path(scratch, "bundle")).manifest
        instances, programs = len(manifest.instances), len(manifest.programs)
        print(f"{target}, {manifest.toolchain}: {instances} instances in {programs} code objects, {cold_wall_s:.1f} s")
        print(f"  CPU an instance     {cold_cpu_s / instances:5.2f} s   (target: under 1 s)")
        print(f"  CPU a code object   {cold_cpu_s / programs:5.2f} s   (instances that differ in split_k share one)")
        print(f"  nothing changed     {warm_wall_s:5.2f} s   ({warm_cpu_s:.2f} s of CPU; target: under 1 s)")


if __name__ == "__main__":
    main()
