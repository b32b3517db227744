"""Generated folders as a C++ project takes them: by CMake, embedded, for several devices, and with no exceptions."""

import os
import shutil
import subprocess
from importlib.metadata import files
from pathlib import Path

import pytest

import rigs
from rigs.cli import tilepick
from rigs.codegen import EXAMPLE, NoCode, made_up_results, snapshot_of
from tilepick.client.codegen import embedding
from tilepick.client.codegen.choices import Chooser, merged
from tilepick.client.codegen.folder import write_folder
from tilepick.dispatcher.selection import select
from tilepick.dispatcher.storage import dump_snapshot
from tilepick.kernels.cache import CodeCache
from tilepick.kernels.device import model_name, parse_device
from tilepick.kernels.problem import parse_key

pytestmark = pytest.mark.skipif(not (shutil.which("c++") and shutil.which("cmake")), reason="needs CMake and C++")

PROBLEM = parse_key("gemm:m=8,n=64,k=64,dtype=bf16")
STRICT = ["-std=c++17", "-fno-exceptions", "-fno-rtti", "-Wall", "-Wextra", "-Werror"]
GPUS = ["gfx942-304-mi300x", "gfx942-304-mi325x", "gfx942-80", "gfx950-256-mi355x", "sm90-132-h100", "sm80-108"]

# Launches 8x64x64 of ones, and prints the device that it took the hardware for, the plan, and a result.
PROGRAM = r"""
#include <cstdio>
#include "tilepick.hpp"
alignas(256) std::uint16_t a[8 * 64], b[64 * 64], c[8 * 64], workspace[1 << 20];
int main() {
  tilepick::Launcher launcher(std::nothrow);
  if (launcher.error()) return puts(launcher.error().message.c_str()), 0;
  tilepick::gemm_bf16 problem;
  problem.m = 8, problem.n = problem.k = 64;
  std::fill(a, a + 8 * 64, 0x3f80), std::fill(b, b + 64 * 64, 0x3f80);
  const tilepick::gemm_bf16::Tensors tensors{a, b, c, workspace};
  auto plan = launcher.select(problem);
  if (!launcher.try_launch(*plan, {}).bad_argument) return 1;
  for (const tilepick::Device& other : tilepick::devices())
    if (&other != launcher.device() && !launcher.try_launch(*tilepick::select_on(other, problem), tensors)) return 2;
  if (tilepick::Launcher(std::nothrow).try_launch(*plan, tensors)) return 3;
  printf("%s %d %d %s %x\n", launcher.device()->name, launcher.exact(), plan->tuned, plan->instance->name, c[511]);
}
"""

# Drivers that say what the environment tells them to, and run nothing.
DRIVERS = {
    "hip": r"""
const char* hipGetErrorName(hipError_t) { return ""; }
hipError_t hipGetDevice(int* ordinal) { return *ordinal = 0, hipSuccess; }
hipError_t hipGetDeviceProperties(hipDeviceProp_t* p, int) {
  strcpy(p->name, getenv("PRODUCT")), sprintf(p->gcnArchName, "%s:xnack-", getenv("ARCH"));
  return p->multiProcessorCount = atoi(getenv("UNITS")), hipSuccess;
}
hipError_t hipModuleLoad(hipModule_t*, const char*) { abort(); }
hipError_t hipModuleLoadData(hipModule_t*, const void*) { return hipSuccess; }
hipError_t hipModuleGetFunction(hipFunction_t*, hipModule_t, const char*) { return hipSuccess; }
hipError_t hipModuleLaunchKernel(hipFunction_t, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                                 hipStream_t, void**, void**) { return hipSuccess; }
""",
    "cuda": r"""
CUresult cuDeviceGetName(char* name, int, CUdevice) { return strcpy(name, getenv("PRODUCT")), CUDA_SUCCESS; }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  int arch = atoi(getenv("ARCH") + 2);
  *value = which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? arch / 10 : arch % 10;
  if (which == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) *value = atoi(getenv("UNITS"));
  return CUDA_SUCCESS;
}
#define SUCCEED(name) extern "C" int name##_stand_in() asm(#name); int name##_stand_in() { return 0; }
SUCCEED(cuGetErrorName) SUCCEED(cuCtxGetDevice) SUCCEED(cuModuleLoad) SUCCEED(cuModuleLoadData)
SUCCEED(cuModuleGetFunction) SUCCEED(cuFuncSetAttribute) SUCCEED(cuFuncGetAttribute) SUCCEED(cuLaunchKernelEx)
SUCCEED(cuTensorMapEncodeTiled) SUCCEED(cuTensorMapEncodeIm2col)
""",
}


