"""What CI relies on: no test is skipped for want of a package, none runs twice, and a seed chooses the samples."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
SUITE = """
import pytest

def test_plain(): pass
def test_needs_a_package(): pytest.importorskip("no_such_package")
def test_needs_hardware(): pytest.skip("needs a GPU")

@pytest.mark.sampled(2)
@pytest.mark.parametrize("case", range(20))
def test_cases(case): pass
"""


@pytest.fixture
def run(tmp_path):
    shutil.copy(TESTS / "conftest.py", tmp_path)
    (tmp_path / "test_suite.py").write_text(SUITE)
    (tmp_path / "test_module.py").write_text('import pytest\npytest.importorskip("no_such_module")\n')

    def run(*options, seed="0", cover=""):
        command = [sys.executable, "-m", "pytest", "-v", "-o", f"pythonpath={TESTS}", *options]
        settings = {"TILEPICK_TEST_SEED": seed, "TILEPICK_TEST_COVER": cover, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        return subprocess.run(command, cwd=tmp_path, env=os.environ | settings, capture_output=True, text=True).stdout

    return run


def test_a_second_run_takes_what_the_first_left_and_may_not_skip_it(run):
    assert "3 passed, 3 skipped" in run("--record-passed=passed")
    output = run("--leave-passed=passed", "--no-skips", "--continue-on-collection-errors")
    assert "1 failed, 1 skipped, 21 deselected" in output and "1 error" in output
    assert "no_such_package" in output and "no_such_module" in output


def test_the_seed_chooses_the_sample_and_the_full_cover_is_everything(run):
    first, second, full = (
        re.findall(r"test_cases\[(\d+)", run(**options)) for options in ({}, {"seed": "1"}, {"cover": "full"})
    )
    assert first != second and [len(first), len(second), len(full)] == [2, 2, 20]
