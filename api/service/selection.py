"""Answers, snapshots to take away, and misses."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ...dispatcher.records import LIVE, Filters, Served, write_problem
from ...kernels.device import parse_device
from ...kernels.problem import Problem, operations
from ...kernels.ranges import Tunable
from .core import Core


class SelectionCalls(Core):
    def select(self, device: str, problems: Sequence[Problem], filters: Filters | None = None) -> list[dict[str, Any]]:
        self.replica.catch_up()
        known = parse_device(device)
        tables = self.replica.live.tables_of(known)
        self._fit({p.op for p in problems if not any(self.replica.live.records(t, p.key) for t in tables)}, tables)
        answers = self.answers.many(known, [write_problem(problem) for problem in problems], filters or Filters())
        return [json.loads(answer.body) for answer in answers]

    def snapshot(
        self,
        device: str,
        name: str | None = None,
        etag: str | None = None,
        problem: Tunable | None = None,
        *,
        predicting: bool = True,
        since: str | None = None,
    ) -> Served | None:
        self.replica.catch_up()
        if predicting and name in (None, LIVE):
            self._fit([problem.op] if problem else operations(), self.replica.live.tables_of(parse_device(device)))
        return self.copies.get(device, name, etag, problem.key if problem else None, since)[1]

    def report_misses(self, device: str, calls: Mapping[Problem, int], toolchain: str | None = None) -> None:
        name = parse_device(device).name
        for problem, count in calls.items():
            self.misses.add((name, toolchain or None, problem.key), count)
