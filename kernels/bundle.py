"""Building a bundle: a workload's instances, compiled ahead for nodes and callers that have no compiler."""

import shutil
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from .cache import CodeCache
from .errors import TilepickError
from .files import write_whole
from .kernel import Kernel
from .problem import Problem
from .runtimes.host import pool_program
from .support import find_reference, support
from .targets import Target
from .toolchain.code import Code
from .toolchain.compiler import SUFFIXES, CompileError
from .toolchain.manifest import MANIFEST, VERSION, Bundle, BundledInstance, BundledProgram, Manifest
from .toolchain.program import Program

T = TypeVar("T")


def spread(items: Sequence[T], limit: int | None) -> Sequence[T]:
    """At most `limit`, evenly spaced, since neighbours in an instance space are alike."""
    if limit is None or limit >= len(items):
        return items
    return [items[at * len(items) // limit] for at in range(limit)]


def choose_kernels(
    problems: Iterable[Problem], target: Target, without: Collection[str] = (), limit: int | None = None
) -> Sequence[Kernel]:
    """Every instance of the problems' specialisations, so that other sizes are served too.

    `without` holds names of families and dtypes.
    """
    kernels = [
        kernel
        for spec in dict.fromkeys(problem.specialisation for problem in problems)
        if not any(getattr(spec, field) in without for field in spec.compiled)
        for kernel in spec.kernels(target)
        if kernel.family not in without
    ]
    return spread(kernels, limit)


@dataclass(frozen=True, slots=True)
class Built:
    manifest: Manifest
    failures: list[tuple[Kernel, CompileError]]


def build_bundle(
    kernels: Sequence[Kernel],
    target: Target,
    folder: Path,
    cache: CodeCache,
    jobs: int | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Built:
    """Write the bundle, in place of an earlier one in the folder. An instance that fails to compile is left out."""
    earlier = _files(Bundle(folder).manifest) if (folder / MANIFEST).exists() else set()
    toolchain = cache.compiler(target).toolchain
    (folder / "support").mkdir(parents=True, exist_ok=True)
    helpers = _helpers(kernels, target)
    programs = {program.id: program for program in (*helpers.values(), *(kernel.program for kernel in kernels))}
    codes: dict[str, Code | CompileError] = {}
    for program, code in cache.build(programs.values(), jobs):
        codes[program.id] = code
        progress(len(codes), len(programs))

    manifest = Manifest(version=VERSION, target=target.arch, toolchain=toolchain, instances=[], programs={})

    def add(name: str, program: Program, code: Code) -> str:
        # The content is in the name, so a reader of the earlier manifest never finds other code under its names.
        file = f"{name[:200]}.{code.hash[:8]}{SUFFIXES[target.platform]}"
        first = manifest.programs.setdefault(program.id, BundledProgram(file=file, hash=code.hash)).file
        _place(code, folder / file, None if first == file else folder / first)
        return file

    for name, program in helpers.items():
        if isinstance(code := codes[program.id], CompileError):
            raise TilepickError(f"{name} did not compile: {code}")
        add(f"support/{name}", program, code)
    failures = []
    for kernel in kernels:
        if isinstance(code := codes[kernel.program.id], CompileError):
            failures.append((kernel, code))
            continue
        file = add(kernel.name, kernel.program, code)
        manifest.instances.append(
            BundledInstance(
                id=kernel.id,
                name=kernel.name,
                op=kernel.spec.op,
                traits=kernel.traits,
                program=kernel.program.id,
                file=file,
                source_hash=kernel.source_hash,
            )
        )
    write_whole(folder / MANIFEST, manifest.model_dump_json(indent=1).encode())
    for file in earlier - _files(manifest):
        (folder / file).unlink(missing_ok=True)
    return Built(manifest, failures)


def _helpers(kernels: Sequence[Kernel], target: Target) -> dict[str, Program]:
    """What profiling needs besides the instances, by name."""
    helpers = {"support": support(target).program}
    if target.platform == "host":
        helpers["pool"] = pool_program(target)
    for spec in dict.fromkeys(kernel.spec for kernel in kernels):
        if isinstance(reference := find_reference(spec, target), Kernel):
            helpers[reference.name] = reference.program
    return helpers


def _files(manifest: Manifest) -> set[str]:
    return {entry.file for entry in manifest.instances} | {entry.file for entry in manifest.programs.values()}


def _place(code: Code, path: Path, twin: Path | None) -> None:
    """Instances that differ only in launch arguments get links to one file."""
    if path.is_file() and Code(path, code.toolchain).hash == code.hash:
        return
    path.unlink(missing_ok=True)
    try:
        if twin is not None:
            return path.hardlink_to(twin)
    except OSError:
        pass  # a file system without links
    shutil.copyfile(code.path, path)
