"""The parts of a code object that decide what runs, without the names and unused constants that it also holds."""

import hashlib
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile

NV_FRAME_BYTES, NV_REGISTERS = 0x11, 0x2F
_NV_SIZED_RECORD, _NV_PARAMETER_BANK = 0x04, 0x0A
_NV_IMMEDIATE_FORMS = (2, 4)  # of an opcode: these have a number where others have a constant operand
_NV_ADDRESSES = ".nv.constant4"  # the constant bank through which a kernel finds its global variables


def nv_records(data: bytes) -> Iterator[tuple[int, bytes]]:
    """The attributes in one of a cubin's .nv.info sections, each with its value."""
    at = 0
    while at < len(data):
        form, attribute, size = struct.unpack_from("<BBH", data, at)
        end = at + 4 + (size if form == _NV_SIZED_RECORD else 0)
        yield attribute, data[at + 4 : end] if form == _NV_SIZED_RECORD else data[at + 2 : end]
        at = end


def machine_hash(path: Path) -> str:
    with path.open("rb") as file:
        elf = ELFFile(file)
        parts = list(_of_cubin(elf) if elf["e_machine"] == "EM_CUDA" else _of_shared_object(elf))
        return hashlib.sha256(repr([elf["e_flags"], parts]).encode()).hexdigest()[:20]


def _loaded(elf: ELFFile) -> list[Any]:
    return [section for section in elf.iter_sections() if section["sh_flags"] & SH_FLAGS.SHF_ALLOC]


def _of_shared_object(elf: ELFFile) -> Iterator[object]:
    return ((section.name, section["sh_addr"], section.data()) for section in _loaded(elf))


def _of_cubin(cubin: ELFFile) -> Iterator[object]:
    """NVRTC writes every constexpr variable that a program includes, so globals count only if some code reads one."""
    sections = {section.name: section for section in _loaded(cubin)}
    texts = [section.data() for name, section in sections.items() if name.startswith(".text.")]
    addresses = sections.get(_NV_ADDRESSES)
    if addresses is not None and any(_may_read_bank_4(text, addresses["sh_size"]) for text in texts):
        yield from ((section.name, section.data()) for section in cubin.iter_sections())
        return
    for name, section in sorted(sections.items()):
        if not name.startswith((".nv.global", ".nv.merc.", _NV_ADDRESSES)):  # merc: Blackwell's second copy
            yield name, section.data()
    for section in sorted(cubin.iter_sections(), key=lambda section: section.name):
        # Some values begin with a place in the symbol table, which an unused constant moves.
        if section.name == ".nv.info":
            yield sorted((attribute, value[4:]) for attribute, value in nv_records(section.data()))
        elif section.name.startswith(".nv.info."):
            yield [record for record in nv_records(section.data()) if record[0] != _NV_PARAMETER_BANK]


def _may_read_bank_4(text: bytes, bank_bytes: int) -> bool:
    """An instruction has 128 bits. A constant operand has its bank in bits 54 to 58, and its offset just below."""
    words = (low for low, _ in struct.iter_unpack("<QQ", text) if low >> 9 & 7 not in _NV_IMMEDIATE_FORMS)
    return any(word >> 54 & 31 == 4 and (word >> 38 & 0xFFFF) < 2 * bank_bytes for word in words)
