"""The short form of benchmarks/fault_run.py."""

from dataclasses import replace

import pytest

from rigs import load, sqlite_faults
from rigs.postgres import Postgres, require_postgres
from rigs.storm import MUST_BE_ZERO, Plan, Storm

SHORT = Plan(jobs=300, workers=8, worker_faults=10, replica_faults=2, restarts=1, lease_s=4, refit=False, limit_s=400)


@pytest.fixture(scope="module")
def cluster():
    require_postgres()
    with Postgres() as cluster:
        yield cluster


@pytest.mark.slow
def test_a_fleet_under_faults_and_with_rogues_loses_nothing_and_ends_right(cluster, tmp_path):
    storm = Storm(SHORT, cluster, tmp_path)
    figures = storm.run()
    assert {name: figures[name] for name in MUST_BE_ZERO if figures[name]} == {}, storm.failed_selects + storm.stuck
    assert figures["results acknowledged"] > 8 * SHORT.jobs
    assert figures["restart database"] == figures["kill replica"] == figures["freeze replica"] == 1


@pytest.mark.slow
def test_the_audit_notices_a_daemon_that_wipes_its_spool(cluster, tmp_path):
    plan = replace(
        SHORT, jobs=100, workers=4, worker_faults=4, replica_faults=0, restarts=0, replicas=1, wipe_spools=True
    )
    assert Storm(plan, cluster, tmp_path).run()["spooled results lost"] > 0


@pytest.mark.slow
def test_the_check_of_ingest_notices_results_that_are_lost_or_doubled(cluster, tmp_path):
    spoil = """
        CREATE FUNCTION skip() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
        CREATE TRIGGER lose BEFORE INSERT ON measurements FOR EACH ROW WHEN (NEW.time_us = 11) EXECUTE FUNCTION skip();
        CREATE FUNCTION blank() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.key = NULL; RETURN NEW; END';
        CREATE TRIGGER forget BEFORE INSERT ON batches FOR EACH ROW EXECUTE FUNCTION blank()
    """
    figures = load.ingest(cluster, tmp_path, 10, 100, spoil)
    assert (figures["results lost"], figures["results doubled"]) == (10, 18)
    assert {"results lost", "results doubled"} <= set(load.missed(figures, load.INGEST_TARGETS))


@pytest.mark.slow
def test_the_check_of_claims_notices_a_job_that_is_handed_out_twice(cluster, tmp_path):
    spoil = """
        CREATE FUNCTION stay() RETURNS trigger LANGUAGE plpgsql AS
            $$ BEGIN NEW.state = 'queued'; NEW.followup = ''; RETURN NEW; END $$;
        CREATE TRIGGER repeat BEFORE UPDATE ON jobs FOR EACH ROW EXECUTE FUNCTION stay()
    """
    figures = load.claims(cluster, tmp_path, 10, 100, 5, spoil)
    assert figures["claims out of order or repeated"] == 8
    assert "claims out of order or repeated" in load.missed(figures, load.CLAIM_TARGETS)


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
