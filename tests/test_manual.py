"""The manual's links and commands are checked on every run, and its examples are run as slow tests."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from rigs.cli import tilepick
from rigs.manual import PAGES, ROOT, blocks, headings, installed
from rigs.postgres import free_port
from rigs.processes import Server, wait_until
from rigs.releases import as_if_built
from rigs.simulator import assert_simulated

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@every_page
def test_links_and_paths_lead_somewhere(page):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings(target)]
    folders = "api|benchmarks|cli|client|dispatcher|docker|docs|examples|formats|kernels|profiler|tests|tuning_db"
    paths = re.findall(rf"(?<![\w/.-])(?:{folders})/[\w./-]*\w", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []


@every_page
def test_commands_and_their_options_exist(page):
    lines = [line for block in blocks(page) for line in block.text.replace("\\\n", " ").splitlines()]
    for line in lines + re.findall(r"`(tilepick [^`]+)`", page.read_text()):
        for command, rest in re.findall(r"(?:^|[ (/])tilepick ((?:snapshots |tokens )?[a-z]+)\b([^#|)]*)", line):
            usage = tilepick(*command.split(), "--help").out
            assert [option for option in re.findall(r"--[a-z][\w-]*", rest) if option not in usage] == [], line


def test_the_guide_quotes_the_example_as_it_is():
    sources = "".join(path.read_text() for path in (ROOT / "examples/operation/rms_norm").glob("*.*"))
    quoted = [block.text for block in blocks("docs/adding-an-operation.md") if block.language != "sh"]
    assert quoted and all(text in sources for text in quoted)


class Reader:
    """Types the manual's blocks into an empty folder, with a database and a service of its own."""

    def __init__(self, folder):
        (folder / "examples").symlink_to(ROOT / "examples")
        self.folder, self.port = folder, free_port()
        self.environment = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "TILEPICK_DB": f"sqlite:///{folder}/tuning.db",
        }

    def run(self, text, language="sh"):
        # `installed` stands in for pip, and an HTTP error has to fail the script.
        prelude = 'pip() { :; }; curl() { command curl --silent --show-error --fail-with-body "$@"; echo; }\n'
        text = text.replace("127.0.0.1:8000", f"127.0.0.1:{self.port}")
        command = [sys.executable, "-c", text] if language == "python" else ["bash", "-ec", prelude + text]
        done = subprocess.run(
            command, cwd=self.folder, env=os.environ | self.environment, capture_output=True, text=True
        )
        assert done.returncode == 0, f"{text}\n{done.stdout}\n{done.stderr}"
        return done.stdout

    def follow(self, page, heading):
        runnable = [block for block in blocks(f"docs/{page}", heading) if block.language in ("sh", "python")]
        assert runnable, f"{page} has no example under {heading}"
        return "".join(self.run(block.text, block.language) for block in runnable)

    def serve(self):
        environment = dict(self.environment)
        return Server(self.folder / "service.log", environment.pop("TILEPICK_DB"), self.port, **environment)


@pytest.fixture
def reader(tmp_path):
    return Reader(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "heading", "shown"),
    [
        ("tuning.md", "A workload: `tilepick tune`", "gemm:m=64,n=512,k=512,dtype=fp16"),
        ("tuning.md", "One answer: `tilepick select`", '"device": "gfx942-304-mi300x"'),
        ("amd.md", "First run", "All is well."),
        ("amd.md", "Listing and describing instances", '"registers"'),
        ("profiling.md", "From Python", "final gemm_bf16_tiled"),
        ("database.md", "Snapshots", "monday"),
    ],
)
def test_examples_on_one_machine(reader, page, heading, shown):
    assert shown in reader.follow(page, heading)


@pytest.mark.slow
@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("page", "heading", "shown"),
    [
        ("grouped-gemm.md", "Grouped GEMM", "geometric means"),
        ("convolution.md", "Convolution", "geometric means"),
        ("attention.md", "Attention", "geometric means"),
        ("rotary.md", "Rotary embedding", "pairwise"),
        ("kv-write.md", "Writing a KV cache", "rowwise"),
        ("norm.md", "Norms", "rowwise"),
    ],
)
def test_examples_of_each_operation(reader, page, heading, shown):
    assert shown in reader.follow(page, heading)


