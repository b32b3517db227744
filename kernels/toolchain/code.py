"""A compiled program."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path


@dataclass(frozen=True)
class Code:
    path: Path  # a .cubin, .hsaco or .so
    toolchain: str

    @cached_property
    def hash(self) -> str:
        """Of the whole file."""
        return hashlib.sha256(self.path.read_bytes()).hexdigest()[:20]

    @cached_property
    def key(self) -> str:
        """What a result stores as its `code_hash`: a hash of what runs, a colon, and the file's, which 0.1.0 stored.

        Two keys are of the same code if they have either part in common.
        """
        from .elf import machine_hash  # its library takes longer to import than a remote `select` takes

        return f"{machine_hash(self.path)}:{self.hash}"

    def is_among(self, keys: Iterable[str]) -> bool:
        return any(set(key.split(":")).intersection(self.key.split(":")) for key in keys)
