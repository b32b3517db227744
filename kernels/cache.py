"""Where code comes from: bundles first, then a content-addressed cache, which a compiler fills."""

import errno
import os
import tempfile
import threading
from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from platformdirs import user_cache_path

from .device import usable_cores
from .errors import TilepickError
from .files import write_whole
from .targets import Target
from .toolchain.code import Code
from .toolchain.compiler import SUFFIXES, CompileError, Compiler, MissingCompiler, find_compiler, has_compiler
from .toolchain.manifest import Bundle
from .toolchain.program import Program

ROOM_BYTES = 4 << 20  # more than one compilation writes


class CacheUnusable(TilepickError):
    """The cache's disk is full, or cannot be written. That is the machine's trouble, and no program's."""


class CodeCache:
    """Any number of threads and processes may share one folder, since files appear in it by rename.

    Each code file has its hash beside it. One that does not match is compiled again.
    """

    def __init__(self, bundles: Iterable[Path] = (), *, folder: Path | None = None, compile: bool = True) -> None:
        self.bundles = [Bundle(Path(path)) for path in bundles]
        self.folder = Path(
            folder or os.environ.get("TILEPICK_CACHE") or user_cache_path("tilepick") / "code"
        ).absolute()
        self._may_compile = compile
        self._known: dict[str, Code] = {}
        self._compiling: dict[str, threading.Lock] = {}

    def compiler(self, target: Target) -> Compiler:
        if not self._may_compile:
            raise MissingCompiler(f"the bundle lacks code that {target.arch} needs here; see tilepick build")
        return find_compiler(target.platform)

    def can_compile(self, target: Target) -> bool:
        return self._may_compile and has_compiler(target.platform)

    def toolchain(self, target: Target) -> str:
        """Of all that supplies the target's code, so that a change to a bundle or to the compiler shows."""
        names = [bundle.manifest.toolchain for bundle in self.bundles if bundle.manifest.target == target.arch]
        if not names or self.can_compile(target):
            names.append(self.compiler(target).toolchain)
        return "+".join(dict.fromkeys(names))

    def launchable(self, target: Target) -> frozenset[str] | None:
        """The source hashes of the instances that it has code for, or None if it can compile any."""
        if self.can_compile(target):
            return None
        manifests = [bundle.manifest for bundle in self.bundles if bundle.manifest.target == target.arch]
        return frozenset(each.source_hash or each.id for manifest in manifests for each in manifest.instances)

    def offers(self, program: Program) -> bool:
        """Whether `get` has a way to this program's code."""
        return any(program.id in b.manifest.programs for b in self.bundles) or self.can_compile(program.target)

    def find(self, program: Program) -> Code | None:
        """The code, if it needs no compiling."""
        if program.id not in self._known:
            bundle = next((b for b in self.bundles if program.id in b.manifest.programs), None)
            if bundle is not None:
                self._known[program.id] = bundle.code(program.id)
            elif self.can_compile(program.target) and _is_whole(code := self._place(program)):
                self._known[program.id] = code
        return self._known.get(program.id)

    def get(self, program: Program) -> Code:
        """The code, compiled now if need be. Raises CompileError, MissingCompiler or CacheUnusable."""
        return self.find(program) or self._compile(program)

    def build(
        self, programs: Iterable[Program], jobs: int | None = None
    ) -> Generator[tuple[Program, Code | CompileError], None, None]:
        """Compile in parallel, and yield each distinct program once, as it becomes ready."""
        missing = []
        for program in {program.id: program for program in programs}.values():
            if code := self.find(program):
                yield program, code
            else:
                missing.append(program)
        pool = ThreadPoolExecutor(jobs or usable_cores())
        try:
            futures = {pool.submit(self._compile, program): program for program in missing}
            for future in as_completed(futures):
                error = future.exception()
                yield futures[future], error if isinstance(error, CompileError) else future.result()
        finally:
            pool.shutdown(cancel_futures=True)

    def get_all(self, programs: Iterable[Program]) -> dict[str, Code]:
        """`get` in parallel, by program id."""
        codes = {}
        for program, code in self.build(programs):
            if isinstance(code, CompileError):
                raise code
            codes[program.id] = code
        return codes

    def check_room(self) -> None:
        """Raises CacheUnusable unless there is room to compile."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self.folder) as file:
                file.write(os.urandom(ROOM_BYTES))  # zeros would take no room on a file system that compresses
                os.fsync(file.fileno())
        except OSError as error:
            raise self._unusable(error) from None

    def _unusable(self, cause: object) -> CacheUnusable:
        return CacheUnusable(f"cannot compile into {self.folder} (TILEPICK_CACHE moves it): {cause}")

    def _place(self, program: Program) -> Code:
        toolchain = self.compiler(program.target).toolchain
        return Code(self.folder / toolchain / (program.id + SUFFIXES[program.target.platform]), toolchain)

    def _compile(self, program: Program) -> Code:
        """A thread that wants what another is compiling waits for it."""
        with self._compiling.setdefault(program.id, threading.Lock()):
            return self._known.get(program.id) or self._run_compiler(program)

    def _run_compiler(self, program: Program) -> Code:
        code = self._place(program)
        try:
            code.path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".building-", dir=code.path.parent) as scratch:
                output = self.compiler(program.target).compile(program, Path(scratch))
                if program.outdated():
                    raise TilepickError("the tile library changed while this process was running: start it again")
                with output.open("rb") as file:
                    os.fsync(file.fileno())
                write_whole(_hash_file(code), Code(output, code.toolchain).hash.encode())
                output.replace(code.path)
        except OSError as error:
            raise self._unusable(error) from None
        except CompileError as error:
            # A compiler that runs out of disk fails like one that refuses the program.
            if any(os.strerror(number) in str(error) for number in (errno.ENOSPC, errno.EDQUOT)):
                raise self._unusable(error) from None
            self.check_room()
            raise
        self._known[program.id] = code
        return code


def _hash_file(code: Code) -> Path:
    return code.path.with_suffix(".hash")


def _is_whole(code: Code) -> bool:
    try:
        return _hash_file(code).read_bytes() == code.hash.encode()
    except OSError:
        return False
