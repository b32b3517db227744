"""A compiled program."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path


@dataclass(frozen=True)
class Code:
    path: Path  # a .cubin, .hsaco or .so
    toolchain: str

    @cached_property
    def hash(self) -> str:
        return hashlib.sha256(self.path.read_bytes()).hexdigest()[:20]
