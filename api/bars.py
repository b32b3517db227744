"""Nodes' claims against instances, as an operator sees them."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Literal

from ..dispatcher import standing
from ..dispatcher.claims import Claim
from ..dispatcher.records import Bar
from ..dispatcher.snapshot import Snapshot


def effect(snapshot: Snapshot, claim: Claim) -> Literal["barred", "unverified", "none"]:
    """On this release, under the current toolchain of the claim's device."""
    if not standing.in_force(snapshot, claim, snapshot.toolchain(claim.run.device)):
        return "none"
    return "barred" if claim.bars else "unverified"


def barred_anywhere(snapshot: Snapshot) -> frozenset[str]:
    wrong = {claim.run.instance.id for claim in snapshot.claims if effect(snapshot, claim) == "barred"}
    return snapshot.policy.revoked_instances | wrong


def describe(snapshot: Snapshot, claim: Claim, details: Mapping[int, str]) -> Bar:
    run = claim.run
    return Bar(
        instance=run.instance.id,
        name=run.instance.name,
        device=run.device,
        problem=run.problem,
        outcome=run.origin.outcome,
        detail=details.get(run.sequence, ""),
        node=run.origin.node,
        date=datetime.fromtimestamp(run.date, UTC) if run.date else None,
        effect=effect(snapshot, claim),
        confirmed=claim.confirmed,
    )
