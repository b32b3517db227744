"""The container of stored snapshots and models: a JSON header, then arrays as raw bytes. Nothing in it is code."""

import json
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from ..kernels.errors import TilepickError
from ..kernels.instance import Instance

VERSION = 1
_MAGIC = b"tilepick"
_PREFIX = struct.Struct("<8sIIQ")  # magic, version, CRC of the rest, bytes of the header


def is_archive(start: bytes) -> bool:
    """Whether a file begins like one. No text has the zeros of the version's number."""
    return start.startswith(_MAGIC) and b"\0" in start[: _PREFIX.size]


def pack(kind: str, header: Mapping[str, Any], blocks: Sequence[bytes]) -> bytes:
    contents = {"kind": kind, "blocks": [len(block) for block in blocks], **header}
    parts = [json.dumps(contents, separators=(",", ":")).encode(), *blocks]
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return b"".join([_PREFIX.pack(_MAGIC, VERSION, checksum, len(parts[0])), *parts])


@contextmanager
def unpacked(kind: str, data: bytes | memoryview) -> Iterator[tuple[dict[str, Any], list[memoryview]]]:
    """The header and the blocks. Whatever then fails to make sense of them is reported as damage."""
    view = memoryview(data)
    if len(view) < _PREFIX.size or view[: len(_MAGIC)] != _MAGIC:
        raise TilepickError(f"this is not a tilepick {kind}")
    _, version, checksum, header_bytes = _PREFIX.unpack_from(view)
    if version > VERSION:
        raise TilepickError(f"this {kind} has format {version}, from a newer release; upgrade tilepick to read it")
    if zlib.crc32(view[_PREFIX.size :]) != checksum:
        raise TilepickError(f"this {kind} is damaged or cut short")
    try:
        start = _PREFIX.size + header_bytes
        header = json.loads(bytes(view[_PREFIX.size : start]))
        if header["kind"] != kind:
            raise TilepickError(f"this is a tilepick {header['kind']}, not a {kind}")
        blocks = []
        for size in header["blocks"]:
            blocks.append(view[start : start + size])
            start += size
        yield header, blocks
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise TilepickError(f"this {kind} is damaged: {error!r}") from error


def instance_to_plain(instance: Instance) -> list[Any]:
    multiples = None if instance.multiples is None else dict(instance.multiples)
    head = [instance.id, instance.name, instance.library, instance.op]
    return [*head, dict(instance.traits), instance.deterministic, multiples]
