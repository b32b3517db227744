"""Operations made of a plain kernel and a grid."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from rigs.checking import assert_right
from rigs.cli import tilepick
from rigs.manual import ROOT, blocks
from rigs.service import serving
from tilepick.api.service import Service
from tilepick.kernels.cache import CodeCache
from tilepick.kernels.errors import FieldError
from tilepick.kernels.problem import load_operations, operations, parse_key
from tilepick.kernels.runtimes import local_devices
from tilepick.kernels.source import ceil_div, operation, read, updated, written
from tilepick.kernels.targets import TARGETS
from tilepick.profiler.verify import check

EXAMPLE = ROOT / "examples/row_sums.py"
SOFTMAX = """
#include <cuda_fp16.h>  // extern __shared__
__device__ __forceinline__ float wave_max(float x) {
  for (int by = warpSize / 2; by; by /= 2) x = fmaxf(x, __shfl_xor_sync(0xffffffff, x, by));
  return x;
}
extern "C" __global__ void __launch_bounds__(THREADS) softmax(half* __restrict__ y, const half* x, int n, float scale) {
  __shared__ float tile[THREADS], total;
  x += blockIdx.y * n, y += blockIdx.y * n;
  float most = -INFINITY, sum = 0;
  for (int i = threadIdx.x; i < n; i += blockDim.x) most = fmaxf(most, scale * __half2float(x[i]));
  tile[threadIdx.x] = wave_max(most);
  if (threadIdx.x == 0) total = 0;
  if (SYNC) __syncthreads();
  for (int i = 0; i < THREADS; i += warpSize) most = max(most, tile[i]);
  for (int i = threadIdx.x; i < n; i += blockDim.x) sum += expf(scale * x[i] - most);
  for (int by = warpSize / 2; by; by /= 2) sum += __shfl_down_sync(0xffffffff, sum, by);
  if (threadIdx.x % warpSize == 0) atomicAdd(&total, sum);
  __syncthreads();
  for (int i = threadIdx.x; i < n; i += blockDim.x) y[i] = expf(scale * x[i] - most) / total * gridDim.x;
}
"""
AXPY = {
    "source": "__global__ void axpy(float4* y, const float4* x) {\n"
    "  int i = blockIdx.x * B + threadIdx.x;\n"
    "  y[i] = make_float4(y[i].x + x[i].x, y[i].y + x[i].y, y[i].z + x[i].z, y[i].w + x[i].w);\n}",
    "sizes": {"n": 1024},
    "arguments": lambda n: {"y": updated("fp32", n), "x": read("fp32", n)},
    "parameters": {"B": [8, 64, 2048]},
    "restrictions": [lambda n, B: n % (4 * B) == 0],
    "block": lambda B: B,
    "grid": lambda n, B: ceil_div(n, 4 * B),
    "reference": lambda x, y: x + y,
}


def softmax():
    def reference(x, scale):
        powers = np.exp(scale * (x - x.max(axis=1, keepdims=True)))
        return powers / powers.sum(axis=1, keepdims=True)

    return operation(
        "softmax",
        SOFTMAX,
        sizes={"rows": 3, "n": 301},
        arguments=lambda rows, n: {"y": written("fp16", rows, n), "x": read("fp16", rows, n), "n": n, "scale": 4.0},
        parameters={"THREADS": [128], "SYNC": [True, False]},
        block=lambda THREADS: THREADS,
        grid=lambda rows: (1, rows),
        reference=reference,
    ).examples()[0]


@pytest.fixture(autouse=True)
def no_operations_left(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEPICK_OPERATIONS", "")
    monkeypatch.setenv("TILEPICK_DB", f"sqlite:///{tmp_path}/tuning.db")
    yield
    operations.cache_clear()


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_barriers_shuffles_and_atomics_work_and_a_missing_barrier_shows_on_the_cpu(device):
    if device == "gpu" and local_devices()[0].device.target.platform == "host":
        pytest.skip("needs a GPU")
    problem, runtime = softmax(), local_devices(device)[0].open(CodeCache())
    right, racing = check(runtime, problem, problem.kernels(runtime.target)).values()
    assert right.outcome == "ok", right.detail
    assert racing.outcome == "wrong" or device == "gpu"


@pytest.mark.parametrize("arch", ["gfx942", "gfx1201", "sm90", "arm64"])
def test_the_same_sources_compile_for_other_targets(arch):
    if arch == "sm90":
        pytest.importorskip("cuda.bindings")
    for problem in (softmax(), operation("axpy", **AXPY).examples()[0]):
        assert CodeCache().get(problem.kernels(TARGETS[arch])[0].program).path.stat().st_size


def test_restrictions_leave_out_configurations_and_sizes():
    problem = operation("axpy", **AXPY).examples()[0]
    small, large = problem.kernels(TARGETS["gfx942"])
    assert [small.supports(problem.replace(n=96)), large.supports(problem.replace(n=96))] == [True, False]
    assert large.traits == {"family": "source", "B": 64} and large.name == "axpy_source_B64"
    assert_right(problem)


@pytest.mark.parametrize(
    ("argument", "value", "said"),
    [
        ("source", '#include "mine.h"\n', "paste in"),
        ("source", "extern __shared__ float s[];", "dynamic shared"),
        ("sizes", {"key": 4}, "taken"),
        ("parameters", {"B; int": [1]}, "letters"),
        ("parameters", dict.fromkeys("ABCDEF", range(100)), "100,000"),
        ("grid", lambda m: m, "any of n, B"),
        ("block", 256, "function"),
        ("arguments", lambda n: {"x": read("float", n)}, "such as fp32"),
        ("arguments", lambda n: {"x": read("fp32", n)}, "written or updated"),
        ("reference", lambda z: z, "any of n, y, x"),
    ],
)
def test_a_mistake_names_its_argument(argument, value, said):
    with pytest.raises(FieldError, match=f"{argument}.*{said}"):
        operation("axpy", **AXPY | {argument: value})


def test_the_manual_quotes_the_example_and_commands_list_its_instances():
    assert blocks("docs/plain-kernels.md")[0].text in EXAMPLE.read_text()
    assert "row_sums_source_LANES32_ROWS4" in tilepick("instances", EXAMPLE, "--target", "gfx942").out


def test_a_file_that_fails_or_defines_nothing_is_named(tmp_path):
    for name, text, said in (("a.py", "1 / 0", "ZeroDivisionError"), ("b.py", "", "defines no operation")):
        (tmp_path / name).write_text(text)
        assert f"{name}" in (error := tilepick("tune", tmp_path / name, check=False).err) and said in error


@pytest.mark.slow
def test_a_file_is_tuned_and_selected_from():
    tuned = tilepick("tune", EXAMPLE, "--device", "cpu", "--set", "rows=16", "--json")
    assert json.loads(tuned.out)["verified"] and "PyTorch" not in tuned.err  # it has no baseline to be timed beside
    answer = json.loads(tilepick("select", EXAMPLE, "row_sums:rows=9,columns=70", "--device", "cpu", "--json").out)
    assert answer["verified"] and answer["launch"]["steps"][0]["symbol"] == "tilepick_source_row_sums"


@pytest.mark.slow
def test_only_a_daemon_that_has_the_file_runs_it(tmp_path):
    load_operations(EXAMPLE)
    service = Service.open()
    (job,) = service.submit("cpu", {parse_key("row_sums:rows=8,columns=64"): 1})
    with serving(service) as url:
        settings = os.environ | {"TILEPICK_URL": url, "TILEPICK_TOKEN": service.create_token("nodes", "worker").secret}
        for node, file, done in (("without", "", False), ("with", str(EXAMPLE), True)):
            command = [sys.executable, "-m", "tilepick.cli.main", "daemon", "--device", "cpu", "--exit-when-empty"]
            subprocess.run([*command, "--node", node], env=settings | {"TILEPICK_OPERATIONS": file}, check=True)
            assert (service.jobs([job.id])[0].state == "done") == done
