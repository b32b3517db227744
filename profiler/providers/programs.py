"""Running another project's benchmark program on one GPU."""

import logging
import os
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from time import monotonic
from typing import NamedTuple

from ...kernels.errors import FieldError
from ...kernels.provider import Site
from ..errors import Stopped

log = logging.getLogger(__name__)

DEFAULT_TIMEOUT_S = 1800  # they compute their reference on the CPU
# These would make hipblaslt-bench append to the user's files, or run other solutions than those it is asked for.
_UNSET = ("HIPBLASLT_TUNING_", "HIPBLASLT_LOG_", "CUDA_VISIBLE_DEVICES")


class Output(NamedTuple):
    lines: list[tuple[int, str]]  # numbered, with stderr in its place among them
    ending: str  # how it ended, for a message


def find_program(name: str, site: Site) -> Path | None:
    """On PATH or in ROCm's folder, and only for an AMD GPU."""
    if site.local.device.target.platform != "hip":
        return None
    found = shutil.which(name) or shutil.which(name, path=Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "bin"))
    return Path(found) if found else None


def rotating_mib(site: Site) -> int:
    return 2 * site.local.device.target.cache_bytes >> 20


def run_program(program: Path, arguments: Sequence[str], site: Site) -> Output:
    """What it printed before it ended, crashed or ran out of time. Raises Stopped."""
    timeout_s = _timeout_s()
    deadline = monotonic() + timeout_s
    with TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            [program, *arguments], stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=_environment(site)
        )
        try:
            while process.poll() is None and monotonic() < deadline and not site.stop.is_set():
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.1)
            ending = f"ran for over {timeout_s:g} s" if process.poll() is None else f"exited with {process.returncode}"
        finally:
            process.kill()
            process.wait()
        if site.stop.is_set():
            raise Stopped
        output.seek(0)
        # A last line with no end was cut short.
        return Output([(number, line[:-1]) for number, line in enumerate(output, 1) if line.endswith("\n")], ending)


def warn_unfinished(program: Path, arguments: Sequence[str], output: Output) -> None:
    last = next((line for _, line in reversed(output.lines) if line.strip()), "nothing")
    log.warning("%s %s %s; it last printed: %s", program.name, " ".join(arguments)[:300], output.ending, last[:300])


def _timeout_s() -> float:
    try:
        return float(os.environ.get("TILEPICK_TOOL_TIMEOUT_S", DEFAULT_TIMEOUT_S))
    except ValueError:
        raise FieldError("TILEPICK_TOOL_TIMEOUT_S", "must be a number of seconds") from None


def _environment(site: Site) -> dict[str, str]:
    # The ordinal counts among the devices that this process sees.
    visible = os.environ.get("HIP_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES")
    device = visible.split(",")[site.local.ordinal] if visible else str(site.local.ordinal)
    kept = {name: value for name, value in os.environ.items() if not name.startswith(_UNSET)}
    return {**kept, "HIP_VISIBLE_DEVICES": device}
