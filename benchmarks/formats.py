"""Reads a folder of other tools' real files, sends their winners round through an export, and times the largest import.

    python benchmarks/formats.py DATA [--skip-largest]

DATA has the folders `results` and `workloads`. Each file's rows are counted here a second time, without tilepick.
"""

import argparse
import bz2
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path

from tilepick.cli.main import main as run
from tilepick.formats.options import Options
from tilepick.formats.reading import read_results, read_workload
from tilepick.formats.report import FormatError

# For files that do not name their GPU in full. Where they name none, any will do here.
DEVICES = ("gfx942-304,gfx942-80,gfx950-256", "gfx942-304", "gfx1100-96", "gfx1151-40")
EXPORTS = {"aiter tuned CSV": "aiter", "TunableOp results": "tunableop", "hipBLASLt tuning file": "hipblaslt"}
NOT_A_ROW = re.compile(r"\s*$|Validator,|Git Version|\s*transA,|(\w+,)*[Mm],[Nn],[Kk]\b")


def count_rows(path):
    with (bz2.open if path.suffix == ".bz2" else open)(path, "rt") as lines:
        return sum(line.count(";") + 1 for line in lines if not NOT_A_ROW.match(line))


def read(path, device):
    """The report, and the winner of each problem. Of an instance's repeated rows, the last counts."""
    results = read_results(path, Options(device=device))
    times_us = {(result.device, result.problem.key, result.instance.id): result.time_us for result in results}
    best = {}
    for (name, key, instance), time_us in times_us.items():
        if time_us and ((name, key) not in best or time_us < best[name, key][0]):
            best[name, key] = time_us, instance
    return results.report, best


def read_on_some_device(path):
    for device in DEVICES[:-1]:
        try:
            return device, *read(path, device)
        except FormatError:
            continue
    return DEVICES[-1], *read(path, DEVICES[-1])


def tilepick(scratch, *arguments):
    command = [sys.executable, "-m", "tilepick.cli.main", *map(str, arguments), "--db", f"sqlite:///{scratch}/db"]
    environment = {name: value for name, value in os.environ.items() if name != "TILEPICK_URL"}
    return subprocess.run(command, check=True, capture_output=True, text=True, env=environment).stdout


def round_trip(path, device, kind):
    with tempfile.TemporaryDirectory() as scratch, Path(os.devnull).open("w") as quiet:
        exported, database = Path(scratch, path.name), ["--db", f"sqlite:///{scratch}/db"]
        export = ["export", "--format", kind, "--unmerged", "--out", exported]
        for arguments in (["import", path, "--device", device], export):
            with redirect_stdout(quiet), redirect_stderr(quiet), suppress(SystemExit):
                run([*map(str, arguments), *database])
        return read(exported, device)[1] if exported.exists() else {}


def time_import(path):
    with tempfile.TemporaryDirectory() as scratch:
        start = time.perf_counter()
        print(tilepick(scratch, "import", path), end="")
        took_s = time.perf_counter() - start
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_s, peak_mb = used.ru_utime + used.ru_stime, used.ru_maxrss / 1024
    print(f"{took_s:.1f} s (target 30), {cpu_s:.1f} CPU-s, {peak_mb:.0f} MB (target 500)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--skip-largest", action="store_true")
    arguments = parser.parse_args()
    results, workloads = (
        [p for p in sorted((arguments.data / part).rglob("*")) if p.is_file()] for part in ("results", "workloads")
    )
    largest = max(results, key=lambda path: path.stat().st_size)
    results.remove(largest)
    # First, since a child's peak memory starts from its parent's.
    if not arguments.skip_largest:
        print(f"{largest.name} has {count_rows(largest):,} entries")
        time_import(largest)
    faults = 0
    for path in [*results, *workloads]:
        same = True
        if path in results:
            device, report, best = read_on_some_device(path)
            same = report.format not in EXPORTS or round_trip(path, device, EXPORTS[report.format]) == best
        else:
            report = read_workload(path, Options(tensor_parallel=8)).report
        counted = path.suffix == ".json" or report.taken + report.left_count == count_rows(path)
        faults += not (counted and same)
        verdict = "WRONG COUNT" if not counted else "OTHER WINNERS" if not same else "ok"
        print(f"{verdict:4} {report.taken:6,} taken {report.left_count:3} left  {path.relative_to(arguments.data)}")
    print(f"{faults} of {len(results) + len(workloads)} files miscounted or changed by an export (target 0)")
    sys.exit(faults > 0)


if __name__ == "__main__":
    main()
