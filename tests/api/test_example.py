"""The export of a real H100 run, explored with the manual's commands."""

import gzip
import json
import re
import shlex
from contextlib import closing
from pathlib import Path

import httpx
import pytest

from rigs.cli import tilepick
from rigs.dashboard import Page
from rigs.releases import as_if_built
from rigs.service import SETTINGS, serving
from tilepick.api.service import Service
from tilepick.kernels.cache import CodeCache
from tilepick.kernels.targets import find_target
from tilepick.kernels.toolchain.compiler import find_compiler, has_compiler
from tilepick.profiler.carry_over import carry_over, unbuilt

ROOT = Path(__file__).parents[2]
H100 = "sm90-132-h100"
OURS = 22  # of its 24 winners


def test_the_manual_leads_to_real_answers(tmp_path, monkeypatch):
    script = re.search(r"```sh\n(.*?)```", (ROOT / "docs/dashboard.md").read_text(), re.S)[1]
    setting, *commands, serve = script.splitlines()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    name, db = setting.removeprefix("export ").split("=", 1)
    monkeypatch.setenv(name, db)
    for command in commands:
        words = shlex.split(command, comments=True)[1:]
        explanation = as_if_built(db) if words[0] == "build" else tilepick(*words).out
    assert "vendor default" in explanation
    assert "989 TFLOP/s and 3350 GB/s" in explanation
    assert serve == "tilepick serve"

    with serving(Service.open(db, settings=SETTINGS)) as url, httpx.Client(base_url=url, timeout=60) as web:

        def read(path, **query):
            return Page(web.get(path, params={"device": H100, **query}).raise_for_status().text)

        problems = read("/device").rows("problems")
        assert [row[2] for row in problems] == ["measured"] * 24
        assert sum("pytorch" not in " ".join(row) for row in problems) == OURS
        timed = read("/problem", key="gemm:m=16,n=4096,k=4096,dtype=bf16")
        ranking = timed.rows("ranking")
        # The terminal and the page give the same answer, with the same spread.
        (served,) = [row for row in ranking if row[1].endswith(" served")]
        assert served[1].removesuffix(" served") in explanation
        assert "-".join(served[5].split()[:3:2]) in explanation
        assert sum("hopper" in row[1] for row in ranking) > 3
        assert "hopper" in served[1]
        assert len(read("/across", key="gemm:m=16,n=4096,k=4096,dtype=bf16").rows("slowdowns")[-1]) == 1 + 6
        assert read("/problem", key="gemm:m=24,n=4096,k=4096,dtype=bf16").rows("estimates")


@pytest.mark.slow
def test_the_winners_still_compile_to_the_code_that_was_measured(tmp_path):
    """If this fails after a change to the kernels, the example has to be measured again."""
    if not has_compiler("cuda") or find_compiler("cuda").toolchain != "nvrtc-13.0":
        pytest.skip("the example was measured with NVRTC 13.0")
    with closing(Service.open(f"sqlite:///{tmp_path}/t.db", settings=SETTINGS)) as service:
        service.import_file(ROOT / "examples/h100-llama.export")
        problems, cache = [job.problem for job in service.list_jobs()], CodeCache()
        winners = {answer["instance"]["id"] for answer in service.select(H100, problems)}
        kernels = [kernel for kernel in unbuilt(service, find_target("sm90"), cache) if kernel.id in winners]
        carry_over(service, kernels, cache, "here")
        answers = service.select(H100, problems)
    assert {answer["source"] for answer in answers} == {"measured"}
    assert {answer["instance"]["id"] for answer in answers} == winners
    assert sum(answer["instance"]["library"] == "tilepick" for answer in answers) == OURS


def test_it_holds_no_token():
    last = gzip.decompress((ROOT / "examples/h100-llama.export").read_bytes()).splitlines()[-1]
    assert "tokens" not in json.loads(last)["counts"]
