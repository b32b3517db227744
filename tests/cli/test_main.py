import json
import subprocess
import sys
from contextlib import closing

import pytest

from rigs.cli import tilepick
from rigs.service import serving
from tilepick.api.service import Service
from tilepick.cli.answers import instance_label
from tilepick.cli.main import COMMANDS
from tilepick.cli.terminal import print_table, progress_bar
from tilepick.cli.workload import read_workload
from tilepick.kernels.errors import FieldError
from tilepick.kernels.problem import operations

HEAVY = {"numpy", "sqlalchemy", "fastapi", "rich", "torch"}


def run_python(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_loads_and_has_help(name):
    assert f"Usage: tilepick {name}" in tilepick(name, "--help").out


@pytest.mark.parametrize("arguments", [["--help"], ["select", "--help"], ["status", "--help"]])
def test_start_up_imports_nothing_heavy(arguments):
    script = f"""
import sys
from tilepick.cli.main import main
try:
    main({arguments})
finally:
    print(*sys.modules)
"""
    done = run_python(script)
    assert done.returncode == 0, done.stderr
    assert HEAVY.isdisjoint(done.stdout.splitlines()[-1].split())


def test_a_missing_extra_is_named():
    done = run_python(
        "import sys; sys.modules['fastapi'] = sys.modules['sqlalchemy'] = None\n"
        "from tilepick.cli.main import main; main(['up'])"
    )
    assert done.returncode == 1
    assert "tilepick[server]" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "no problem given"),
        (["--gemm", "16x16"], "is not MxNxK"),
        (["--gemm", "0x16x16"], "error: m:"),
        (["--gemm", "16x16x16", "--dtype", "fp7"], "error: dtype:"),
        (["--gemm", "16x16x16", "--set", "colour=red"], "error: colour:"),
        (["--gemm", "16x16x16", "--set", "colour"], "is not FIELD=VALUE"),
        (["--gemm", "16x16x16", "--device", "h100"], "error: device:"),
        (["fft:n=8"], "unknown operation"),
        (["absent.csv"], "absent.csv: No such file"),
    ],
)
def test_bad_input_gets_one_line(arguments, complaint, tmp_path):
    code, out, err = tilepick("select", "--db", f"sqlite:///{tmp_path}/t.db", *arguments, check=False)
    assert (code, out) == (1, "")
    assert complaint in err
    assert err.count("\n") == 1


@pytest.mark.parametrize("op", operations())
def test_a_key_names_a_problem_of_any_operation(op):
    examples = operations()[op].examples()
    assert list(read_workload([problem.key for problem in examples])) == list(examples)


def test_options_fill_in_only_what_a_problem_leaves_out():
    keys = ["gemm:k=3,n=2,m=1", "gemm:m=1,n=2,k=3,dtype=fp32"]
    workload = read_workload(keys, gemm=["1x2x3"], dtype="fp16", settings=["batch=4"])
    assert {problem.key: calls for problem, calls in workload.items()} == {
        "gemm:m=1,n=2,k=3,dtype=fp16,batch=4": 2,
        "gemm:m=1,n=2,k=3,dtype=fp32,batch=4": 1,
    }


def test_a_setting_goes_to_the_problems_of_a_file_that_have_the_field(tmp_path):
    gemm, attention = "gemm:m=1,n=2,k=3,dtype=bf16", operations()["attention"].examples()[0].key
    (path := tmp_path / "both").write_text(f"# tilepick workload 1\n{gemm}\n{attention}\n")
    workload = read_workload([str(path)], settings=["epilogue=bias"])
    assert [problem.key for problem in workload] == [f"{gemm},epilogue=bias", attention]
    with pytest.raises(FieldError, match="epilouge: is no field"):
        read_workload([str(path)], settings=["epilouge=bias"])


def test_a_database_on_the_command_line_overrides_an_exported_service(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEPICK_URL", "not-a-url")
    assert "error: url:" in tilepick("status", check=False).err
    assert "Queue:" in tilepick("status", "--db", f"sqlite:///{tmp_path}/t.db").out


def test_a_value_that_the_service_would_refuse_gets_one_line(tmp_path):
    (path := tmp_path / "calls").write_text(f"# tilepick workload 1\ngemm:m=1,n=2,k=3,dtype=bf16 {10**13}\n")
    with closing(Service.open(f"sqlite:///{tmp_path}/t.db")) as service, serving(service) as url:
        refused = tilepick("tune", path, "--no-wait", "--device", "gfx942-80", "--url", url, check=False)
    assert refused.code == 1 and "error: calls: " in refused.err


def test_a_name_cannot_drive_the_terminal():
    assert instance_label({"library": "ck", "name": "é\x1b[2J\n"}) == r"ck/é\x1b[2J\n"


@pytest.mark.parametrize("columns", [None, 80, 24])
def test_a_table_is_aligned_and_folded_only_to_fit_a_terminal(columns, capsys, monkeypatch):
    if columns:
        monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
        monkeypatch.setenv("COLUMNS", str(columns))
    print_table(["name", "us"], [["[red]" + "k" * 25, "1.5"], ["a\x1b", "1234.5"], ["short"]], numbers=["us"])
    lines = capsys.readouterr().out.splitlines()
    if columns == 24:
        assert max(map(len, lines)) == 24 and "".join(lines).count("k") == 25 and "[red]" in lines[1]
    else:
        assert lines == [
            f"{'name':30}      us",
            "[red]" + "k" * 25 + "     1.5",
            r"a\x1b".ljust(32) + "1234.5",
            "short",
        ]


def test_progress_shows_only_on_a_terminal(capsys, monkeypatch):
    for terminal in (False, True):
        monkeypatch.setattr(sys.stderr, "isatty", lambda terminal=terminal: terminal)
        monkeypatch.setenv("TERM", "xterm")
        with progress_bar("compiling") as advance:
            advance(3, 7)
        assert ("3/7" in capsys.readouterr().err) == terminal


def test_an_unknown_library_is_refused_before_anything_is_queued(tmp_path):
    db = f"sqlite:///{tmp_path}/tuning.db"
    refused = tilepick("tune", "--gemm", "8x8x8", "--device", "cpu", "--library", "nope", "--db", db, check=False)
    assert "no provider for 'nope'" in refused.err
    assert not any(json.loads(tilepick("status", "--json", "--db", db).out).values())


def test_select_takes_libraries_joined_by_commas_as_the_api_does(tmp_path):
    asked = ["--gemm", "8x8x8", "--device", "gfx942-80", "--library", "ck,tilepick", "--json"]
    answer = json.loads(tilepick("select", *asked, "--db", f"sqlite:///{tmp_path}/tuning.db").out)
    assert answer["instance"]["library"] == "tilepick"


@pytest.mark.parametrize(("release", "warned"), [(None, True), ("0.9.0", True), ("0.36.1", False)])
def test_a_workload_for_vllm_says_at_once_that_it_is_missing(monkeypatch, release, warned):
    monkeypatch.setattr("tilepick.kernels.vllm_engine.release", lambda: release)
    said = tilepick("export", "--format", "workload", "--gemm", "1x64x64", "--engine", "vllm", "--out", "-").err
    assert ("vLLM 0.36 is not installed here" in said) == warned
