"""The export of a real H100 run, explored with the manual's commands."""

import gzip
import json
import re
import shlex
from pathlib import Path

import httpx
import pytest

from rigs.cli import tilepick
from rigs.dashboard import Page
from rigs.service import SETTINGS, serving
from tilepick.api.service import Service
from tilepick.dispatcher.catalogue import Catalogue

ROOT = Path(__file__).parents[2]
H100 = "sm90-132-h100"


@pytest.mark.parametrize("kernels", ["as they are", "edited since"])
def test_the_manual_leads_to_real_answers(tmp_path, monkeypatch, kernels):
    if kernels == "edited since":
        monkeypatch.setattr(Catalogue, "by_id", property(lambda catalogue: {}))
    script = re.search(r"```sh\n(.*?)```", (ROOT / "docs/dashboard.md").read_text(), re.S)[1]
    setting, *commands, serve = script.splitlines()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    name, db = setting.removeprefix("export ").split("=", 1)
    monkeypatch.setenv(name, db)
    _, explanation = [tilepick(*shlex.split(command)[1:]).out for command in commands]
    assert "vendor default" in explanation
    assert "989 TFLOP/s and 3350 GB/s" in explanation
    assert serve == "tilepick serve"

    with serving(Service.open(db, settings=SETTINGS)) as url, httpx.Client(base_url=url, timeout=60) as web:

        def read(path, **query):
            return Page(web.get(path, params={"device": H100, **query}).raise_for_status().text)

        assert [row[2] for row in read("/device").rows("problems")] == ["measured"] * 24
        timed = read("/problem", key="gemm:m=16,n=4096,k=4096,dtype=bf16")
        ranking = timed.rows("ranking")
        # The terminal and the page give the same answer, with the same spread.
        (served,) = [row for row in ranking if row[1].endswith(" served")]
        assert served[1].removesuffix(" served") in explanation
        assert "-".join(served[5].split()[:3:2]) in explanation
        assert sum("hopper" in row[1] for row in ranking) > 3
        assert kernels == "as they are" or "a retune is due" in timed.words
        assert len(read("/across", key="gemm:m=16,n=4096,k=4096,dtype=bf16").rows("slowdowns")[-1]) == 1 + 6
        assert read("/problem", key="gemm:m=24,n=4096,k=4096,dtype=bf16").rows("estimates")


def test_it_holds_no_token():
    last = gzip.decompress((ROOT / "examples/h100-llama.export").read_bytes()).splitlines()[-1]
    assert "tokens" not in json.loads(last)["counts"]
