"""Real upgrades, on the cpu: edited copies of the package use the database that this one has tuned."""

import json
import os
import shutil
import subprocess
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from rigs.cli import tilepick
from rigs.processes import TILEPICK
from rigs.service import SETTINGS
from tilepick.api.service import Service
from tilepick.dispatcher.records import MeasurementQuery
from tilepick.profiler.tuner import Tuner

ROOT = Path(__file__).parents[2]
GEMM = ["--gemm", "16x64x64", "--device", "cpu", "--json"]
WIDER_GRIDS = """
_as_given = Step.__init__
Step.__init__ = lambda self, entry, grid, *rest, **more: _as_given(self, entry, (grid[0] + 1, *grid[1:]), *rest, **more)
"""


class Release:
    def __init__(self, folder, edit):
        self.folder = folder
        left_out = shutil.ignore_patterns(".*", "tests", "docs", "benchmarks", "examples", "build", "__pycache__")
        edit(shutil.copytree(ROOT, folder / "tilepick", ignore=left_out) / "kernels")

    def __call__(self, *words):
        environment = os.environ | {"PYTHONPATH": str(self.folder), "TILEPICK_CACHE": str(self.folder / "cache")}
        done = subprocess.run([*TILEPICK, *words], env=environment, cwd=self.folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done


def comments(kernels):
    for header in kernels.rglob("*.hpp"):
        header.write_text(f"// a comment\n{header.read_text()}")


@pytest.mark.slow
def test_a_comment_costs_no_measurement_and_lifts_no_revocation_but_a_new_grid_shows(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEPICK_DB", db := f"sqlite:///{tmp_path}/t.db")
    monkeypatch.setenv("TILEPICK_REFIT", "0")
    monkeypatch.setattr("tilepick.profiler.daemon.node.Tuner", partial(Tuner, limit=3, probe_all=False))
    revoked = json.loads(tilepick("tune", *GEMM, "--library", "tilepick").out)["instance"]["id"]
    tilepick("revoke", "--instance", revoked)
    tilepick("snapshots", "create", "monday")
    tilepick("snapshots", "promote", "monday")
    before = json.loads(tilepick("select", *GEMM).out)

    def measurements():
        with closing(Service.open(db, settings=SETTINGS)) as service:
            return list(service.measurements(MeasurementQuery()))

    stored, upgraded = measurements(), Release(tmp_path / "next", comments)
    waiting = json.loads(upgraded("select", *GEMM).stdout)
    assert (waiting["source"], waiting["instance"]) == ("stale", before["instance"])
    assert "tuned already" in upgraded("tune", *GEMM, "--library", "tilepick").stderr
    assert json.loads(upgraded("select", *GEMM).stdout) == before == json.loads(tilepick("select", *GEMM).out)
    assert before["source"] == "measured" and before["instance"]["id"] != revoked
    assert measurements() == stored

    with (upgraded.folder / "tilepick/kernels/launch.py").open("a") as launch:
        launch.write(WIDER_GRIDS)
    changed = json.loads(upgraded("select", *GEMM).stdout)
    assert (changed["source"], changed["verified"], changed["instance"]) == ("stale", False, before["instance"])
    assert "launch has changed" in changed["evidence"]["stale_because"]
