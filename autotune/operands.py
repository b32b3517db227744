"""Copies of a call's tensors, so that no trial touches the caller's."""

import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from ..kernels.errors import TilepickError

GUARD_BYTES = 16384
_ALIGNMENT = 256
_COPIES = 4  # of a result: the working one, the expected one, a rival in the vote, and which elements are written
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class NoRoom(TilepickError):
    """The copies do not fit the device's free memory."""


class Buffer:
    """One storage, which several arguments may view. Its elements are held as integers, which compare bit for bit."""

    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        self.names = [name]
        self.dtype = tensor.dtype.to_real() if tensor.is_complex() else tensor.dtype
        self.is_float = self.dtype.is_floating_point and "x2" not in str(self.dtype)  # which packs two to a byte
        bits = _INTEGERS[self.dtype.itemsize]
        self.original = torch.empty(0, dtype=bits, device=tensor.device).set_(storage)
        self._lead_bytes = GUARD_BYTES + storage.data_ptr() % _ALIGNMENT
        size_bytes = self._lead_bytes + storage.nbytes() + GUARD_BYTES
        self._whole = torch.empty(size_bytes, dtype=torch.uint8, device=tensor.device)
        end = self._lead_bytes + self.original.nbytes
        self.working = self._whole[self._lead_bytes : end].view(bits)
        self._guards = self._whole[: self._lead_bytes], self._whole[self._lead_bytes + storage.nbytes() :]
        # NaN spoils what is read past the end of floats. Integers may be indices, for which zero is safest.
        self._padding = 0xFF if self.is_float else 0

    def view(self, tensor: torch.Tensor) -> torch.Tensor:
        offset = self._lead_bytes // tensor.element_size() + tensor.storage_offset()
        blank = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return blank.set_(self._whole.untyped_storage(), offset, tensor.shape, tensor.stride())

    def reset(self) -> None:
        self.working.copy_(self.original)
        for guard in self._guards:
            guard.fill_(self._padding)

    def overrun(self) -> bool:
        return bool((torch.cat(self._guards) != self._padding).any())


class Operands:
    def __init__(self, arguments: Mapping[str, Any], device: torch.device, read_only: Collection[str]) -> None:
        """Raises NoRoom."""
        tensors: list[tuple[str, torch.Tensor]] = []
        for name, value in arguments.items():
            if name not in read_only:
                _map_tensors(value, lambda tensor, name=name: tensors.append((name, tensor)))  # type: ignore[misc]
        tensors = [(name, tensor) for name, tensor in tensors if tensor.device == device and tensor.numel()]
        _check_room(tensors, device)
        found: dict[int, Buffer] = {}
        for name, tensor in tensors:
            if (buffer := found.get(_address(tensor))) is None:
                found[_address(tensor)] = Buffer(name, tensor)
            else:
                buffer.names.append(name)
        self.buffers = list(found.values())

        def copied(tensor: torch.Tensor) -> torch.Tensor:
            return found[_address(tensor)].view(tensor) if _address(tensor) in found else tensor

        self.arguments = {name: _map_tensors(value, copied) for name, value in arguments.items()}

    def reset(self) -> None:
        for buffer in self.buffers:
            buffer.reset()


def tensor_of(argument: Any) -> Any:
    """A tensor descriptor, and a tensor that is reinterpreted, hold theirs as `base`."""
    return getattr(argument, "base", argument)


def _address(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage().data_ptr())


def _map_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    if torch.is_tensor(value):
        return change(value)
    if isinstance(value, tuple):
        parts = [_map_tensors(part, change) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    if torch.is_tensor(tensor_of(value)):
        value = copy.copy(value)
        value.base = change(value.base)
    return value


def _check_room(tensors: Collection[tuple[str, torch.Tensor]], device: torch.device) -> None:
    if device.type == "cpu" or not tensors:
        return
    sizes = {_address(tensor): (tensor.untyped_storage().nbytes(), name) for name, tensor in tensors}
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    if _COPIES * sum(size for size, _ in sizes.values()) > torch.cuda.mem_get_info(device)[0] + cached_bytes:
        size_bytes, name = max(sizes.values())
        raise NoRoom(
            f"there is no room to copy {name}, whose storage has {size_bytes / 2**30:.1f} GiB. "
            f"If the kernel only reads it, give read_only=[{name!r}]"
        )
