"""A translation unit over the tile library, and the identity that follows from its content."""

import hashlib
import re
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from ..instance import content_id
from ..targets import Target

TILES = Path(__file__).parents[1] / "tiles"

_INCLUDE = re.compile(r'^#include "([^"]+)"', re.MULTILINE)

# Only the flags that shape the code. The compiler's version is the toolchain, which is stored beside each result.
_FLAGS = {
    "cuda": ("-std=c++20", "-default-device", "--gpu-architecture={}"),
    "hip": ("-std=c++20", "-O3", "--offload-arch={}", "-mcode-object-version=5"),
    "host": ("-std=c++20", "-O3", "-march={}", "-ffp-contract=fast", "-fno-math-errno"),
}


@dataclass(frozen=True)
class Program:
    target: Target
    source: str  # includes the tile library's headers from its own folder, and an operation's as "ops/NAME/..."

    @property
    def flags(self) -> tuple[str, ...]:
        return tuple(flag.format(self.target.compiler_arch) for flag in _FLAGS[self.target.platform])

    @cached_property
    def id(self) -> str:
        """Covers only the headers that the source reaches, so an edit to one operation leaves the others valid."""
        return content_id(self.source, _digest(tuple(_INCLUDE.findall(self.source))), self.flags)

    def outdated(self) -> bool:
        """Whether a header has changed on disk since this process took the id."""
        includes = tuple(_INCLUDE.findall(self.source))
        return _digest(includes) != _digest.__wrapped__(includes)


def find_header(name: str) -> Path:
    return (TILES.parent if name.startswith(("ops/", "tiles/", "libraries/")) else TILES) / name


def include_options() -> list[str]:
    return [f"-I{TILES}", f"-I{TILES.parent}"]


@cache
def _digest(includes: tuple[str, ...]) -> str:
    texts: dict[str, str] = {}
    pending = list(includes)
    while pending:
        name = pending.pop()
        if name not in texts:
            texts[name] = find_header(name).read_text(encoding="utf-8")
            pending += _INCLUDE.findall(texts[name])
    return hashlib.sha256("".join(texts[name] for name in sorted(texts)).encode()).hexdigest()
