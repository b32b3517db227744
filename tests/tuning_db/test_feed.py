from contextlib import closing

from hypothesis import given, settings
from hypothesis import strategies as st
from sqlalchemy import delete, update

from rigs.service import DEVICE, SETTINGS, gemm, result, tune
from tilepick.api.service import Service
from tilepick.dispatcher.records import MeasurementQuery
from tilepick.dispatcher.storage import dump_snapshot
from tilepick.tuning_db import feed, results, schema
from tilepick.tuning_db.database import Database


def append(connection, *measurements):
    results.append(connection, results.RowIds().rows(connection, measurements)[0], "test")


def test_a_transaction_that_commits_after_a_later_one_is_not_skipped(new_database):
    with closing(Database(new_database("postgresql"))) as database:
        follower = feed.Follower(database)
        with database.write(long=True) as early:
            append(early, result("a", 1.0, gemm(1), node="1"))
            with database.write() as late:
                append(late, result("b", 1.0, gemm(2), node="2"))
            feed.number_batches(database)
            assert follower.refresh().count == 1
            follower.save_checkpoint()
        feed.number_batches(database)
        assert follower.refresh().count == 2
        assert dump_snapshot(feed.Follower(database).refresh()) == dump_snapshot(follower.snapshot)


def test_followers_converge_whenever_they_start_and_look(service):
    database = service.database

    @settings(max_examples=8, deadline=None, derandomize=True, database=None)
    @given(
        st.lists(st.sampled_from(["store", "store", "number", "look", "checkpoint", "join"]), min_size=6, max_size=12)
    )
    def check(steps):
        followers = [feed.Follower(database)]
        for index, step in enumerate(steps):
            follower = followers[index % len(followers)]
            if step == "store":
                with database.write() as connection:
                    append(connection, result("abc"[index % 3], index + 1.0, gemm(index % 4 + 1)))
                stored.append(index)
            elif step == "number":
                feed.number_batches(database)
            elif step == "join":
                followers.append(feed.Follower(database))
            else:
                follower.refresh()
                if step == "checkpoint":
                    follower.save_checkpoint()
        assert {follower.refresh().count for follower in followers} == {len(stored)}
        assert len({dump_snapshot(follower.snapshot) for follower in followers}) == 1

    stored = []
    check()


def test_only_what_is_new_is_read(service):
    service.add([result("a", 1.0)])
    feed.number_batches(service.database)
    follower = feed.Follower(service.database)
    follower.refresh()
    follower.save_checkpoint()
    with service.database.write() as connection:
        connection.execute(delete(schema.measurements))
    assert feed.Follower(service.database).refresh().count == 1
    assert follower.refresh() is follower.refresh()


def test_an_unreadable_checkpoint_is_passed_over(service):
    service.add([result("a", 1.0)])
    feed.number_batches(service.database)
    follower = feed.Follower(service.database)
    follower.refresh()
    follower.save_checkpoint()
    with service.database.write() as connection:
        connection.execute(update(schema.checkpoints).values(content=b"from a later release"))
    assert feed.Follower(service.database).refresh().count == 1


def test_with_no_service_the_first_prediction_fits_and_stores_the_model(url):
    with closing(Service.open(url, settings=SETTINGS.model_copy(update={"refit": True}))) as service:
        service.add(result(name, m * us, gemm(m)) for m in (16, 32) for name, us in (("a", 1.0), ("b", 2.0)))
        service.select(DEVICE, [gemm(16)])
        assert not service.replica.live.models
        service.select(DEVICE, [gemm(24)])
    with closing(Service.open(url, settings=SETTINGS)) as service:
        assert service.select(DEVICE, [gemm(48)])[0]["source"] == "predicted"


def test_a_follower_starts_over_when_a_backup_is_restored(service):
    follower = feed.Follower(service.database)
    for time_us in (3.0, 2.0, 1.0):
        service.add([result("a", time_us)])
        feed.number_batches(service.database)
    assert follower.refresh().count == 3
    with service.database.write() as connection:
        for table in (schema.batches, schema.measurements):
            connection.execute(delete(table).where(table.c.id > 1))
    service.add([result("b", 5.0)])
    feed.number_batches(service.database)
    assert follower.refresh().count == 2
    assert dump_snapshot(follower.snapshot) == dump_snapshot(feed.Follower(service.database).refresh())


def test_reports_name_the_right_instances_after_a_backup_is_restored(service):
    tune(service, gemm(), {"a": 1.0})
    with service.database.write() as connection:
        for table in (schema.batches, schema.measurements, schema.instances, schema.origins):
            connection.execute(delete(table))
    # On SQLite, this takes the row ids that the service has in memory for the first report's.
    service.add([result("b", 5.0, stage="import")])
    tune(service, gemm(), {"a": 2.0})
    stored = [(each.instance.name, each.stage, each.time_us) for each in service.measurements(MeasurementQuery())]
    assert stored == [("b", "import", 5.0), ("a", "final", 2.0)]
