import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tilepick.kernels.cache import CodeCache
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
    assert len(hashes) == 1 and len([path for path in tmp_path.rglob("*") if path.is_file()]) == 1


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


def test_rocms_clang_is_preferred_where_installed(tmp_path, monkeypatch):
    folder = tmp_path / "llvm/bin"
    folder.mkdir(parents=True)
    banner = "AMD clang version 19.0.0git (https://github.com/RadeonOpenCompute/llvm-project roc-6.4.1 25184 c87081d)"
    (folder / "clang").write_text(f"#!/bin/sh\necho '{banner}'\n")
    (folder / "clang").chmod(0o755)
    shutil.copy(folder / "clang", folder / "ld.lld")
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    assert compiler.find_compiler.__wrapped__("hip").toolchain == "rocm-clang-19.0.0-6.4.1"
    assert compiler.find_compiler.__wrapped__("host").toolchain.startswith("zig-clang")
