"""Named arrays, one after another in a kernel's workspace."""

from collections.abc import Mapping

from ...launch import WORKSPACE, Pointer, round_up

_ALIGNMENT = 256


def workspace_bytes(sizes_bytes: Mapping[str, int]) -> int:
    return sum(round_up(size_bytes, _ALIGNMENT) for size_bytes in sizes_bytes.values())


def lay_out(sizes_bytes: Mapping[str, int]) -> dict[str, Pointer]:
    pointers, offset_bytes = {}, 0
    for name, size_bytes in sizes_bytes.items():
        pointers[name] = Pointer(WORKSPACE, offset_bytes)
        offset_bytes += round_up(size_bytes, _ALIGNMENT)
    return pointers
