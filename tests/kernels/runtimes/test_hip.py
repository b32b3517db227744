"""The real hip-python, over a stand-in library that runs kernels in the simulator. Its timings mean nothing."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from rigs.postgres import free_port
from rigs.processes import TILEPICK, Server, wait_until
from rigs.simulator import require_simulator
from rigs.simulator.build import HERE
from rigs.simulator.rocm import install_rocm

pytestmark = pytest.mark.slow

DEVICE = "gfx942-8-simulated"
ROOT = Path(__file__).parents[3]
NO_COMPILER = [
    sys.executable,
    "-c",
    "import sys; sys.modules['ziglang'] = None; import tilepick.cli.main as m; m.main()",
]

BUILD = """
import sys
from pathlib import Path
from tilepick.kernels.bundle import build_bundle
from tilepick.kernels.cache import CodeCache
from tilepick.kernels.ops.gemm import Gemm
from tilepick.kernels.reflection import filter_kernels
from tilepick.kernels.targets import TARGETS

# One instance that runs any size, in two steps. Each takes seconds to probe in the simulator.
where = ["block_m=64", "block_n=64", "block_k=64", "split_k=4", "pipeline=prefetch"]
kernels = filter_kernels(Gemm(m=1, n=1, k=1, dtype="bf16").kernels(TARGETS["gfx942"]), where)[:1]
build_bundle(kernels, TARGETS["gfx942"], Path(sys.argv[1]), CodeCache())
"""

ERRORS = """
import pytest
from tilepick.kernels.cache import CodeCache
from tilepick.kernels.launch import Step
from tilepick.kernels.ops.gemm import Gemm
from tilepick.kernels.runtimes import local_devices
from tilepick.kernels.runtimes.base import DeviceError, OutOfMemory
from tilepick.profiler.memory import Memory
from hip import hip

(local,) = local_devices("gpu")
runtime = local.open(CodeCache())
memory = Memory(runtime)
with pytest.raises(OutOfMemory, match="hipMalloc: hipErrorOutOfMemory"):
    runtime.allocate(1 << 40)
assert hip.hipGetLastError() == (hip.hipError_t.hipSuccess,)
with pytest.raises(DeviceError, match="hipModuleGetFunction: hipErrorNotFound"):
    memory.bind(Step("absent", (1, 1, 1), 64, {"m": 1}))
data = memory.allocate(256)
with pytest.raises(DeviceError, match="hipErrorInvalidValue"):
    runtime.read(data, 512)
with pytest.raises(DeviceError, match="hipErrorStreamCaptureUnsupported"):
    runtime.capture([lambda: runtime.read(data, 16)])
memory.paint(data, 256, 7)
assert runtime.read(data + 252, 4) == bytes([7, 0, 0, 0])
too_large = Gemm(m=64, n=64, k=64, dtype="bf16")
kernel = too_large.kernels(runtime.target)[0]
steps = kernel.steps(too_large, runtime.device)
runtime.bind(runtime.cache.get(kernel.program), steps, dict.fromkeys("abc", data))[0]()
with pytest.raises(DeviceError, match="hipErrorLaunchFailure"):
    runtime.synchronize()
"""

IMPORTS = """
import os, sys
from tilepick.kernels.cache import CodeCache
from tilepick.kernels.runtimes import local_devices

before = dict(os.environ)
if sys.argv[1] == "before":
    import torch
runtime = local_devices("gpu")[0].open(CodeCache())
import torch
assert os.environ == before
print(*runtime.libraries())
"""

NEIGHBOUR = """
import sys
from pathlib import Path
import pytest
from tilepick.kernels.cache import CodeCache
from tilepick.kernels.runtimes import amdgpu, local_devices
from tilepick.profiler.errors import DeviceBusy
from tilepick.profiler.timing import Stopwatch

amdgpu.PCI_DEVICES, amdgpu._SETTLE_S = Path(sys.argv[1]), 0.1
card = amdgpu.PCI_DEVICES / "0000:0c:00.0"
(card / "hwmon/hwmon0").mkdir(parents=True)
(card / "device").write_text("0x74a1")
(local,) = local_devices("gpu")
assert local.device.name == "gfx942-8-mi300x"
stopwatch = Stopwatch(local.open(CodeCache()))
(card / "gpu_busy_percent").write_text("97")
with pytest.raises(DeviceBusy, match="in use by another process"):
    stopwatch.check_calm()
(card / "gpu_busy_percent").write_text("0")
stopwatch.check_calm()
for name in ("temp2_input", "temp2_crit"):
    (card / "hwmon/hwmon0" / name).write_text("100000")
with pytest.raises(DeviceBusy, match="throttled by heat"):
    stopwatch.check_calm()