@pytest.mark.slow
def test_examples_beside_a_service(reader):
    reader.run("tilepick import examples/h100-llama.export")
    as_if_built(reader.environment["TILEPICK_DB"])
    (reader.folder / "timings.csv").write_text(blocks("docs/formats.md", "The timings CSV")[0].text.replace("    ", ""))
    with reader.serve() as server:
        wait_until(server.ready)
        one, many = map(json.loads, reader.follow("api.md", "Selecting").split("\n", 1))
        assert one["source"] == "measured" and many["selections"][0]["instance"] == one["instance"]
        assert " measured " in reader.follow("selection.md", "In your process")
        assert '"operator"' in reader.follow("api.md", "Tokens")
        reader.environment["TILEPICK_TOKEN"] = reader.run("tilepick tokens create uploads --scope admin").strip()
        reader.follow("api.md", "Routes")
        assert httpx.get(f"{server.url}/v1/instances?library=custom").json()[0]["name"] == "my_kernel_16x64"


@pytest.mark.slow
def test_adding_an_epilogue(reader):
    module, pyproject = blocks("docs/kernels.md", "Adding an epilogue")
    (reader.folder / "my_package.py").write_text(module.text)
    reader.environment |= installed(reader.folder, pyproject.text, reader.folder)
    problem = "gemm:m=16,n=64,k=64,epilogue=bias+leaky"
    answer = json.loads(reader.run(f"tilepick tune {problem} --device cpu --library tilepick --json"))
    assert answer["source"] == "measured"
    assert "leaky" in [argument["name"] for argument in answer["launch"]["steps"][0]["arguments"]]
    assert "2 instances" in reader.run(f"tilepick build --target gfx942 {problem} --limit 2 --out bundle")

    (reader.folder / "my_package.py").write_text(module.text.replace("x * y", "x * y * y"))
    edited = json.loads(reader.run(f"tilepick select {problem} --device cpu --json"))
    assert (edited["source"], edited["verified"]) == ("stale", False)


RELEASED = ROOT / "tests/kernels/released"  # the example as 0.1.0 had it


@pytest.mark.slow
def test_the_released_example_still_tunes(reader):
    reader.environment |= installed(reader.folder, (ROOT / "examples/operation/pyproject.toml").read_text(), RELEASED)
    problem = "rms_norm:rows=8,columns=256"
    answer = reader.run(f"tilepick tune {problem} --library tilepick >/dev/null; tilepick select {problem} --json")
    assert '"measured"' in answer and "rms_norm_bf16_rowwise" in answer


@pytest.fixture
def with_rms_norm(reader):
    example = ROOT / "examples/operation"
    reader.environment |= installed(reader.folder, (example / "pyproject.toml").read_text(), example)
    return reader


@pytest.mark.slow
def test_adding_an_operation(with_rms_norm):
    with with_rms_norm.serve() as server:
        wait_until(server.ready)
        output = with_rms_norm.follow("adding-an-operation.md", "Try it")
        for shown in (
            "All is well.",
            "built-in",
            "a multiple of 8",
            "12 instances for gfx942",
            "::rms_norm_bf16",
        ):
            assert shown in output
        answer = json.loads(output.splitlines()[-1])
        assert answer["source"] == "measured"
        query = {"device": "cpu", "key": "rms_norm:rows=64,columns=4096,dtype=bf16"}
        for path in ("/problem", "/device"):
            assert answer["instance"]["name"] in httpx.get(server.url + path, params=query, timeout=60).text


def test_the_added_operation_compiles_for_nvidia(with_rms_norm):
    pytest.importorskip("cuda.bindings")
    assert "2 instances" in with_rms_norm.run("tilepick build --target sm90 --op rms_norm --limit 2 --out bundle")


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["gfx942", "gfx1201"])
@pytest.mark.parametrize("folder", [ROOT / "examples/operation", RELEASED], ids=["today", "released"])
def test_the_added_operation_is_right_with_many_waves(arch, folder):
    kind = runpy.run_path(str(folder / "rms_norm/__init__.py"))["RmsNorm"]
    assert_simulated(arch, kind(rows=3, columns=8 * 515, dtype="fp16"))


@pytest.mark.slow
def test_the_table_of_what_is_supported_is_current():
    pytest.importorskip("torch")
    page = runpy.run_path(str(ROOT / "docs" / "support.py"))["page"]()
    assert (ROOT / "docs" / "support.md").read_text() == page, "run python docs/support.py"
