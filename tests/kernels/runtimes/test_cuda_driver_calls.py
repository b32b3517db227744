"""The real cuda-bindings over a stand-in driver, which shows what reaches the driver with no GPU."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import rigs
from tilepick.kernels.cache import CodeCache
from tilepick.kernels.device import host_device
from tilepick.kernels.runtimes import local_gpus
from tilepick.kernels.toolchain.program import Program

SCRIPT = """
import sys
from pathlib import Path
from tilepick.kernels.cache import CodeCache
from tilepick.kernels.toolchain.code import Code
from tilepick.kernels.launch import Pointer, Step, TensorMap
from tilepick.kernels.runtimes import local_devices
from tilepick.kernels.runtimes.base import OutOfMemory

(local,) = local_devices("sm90-132")
assert (local.device.name, local.bus_id) == ("sm90-132-h100", "0000:19:00.0")
runtime = local.open(CodeCache())
first, second = runtime.allocate(64), runtime.allocate(64)
runtime.write(first, b"abcd")
runtime.copy(second, first, 4)
assert runtime.read(second, 4) == b"abcd" and runtime.free_bytes() == 1 << 30
runtime.free(first)
try:
    runtime.allocate(1 << 31)
except OutOfMemory:
    print("out of memory")

arguments = {"c": Pointer("c", 8), "a": TensorMap(Pointer("a", 16), 2, (640, 3), (1280,), (64, 8), 128)}
step = Step("gemm", (4, 2, 1), 384, arguments, shared_bytes=200000, cluster=2, overlap=True)
(launch,) = runtime.bind(Code(Path(sys.executable), ""), [step], {"a": 1024, "c": 2048})
graph = runtime.capture([launch])
assert runtime.time([graph, graph], runtime.synchronize) == [250, 250]
launch.point({"a": 4096, "c": 8192})
launch.submit(77)
launch.submit(0)
"""


def test_launches_reach_the_driver_as_the_step_describes_them(tmp_path):
    pytest.importorskip("cuda.bindings")
    if local_gpus():
        pytest.skip("with a GPU, the contract suite covers the real driver")
    source = (Path(rigs.__path__[0]) / "recording_cuda.cpp").read_text()
    shutil.copy(CodeCache().get(Program(host_device().target, source)).path, tmp_path / "libcuda.so.1")
    run = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    # The numbers are cuda.h's: attribute 8 is dynamic shared memory, 4 the cluster, 6 programmatic serialisation.
    launch = "launch 4 2 1 x 384 shared 200000 stream {} attribute 4 = 2 attribute 6 = 1 arguments {} {}"
    assert set(run.stdout.splitlines()) >= {
        "out of memory",
        "function attribute 8 = 200000",
        "map type 1 rank 2 shape 640 3 stride 1280 box 64 8 swizzle 3",
        launch.format(4096, 1040, 2056),
        launch.format(77, 4112, 8200),
        launch.format(0, 4112, 8200),
    }
