"""The time of the generated C++ `select`, from a usual number of tuned layers to ten times as many.

    PYTHONPATH=tests python benchmarks/codegen_select.py [--layers N]

Each layer is a GEMM that is tuned as a range, with made-up results. It needs a C++ compiler, and no GPU.
"""

import argparse
import random
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from rigs.codegen import NoCode, made_up_range, made_up_results, snapshot_of
from tilepick.client.codegen.choices import Chooser
from tilepick.client.codegen.folder import write_folder
from tilepick.kernels.device import parse_device
from tilepick.kernels.ranges import parse_tunable

DEVICE = parse_device("gfx942-304-mi300x")
TIMED = (1, 4, 16, 64, 128, 256, 512, 1024, 4096, 8192)
QUESTIONS = 1000

# Reads sizes, and prints the microseconds of the first call, and of a call in the fastest of several rounds.
PROGRAM = r"""
#define TILEPICK_NO_LAUNCHER
#include "tilepick.hpp"
#include <chrono>
#include <cstdio>
double time_us(const tilepick::gemm_bf16* problems, size_t count) {
  const auto start = std::chrono::steady_clock::now();
  for (size_t at = 0; at < count; ++at)
    if (!tilepick::select(problems[at])) abort();
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count() / count;
}
int main() {
  std::vector<tilepick::gemm_bf16> all;
  for (tilepick::gemm_bf16 p; scanf("%ld %ld %ld", &p.m, &p.n, &p.k) == 3;) all.push_back(p);
  double first_us = time_us(all.data(), 1), best_us = 1e9;
  for (int round = 0; round < 50; ++round) best_us = std::min(best_us, time_us(all.data(), all.size()));
  printf("%8.2f us; the first call %.0f us", best_us, first_us);
}
"""


def measure(count, folder):
    chance = random.Random(0)
    shapes = chance.sample([(256 * n, 256 * k) for n in range(2, 112) for k in range(2, 64)], count)
    layers = [parse_tunable(f"gemm:m={'..'.join(map(str, TIMED))},n={n},k={k},dtype=bf16") for n, k in shapes]
    results = [result for layer in layers for result in made_up_range(DEVICE, layer) if result.stage != "probe"]
    results += made_up_results(DEVICE, [layer.at([m]) for layer in layers for m in (3, 48)])
    tables = Chooser(snapshot_of(results, layers), DEVICE, NoCode()).tables()
    write_folder(tables, NoCode(), folder, "tilepick")
    (folder / "main.cpp").write_text(PROGRAM)
    subprocess.run(["c++", "-std=c++17", "-O2", "main.cpp"], cwd=folder, check=True)
    (rows,) = tables.values()
    problems, instances = sum(not row.span for row in rows), len({row.kernel for row in rows})
    print(f"{count} ranges, {problems} problems, {instances} instances")
    drawn = [(round(8192 ** chance.random()), *chance.choice(shapes)) for _ in range(QUESTIONS)]
    cases = {
        "tuned": [(chance.choice(TIMED), n, k) for _, n, k in drawn],
        "in a range": [(max(m | 1, 5) - 2 * (m == 8192), n, k) for m, n, k in drawn],
        "untuned": [(m, n + 128, k + 128) for m, n, k in drawn],
        "untuned, odd": [(m, n + 1, k + 1) for m, n, k in drawn],
    }
    for name, sizes in cases.items():
        lines = "\n".join(" ".join(map(str, each)) for each in sizes)
        print(f"  {name:14}{subprocess.check_output(folder / 'a.out', input=lines, text=True)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=30, help="at the usual size")
    layers = parser.parse_args().layers
    for count in (layers, 10 * layers):
        with TemporaryDirectory() as folder:
            measure(count, Path(folder))


if __name__ == "__main__":
    main()
