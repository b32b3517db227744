import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tilepick.kernels.cache import CacheUnusable, CodeCache
from tilepick.kernels.errors import TilepickError
from tilepick.kernels.support import support
from tilepick.kernels.targets import TARGETS
from tilepick.kernels.toolchain import compiler, program
from tilepick.kernels.toolchain.code import Code
from tilepick.kernels.toolchain.compiler import CompileError, MissingCompiler, has_compiler
from tilepick.kernels.toolchain.program import Program

HOST = TARGETS["x86v3"]
SMALL = Program(HOST, "int answer() { return 42; }\n")


@pytest.mark.parametrize("arch", ["gfx942", "sm90", "x86v3", "arm64"])
def test_the_same_program_gives_the_same_bytes_in_any_folder(tmp_path, arch):
    target = TARGETS[arch]
    if not has_compiler(target.platform):
        pytest.skip("no NVRTC")
    source = '#include "core.hpp"\nnamespace tile { struct Traits; struct k_arguments { int* p; };\n'
    source += "template <class> TP_DEVICE void k(const auto& g, char*) { *g.p = 1; } }\nTP_KERNEL(k, 1, 1, 0)\n"
    first, second = (CodeCache(folder=tmp_path / name).get(Program(target, source)) for name in "ab")
    assert first.path.read_bytes().startswith(b"\x7fELF") and first.hash == second.hash


def test_a_second_process_finds_the_code_without_compiling(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEPICK_CACHE", str(tmp_path))
    assert CodeCache().find(SMALL) is None
    code = CodeCache().get(SMALL)
    assert code.path.is_relative_to(tmp_path) and CodeCache().find(SMALL) == code


def test_racing_builders_leave_one_whole_file(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        hashes = set(pool.map(lambda _: CodeCache(folder=tmp_path).get(SMALL).hash, range(4)))
    assert len(hashes) == 1
    assert sorted(path.suffix for path in tmp_path.rglob("*") if path.is_file()) == [".hash", ".so"]


@pytest.mark.parametrize("damage", ["a flipped bit", "cut short", "emptied", "no hash"])
def test_a_damaged_entry_is_compiled_again(tmp_path, damage):
    path = CodeCache(folder=tmp_path).get(SMALL).path
    whole = path.read_bytes()
    if damage == "no hash":
        path.with_suffix(".hash").unlink()
    path.write_bytes({"cut short": whole[:500], "emptied": b""}.get(damage, whole[:-1] + bytes([whole[-1] ^ 4])))
    cache = CodeCache(folder=tmp_path)
    assert cache.find(SMALL) is None
    assert cache.get(SMALL).path.read_bytes() == whole


@pytest.mark.parametrize("complaint", ["error: No space left on device", "was killed by signal 7"])
def test_a_full_disk_is_not_taken_for_the_programs_failure(tmp_path, monkeypatch, complaint):
    def fail(*arguments):
        raise CompileError(complaint)

    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(compiler.Compiler, "compile", fail)
    if "signal" in complaint:  # as a linker ends that maps its output
        monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(CacheUnusable, match="No space"):
        dict(CodeCache(folder=tmp_path).build([SMALL]))


def test_an_error_or_a_crash_of_the_compiler_costs_one_program(tmp_path):
    wrong, crash = Program(HOST, "not C++"), Program(HOST, "#pragma clang __debug crash\n")
    results = dict(CodeCache(folder=tmp_path).build([wrong, crash, SMALL, SMALL]))
    assert [type(results[each]) for each in (wrong, crash, SMALL)] == [CompileError, CompileError, Code]
    assert "error:" in str(results[wrong])


def test_a_header_edited_under_a_running_process_does_not_poison_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(program, "TILES", tmp_path)
    (tmp_path / "edited.hpp").write_text("int version = 1;")
    edited = Program(HOST, '#include "edited.hpp"\n')
    assert edited.id
    (tmp_path / "edited.hpp").write_text("int version = 2;")
    cache = CodeCache(folder=tmp_path / "cache")
    with pytest.raises(TilepickError, match="changed"):
        cache.get(edited)
    assert cache.find(edited) is None


def test_with_no_compiler_the_message_says_what_to_do(tmp_path):
    cache = CodeCache(folder=tmp_path, compile=False)
    assert not cache.offers(support(HOST).program)
    with pytest.raises(MissingCompiler, match="tilepick build"):
        cache.get(SMALL)


def test_rocms_clang_is_used_on_request_or_when_there_is_no_other(tmp_path, monkeypatch):
    folder = tmp_path / "llvm/bin"
    folder.mkdir(parents=True)
    banner = "AMD clang version 19.0.0git (https://github.com/RadeonOpenCompute/llvm-project roc-6.4.1 25184 c87081d)"
    (folder / "clang").write_text(f"#!/bin/sh\necho '{banner}'\n")
    (folder / "clang").chmod(0o755)
    shutil.copy(folder / "clang", folder / "ld.lld")
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    assert compiler.find_compiler.__wrapped__("hip").toolchain.startswith("zig-clang")
    with monkeypatch.context() as without_pips:
        without_pips.setattr(compiler, "find_spec", lambda name: None)
        assert compiler.find_compiler.__wrapped__("hip").toolchain == "rocm-clang-19.0.0-6.4.1"
    monkeypatch.setenv("TILEPICK_HIP_COMPILER", "rocm")
    assert compiler.find_compiler.__wrapped__("hip").toolchain == "rocm-clang-19.0.0-6.4.1"
    assert compiler.find_compiler.__wrapped__("host").toolchain.startswith("zig-clang")
    (folder / "clang").unlink()
    with pytest.raises(compiler.MissingCompiler, match="ROCM_PATH"):
        compiler.find_compiler.__wrapped__("hip")


def machine_code(cache, arch, declarations, value):
    source = f"""#include "core.hpp"
        namespace tile {{ struct Traits; struct k_arguments {{ int* p; }};
        {declarations}
        template <class> TP_DEVICE void k(const auto& g, char*) {{ *g.p = {value}; }} }}
        TP_KERNEL(k, 1, 1, 0)
    """
    return cache.get(Program(TARGETS[arch], source)).key.partition(":")[0]


@pytest.mark.parametrize(
    "arch", ["gfx942", "sm90", "x86v3", *(pytest.param(a, marks=pytest.mark.slow) for a in ("sm75", "sm100", "sm120"))]
)
def test_the_machine_hash_follows_what_runs_and_nothing_else(arch):
    platform = TARGETS[arch].platform
    if not has_compiler(platform):
        pytest.skip("no NVRTC")
    hashed = partial(machine_code, CodeCache(), arch)
    plain = hashed("constexpr int ONE = 1;", "ONE")
    assert hashed("constexpr int UNUSED = 7, RENAMED = 1; // a comment", "RENAMED") == plain
    assert hashed("constexpr int ONE = 2;", "ONE") != plain
    # Only data differs here, and the instructions that read it are the same.
    table = "" if platform == "host" else "__attribute__((device))"
    assert len({hashed(f"{table} int table[2] = {{3, {last}}};", "table[*g.p]") for last in (4, 5)}) == 2
