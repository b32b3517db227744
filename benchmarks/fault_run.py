"""The fleet under faults, on loopback: seeded, bounded, and against a PostgreSQL cluster of its own.

Exits with 1 if any figure misses the target that is printed beside it.
"""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from rigs import load, sqlite_faults
from rigs.postgres import Postgres
from rigs.storm import MUST_BE_ZERO, Plan, Storm

INGESTED = 100_000
CLAIMS = 200


def show(title, figures, targets=()):
    print(f"\n{title}")
    for name, value in figures.items():
        text = f"{value:,.1f}" if isinstance(value, float) else value
        print(f"  {name:42} {text}" + (f"  (target: {targets[name]})" if name in targets else ""), flush=True)


def storm(cluster, folder, arguments):
    faults = {"worker_faults": 86, "replica_faults": 14, "restarts": 3}
    plan = Plan(arguments.jobs, workers=50, **faults, seed=arguments.seed, wipe_spools=arguments.wipe_spools)
    run = Storm(plan, cluster, folder)
    figures = run.run()
    title = f"{plan.jobs} jobs, {plan.workers} workers, {plan.replicas} replicas, seed {plan.seed}"
    show(title, figures, dict.fromkeys(MUST_BE_ZERO, 0))
    for line in run.failed_selects[:5] + run.stuck[:5]:
        print(f"  {line}")
    return not any(figures[name] for name in MUST_BE_ZERO)


def ingest(cluster, folder, arguments):
    sound = True
    for size, total in ((100, INGESTED), (24, INGESTED // 4)):
        figures = load.ingest(cluster, folder, size, total)
        show(f"Ingest over HTTP, {size} a report, 2 replicas, fsync on", figures, load.INGEST_TARGETS)
        sound &= not load.missed(figures, load.INGEST_TARGETS)
    return sound


def claims(cluster, folder, arguments):
    figures = load.claims(cluster, folder, 1_000, 1_000_000, CLAIMS)
    show("Claims over HTTP", figures, load.CLAIM_TARGETS)
    return not load.missed(figures, load.CLAIM_TARGETS)


def sqlite(cluster, folder, arguments):
    whole = True
    for title, run in (
        ("SQLite, SIGKILL in mid-write", lambda place: sqlite_faults.kill_mid_write(place, 10, arguments.seed)),
        ("SQLite, full disk", sqlite_faults.fill_disk),
    ):
        figures = run(Path(tempfile.mkdtemp(dir=folder)))
        show(title, figures, {"batches lost": 0, "batches in part": 0, "opens whole": True})
        whole &= figures["opens whole"] and not figures["batches lost"] + figures["batches in part"]
    return whole


PARTS = {part.__name__: part for part in (storm, ingest, claims, sqlite)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=5000)
    parser.add_argument("--wipe-spools", action="store_true", help="lose each spool at each start: the run must fail")
    parser.add_argument("--logs", type=Path, help="keep the logs under this folder")
    arguments = parser.parse_args()
    with Postgres() as cluster, tempfile.TemporaryDirectory() as scratch:
        passed = [
            PARTS[name](cluster, Path(tempfile.mkdtemp(prefix=name, dir=arguments.logs or scratch)), arguments)
            for name in arguments.only or PARTS
        ]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
