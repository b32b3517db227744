"""Builds the shim with the user's ROCm, against its CK, and calls it."""

import ctypes
import os
import re
import subprocess
import tempfile
import weakref
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from ...errors import TilepickError
from ...instance import content_id
from ...provider import Unsupported
from .calls import Family

DEADLINE_S = 900
_HEADER = Path(__file__).with_name("shim.hpp")
# CK's headers are HIP, even where nothing is compiled for the device.
_FLAGS = ("-x", "hip", "--cuda-host-only", "-nogpulib", "-std=c++20", "-O1", "-fPIC", "-w")


class ShimError(TilepickError):
    """The shim does not build or load with this CK."""


def find_rocm() -> Path | None:
    """ROCm's folder, if CK's instance factory is installed there."""
    root = Path(os.environ.get("ROCM_PATH", "/opt/rocm"))
    return root if (root / "include/ck/library/tensor_operation_instance").is_dir() else None


def _archive(root: Path, family: Family) -> Path:
    return root / f"lib/lib{family.library}.a"


def release(root: Path, built: Path) -> str:
    """CK has no version of its own. A file's size tells builds apart, and is the same on every node that has one."""
    version = root / ".info/version"
    rocm = f"rocm-{version.read_text().strip()[:40]}-" if version.is_file() else ""
    return f"ck-{rocm}{built.stat().st_size}"


def build(root: Path, family: Family, folder: Path) -> tuple[Path, str]:
    """The shim's file in that cache, and CK's release. Raises ShimError."""
    if not _archive(root, family).is_file():
        raise ShimError(f"{_archive(root, family)} is not installed")
    source, toolchain = family.source + _HEADER.read_text(), release(root, _archive(root, family))
    path = folder / "ck" / f"{content_id(source, _FLAGS, toolchain, str(root.resolve()))}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".building-", dir=path.parent) as scratch:
            Path(scratch, "shim.cpp").write_text(source)
            clang = root / "llvm/bin/clang++"
            _run([clang, *_FLAGS, f"--rocm-path={root}", f"-I{root}/include", "-c", "shim.cpp"], scratch)
            # With no HIP runtime, so that it takes the one that the process has, which may be PyTorch's own.
            _run([clang, "-shared", "shim.o", _archive(root, family), "-o", "shim.so"], scratch)
            Path(scratch, "shim.so").replace(path)
    return path, toolchain


def _run(command: Sequence[Path | str], folder: str) -> None:
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", timeout=DEADLINE_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ShimError(str(error)) from None
    if done.returncode:
        said = re.search(r".*(error|\bld[.:]).*", done.stderr)
        raise ShimError(f"{command[0]} failed: {said[0] if said else done.stderr[-300:]}")


@cache
def load(path: Path) -> ctypes.CDLL:
    """Only once a HIP device has been listed or opened. Raises ShimError."""
    try:
        for runtime in set(
            re.findall(r"/.*/libamdhip64\.so[.\w-]*$", Path("/proc/self/maps").read_text(), re.MULTILINE)
        ):
            ctypes.CDLL(runtime, ctypes.RTLD_GLOBAL)
        shim = ctypes.CDLL(str(path))
    except OSError as error:
        raise ShimError(str(error)) from None
    pointer = ctypes.c_void_p
    shim.shim_name.restype = ctypes.c_char_p
    shim.shim_plan.restype, shim.shim_plan.argtypes = pointer, [ctypes.c_int, *[pointer] * 5]
    shim.shim_workspace.restype, shim.shim_workspace.argtypes = ctypes.c_size_t, [pointer]
    shim.shim_run.restype, shim.shim_run.argtypes = ctypes.c_char_p, [pointer, pointer]
    shim.shim_free.restype, shim.shim_free.argtypes = None, [pointer]
    return shim


def type_strings(path: Path) -> list[str]:
    shim = load(path)
    return [" ".join(shim.shim_name(index).decode().split()) for index in range(shim.shim_count())]


class Plan:
    """One instance's argument for one call."""

    def __init__(self, path: Path, index: int, sizes: Sequence[int], addresses: Sequence[int]) -> None:
        """`addresses` are of A, B, C and the workspace. Raises Unsupported."""
        self._shim = shim = load(path)
        self._plan = shim.shim_plan(index, (ctypes.c_int32 * len(sizes))(*sizes), *addresses)
        if not self._plan:
            raise Unsupported("CK says that it does not support this problem")
        weakref.finalize(self, shim.shim_free, self._plan).atexit = False
        self.workspace_bytes: int = shim.shim_workspace(self._plan)

    def run(self, stream: int) -> None:
        if refusal := self._shim.shim_run(self._plan, stream):
            raise Unsupported(refusal.decode(errors="replace"))
