"""How the commands' time and memory grow from a usual database to one ten times its size.

python benchmarks/scaling.py [--shapes 2000]
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from math import ceil
from pathlib import Path

DEVICE = "--device=gfx942-304-mi300x"
TILES = [(m, n) for m in (16, 32, 64, 128, 256) for n in (32, 64, 128, 256)]
COMMANDS = {
    "import": ["import", "timings.csv", DEVICE],
    "select, a known shape": ["select", "--gemm=8x8x8", DEVICE],
    "coverage of as many shapes": ["coverage", "shapes.csv", DEVICE],
    "export timings": ["export", "--format=timings", "--out=out.csv", DEVICE],
    "export database": ["export", "--format=database", "--out=out.export"],
    "snapshots create": ["snapshots", "create", "named"],
    "status": ["status"],
}


def time_us(m, n, k, tall, wide):
    return 2 + ceil(m / tall) * ceil(n / wide) * (tall + wide) * k / 1e7


def write_inputs(folder, count):
    """Made-up timings of each tile on each shape, and a workload of which half is measured."""
    draw = random.Random(0)
    shapes = [(8, 8, 8), *(tuple(8 * draw.randint(1, 2048) for _ in range(3)) for _ in range(count * 3 // 2))]
    rows = (
        f"{m},{n},{k},bf16,t{tall}x{wide},{tall},{wide},{time_us(m, n, k, tall, wide):.2f}"
        for m, n, k in shapes[:count]
        for tall, wide in TILES
    )
    (folder / "timings.csv").write_text("\n".join(["m,n,k,dtype,instance,block_m,block_n,time_us", *rows]))
    (folder / "shapes.csv").write_text("\n".join(["M,N,K", *(f"{m},{n},{k}" for m, n, k in shapes[-count:])]))


def run(arguments, folder):
    """Seconds and peak megabytes."""
    command = [sys.executable, "-m", "tilepick.cli.main", *arguments, f"--db=sqlite:///{folder}/tuning.db"]
    start = time.perf_counter()
    child = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"{arguments} failed")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", type=int, default=2000)
    shapes = parser.parse_args().shapes
    results = []
    for count in (shapes, 10 * shapes):
        with tempfile.TemporaryDirectory() as scratch:
            write_inputs(Path(scratch), count)
            results.append([run(arguments, scratch) for arguments in COMMANDS.values()])
    print(f"{'':28} {shapes * len(TILES):>9,} timings {10 * shapes * len(TILES):>9,} timings")
    for name, (small_s, small_mb), (large_s, large_mb) in zip(COMMANDS, *results, strict=True):
        growth = f"{large_s / small_s:.1f}x the time, {large_mb / small_mb:.1f}x the memory"
        print(f"{name:28} {small_s:7.2f} s {small_mb:4.0f} MB {large_s:7.2f} s {large_mb:4.0f} MB   {growth}")


if __name__ == "__main__":
    main()
