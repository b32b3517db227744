"""Workers, and the toolchain that is current on each device."""

from typing import NamedTuple

from sqlalchemy import Connection, and_, bindparam, delete, exists, func, or_, select, text, update

from ..dispatcher.records import Worker, WorkerStatus
from ..dispatcher.results import joint_toolchain
from .database import Now, exclude_others, upsert
from .results import read_date
from .schema import RUNNING, devices, generations, jobs, measurements, origins, problems, revocations, workers

ALIVE_S = 90
FORGET_S = 7 * 24 * 3600

_ALIVE = and_(
    workers.c.state != "stopped",
    or_(
        workers.c.seen_at > Now() - ALIVE_S,
        workers.c.name.in_(select(jobs.c.worker).where(text(RUNNING), jobs.c.expires_at > Now())),
    ),
)
_REVOKED_NODES = select(revocations.c.name).where(revocations.c.kind == "node")
_TOOLCHAINS = select(devices.c.name, generations.c.toolchain, generations.c.release).join(generations)
_CURRENT = select(devices.c.generation_id).where(devices.c.name == bindparam("device"))
# Toolchains go by their own first appearance, so that a new release on the old one does not undo an upgrade.
_KIN = generations.alias()
_ARRIVAL = select(func.min(_KIN.c.id)).filter_by(device=generations.c.device, toolchain=generations.c.toolchain)
_NEWEST_ALIVE = (
    select(workers.c.generation_id)
    .join(generations)
    .where(generations.c.device == bindparam("device"), workers.c.node.not_in(_REVOKED_NODES), _ALIVE)
    .order_by(_ARRIVAL.scalar_subquery().desc(), generations.c.id.desc())
    .limit(1)
)


class Standing(NamedTuple):
    generation: int
    current: bool  # so it may take the jobs that name no toolchain
    revoked: bool


def announce(connection: Connection, worker: Worker) -> None:
    """Note that the worker is alive. The newest generation among a device's live workers becomes its current one."""
    identity = {"device": worker.device, "toolchain": worker.toolchain, "release": worker.release}
    find = select(generations.c.id).filter_by(**identity)
    if (generation := connection.scalar(find)) is None:
        connection.execute(upsert(connection, generations).values(identity).on_conflict_do_nothing())
        generation = connection.scalar(find)
    values = {**worker.model_dump(include={"node", "state", "detail"}), "generation_id": generation, "seen_at": Now()}
    statement = upsert(connection, workers).values(name=worker.name, **values)
    connection.execute(statement.on_conflict_do_update(index_elements=["name"], set_=values))

    scope = {"device": worker.device}
    if worker.state != "stopped" and connection.scalar(_NEWEST_ALIVE, scope) != connection.scalar(_CURRENT, scope):
        exclude_others(connection, f"generation of {worker.device}")
        if (newest := connection.scalar(_NEWEST_ALIVE, scope)) is not None:
            _make_current(connection, worker.device, newest)


def _make_current(connection: Connection, device: str, generation: int) -> None:
    before = current_toolchains(connection).get(device)
    statement = upsert(connection, devices).values(name=device, generation_id=generation)
    connection.execute(statement.on_conflict_do_update(index_elements=["name"], set_={"generation_id": generation}))
    toolchain = current_toolchains(connection)[device]
    # A new release may have left most instances as they were, so its retunes wait for a stale answer.
    if toolchain == before:
        return
    joint = joint_toolchain(toolchain, " ")[:-1]  # how other libraries' results name it
    measured = exists().where(
        problems.c.device == jobs.c.device,
        problems.c.key == jobs.c.key,
        measurements.c.problem_id == problems.c.id,
        origins.c.id == measurements.c.origin_id,
        or_(origins.c.toolchain == toolchain, origins.c.toolchain.startswith(joint, autoescape=True)),
        origins.c.node.not_in(_REVOKED_NODES),
    )
    outdated = (jobs.c.device == device, jobs.c.toolchain == "", jobs.c.state.in_(("done", "parked")), ~measured)
    connection.execute(update(jobs).where(*outdated).values(requeued("the toolchain changed")))


def requeued(reason: str) -> dict[str, object]:
    """The values that put a finished job back among the misses."""
    afresh = {"attempts": 0, "unconfirmed": 0, "fence": None, "queued_at": Now()}
    return {"state": "queued", "requested": False, "reason": reason, **afresh}


_STANDING = select(
    workers.c.generation_id,
    workers.c.generation_id.in_(select(devices.c.generation_id)),
    workers.c.node.in_(_REVOKED_NODES),
).where(workers.c.name == bindparam("name"))


def standing(connection: Connection, worker: Worker) -> Standing:
    return Standing(*connection.execute(_STANDING, {"name": worker.name}).one())


def current_toolchains(connection: Connection) -> dict[str, str]:
    return {row.name: row.toolchain for row in connection.execute(_TOOLCHAINS)}


def current_releases(connection: Connection) -> dict[str, str]:
    return {row.name: row.release for row in connection.execute(_TOOLCHAINS)}


def wanted_generation(connection: Connection, device: str, toolchain: str) -> int | None:
    """The one under which a job of this toolchain would run now."""
    newest = select(func.max(generations.c.id)).filter_by(device=bindparam("device"), toolchain=toolchain)
    generation: int | None = connection.scalar(newest if toolchain else _CURRENT, {"device": device})
    return generation


def listing(connection: Connection) -> list[WorkerStatus]:
    busy = set(connection.scalars(select(jobs.c.worker).where(text(RUNNING))))
    rows = connection.execute(
        select(workers, generations, _ALIVE.label("alive")).join(generations).order_by(workers.c.name)
    )
    return [
        WorkerStatus(
            **{name: getattr(row, name) for name in Worker.model_fields if name != "state"},
            state="working" if row.state == "idle" and row.name in busy else row.state,
            seen=read_date(row.seen_at),
            alive=row.alive,
        )
        for row in rows
    ]


class Roster:
    def __init__(self, connection: Connection) -> None:
        self.alive = [worker for worker in listing(connection) if worker.alive]
        self._toolchains, self._releases = current_toolchains(connection), current_releases(connection)

    def suited(self, device: str, toolchain: str) -> list[WorkerStatus]:
        """The live workers that may take a job of this toolchain, or with none, of the current one."""
        needed = toolchain or self._toolchains.get(device)
        suited = [worker for worker in self.alive if worker.device == device and worker.toolchain == needed]
        return [worker for worker in suited if toolchain or worker.release == self._releases[device]]


def forget_absent(connection: Connection) -> None:
    connection.execute(delete(workers).where(workers.c.seen_at < Now() - FORGET_S, ~_ALIVE))
