"""How to launch an instance, as data. Runtimes, the API's `launch` block and generated code all read this."""

import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from .targets import Target

WORKSPACE = "workspace"


@dataclass(frozen=True, slots=True)
class Pointer:
    """An address inside one of the problem's tensors, or inside the workspace."""

    tensor: str
    offset_bytes: int = 0


@dataclass(frozen=True, slots=True)
class TensorMap:
    """The arguments of cuTensorMapEncodeTiled, innermost axis first. Out-of-range elements read as zero."""

    pointer: Pointer
    element_bytes: int
    shape: tuple[int, ...]
    strides_bytes: tuple[int, ...]  # of all axes but the innermost
    box: tuple[int, ...]
    swizzle_bytes: int
    # With these it is cuTensorMapEncodeIm2col, whose box is the channels of a pixel by the pixels.
    lower_corner: tuple[int, ...] = ()
    upper_corner: tuple[int, ...] = ()
    element_strides: tuple[int, ...] = ()


Argument = int | float | Pointer | TensorMap


class Slot(NamedTuple):
    name: str
    type: str  # also its name in C++
    offset: int
    size: int


def _slot_type(kind: type) -> tuple[str, int]:
    if kind is TensorMap:
        return "tensor_map", 128
    if kind is Pointer:
        return "pointer", 8
    return ("f64" if issubclass(kind, float) else "i64"), 8


@lru_cache(maxsize=1024)
def _layout(names: tuple[str, ...], kinds: tuple[type, ...]) -> tuple[Slot, ...]:
    slots, offset = [], 0
    typed = [(name, *_slot_type(kind)) for name, kind in zip(names, kinds, strict=True)]
    for name, kind, size in sorted(typed, key=lambda slot: -slot[2]):
        slots.append(Slot(name, kind, offset, size))
        offset += size
    return tuple(slots)


@dataclass(frozen=True, slots=True)
class Step:
    """One kernel launch. The kernel takes a single struct by value, generated from `arguments`."""

    entry: str  # the function template in namespace tile
    grid: tuple[int, int, int]
    threads: int
    arguments: Mapping[str, Argument]
    shared_bytes: int = 0
    cluster: int = 1  # blocks along x
    overlap: bool = False  # may start before the previous kernel ends (programmatic dependent launch)
    resident: int = 1  # blocks that should fit a compute unit, which caps the registers

    @property
    def symbol(self) -> str:
        return f"tilepick_{self.entry}"

    def slots(self) -> Iterator[Slot]:
        """The struct's members. The largest come first, so there is no padding between them."""
        return iter(_layout(tuple(self.arguments), tuple(map(type, self.arguments.values()))))

    @property
    def argument_bytes(self) -> int:
        sizes = [slot.size for slot in self.slots()]
        alignment = 64 if 128 in sizes else 8
        return -(-sum(sizes) // alignment) * alignment

    def pack(self, addresses: Mapping[str, int], encode: Callable[[TensorMap, int], bytes] | None = None) -> bytes:
        """The struct's bytes, given each tensor's address. `encode` makes a tensor map at an address."""
        parts = []
        for slot in self.slots():
            value = self.arguments[slot.name]
            if isinstance(value, TensorMap):
                assert encode is not None, "only CUDA targets use tensor maps"
                parts.append(encode(value, addresses[value.pointer.tensor] + value.pointer.offset_bytes))
            elif isinstance(value, Pointer):
                parts.append(struct.pack("<Q", addresses[value.tensor] + value.offset_bytes))
            else:
                parts.append(struct.pack("<d" if slot.type == "f64" else "<q", value))
        return b"".join(parts).ljust(self.argument_bytes, b"\0")

    def dynamic_shared_bytes(self, target: Target) -> int:
        """What to ask for at launch. AMD and host code declare theirs, which lets the compiler see the occupancy."""
        return self.shared_bytes if target.platform == "cuda" else 0

    def describe(self, target: Target) -> dict[str, Any]:
        def plain(value: Argument) -> Any:
            if type(value) is int:  # most are
                return value
            if isinstance(value, Pointer):
                return {"tensor": value.tensor, "offset_bytes": value.offset_bytes}
            if isinstance(value, TensorMap):
                # Not `asdict`, whose deep copies would be a fifth of an answer's time.
                return {name: getattr(value, name) for name in value.__slots__} | {"pointer": plain(value.pointer)}
            return value

        return {
            "symbol": self.symbol,
            "grid": list(self.grid),
            "block": [self.threads, 1, 1],
            "cluster": [self.cluster, 1, 1],
            "dynamic_shared_bytes": self.dynamic_shared_bytes(target),
            "overlap": self.overlap,
            "argument_bytes": self.argument_bytes,
            "arguments": [
                {"name": name, "type": kind, "offset": offset, "value": plain(self.arguments[name])}
                for name, kind, offset, _ in self.slots()
            ],
        }

    @classmethod
    def from_description(cls, step: Mapping[str, Any]) -> "Step":
        """A launchable step from what `describe` gave, as in an answer's `launch` block."""
        arguments: dict[str, Argument] = {}
        for slot in step["arguments"]:
            value = slot["value"]
            if slot["type"] == "tensor_map":
                value = TensorMap(**{**value, "pointer": Pointer(**value["pointer"])})
            elif slot["type"] == "pointer":
                value = Pointer(**value)
            arguments[slot["name"]] = float(value) if slot["type"] == "f64" else value
        entry, shared_bytes = step["symbol"].removeprefix("tilepick_"), step["dynamic_shared_bytes"]
        grid, threads, cluster = tuple(step["grid"]), step["block"][0], step["cluster"][0]
        return cls(entry, grid, threads, arguments, shared_bytes, cluster, step["overlap"])


def ceil_div(size: int, step: int) -> int:
    return (size + step - 1) // step


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step


def grain(size: int) -> int:
    """The largest power of two that divides a size. The smaller it is, the more ragged the size."""
    return size & -size


def reciprocal(divisor: int) -> int:
    """What a kernel's `divide` takes in place of the divisor."""
    return (1 << 62) // divisor + 1
