"""Bringing the rows that 0.1.0 wrote up to date, for migration 0002 and for that release's exports alike."""

from sqlalchemy import Connection, bindparam, delete, exists, func, insert, select, update

from ..dispatcher.first_release import current_id
from ..dispatcher.results import split_toolchain
from ..dispatcher.selection import VENDOR_LIBRARY
from ..kernels.instance import OWN_LIBRARY, Instance
from .database import Now
from .schema import checkpoints, instances, jobs, library_versions, measurements, origins, problems, revocations

_RESULTS = (
    measurements.join(problems, problems.c.id == measurements.c.problem_id)
    .join(instances, instances.c.id == measurements.c.instance_id)
    .join(origins, origins.c.id == measurements.c.origin_id)
)


def adopt(connection: Connection) -> None:
    """The tables have their new columns, and all their rows are of 0.1.0."""
    _give_logical_ids(connection)
    rename_revocations(connection)
    _note_library_versions(connection)
    compared = exists().select_from(_RESULTS).where(instances.c.library == VENDOR_LIBRARY)
    compared = compared.where(problems.c.device == jobs.c.device, problems.c.key == jobs.c.key)
    connection.execute(update(jobs).where(jobs.c.state == "done", ~compared).values(followup="baseline"))
    connection.execute(delete(checkpoints))  # it lacks the code hashes


def _give_logical_ids(connection: Connection) -> None:
    """The old id becomes the source hash of the instance's results. Instances that differed only in it become one."""
    own = select(instances.c.id).where(instances.c.library == OWN_LIBRARY)
    old_id = select(instances.c.key).where(instances.c.id == measurements.c.instance_id).scalar_subquery()
    connection.execute(update(measurements).where(measurements.c.instance_id.in_(own)).values(source_hash=old_id))
    ran = select(measurements.c.instance_id, func.min(measurements.c.problem_id).label("problem_id"))
    first = ran.where(measurements.c.instance_id.in_(own)).group_by(measurements.c.instance_id).subquery()
    listed = (
        select(instances.c.id, instances.c.key, instances.c.name, instances.c.op, problems.c.device, problems.c.key)
        .join_from(first, instances, instances.c.id == first.c.instance_id)
        .join(problems, problems.c.id == first.c.problem_id)
        .order_by(instances.c.id.desc())
    )
    kept: dict[str, int] = {}
    merged = {}
    for row, key, name, op, device, problem in connection.execute(listed).all():
        logical = current_id(Instance(key, name, OWN_LIBRARY, op), device, problem)
        if kept.setdefault(logical, row) != row:
            merged[row] = kept[logical]
    if merged:
        # No index leads from an instance to its results, so they are found in one pass and changed by their ids.
        affected = connection.execute(select(measurements.c.id, measurements.c.instance_id))
        moves = [{"row": row, "to": merged[instance]} for row, instance in affected if instance in merged]
        move = update(measurements).where(measurements.c.id == bindparam("row")).values(instance_id=bindparam("to"))
        connection.execute(move, moves)
        connection.execute(delete(instances).where(instances.c.id == bindparam("row")), [{"row": r} for r in merged])
    if kept:
        rename = update(instances).where(instances.c.id == bindparam("row")).values(key=bindparam("to"))
        connection.execute(rename, [{"row": row, "to": logical} for logical, row in kept.items()])


def logical_id_of(connection: Connection, name: str) -> str:
    """An instance's id, given that or the id that 0.1.0 had for it."""
    if connection.scalar(select(instances.c.id).filter_by(key=name)) is not None:
        return name
    known = select(instances.c.key).join(measurements, measurements.c.instance_id == instances.c.id)
    return connection.scalar(known.where(measurements.c.source_hash == name).limit(1)) or name


def rename_revocations(connection: Connection) -> None:
    names = set(connection.scalars(select(revocations.c.name).filter_by(kind="instance")))
    for name in sorted(names):
        if (logical := logical_id_of(connection, name)) != name:
            change = delete(revocations) if logical in names else update(revocations).values(name=logical)
            connection.execute(change.filter_by(kind="instance", name=name))
            names.add(logical)


def _note_library_versions(connection: Connection) -> None:
    columns = problems.c.device, instances.c.library, origins.c.node, origins.c.toolchain
    reported = select(*columns).select_from(_RESULTS).group_by(*columns).order_by(func.max(measurements.c.id))
    reported = reported.where(instances.c.library != OWN_LIBRARY, origins.c.stage != "import")
    last = {
        (device, library, node): split_toolchain(toolchain)[1]
        for device, library, node, toolchain in connection.execute(reported)
    }
    for (device, library, node), version in last.items():
        if version:
            values = {"device": device, "library": library, "node": node, "version": version, "since": Now()}
            connection.execute(insert(library_versions).values(values))
