"""Operators' decisions: tokens, revocations and named snapshots, and the comparisons that inform them."""

from ...client import wire
from ...dispatcher.records import Comparison, NewToken, Promoted, Revocation, Scope, SnapshotInfo, TokenInfo
from ...kernels.device import parse_device
from ...kernels.problem import operations
from ...tuning_db import decisions, queue, tokens
from .. import comparison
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

    def create_snapshot(self, name: str) -> SnapshotInfo:
        name = wire.SnapshotRequest(name=name).name
        self.replica.refresh()
        self._fit(operations(), self.replica.live.devices)
        decisions.save_snapshot(self.database, name, self.replica.live)
        return next(snapshot for snapshot in self.snapshots() if snapshot.name == name)

    def snapshots(self) -> list[SnapshotInfo]:
        with self.database.read() as connection:
            return decisions.list_snapshots(connection)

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
