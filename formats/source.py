"""A file being read: its numbered lines, its device and its report."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from types import TracebackType
from typing import IO, Any

from ..kernels.device import Device, parse_device
from ..kernels.errors import FieldError
from .options import Options
from .report import FormatError, Report, RowError
from .values import native

HEAD_CHARACTERS = 1 << 18
MAX_LINE = 1 << 20
# A file may have this many more lines than its results account for, which is a spreadsheet's every row.
MAX_IDLE_LINES = 1_100_000
LINES_A_RESULT = 100
_PROGRESS_LINES = 2048
_SPACES = str.maketrans("\u00a0\u2007\u2009\u202f\u3000", " " * 5, "\u200b")
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}


class Source:
    def __init__(
        self, stream: IO[bytes], report: Report, options: Options, *, of_results: bool = True, path: Path | None = None
    ) -> None:
        self.name = report.name
        self.path = path  # none for an upload, which has no files beside it
        self.options = options
        self.report = report
        self._of_results = of_results  # and not of a workload, which needs no device
        self._given = [parse_device(part.strip()) for part in options.device.split(",")] if options.device else []
        self._devices: dict[tuple[str, int], str] = {}
        self._line = 0
        self._rest = self._read(stream)
        self.head: list[str] = []  # the first lines, by which the format is recognised
        size = 0
        for line in self._rest:
            self.head.append(line)
            size += len(line) + 1
            if size > HEAD_CHARACTERS:
                break
        self.head_text = "\n".join(self.head)

    def lines(self) -> Iterator[tuple[int, str]]:
        """Every line with its number, once."""
        return enumerate(chain(self.head, self._rest), 1)

    def _read(self, stream: IO[bytes]) -> Iterator[str]:
        magic = stream.read(8)
        stream.seek(0)
        plain = next((unpack(stream) for mark, unpack in _DECOMPRESSORS.items() if magic.startswith(mark)), stream)
        # Logs hold stray bytes. In a field that we use, the replacement character fails that field's check.
        text = io.TextIOWrapper(plain, encoding="utf-8-sig", errors="replace")
        size, progress = 0, self.options.progress
        try:
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE), ""), 1):
                size += len(line)
                if len(line) == MAX_LINE:
                    raise self.error(f"line {number} is longer than the limit of {MAX_LINE:,} characters")
                if size > self.options.max_bytes:
                    raise self.error(f"is larger than the limit of {self.options.max_bytes:,} bytes, uncompressed")
                if number % _PROGRESS_LINES == 0:
                    # A workload may be a long log with a few calls in it, and is never uploaded.
                    if self._of_results and number > MAX_IDLE_LINES + LINES_A_RESULT * self.report.taken:
                        raise self.error(f"has over {MAX_IDLE_LINES:,} lines that hold no result: leave them out")
                    if progress:
                        progress(stream.tell())
                # Text that was copied from a web page or a chat has other spaces in it.
                yield (line if line.isascii() else line.translate(_SPACES)).rstrip("\n")
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise self.error(f"is damaged or cut short: {error}") from None
        finally:
            if not stream.closed:
                text.detach()  # the stream is the caller's to close

    def error(self, reason: str) -> FormatError:
        return FormatError(f"{self.name}: {reason}")

    def row(self, line: int) -> "Source":
        """A `with` block in which a RowError or FieldError leaves this line and goes on."""
        self._line = line
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        if isinstance(error, RowError | FieldError):
            self.report.leave(self._line, str(error))
            return True
        return False

    def device(self, arch: str = "", units: int = 0) -> str:
        """The full name, from what the file says and `--device`. Empty only where the caller needs none."""
        if (arch, units) not in self._devices:
            self._devices[arch, units] = self._resolve(_bare(arch), units)
        return self._devices[arch, units]

    def native(self, dtype: str, arch: str = "", units: int = 0) -> str:
        """The type that AMD's tools mean by a bare fp8 or bf8, which depends on the GPU."""
        if dtype not in ("fp8", "bf8"):
            return dtype
        known = _bare(arch) or self.device(units=units).partition("-")[0]
        if not known:
            self.report.note(f"took {dtype} for the OCP type; with --device gfx942-..., it is the FNUZ one")
        return native(dtype, known)

    def _resolve(self, arch: str, units: int) -> str:
        matches: list[Device] = [d for d in self._given if arch in ("", d.arch) and units in (0, d.units)]
        if len(set(matches)) == 1:
            return matches[0].name
        if not self._of_results:
            return ""
        if matches:
            raise self.error(f"could be from {' or '.join(d.name for d in matches)}: give one --device")
        if arch and units:
            return parse_device(f"{arch}-{units}").name
        said = f"gives only the architecture ({arch[:40]})" if arch else f"gives only the unit count ({units})"
        if self._given:
            raise RowError(f"{said}, which is not that of --device")
        example = f"{arch[:16] or 'gfx942'}-{units or ('UNITS' if arch else 304)}"
        said = said if arch or units else "does not name its GPU"
        raise self.error(f"{said}: say which it is with --device ARCH-UNITS[-MODEL], such as {example}")


def _bare(arch: str) -> str:
    """gfx942:sramecc+:xnack- is gfx942."""
    return re.split("[:\\s]", arch.strip().lower())[0]
