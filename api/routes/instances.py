"""Instances: those that have results, from any library, and this release's own catalogue."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from fastapi import Query
from pydantic import Field

from ...dispatcher.records import MAX_BATCH, InstanceRecord, Name, OpName, ProblemKey, Record, RowId
from ...kernels.cache import CodeCache
from ...kernels.problem import operations, parse_key
from ...kernels.reflection import describe_kernel, filter_kernels
from ...kernels.targets import find_target
from ..bars import barred_anywhere
from ..guard import TheService, router

reads = router("read", "instances")
ROUTERS = [reads]


class Narrowing(Record):
    op: OpName | None = None
    name: Annotated[Name | None, Field(description="An id, a name, or a part of a name")] = None
    where: Annotated[tuple[Name, ...], Field(max_length=32, description="Conditions on traits: block_m>=128")] = ()
    offset: RowId = 0
    limit: Annotated[int, Field(ge=1, le=MAX_BATCH)] = 1000


class StoredQuery(Narrowing):
    library: Name | None = None


class CatalogueQuery(Narrowing):
    target: Annotated[Name, Field(examples=["gfx942"])]
    problem: Annotated[ProblemKey | None, Field(description="Default: each operation's plain form")] = None


class StoredInstance(InstanceRecord):
    barred: Annotated[bool, Field(description="Revoked, or found wrong twice as it is now")]


@reads.get("/v1/instances")
def list_instances(service: TheService, query: Annotated[StoredQuery, Query()]) -> list[StoredInstance]:
    """The instances that have results, by library and name."""
    live = service.replica.live
    ops = [op for op in operations() if query.op in (None, op)]
    known = [i for i in live.instances if i.op in ops and query.library in (None, i.library)]
    chosen = sorted(filter_kernels(known, query.where, query.name), key=lambda i: (i.library, i.name, i.id))
    barred = barred_anywhere(live)
    return [StoredInstance(**asdict(i), barred=i.id in barred) for i in chosen[query.offset :][: query.limit]]


@reads.get("/v1/catalogue")
def catalogue(query: Annotated[CatalogueQuery, Query()]) -> list[dict[str, Any]]:
    """Our own instances for a target. With a problem, whether each runs it, and why not.

    `resources` (registers, LDS, occupancy) is read from the code object, where the service's cache or bundle has it.
    """
    target = find_target(query.target)
    problem = parse_key(query.problem) if query.problem else None
    plain = [kind.examples()[0] for op, kind in operations().items() if query.op in (None, op)]
    kernels = [kernel for each in ([problem] if problem else plain) for kernel in each.kernels(target)]
    cache = CodeCache([Path(folder) for folder in os.environ.get("TILEPICK_BUNDLE", "").split(os.pathsep) if folder])
    chosen = filter_kernels(kernels, query.where, query.name)[query.offset :][: query.limit]
    return [describe_kernel(kernel, problem, cache.find(kernel.program)) for kernel in chosen]
