"""Workers, and what most of a device's nodes run: its current toolchain and release, and other libraries' versions."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from sqlalchemy import Connection, and_, bindparam, case, delete, distinct, exists, func, or_, select, text, update

from ..dispatcher.records import Worker, WorkerStatus
from ..dispatcher.results import joint_toolchain
from .database import Now, exclude_others, upsert
from .results import read_date
from .schema import (
    RUNNING,
    devices,
    generations,
    jobs,
    library_versions,
    measurements,
    origins,
    problems,
    revocations,
    workers,
)

ALIVE_S = 90
RESTING_S = 36 * 3600  # a node that tunes once a night still belongs to the fleet by day
FORGET_S = 7 * 24 * 3600
TOOLCHAIN_CHANGED = "the toolchain changed"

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
_LAST_HEARD = select(workers, _ALIVE.label("alive")).where(workers.c.name == bindparam("name"))
_VOTES = (
    select(
        workers.c.generation_id,
        func.count(distinct(case((_ALIVE, workers.c.node)))),
        func.count(distinct(case((workers.c.seen_at > Now() - RESTING_S, workers.c.node)))),
    )
    .join(generations)
    .where(generations.c.device == bindparam("device"), workers.c.state != "faulted")
    .where(workers.c.node.not_in(_REVOKED_NODES))
    .group_by(workers.c.generation_id)
)


class Arrival(NamedTuple):
    """A worker that could take no job before, and now can."""

    restarted: bool  # so it may have other bundles or providers; otherwise it has recovered from a fault


def announce(connection: Connection, worker: Worker) -> Arrival | None:
    """Note that the worker is alive, and count its node's vote for the device's current toolchain and release."""
    identity = {"device": worker.device, "toolchain": worker.toolchain, "release": worker.release}
    find = select(generations.c.id).filter_by(**identity)
    if (generation := connection.scalar(find)) is None:
        connection.execute(upsert(connection, generations).values(identity).on_conflict_do_nothing())
        generation = connection.execute(find).scalar_one()
    last = connection.execute(_LAST_HEARD, {"name": worker.name}).first()
    libraries = libraries_text(worker)
    values = worker.model_dump(include={"node", "state", "detail"})
    values |= {"generation_id": generation, "libraries": libraries, "seen_at": Now()}
    statement = upsert(connection, workers).values(name=worker.name, **values)
    connection.execute(statement.on_conflict_do_update(index_elements=["name"], set_=values))
    if last is not None and last.libraries != libraries:
        before = json.loads(last.libraries or "{}")
        changed = [name for name, version in worker.libraries.items() if before.get(name, version) != version]
        mine = delete(library_versions).filter_by(device=worker.device, node=worker.node)
        connection.execute(mine.where(library_versions.c.library.in_(changed)))
    if worker.state in ("stopped", "faulted"):
        return None
    if _outvotes(connection, worker.device, generation):
        exclude_others(connection, f"generation of {worker.device}")
        if _outvotes(connection, worker.device, generation):
            _make_current(connection, worker.device, generation)
    if last is None or not last.alive or (last.generation_id, last.libraries) != (generation, libraries):
        return Arrival(restarted=True)
    return Arrival(restarted=False) if last.state == "faulted" else None


def libraries_text(worker: Worker) -> str:
    return json.dumps(worker.libraries, sort_keys=True) if worker.libraries else ""


def _outvotes(connection: Connection, device: str, generation: int) -> bool:
    """It takes more live, sound nodes than the current one has. One node does not outvote several that are resting."""
    current = connection.scalar(_CURRENT, {"device": device})
    if current == generation:
        return False
    votes = {voted: (alive, recent) for voted, alive, recent in connection.execute(_VOTES, {"device": device})}
    (challengers, _), (defenders, resting) = votes.get(generation, (0, 0)), votes.get(current, (0, 0))
    return bool(challengers > defenders and (challengers > 1 or resting <= 1))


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
    here = update(jobs).where(jobs.c.device == device, jobs.c.toolchain == "")
    # On going back, the retunes that the earlier change queued are not needed.
    needless = jobs.c.state == "queued", jobs.c.reason == TOOLCHAIN_CHANGED, ~jobs.c.requested, measured
    connection.execute(here.where(*needless).values(state="done", reason=""))
    connection.execute(here.where(jobs.c.state.in_(("done", "parked")), ~measured).values(requeued(TOOLCHAIN_CHANGED)))


def requeued(reason: str) -> dict[str, object]:
    """The values that put a finished job back among the misses."""
    afresh = {"attempts": 0, "unconfirmed": 0, "fence": None, "declined_by": "", "failed_by": "", "followup": ""}
    return {"state": "queued", "requested": False, "reason": reason, "queued_at": Now(), **afresh}


class Standing(NamedTuple):
    generation: int
    current: bool  # so it may take the jobs that name no toolchain
    revoked: bool


_STANDING = select(
    workers.c.generation_id,
    workers.c.generation_id.in_(select(devices.c.generation_id)),
    workers.c.node.in_(_REVOKED_NODES),
).where(workers.c.name == bindparam("name"))


def standing(connection: Connection, worker: Worker) -> Standing:
    found = Standing(*connection.execute(_STANDING, {"name": worker.name}).one())
    if found.current:
        return found
    return found._replace(
        current=any(each.name == worker.name for each in Roster(connection).suited(worker.device, ""))
    )


def current_toolchains(connection: Connection) -> dict[str, str]:
    return {row.name: row.toolchain for row in connection.execute(_TOOLCHAINS)}


def wanted_generation(connection: Connection, device: str, toolchain: str) -> int | None:
    """The one under which a job of this toolchain would run now."""
    newest = select(func.max(generations.c.id)).filter_by(device=bindparam("device"), toolchain=toolchain)
    generation: int | None = connection.scalar(newest if toolchain else _CURRENT, {"device": device})
    return generation


def note_libraries(connection: Connection, device: str, node: str, versions: Mapping[str, str]) -> None:
    """The versions of other libraries that a node has just reported results of."""
    for library, version in sorted(versions.items()):
        values = {"version": version, "since": Now()}
        statement = upsert(connection, library_versions).values(device=device, library=library, node=node, **values)
        changed = library_versions.c.version != version
        connection.execute(statement.on_conflict_do_update(index_elements=_VERSION_KEY, set_=values, where=changed))


_VERSION_KEY = ["device", "library", "node"]
_IN_USE = (
    select(library_versions.c.device, library_versions.c.library, library_versions.c.version)
    .where(library_versions.c.node.not_in(_REVOKED_NODES))
    .distinct()
)


def libraries_in_use(connection: Connection) -> dict[tuple[str, str], frozenset[str]]:
    """By device and library. A version stays in use until the last node that has it moves on or leaves."""
    used: dict[tuple[str, str], frozenset[str]] = {}
    for device, library, version in connection.execute(_IN_USE):
        used[device, library] = used.get((device, library), frozenset()) | {version}
    return used


def listing(connection: Connection, *conditions: Any) -> list[WorkerStatus]:
    busy = set(connection.scalars(select(jobs.c.worker).where(text(RUNNING))))
    query = select(workers, generations, _ALIVE.label("alive")).join(generations).order_by(workers.c.name)
    return [
        WorkerStatus(
            **{name: getattr(row, name) for name in Worker.model_fields if name not in ("state", "libraries")},
            state="working" if row.state == "idle" and row.name in busy else row.state,
            libraries=json.loads(row.libraries or "{}"),
            seen=read_date(row.seen_at),
            alive=row.alive,
        )
        for row in connection.execute(query.where(*conditions))
    ]


_OFFERING = select(workers.c.name).where(workers.c.libraries.contains(bindparam("named"))).limit(1)


def has_library(connection: Connection, library: str) -> bool:
    """Whether any worker has announced it."""
    return connection.scalar(_OFFERING, {"named": json.dumps(library) + ":"}) is not None


class Roster:
    """The live workers of nodes that are not revoked."""

    def __init__(self, connection: Connection) -> None:
        self.alive = listing(connection, _ALIVE, workers.c.node.not_in(_REVOKED_NODES))
        self._current = {row.name: (row.toolchain, row.release) for row in connection.execute(_TOOLCHAINS)}

    def suited(self, device: str, toolchain: str) -> list[WorkerStatus]:
        """Those that may take a job of this toolchain, or with none, of the current one.

        Such a job is for the current release, and for others only while that has no sound worker.
        """
        current, release = self._current.get(device, (None, None))
        suited = [each for each in self.alive if each.device == device and each.toolchain == (toolchain or current)]
        preferred = [each for each in suited if each.release == release]
        return preferred if not toolchain and any(each.state != "faulted" for each in preferred) else suited


def forget_absent(connection: Connection) -> None:
    connection.execute(delete(workers).where(workers.c.seen_at < Now() - FORGET_S, ~_ALIVE))
    present = select(workers.c.node).where(workers.c.seen_at > Now() - RESTING_S)
    other = library_versions.alias()
    replaced = exists().where(
        other.c.device == library_versions.c.device,
        other.c.library == library_versions.c.library,
        other.c.node.in_(present),
    )
    connection.execute(delete(library_versions).where(library_versions.c.node.not_in(present), replaced))
