"""Compiling the simulator, and kernels for it."""

import hashlib
import re
import subprocess
import tempfile
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from tilepick.kernels.cache import CodeCache
from tilepick.kernels.toolchain.compiler import Compiler, find_compiler
from tilepick.kernels.toolchain.program import TILES, include_options

HERE = Path(__file__).parent

_HOST = (
    "-x", "c++", "-std=c++20", "-c", "-nostdinc", "-fPIC", "-march=x86-64-v3", "--target=x86_64-linux-gnu", "-w",
    "-fno-exceptions", "-fno-rtti", "-fno-threadsafe-statics", "-fno-stack-protector", "-fno-strict-aliasing",
    f"-I{HERE}",
)  # fmt: skip
# The sanitizer's calls are how the simulator sees memory. Loops stay rolled, which compiles several times faster.
_WATCHED = (
    "-O1", "-D_Pragma(x)=", "-fno-unroll-loops", "-fsanitize=thread",
    "-mllvm", "-tsan-instrument-func-entry-exit=0", "-mllvm", "-tsan-instrument-atomics=0",
    "-mllvm", "-tsan-instrument-read-before-write",
)  # fmt: skip
# References and the profiler's kernels only judge, so they run at full speed.
_JUDGES = re.compile(r'#include "[\w/]*(reference|verify)\.hpp"')

# Their inline PTX becomes calls of the simulator, so that all around it runs as it is.
_HOPPER_HEADERS = ("arch/barriers.hpp", "arch/tma.hpp", "arch/atoms/wgmma.hpp")
_STRING = r'"(?:[^"\\]|\\.)*"'
_BRACKETED = r"\((?:[^()]|" * 6 + r"\([^()]*\)" + r")*\)" * 6
_STATEMENT = re.compile(rf"\basm(?: volatile)?\(((?:{_STRING}|[\w\s\\])+)((?:{_STRING}|{_BRACKETED}|[:,\s\\])*)\)")


def _without_assembly(text):
    def call(statement):
        operands = re.findall(rf'"([=+]?)\w"({_BRACKETED})', statement[2])
        arguments = [statement[1], *(f"&{operand}" if written else operand for written, operand in operands)]
        return "void()" if statement[1].strip() == '""' else f"sim::ptx({', '.join(arguments)})"

    return _STATEMENT.sub(call, text)


@cache
def _version():
    sources = sorted(path for path in HERE.rglob("*") if path.suffix in (".cpp", ".hpp") or path.name == "build.py")
    return "simulator-" + hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


def _commands(source, output, options, libraries):
    tools = find_compiler("host")
    return [
        [*tools.clang, *_HOST, *options, str(source), "-o", "simulated.o"],
        [*tools.linker, "-shared", "-Bsymbolic", "simulated.o", *map(str, libraries), "-o", str(output)],
    ]


def library(name, sources, libraries=()):
    """A shared library from the simulator's own sources, built once into the code cache."""
    path = CodeCache().folder / _version() / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            Path(scratch, "all.cpp").write_text("".join(f'#include "{source}"\n' for source in sources))
            for command in _commands("all.cpp", name, ["-O2", "-ffp-contract=fast"], libraries):
                subprocess.run(command, cwd=scratch, check=True)
            Path(scratch, name).replace(path)
    return path


@cache
def machine_library():
    return library("libsimulator.so", ["waves.cpp", "memory.cpp", "matrix.cpp", "hopper.cpp"])


@dataclass(frozen=True)
class SimulatorCompiler(Compiler):
    def compile(self, program, scratch):
        for name in _HOPPER_HEADERS:
            (scratch / Path(name).name).write_text(_without_assembly((TILES / name).read_text()))
        return super().compile(replace(program, source=_without_assembly(program.source)), scratch)

    def commands(self, program, source, output):
        target = program.target
        if target.platform == "cuda":
            options = ["-D__NVCC__"]
            stand_ins = {name: HERE / Path(name).name for name in ("arch/cuda.hpp", "arch/ptx.hpp")}
            for name, stand_in in (stand_ins | {name: Path(name).name for name in _HOPPER_HEADERS}).items():
                options += ["-Xclang", "-remap-file", "-Xclang", f"{TILES / name};{stand_in}"]
        else:
            macros = ["__HIP__", f"__{target.arch}__", f"__{target.arch[:-2].upper()}__"]
            options = [*(f"-D{macro}" for macro in macros), f"-DSIM_WAVE_SIZE={target.wave_size}"]
            options += ["-include", "amdgcn.hpp"]
        options += [*include_options(), *(["-O2"] if _JUDGES.search(program.source) else _WATCHED)]
        return _commands(source, output, options, [machine_library()])


class SimulatorCache(CodeCache):
    def compiler(self, target):
        return SimulatorCompiler(_version())
