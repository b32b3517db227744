"""Which of the dispatcher's answers are launched."""

import subprocess
import sys
from functools import partial

import pytest

from rigs.pytorch import assert_close, device_of, draw, kernel_for, snapshot_for, tp, tuned
from rigs.selecting import other, result, snapshot_of
from tilepick.client import Dispatcher
from tilepick.dispatcher.snapshot import Policy, Snapshot
from tilepick.kernels.bundle import build_bundle
from tilepick.kernels.cache import CodeCache
from tilepick.kernels.problem import parse_key

torch = pytest.importorskip("torch")
PROBLEM = parse_key("gemm:m=4,n=16,k=512,dtype=bf16")


@pytest.fixture
def launched(launches):
    x, weight = draw(4, 512), draw(16, 512)

    def call():
        launches.clear()
        assert_close(tp.linear(x, weight), x.double() @ weight.double().t())
        return bool(launches)

    return call


@pytest.mark.parametrize("library", [None, "tilepick"])
def test_pytorch_keeps_what_it_does_faster(launched, library):
    tp.use(Dispatcher(snapshot_for([PROBLEM], device_of("cpu"), vendor_us=0.5), "cpu", library=library))
    assert not launched()


def test_a_winner_is_launched_only_once_it_has_met_pytorch_and_only_as_the_code_that_won(launched):
    device = device_of("cpu")
    kernel, code = kernel_for(PROBLEM, device), CodeCache().get(kernel_for(PROBLEM, device).program)

    def use(code_hash, *rivals):
        evidence = {"launch_hash": kernel.launch_hash(PROBLEM, device), "source_hash": kernel.source_hash}
        common = {"problem": PROBLEM, "device": device.name, "toolchain": code.toolchain}
        ours = result(kernel.instance, 1.0, code_hash=code_hash, **evidence, **common)
        tp.use(Dispatcher(snapshot_of(ours, *(result(rival, 2.0, **common) for rival in rivals)), "cpu"))

    use(code.key)
    assert not launched()
    use(code.key, other("pytorch_gemm", "vendor"))
    assert launched()
    use("other:code", other("pytorch_gemm", "vendor"))
    with pytest.warns(UserWarning, match="verified as the code object other:code"):
        assert not launched()


def test_a_prediction_is_launched_on_request_and_only_if_verified(launched):
    tp.use(Dispatcher(Snapshot(), "cpu"), predicted=True)
    assert not launched()
    probed = Dispatcher(snapshot_for([PROBLEM.replace(m=5)], device_of("cpu"), stage="probe"), "cpu")
    tp.use(probed)
    assert not launched()
    tp.use(probed, predicted=True)
    assert launched()


def test_new_snapshots_reach_calls_that_were_planned_before(launched):
    dispatcher, snapshot = Dispatcher(Snapshot(), "cpu"), snapshot_for([PROBLEM], device_of("cpu"))
    tp.use(dispatcher)
    assert not launched()
    dispatcher._adopt(snapshot)
    assert launched()
    dispatcher._adopt(snapshot.with_policy(Policy(frozenset([dispatcher.select(PROBLEM).instance.id]))))
    assert not launched()


def test_results_of_another_device_or_toolchain_are_not_trusted(launched):
    tp.use(Dispatcher(Snapshot(), "sm90-132-h100"))
    with pytest.warns(UserWarning, match="the dispatcher is for sm90-132-h100"):
        assert not launched()
    tp.use(Dispatcher(snapshot_for([PROBLEM], device_of("cpu"), toolchain="clang-1"), "cpu"))
    with pytest.warns(UserWarning, match="verified with clang-1"):
        assert not launched()


def test_a_bundle_stands_in_for_the_compiler(launched, tmp_path, monkeypatch):
    device = device_of("cpu")
    build_bundle([kernel_for(PROBLEM, device)], device.target, tmp_path, CodeCache())
    snapshot = snapshot_for([PROBLEM], device)
    monkeypatch.setattr("tilepick.kernels.cache.has_compiler", lambda platform: False)
    monkeypatch.setattr("tilepick.kernels.cache.find_compiler", None)
    tp.use(Dispatcher(snapshot, device, bundles=[tmp_path]))
    assert launched()


def test_modes_see_the_operator_and_it_still_launches(launches):
    work = partial(tp.linear, draw(4, 512), draw(16, 512))
    tuned(work)
    with torch.device("cpu"):
        output = work()
    assert launches
    assert torch.equal(output, work())


def test_only_this_package_imports_torch():
    modules = "tilepick.cli.main, tilepick.client.dispatcher, tilepick.profiler.tuner"
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"], check=True)
