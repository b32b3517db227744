"""The tuner with its real child process, on the cpu."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from rigs.failing import BreakingProvider, FailingDevice
from rigs.planted import PlantedProvider
from rigs.service import eventually
from tilepick.dispatcher.results import Results
from tilepick.dispatcher.snapshot import Snapshot
from tilepick.dispatcher.standing import barred
from tilepick.kernels.cache import CodeCache
from tilepick.kernels.errors import FieldError, TilepickError
from tilepick.kernels.instance import foreign_instance
from tilepick.kernels.measurement import Measurement
from tilepick.kernels.ops.gemm import Gemm
from tilepick.kernels.problem import operations
from tilepick.kernels.ranges import parse_tunable
from tilepick.kernels.runtimes import local_devices
from tilepick.kernels.targets import find_target
from tilepick.kernels.toolchain.program import Program
from tilepick.profiler import lookahead
from tilepick.profiler.errors import NodeFault, Stopped
from tilepick.profiler.providers import Provider, installed_providers
from tilepick.profiler.providers.own import OwnProvider
from tilepick.profiler.timing import PROTOCOL
from tilepick.profiler.tuner import Tuner

PROBLEM = Gemm(m=8, n=16, k=64, dtype="bf16")
(CPU,) = local_devices("cpu")


@pytest.fixture(scope="module")
def warm_tuner():
    with Tuner(CPU, CodeCache(), [], deadline_s=3) as tuner:
        yield tuner


@pytest.fixture
def tune(warm_tuner):
    def tune(*providers, problem=PROBLEM, **options):
        warm_tuner.providers = providers
        warm_tuner.probed.clear()
        return [result for group in warm_tuner.tune(problem, exhaustive=True, **options) for result in group]

    return tune


def stories(results):
    """Each planted fault's last stage and outcome."""
    return {result.instance.traits["fault"]: (result.stage, result.outcome) for result in results}


def test_a_right_kernel_is_probed_screened_and_timed_again(tune):
    results = tune(PlantedProvider("none"))
    assert [result.stage for result in results] == ["probe"] * (len(PROBLEM.probes()) + 2) + ["screen", "final"]
    final = results[-1]
    assert (final.outcome, final.protocol, final.device, final.workspace_bytes) == (
        "ok",
        PROTOCOL,
        CPU.device.name,
        256,
    )
    assert len(final.samples_us) >= 7 and min(final.samples_us) <= final.time_us <= max(final.samples_us)
    assert final.toolchain.startswith("zig-clang") and final.code_hash and final.node and final.date
    assert 0 < final.error <= 1


@pytest.mark.slow
@pytest.mark.parametrize("op", operations())
def test_each_operation_reaches_the_child_with_its_epilogue(tune, op):
    problem = max(operations()[op].examples(), key=lambda example: bool(example.fields.get("epilogue")))
    results = tune(OwnProvider(), problem=problem)
    assert {result.outcome for result in results} == {"ok"} and "final" in {result.stage for result in results}


def test_wrong_kernels_get_no_time_and_are_barred(tune):
    problem = Gemm(m=1, n=16, k=14336, dtype="bf16")
    results = tune(
        PlantedProvider("drops_one_k", "skips_a_tile", "writes_past_end", "odd_sizes", "none"), problem=problem
    )
    assert stories(results) == {
        "drops_one_k": ("screen", "wrong"),
        "skips_a_tile": ("probe", "wrong"),
        "writes_past_end": ("probe", "wrong"),
        "odd_sizes": ("probe", "wrong"),
        "none": ("final", "ok"),
    }
    assert {result.instance.traits["fault"] for result in results if result.time_us} == {"none"}
    snapshot = Snapshot().with_results(Results.of(list(enumerate(results, 1))))
    assert len(barred(snapshot, results[0].toolchain)) == 4
    again = tune(PlantedProvider("drops_one_k", "odd_sizes", "none"), snapshot=snapshot)
    assert [(result.instance.traits["fault"], result.stage) for result in again] == [
        ("none", "screen"),
        ("none", "final"),
    ]


def test_a_result_that_goes_wrong_only_while_it_is_timed_is_caught(tune):
    assert stories(tune(PlantedProvider("wrong_under_replay"))) == {"wrong_under_replay": ("screen", "wrong")}


@pytest.mark.slow
def test_a_crash_a_hang_and_a_kill_lose_one_candidate_each(tune):
    assert stories(tune(PlantedProvider("crashes", "hangs", "killed", "none"))) == {
        "crashes": ("probe", "crashed"),
        "hangs": ("probe", "timed_out"),
        "killed": ("probe", "crashed"),
        "none": ("final", "ok"),
    }


def test_a_crash_among_the_finalists_is_traced_to_its_kernel(warm_tuner):
    candidates = PlantedProvider("none", "crashes_in_final").candidates(PROBLEM, None)
    warm_tuner.check()
    timings = warm_tuner.supervisor.final(PROBLEM, candidates)
    assert [timing.verdict.outcome for timing in timings] == ["ok", "crashed"]