"""


@pytest.fixture
def rocm(tmp_path):
    pytest.importorskip("hip")
    require_simulator()
    return install_rocm(tmp_path / "rocm", "gfx942") | {"CUDA_VISIBLE_DEVICES": ""}


def run(environment, *command, check=True):
    finished = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, cwd=ROOT)
    assert finished.returncode == 0 or not check, finished.stdout + finished.stderr
    return finished.stdout + finished.stderr


def test_the_runtime_contract(rocm):
    contract = Path(__file__).with_name("test_contract.py")
    summary = run(rocm, sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider", contract)
    assert "passed" in summary and "skipped" not in summary


def test_error_codes(rocm):
    run(rocm, sys.executable, "-c", ERRORS)


def test_what_is_missing_is_named(rocm):
    def complaint(environment):
        return run(environment, *TILEPICK, "doctor", "--device", "gpu", check=False)

    assert "hide it with HIP_VISIBLE_DEVICES" in complaint(rocm | {"SIMULATED_GPU": "gfx803"})
    del rocm["SIMULATED_GPU"]
    assert "hipErrorNoDevice" in complaint(rocm)
    library = Path(rocm["LD_LIBRARY_PATH"], "libamdhip64.so")
    library.unlink()
    library.write_text("cut short")
    assert "file too short" in complaint(rocm)


@pytest.mark.parametrize("order", ["before", "after"])
def test_pytorchs_own_runtime_is_the_only_one_loaded(rocm, tmp_path, order):
    """The wheel's libraries ask for the bare name, and find it beside themselves."""
    folder = tmp_path / "wheel/torch/lib"
    folder.mkdir(parents=True)
    shutil.copy(Path(rocm["LD_LIBRARY_PATH"], "libamdhip64.so"), folder)
    linking = [f"-L{folder}", "-Wl,--no-as-needed,--disable-new-dtags,-rpath,$ORIGIN", "-lamdhip64"]
    run(rocm, "c++", "-shared", "-x", "c++", "/dev/null", *linking, "-o", folder / "libc10_hip.so")
    (folder.parent / "__init__.py").write_text(f"import ctypes; ctypes.CDLL('{folder}/libc10_hip.so')")
    rocm["PYTHONPATH"] = f"{tmp_path}/wheel:{rocm.get('PYTHONPATH', '')}"
    assert run(rocm, sys.executable, "-c", IMPORTS, order).split() == [f"{folder}/libamdhip64.so"]


def test_a_neighbour_from_the_start_and_heat_are_noticed(rocm, tmp_path):
    run(rocm, sys.executable, "-c", NEIGHBOUR, tmp_path)


def test_from_discovery_to_a_served_answer_and_a_generated_launcher(rocm, tmp_path):
    bundle, generated, db = tmp_path / "bundle", tmp_path / "generated", f"sqlite:///{tmp_path}/t.db"
    run(rocm, sys.executable, "-c", BUILD, bundle)
    shutil.rmtree(tmp_path / "rocm/llvm")
    rocm["TILEPICK_BUNDLE"] = str(bundle)

    report = run(rocm, *NO_COMPILER, "doctor")
    assert f"{DEVICE} at 0000:0c:00.0, HIP 7.2" in report and "rocm-clang-22.0.0-7.2.0" in report
    assert "gemm, tiled family" in report and "All is well" in report

    token = run(rocm, *TILEPICK, "tokens", "create", "node", "--scope", "admin", "--db", db).split()[0]
    with Server(tmp_path / "log", db, free_port()) as server:
        wait_until(server.ready)
        remote = ["--url", server.url, "--token", token]
        run(rocm, *TILEPICK, "tune", "--gemm", "8x16x64", "--device", DEVICE, "--no-wait", *remote)
        run(rocm, *NO_COMPILER, "daemon", "--library", "tilepick", "--exit-when-empty", *remote)

        def measured():
            query = {"device": DEVICE, "m": 8, "n": 16, "k": 64, "dtype": "bf16"}
            answer = httpx.get(f"{server.url}/v1/select/gemm", params=query, verify=False).json()
            return answer["evidence"].get("stage") == "final" and answer

        answer = wait_until(measured)
        assert (answer["source"], answer["verified"]) == ("measured", True)
        run(rocm, *NO_COMPILER, "codegen", "--out", generated, *remote)
        run(rocm, *NO_COMPILER, "codegen", "--out", embedded := tmp_path / "embedded", "--embed", *remote)

    name = answer["instance"]["name"]
    assert name in [each["name"] for each in json.loads((bundle / "manifest.json").read_text())["instances"]]
    program, includes = tmp_path / "gemm", [f"-I{generated}", f"-I{HERE}"]
    library = [f"-L{rocm['LD_LIBRARY_PATH']}", "-lamdhip64", "-Wl,--allow-shlib-undefined"]
    run(rocm, "c++", "-std=c++17", "-DUSE_HIP", *includes, "examples/generated_gemm.cpp", *library, "-o", program)
    tuned, near, odd = run(rocm, program, generated, 8, 16, 64, 70, 80, 200, 5, 67, 131).splitlines()
    assert tuned == f"8x16x64 {name} tuned right"
    assert near.endswith(" untuned right") and odd.endswith(" untuned right")
    assert "cannot open" in run(rocm, program, tmp_path, 1, 1, 1, check=False)
    sources = [f"-I{embedded}", f"-I{HERE}", "examples/generated_gemm.cpp", embedded / "tilepick_hip.cpp"]
    run(rocm, "c++", "-std=c++17", "-DTILEPICK_HIP", *sources, *library, "-o", program)
    assert run(rocm, program, tmp_path, 8, 16, 64) == f"{tuned}\n"
