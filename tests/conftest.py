import os
import re
from pathlib import Path

import pytest

from rigs.sampling import FULL, shuffled

# What a test may lack even under --no-skips, by the reason that it gives.
NOT_INSTALLABLE = re.compile(r"GPU|x86-64|AMD's tables")


@pytest.fixture(scope="session", autouse=True)
def away_from_the_users_data(tmp_path_factory):
    """No test may reach the service, database or spools of whoever runs it. Only compiling is shared."""
    kept = ("TILEPICK_CACHE", "TILEPICK_HIP_COMPILER", "TILEPICK_TEST_")
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("TILEPICK_") and not name.startswith(kept):
                patch.delenv(name)
        for name in ("XDG_DATA_HOME", "XDG_STATE_HOME"):
            patch.setenv(name, str(tmp_path_factory.mktemp("home")))
        yield


def pytest_addoption(parser):
    parser.addoption("--record-passed", type=Path, metavar="FILE", help="write the ids of the tests that pass")
    parser.addoption("--leave-passed", type=Path, metavar="FILE", help="leave out the tests that such a file lists")
    parser.addoption("--no-skips", action="store_true", help="fail a test that skips for want of a package or program")


def pytest_collection_modifyitems(config, items):
    record = config.getoption("leave_passed")
    left_out = {*(record.read_text().splitlines() if record else ()), *outside_the_sample(items)}
    config.hook.pytest_deselected(items=[item for item in items if item.nodeid in left_out])
    items[:] = [item for item in items if item.nodeid not in left_out]


def outside_the_sample(items):
    cases = {}
    for item in items:
        if (marker := item.get_closest_marker("sampled")) and not FULL and not item.get_closest_marker("gpu"):
            cases.setdefault((item.nodeid.partition("[")[0], *marker.args), []).append(item.nodeid)
    return [case for (_, count), ids in cases.items() for case in shuffled(ids, str)[count:]]


def pytest_terminal_summary(terminalreporter, config):
    if (record := config.getoption("record_passed")) and not hasattr(config, "workerinput"):
        record.write_text("".join(f"{report.nodeid}\n" for report in terminalreporter.stats.get("passed", ())))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    return report if item.get_closest_marker("gpu") else without_skips(report, item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return without_skips((yield), collector.config)


def without_skips(report, config):
    if config.getoption("no_skips") and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[-1]
        if not NOT_INSTALLABLE.search(reason):
            report.outcome, report.longrepr = "failed", f"{reason}. Install what it needs in .ci/run or pyproject.toml"
    return report
