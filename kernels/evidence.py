"""What ties a result to a kernel across releases: its logical id, and the hash of its launch.

The other half of a result's evidence key is the hash of its code object, `Code.key`.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

from .instance import OWN_LIBRARY, content_id
from .launch import Argument, Pointer, Step, TensorMap


def logical_id(arch: str, problem: Any, name: str) -> str:
    """The id of one of our instances, which no edit of its source changes.

    The name spells the traits that differ from their defaults, so a family can gain a trait and keep its ids. It does
    not tell all specialisations apart: `scale_a=row` and `scale_b=row` both show as `row`.
    """
    compiled = {field: str(value) for field, value in problem.fields.items() if field in problem.compiled}
    return content_id(OWN_LIBRARY, arch, compiled, name)


def hash_launch(steps: Sequence[Step], workspace_bytes: int) -> str:
    """Covers all that reaches the device. The arguments' names do not, so they may be renamed."""
    parts: list[object] = [workspace_bytes]
    for step in steps:
        arguments = step.arguments
        values = [value if type(value := arguments[name]) is int else _plain(value) for name, _, _, _ in step.slots()]
        parts += (step.entry, *step.grid, step.threads, step.shared_bytes, step.cluster, int(step.overlap), values)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _plain(value: Argument) -> object:
    if isinstance(value, Pointer):
        return value.tensor, value.offset_bytes
    if isinstance(value, TensorMap):
        sizes = value.shape, value.strides_bytes, value.box, value.lower_corner, value.upper_corner
        return _plain(value.pointer), value.element_bytes, value.swizzle_bytes, *sizes, value.element_strides
    return int(value) if isinstance(value, int) else value
