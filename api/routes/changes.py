"""Change over time: named snapshots, comparisons, revocations and bars."""

from typing import Annotated, Literal

from fastapi import Query

from ...client import wire
from ...dispatcher.comparisons import Comparison
from ...dispatcher.records import (
    MAX_BATCH,
    Bar,
    DeviceName,
    Name,
    Promoted,
    Pruned,
    Revocation,
    SnapshotInfo,
    SnapshotName,
    Toolchain,
)
from ..guard import TheService, router

reads, admin = router("read", "changes"), router("admin", "changes")
ROUTERS = [reads, admin]

OneDevice = Annotated[DeviceName | None, Query(description="Default: all")]
Limit = Annotated[int, Query(ge=0, le=MAX_BATCH, description="Of the changes listed")]


@reads.get("/v1/snapshots")
def list_snapshots(service: TheService) -> list[SnapshotInfo]:
    return service.snapshots()


@admin.post("/v1/snapshots")
def create_snapshot(service: TheService, snapshot: wire.SnapshotRequest) -> SnapshotInfo:
    """Keep the current results and models under a name, never to change."""
    return service.create_snapshot(snapshot.name)


@admin.delete("/v1/snapshots", status_code=204)
def delete_snapshot(service: TheService, name: SnapshotName) -> None:
    """Delete one that is not being served."""
    service.delete_snapshot(name)


@admin.post("/v1/prune")
def prune(service: TheService, pruning: wire.Pruning) -> Pruned:
    """Count, or delete, the measurements that later ones have replaced."""
    return service.prune(other_toolchains=pruning.other_toolchains, delete=pruning.delete)


@admin.post("/v1/promotion")
def promote(service: TheService, promotion: Promoted) -> Promoted:
    """Answer from this snapshot wherever a request names none."""
    return service.promote(promotion.name)


@admin.post("/v1/promotion/rollback")
def roll_back(service: TheService) -> Promoted:
    """Undo the last promotion."""
    return service.roll_back()


@reads.get("/v1/compare/snapshots")
def compare_snapshots(
    service: TheService,
    before: SnapshotName,
    after: SnapshotName = "live",
    device: OneDevice = None,
    limit: Limit = 100,
) -> Comparison:
    return service.compare_snapshots(before, after, device, limit)


@reads.get("/v1/compare/toolchains")
def compare_toolchains(
    service: TheService, before: Toolchain, after: Toolchain, device: OneDevice = None, limit: Limit = 100
) -> Comparison:
    """The regression report."""
    return service.compare_toolchains(before, after, device, limit)


@reads.get("/v1/revocations")
def list_revocations(service: TheService) -> list[Revocation]:
    return service.revocations()


@admin.post("/v1/revocations", status_code=204)
def revoke(service: TheService, revocation: Revocation) -> None:
    """Stop serving an instance, or anything that a node reported, in named snapshots too."""
    service.revoke(revocation)


@admin.delete("/v1/revocations", status_code=204)
def reinstate(service: TheService, kind: Literal["instance", "node"], name: Name) -> None:
    service.reinstate(Revocation(kind=kind, name=name))


@reads.get("/v1/bars")
def list_bars(service: TheService) -> list[Bar]:
    """What nodes have claimed against instances, and nothing has overruled yet; the newest first."""
    return service.bars()


@admin.delete("/v1/bars", status_code=204)
def lift(service: TheService, instance: Name) -> None:
    """Set aside all that has been claimed against an instance so far. A new claim bars it again."""
    service.lift(instance)
