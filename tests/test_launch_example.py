import json
import subprocess
import sys
from pathlib import Path

import pytest

from rigs.cli import tilepick
from rigs.postgres import free_port
from rigs.processes import Server, wait_until
from tilepick.kernels.device import parse_device
from tilepick.kernels.launch import Step
from tilepick.kernels.problem import operations

EXAMPLE = Path(__file__).parents[1] / "examples/launch_served.py"


def test_the_example_launches_what_the_service_answers(tmp_path, monkeypatch):
    tilepick("build", "--target", "cpu", "--op", "gemm", "--out", tmp_path / "bundle")
    with Server(tmp_path / "log", f"sqlite:///{tmp_path}/db", free_port()) as server:
        wait_until(server.ready)
        monkeypatch.setenv("TILEPICK_URL", server.url)
        run = subprocess.run(
            [sys.executable, EXAMPLE, tmp_path / "bundle", "7", "130", "515"], capture_output=True, text=True
        )
    assert run.returncode == 0 and "right: relative error" in run.stdout, run.stderr


@pytest.mark.parametrize("op", operations())
def test_a_launch_block_gives_the_steps_back(op):
    device, problem = parse_device("sm90-132"), operations()[op].examples()[0]
    for kernel in filter(lambda kernel: kernel.supports(problem), problem.kernels(device.target)):
        described = json.loads(json.dumps(kernel.launch(problem, device)))["steps"]
        again = [Step.from_description(step).describe(device.target) for step in described]
        assert json.loads(json.dumps(again)) == described
