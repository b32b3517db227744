"""The short form of benchmarks/fault_run.py."""

import pytest

from rigs import sqlite_faults
from rigs.postgres import Postgres, require_postgres
from rigs.storm import MUST_BE_ZERO, Plan, Storm


@pytest.mark.slow
def test_a_fleet_under_faults_loses_and_doubles_nothing(tmp_path):
    require_postgres()
    plan = Plan(
        jobs=300, workers=8, worker_faults=10, replica_faults=2, restarts=1, lease_s=4, refit=False, limit_s=400
    )
    with Postgres() as cluster:
        storm = Storm(plan, cluster, tmp_path)
        figures = storm.run()
    assert {name: figures[name] for name in MUST_BE_ZERO if figures[name]} == {}, storm.failed_selects + storm.stuck
    assert figures["results acknowledged"] > 8 * plan.jobs
    assert figures["restart database"] == figures["kill replica"] == figures["freeze replica"] == 1


def assert_whole(figures):
    assert figures["batches acknowledged"] > 0
    assert (figures["batches lost"], figures["batches in part"], figures["opens whole"]) == (0, 0, True)


def test_sqlite_opens_whole_after_a_kill_in_mid_write(tmp_path):
    figures = sqlite_faults.kill_mid_write(tmp_path, kills=1)
    assert figures["kills inside a transaction"] == 1
    assert_whole(figures)


def test_sqlite_opens_whole_after_a_full_disk(tmp_path):
    figures = sqlite_faults.fill_disk(tmp_path)
    assert "disk" in figures["error"]
    assert_whole(figures)
