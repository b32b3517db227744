"""Operators' decisions: tokens, revocations, bars and named snapshots, and the comparisons that inform them."""

from ...client import wire
from ...dispatcher.claims import claim_key, is_claim
from ...dispatcher.comparisons import Comparison
from ...dispatcher.records import Bar, NewToken, Promoted, Revocation, Scope, SnapshotInfo, TokenInfo
from ...dispatcher.refusals import NotFound
from ...kernels.device import parse_device
from ...kernels.problem import operations
from ...tuning_db import decisions, queue, results, tokens
from ...tuning_db.first_release import logical_id_of
from .. import bars, comparison
from .core import Core


class DecisionCalls(Core):
    def create_token(self, name: str, scope: Scope) -> NewToken:
        with self._changing() as connection:
            return tokens.create(connection, **dict(wire.TokenRequest(name=name, scope=scope)))

    def revoke_token(self, name: str) -> None:
        with self._changing() as connection:
            tokens.revoke(connection, name)

    def tokens(self) -> list[TokenInfo]:
        with self.database.read() as connection:
            return tokens.listing(connection)

    def revoke(self, revocation: Revocation) -> None:
        with self._changing() as connection:
            if decisions.revoke(connection, revocation) and revocation.kind == "node":
                queue.redo_node(connection, revocation.name)

    def reinstate(self, revocation: Revocation) -> None:
        with self._changing() as connection:
            decisions.reinstate(connection, revocation)

    def revocations(self) -> list[Revocation]:
        with self.database.read() as connection:
            return decisions.revoked(connection)

    def bars(self) -> list[Bar]:
        self.replica.catch_up()
        live = self.replica.live
        with self.database.read() as connection:
            details = results.details(connection, [claim.run.sequence for claim in live.claims])
        return [bars.describe(live, claim, details) for claim in reversed(live.claims)]

    def lift(self, instance: str) -> None:
        self.replica.catch_up()
        live = self.replica.live
        with self._changing() as connection:
            name = logical_id_of(connection, instance)
            # Those that a repeat has replaced too, or the next of them would stand in turn.
            places = {(run.device, run.problem) for run, _ in live.claims if run.instance.id == name}
            if not places:
                raise NotFound(f"no node has a claim against an instance with the id {instance!r}")
            runs = (run for place in places for run in live.runs(*place) if run.instance.id == name)
            decisions.lift(connection, {claim_key(run) for run in runs if is_claim(run.origin)})

    def create_snapshot(self, name: str) -> SnapshotInfo:
        name = wire.SnapshotRequest(name=name).name
        self.replica.refresh()
        self._fit(operations(), self.replica.live.devices)
        decisions.save_snapshot(self.database, name, self.replica.live)
        return next(snapshot for snapshot in self.snapshots() if snapshot.name == name)

    def snapshots(self) -> list[SnapshotInfo]:
        with self.database.read() as connection:
            return decisions.list_snapshots(connection)

    def delete_snapshot(self, name: str) -> None:
        with self._changing() as connection:
            decisions.delete_snapshot(connection, name)

    def promote(self, name: str) -> Promoted:
        with self._changing() as connection:
            decisions.promote(connection, name)
        return Promoted(name=name)

    def roll_back(self) -> Promoted:
        with self._changing() as connection:
            return Promoted(name=decisions.roll_back(connection))

    def compare_snapshots(self, before: str, after: str, device: str | None = None, limit: int = 100) -> Comparison:
        self.replica.catch_up()
        snapshots = self.replica.snapshot(before), self.replica.snapshot(after)
        return comparison.of_snapshots(*snapshots, device and parse_device(device).name, limit)

    def compare_toolchains(self, before: str, after: str, device: str | None = None, limit: int = 100) -> Comparison:
        self.replica.catch_up()
        return comparison.of_toolchains(self.replica.live, before, after, device and parse_device(device).name, limit)
