"""Compilers. Each compilation is a process of its own, so that a compiler's crash costs one program."""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from ..errors import TilepickError
from ..targets import Platform
from .program import Program, include_options

DEADLINE_S = 300

SUFFIXES: dict[Platform, str] = {"cuda": ".cubin", "hip": ".hsaco", "host": ".so"}

HIP_ASSEMBLY = ("-x", "hip", "-nogpuinc", "-nogpulib", "-nostdinc", "--cuda-device-only", "-S")
_HIP_OPTIONS = (*HIP_ASSEMBLY, "-Xclang", "-emit-obj")
# Hidden symbols keep two loaded instances from sharing their inline functions.
_HOST_OPTIONS = (
    "-x", "c++", "-c", "-nostdinc", "-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-fno-rtti",
    "-fno-threadsafe-statics", "-fno-stack-protector",
)  # fmt: skip


class MissingCompiler(TilepickError):
    """The message says what to install."""


class CompileError(TilepickError):
    """The compiler refused a program, crashed or hung. The message holds its output."""


@dataclass(frozen=True)
class Compiler:
    toolchain: str

    def commands(self, program: Program, source: Path, output: Path) -> Sequence[Sequence[str]]:
        raise NotImplementedError

    def compile(self, program: Program, scratch: Path) -> Path:
        """Compile inside an empty folder, and return the code file."""
        # Relative names keep the folder's name out of the code, so that equal programs give equal bytes.
        source, output = Path("program.cpp"), Path("program" + SUFFIXES[program.target.platform])
        (scratch / source).write_text(program.source, encoding="utf-8")
        for command in self.commands(program, source, output):
            try:
                run = subprocess.run(
                    command, cwd=scratch, capture_output=True, text=True, errors="replace", timeout=DEADLINE_S
                )
            except subprocess.TimeoutExpired:
                raise CompileError(f"{self.toolchain} did not finish in {DEADLINE_S} s") from None
            if -run.returncode in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
                raise TilepickError(f"{self.toolchain} was ended from outside, or for lack of memory")
            if run.returncode:
                ending = f"was killed by signal {-run.returncode}" if run.returncode < 0 else "failed"
                raise CompileError(f"{self.toolchain} {ending}: {run.stderr.strip()}")
        return scratch / output


@dataclass(frozen=True)
class Clang(Compiler):
    clang: tuple[str, ...]
    linker: tuple[str, ...]

    def commands(self, program: Program, source: Path, output: Path) -> Sequence[Sequence[str]]:
        if program.target.platform == "hip":
            options, linking = [*_HIP_OPTIONS, "-cuid=tilepick"], ["--no-undefined"]
        else:
            # The C library's functions stay undefined, and resolve to the loading process's.
            machine = "aarch64" if program.target.arch == "arm64" else "x86_64"
            options, linking = [*_HOST_OPTIONS, f"--target={machine}-linux-gnu"], []
        return [
            [*self.clang, *options, *program.flags, *include_options(), str(source), "-o", "program.o"],
            [*self.linker, "-shared", *linking, "program.o", "-o", str(output)],
        ]


@dataclass(frozen=True)
class Nvrtc(Compiler):
    def commands(self, program: Program, source: Path, output: Path) -> Sequence[Sequence[str]]:
        script = str(Path(__file__).with_name("nvrtc_command.py"))
        return [[sys.executable, "-P", script, str(source), str(output), *program.flags, *include_options()]]


@cache
def find_compiler(platform: Platform) -> Compiler:
    if platform == "cuda":
        return _nvrtc()
    # The AMD kernels are scheduled and checked under the clang from pip. Older ones make some loops twice as slow.
    if platform == "hip" and os.environ.get("TILEPICK_HIP_COMPILER") == "rocm":
        if (compiler := _rocm_clang()) is None:
            raise MissingCompiler("TILEPICK_HIP_COMPILER is rocm, but there is no clang under ROCM_PATH or /opt/rocm")
        return compiler
    return (platform == "hip" and not find_spec("ziglang") and _rocm_clang()) or _zig_clang()


@cache
def has_compiler(platform: Platform) -> bool:
    try:
        find_compiler(platform)
    except MissingCompiler:
        return False
    return True


def _nvrtc() -> Compiler:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError):
        raise MissingCompiler("compiling for NVIDIA needs NVRTC: pip install 'tilepick[cuda]'") from None
    return Nvrtc(f"nvrtc-{major}.{minor}")


def _rocm_clang() -> Compiler | None:
    root = Path(os.environ.get("ROCM_PATH", "/opt/rocm"))
    clang, linker = root / "llvm/bin/clang", root / "llvm/bin/ld.lld"
    if not (clang.exists() and linker.exists()):
        return None
    banner = subprocess.run([clang, "--version"], capture_output=True, text=True).stdout
    # As in "AMD clang version 19.0.0git (https://github.com/RadeonOpenCompute/llvm-project roc-6.4.1 25184 c87081d)".
    versions = re.findall(r"(?:clang version |roc-)([\d.]+)", banner)
    return Clang("-".join(["rocm-clang", *versions]), (str(clang),), (str(linker),)) if versions else None


def _zig_clang() -> Compiler:
    from importlib.metadata import version

    package = find_spec("ziglang")
    if package is None or package.origin is None:
        raise MissingCompiler("compiling for AMD or the cpu needs clang: pip install 'tilepick[compiler]'")
    zig = str(Path(package.origin).with_name("zig"))
    return Clang(f"zig-clang-{version('ziglang')}", (zig, "clang"), (zig, "ld.lld"))