def run(*command, **environment):
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def cmake_build(folder, lines, *options):
    (folder / "CMakeLists.txt").write_text(f"cmake_minimum_required(VERSION 3.18)\nproject(mine CXX)\n{lines}")
    run("cmake", "-S", folder, "-B", folder / "build", *options)
    run("cmake", "--build", folder / "build")
    return folder / "build"


def saved(path, device, toolchain):
    snapshot = snapshot_of(made_up_results(device, [PROBLEM], toolchain))
    path.write_bytes(dump_snapshot(snapshot.subset(device)))
    return snapshot


@pytest.mark.slow
def test_a_snapshot_file_becomes_a_cmake_target_that_carries_its_code(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEPICK_DB", f"sqlite:///{tmp_path}/never.db")
    device, out = parse_device("cpu"), tmp_path / "third party"
    snapshot = saved(tmp_path / "cpu.snapshot", device, CodeCache().toolchain(device.target))
    tilepick("codegen", tmp_path / "cpu.snapshot", "--embed", "--out", out)
    assert not (tmp_path / "never.db").exists()
    names = ["CMakeLists.txt", "tilepick.hpp", "tilepickConfig.cmake", "tilepick_host.cpp"]
    assert sorted(path.name for path in out.iterdir()) == names

    (tmp_path / "main.cpp").write_text(PROGRAM)
    build = cmake_build(
        tmp_path,
        f"""
        add_subdirectory("third party")
        find_package(tilepick CONFIG REQUIRED PATHS "{out}")
        add_executable(strict main.cpp)
        target_compile_options(strict PRIVATE {" ".join(STRICT)})
        target_link_libraries(strict PRIVATE tilepick::tilepick)
        add_executable(gemm "{EXAMPLE}")
        target_link_libraries(gemm PRIVATE tilepick::tilepick)
        """,
    )
    shutil.rmtree(out)
    winner = select(snapshot, device, PROBLEM).instance.name
    assert run(build / "strict").split() == [device.name, "1", "1", winner, "4280"]
    assert run(build / "gemm", "nowhere", "67", "131", "203").endswith(" untuned right\n")


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """One folder for all of GPUS, and each one's winner."""
    folder, tables, winners = tmp_path_factory.mktemp("fleet"), [], {}
    for seed, device in enumerate(map(parse_device, GPUS)):
        snapshot = snapshot_of(made_up_results(device, [PROBLEM], seed=seed))
        tables.append(Chooser(snapshot, device, NoCode()).tables())
        winners[device.name] = select(snapshot, device, PROBLEM).instance.name
    assert len(set(winners.values())) > 4
    write_folder(merged(tables), NoCode(), folder, "tilepick", embed=True)
    return folder, winners


def assert_taken_for(program, winners, cases):
    for arch, units, product, device, exact in cases:
        said = run(program, ARCH=arch, UNITS=str(units), PRODUCT=product)
        if device:
            assert said.split()[:4] == [device, str(exact), str(exact), winners[device]], product
            assert exact == (device in (f"{arch}-{units}", f"{arch}-{units}-{model_name(product)}"))
        else:
            assert said == f"no code for {arch}, only for {' '.join(GPUS)}\n"


@pytest.mark.slow
def test_a_launcher_finds_its_amd_gpu_among_several_devices(fleet, tmp_path):
    folder, winners = fleet
    (tmp_path / "main.cpp").write_text(PROGRAM + DRIVERS["hip"])
    (tmp_path / "hip-config.cmake").write_text(f"""
        add_library(hip::host INTERFACE IMPORTED)
        target_include_directories(hip::host INTERFACE "{rigs.__path__[0]}/simulator")
    """)
    lines = f"""
        add_subdirectory("{folder}" tilepick)
        add_executable(strict main.cpp)
        target_compile_options(strict PRIVATE {" ".join(STRICT)})
        target_link_libraries(strict PRIVATE tilepick::hip)
    """
    cases = [
        ("gfx942", 304, "AMD Instinct MI300X OAM", "gfx942-304-mi300x", 1),
        ("gfx942", 304, "AMD Instinct(TM) MI325X", "gfx942-304-mi325x", 1),
        ("gfx942", 80, "AMD Instinct MI308X", "gfx942-80", 1),
        ("gfx942", 228, "AMD Instinct MI300A", "gfx942-304-mi300x", 0),
        ("gfx950", 256, "AMD Instinct MI350X", "gfx950-256-mi355x", 0),
        ("gfx1201", 32, "AMD Radeon RX 9070 XT", None, 0),
    ]
    assert_taken_for(cmake_build(tmp_path, lines, f"-Dhip_DIR={tmp_path}") / "strict", winners, cases)


@pytest.mark.slow
def test_a_launcher_finds_its_nvidia_gpu_among_several_devices(fleet, tmp_path):
    try:
        header = next(Path(file.locate()) for file in files("nvidia-cuda-runtime") if file.name == "cuda.h")
    except ModuleNotFoundError:
        pytest.skip("needs nvidia-cuda-runtime, for cuda.h")
    folder, winners = fleet
    (tmp_path / "main.cpp").write_text(PROGRAM + DRIVERS["cuda"])
    sources, program = [tmp_path / "main.cpp", folder / "tilepick_cuda.cpp"], tmp_path / "strict"
    run("c++", *STRICT, "-DTILEPICK_CUDA", f"-I{folder}", f"-I{header.parent}", *sources, "-o", program)
    cases = [
        ("sm90", 132, "NVIDIA H100 80GB HBM3", "sm90-132-h100", 1),
        ("sm90", 132, "NVIDIA H100 NVL", "sm90-132-h100", 0),
        ("sm80", 108, "NVIDIA A100-SXM4-80GB", "sm80-108", 1),
        ("sm89", 128, "NVIDIA GeForce RTX 4090", "sm80-108", 0),
        ("sm75", 40, "Tesla T4", None, 0),
    ]
    assert_taken_for(program, winners, cases)


def test_every_byte_is_embedded_as_it_is(tmp_path):
    content = bytes(range(256)) * 20 + b'\x001??/\\"\n' + bytes(3)
    main = f'fwrite(mine::embedded_code("x.so"), 1, {len(content)}, stdout); return !!mine::embedded_code("y.so");'
    lines = [*embedding.source("mine", "host", {"x.so": content}), "#include <cstdio>", f"int main() {{ {main} }}"]
    (tmp_path / "main.cpp").write_text("\n".join(lines))
    run("c++", *STRICT, tmp_path / "main.cpp", "-o", tmp_path / "main")
    assert subprocess.check_output(tmp_path / "main") == content


def test_the_command_takes_several_snapshot_files_and_names_a_mistake(tmp_path, monkeypatch):
    monkeypatch.setattr("tilepick.cli.codegen.CodeCache", NoCode)
    monkeypatch.chdir(tmp_path)
    for name in ("gfx90a-104", "gfx1100-48"):
        saved(tmp_path / name, parse_device(name), NoCode().toolchain(parse_device(name).target))
    shutil.copy("gfx90a-104", "copy")
    Path("cut").write_bytes(Path("copy").read_bytes()[:-1])
    Path("CMakeLists.txt").write_text("# my own")

    def codegen(*words):
        return tilepick("codegen", "--out", ".", *words, check=False)

    both = codegen("--snapshot", "gfx90a-104", "gfx1100-48")
    assert both.code == 0 and both.out.count("gemm_bf16: 1 tuned") == 2
    assert Path("CMakeLists.txt").read_text() == "# my own"
    one = codegen("gfx90a-104", "gfx1100-48", "--device", "gfx1100-48", "--gemm", "9x64x64")
    assert "gfx90a" not in one.out and "gemm_bf16: 0 tuned" in one.out
    for words, complaint in [
        (["copy", "--device", "gfx942-304"], "the snapshots are of gfx90a-104, not gfx942-304"),
        (["copy", "gfx90a-104"], "second snapshot of gfx90a-104"),
        (["copy", "--snapshot", "monday"], "'monday' is no file"),
        (["--snapshot", "./absent"], "absent"),
        (["cut"], "cut: "),
    ]:
        done = codegen(*words)
        assert done.code and complaint in done.err, words