def test_a_child_killed_from_outside_costs_no_verdict(warm_tuner):
    warm_tuner.providers = [PlantedProvider("none")]
    results = []
    for group in warm_tuner.tune(PROBLEM):
        if not results:
            os.kill(warm_tuner.supervisor.start().pid, signal.SIGKILL)
        results += group
    assert {result.outcome for result in results} == {"ok"} and results[-1].stage == "final"


def test_a_compile_error_is_a_result(tune):
    class Broken(PlantedProvider):
        def candidates(self, problem, site):
            broken, sound = super().candidates(problem, site)
            broken.program = Program(broken.program.target, "#pragma clang __debug crash\n")
            return [broken, sound]

    results = tune(Broken("hangs", "none"))
    assert stories(results) == {"hangs": ("screen", "crashed"), "none": ("final", "ok")}


@pytest.mark.slow
@pytest.mark.parametrize("how", ["errors", "garbage"])
def test_a_device_that_starts_failing_leaves_no_verdict(tmp_path, how):
    local = FailingDevice(CPU.device, flag=tmp_path / "broken", how=how)
    results = []
    with Tuner(local, CodeCache(), [BreakingProvider("none")]) as tuner, pytest.raises(NodeFault):
        for group in tuner.tune(PROBLEM):
            results += group
    assert {result.outcome for result in results} == {"ok"}


def test_stopping_ends_a_hung_child_and_leaves_no_verdict():
    stop = threading.Event()
    with Tuner(CPU, CodeCache(), [PlantedProvider("hangs")], deadline_s=500) as tuner:
        child = tuner.supervisor.start()
        threading.Timer(1, stop.set).start()
        with pytest.raises(Stopped):
            next(tuner.tune(PROBLEM, stop=stop))
        assert not child.alive


def test_the_child_ends_with_its_parent():
    script = (
        "import os; from tilepick.profiler.child import *; from tilepick.kernels.runtimes import local_devices\n"
        "child = Child(local_devices('cpu')[0], CodeCache()); print(child.pid, flush=True); os._exit(0)"
    )
    # The child inherits stderr, so the run ends only when the child has.
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=100)
    status = Path(f"/proc/{int(run.stdout)}/cmdline")
    time.sleep(0.1)
    assert not status.exists() or not status.read_bytes()


def test_a_tool_that_times_by_itself_runs_with_the_device_given_up(tune, warm_tuner):
    instance = foreign_instance("tool", "gemm", "theirs")

    class Tool(Provider):
        def measures(self, problem, site):
            return True

        def measure(self, problem, site):
            assert not child.alive
            yield Measurement(site.local.device.name, problem, instance, "ok", "final", "tool", 3.0, toolchain="tool-1")

    child = warm_tuner.supervisor.start()
    (result,) = tune(Tool())
    assert result.toolchain.startswith(f"{warm_tuner.toolchain} with tool-1 source-") and result.date
    assert (result.time_us, result.protocol) == (3, "tool")


def test_a_problem_with_no_candidate_is_an_error(tune):
    with pytest.raises(TilepickError, match="no instance can run"):
        tune(*installed_providers(), problem=Gemm(m=8, n=8, k=8, dtype="fp64"))
    with pytest.raises(FieldError, match="installed: tilepick, vendor"):
        installed_providers(["cublas"])


def test_the_vendor_competes_in_the_finals(tune):
    pytest.importorskip("torch")
    problem = Gemm(m=24, n=40, k=200, dtype="bf16", epilogue="bias+residual", lda=203, ldc=48, align=2)
    results = tune(*installed_providers(["tilepick", "vendor"]), problem=problem)
    assert {result.outcome for result in results} == {"ok"}
    finals = {result.instance.library: result for result in results if result.stage == "final"}
    assert finals.keys() == {"tilepick", "vendor"} and " with torch-" in finals["vendor"].toolchain


def test_a_range_is_verified_at_each_size_and_a_wrong_instance_is_run_no_further(tune):
    wanted = parse_tunable("gemm:m=2..8,n=16,k=64,dtype=bf16")
    results = tune(PlantedProvider("none", "writes_past_end"), problem=wanted)
    finals = {(each.problem.m, each.instance.traits["fault"]) for each in results if each.stage == "final"}
    assert finals == {(m, "none") for m in (2, 4, 8)}
    assert sum(each.outcome == "wrong" for each in results) == 1


def test_a_gpus_programs_compile_ahead_and_once(monkeypatch, tmp_path):
    started, release = [], threading.Event()

    def compile(self, program):
        started.append(program)
        release.wait(30)
        return self._known.setdefault(program.id, program.source)

    monkeypatch.setattr(CodeCache, "_run_compiler", compile)
    monkeypatch.setattr(lookahead, "usable_cores", lambda: 3)
    cache, gpu = CodeCache(folder=tmp_path), find_target("gfx942")
    first, second = (Program(gpu, f"// {name}") for name in "ab")
    with lookahead.Lookahead(cache, CPU.device.target) as idle, lookahead.Lookahead(cache, gpu) as ahead:
        idle.compile([second])
        ahead.compile([first, first, second])
        eventually(lambda: started)
    threading.Timer(0.05, release.set).start()
    assert cache.get(first) == first.source and started == [first]
