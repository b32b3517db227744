"""What a compiled kernel takes of a GPU, read from its code object."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol

import msgpack
from elftools.elf.elffile import ELFFile

from ..launch import Step, ceil_div, round_up
from ..targets import Target
from .code import Code
from .elf import NV_FRAME_BYTES, NV_REGISTERS, nv_records

_AMDGPU_METADATA = 32  # the type of the ELF note
_SIMDS = 4  # in a CDNA compute unit, an RDNA workgroup processor and an NVIDIA multiprocessor alike


@dataclass(frozen=True, slots=True)
class Resources:
    symbol: str
    threads: int
    registers: int  # vector registers a thread, accumulators included
    scalar_registers: int | None  # AMD only
    shared_bytes: int
    scratch_bytes: int  # a thread's private memory, where spills go
    blocks_per_unit: int
    waves_per_simd: float


@lru_cache(maxsize=4096)
def amd_metadata(path: Path) -> Mapping[str, Mapping[str, Any]]:
    """The kernels of an AMD code object by symbol, with the keys of LLVM's AMDGPU documentation."""
    with path.open("rb") as file:
        notes = [note for section in ELFFile(file).iter_sections("SHT_NOTE") for note in section.iter_notes()]
    (packed,) = (note["n_desc"] for note in notes if note["n_type"] == _AMDGPU_METADATA)
    return {kernel[".name"]: kernel for kernel in msgpack.unpackb(packed)["amdhsa.kernels"]}


@lru_cache(maxsize=4096)
def _nvidia_metadata(path: Path) -> Mapping[tuple[str, int], int]:
    """A cubin's numbers by symbol and attribute."""
    with path.open("rb") as file:
        cubin = ELFFile(file)
        symbols = [symbol.name for symbol in cubin.get_section_by_name(".symtab").iter_symbols()]
        records = list(nv_records(cubin.get_section_by_name(".nv.info").data()))
    numbers = {}
    for attribute, payload in records:
        if attribute in (NV_FRAME_BYTES, NV_REGISTERS):
            symbol, value = struct.unpack("<II", payload)
            numbers[symbols[symbol], attribute] = value
    return numbers


def _read(step: Step, code: Code, target: Target) -> Resources:
    if target.platform == "hip":
        facts = amd_metadata(code.path)[step.symbol]
        registers, scalar_registers = facts[".vgpr_count"], facts[".sgpr_count"]
        shared_bytes, scratch_bytes = facts[".group_segment_fixed_size"], facts[".private_segment_fixed_size"]
    else:
        numbers = _nvidia_metadata(code.path)
        registers, scalar_registers = numbers[step.symbol, NV_REGISTERS], None
        shared_bytes, scratch_bytes = step.shared_bytes, numbers.get((step.symbol, NV_FRAME_BYTES), 0)
    unit, waves = target.unit, ceil_div(step.threads, target.wave_size)
    room = min(unit.waves, unit.registers // round_up(max(registers, 1), unit.register_granule))
    by_memory = unit.shared_bytes // max(shared_bytes + unit.reserved_bytes, 1)
    blocks = min(_SIMDS * room // waves, by_memory, unit.blocks)
    return Resources(
        step.symbol,
        step.threads,
        registers,
        scalar_registers,
        shared_bytes,
        scratch_bytes,
        blocks,
        blocks * waves / _SIMDS,
    )


class Launched(Protocol):
    """A Kernel, as far as this module needs one."""

    @property
    def target(self) -> Target: ...
    @property
    def entries(self) -> Mapping[str, Step]: ...


def read_resources(kernel: Launched, code: Code) -> list[Resources]:
    """One for each of the kernel's entries. Host code has none to speak of."""
    if kernel.target.platform == "host":
        return []
    return [_read(step, code, kernel.target) for step in kernel.entries.values()]
