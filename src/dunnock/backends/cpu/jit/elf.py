"""Links LLVM's object files into one block of code that runs at any address. It knows the relocations that they use."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from dunnock.backends.cpu.native.code import Code

_AARCH64 = 183
_ALLOCATED = 2
_SYMBOL_TABLE, _RELOCATIONS = 2, 4
_GLOBAL = 1
_STUB_BYTES = 16
"""For each imported function: a jump through the address that follows it."""
_X86_STUB = bytes.fromhex("ff2502000000cccc")  # jmp [rip + 2]
_ARM_STUB = struct.pack("<II", 0x58000050, 0xD61F0200)  # ldr x16, . + 8; br x16

_X86_RELATIVE = (2, 4)  # PC32 and PLT32.
_ARM_RELATIVE = 261
_ARM_BRANCHES = (282, 283)
_ARM_PAGE = 275
_ARM_LOW_BITS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}
"""Each with the shift of its instruction's offset."""


class _Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class _Symbol(NamedTuple):
    name: int
    info: int
    other: int
    section: int
    value: int
    size: int


def _sections(file: bytes) -> list[_Section]:
    (start,), (count,) = struct.unpack_from("<Q", file, 0x28), struct.unpack_from("<H", file, 0x3C)
    return [_Section(*each) for each in struct.iter_unpack("<IIQQQQIIQQ", file[start : start + 64 * count])]


def _entries(file: bytes, section: _Section, layout: str) -> Iterator[tuple[int, ...]]:
    return struct.iter_unpack(layout, file[section.offset : section.offset + section.size])


class _Linker:
    def __init__(self) -> None:
        self.block = bytearray()
        self.defined: dict[str, int] = {}
        self.stubs: dict[str, int] = {}

    def _append(self, contents: bytes, alignment: int) -> int:
        self.block += bytes(-len(self.block) % max(alignment, 1)) + contents
        return len(self.block) - len(contents)

    def add(self, file: bytes) -> None:
        """An object refers only to itself, and to functions of the process."""
        is_arm, sections = struct.unpack_from("<H", file, 0x12) == (_AARCH64,), _sections(file)
        starts = {
            number: self._append(file[each.offset : each.offset + each.size], each.alignment)
            for number, each in enumerate(sections)
            if each.flags & _ALLOCATED
        }
        (table,) = (each for each in sections if each.type == _SYMBOL_TABLE)
        places = []
        for symbol in map(_Symbol._make, _entries(file, table, "<IBBHQQ")):
            start = sections[table.link].offset + symbol.name
            name = file[start : file.index(0, start)].decode()
            if name and not symbol.section and name not in self.stubs:
                self.stubs[name] = self._append((_ARM_STUB if is_arm else _X86_STUB) + bytes(8), _STUB_BYTES)
            places.append(starts.get(symbol.section, 0) + symbol.value if symbol.section else self.stubs.get(name, 0))
            if symbol.section and symbol.info >> 4 == _GLOBAL:
                self.defined[name] = places[-1]
        for section in (each for each in sections if each.type == _RELOCATIONS and each.info in starts):
            for offset, kind, number, addend in _entries(file, section, "<QIIq"):
                self._relocate(kind, starts[section.info] + offset, places[number] + addend)

    def _relocate(self, kind: int, place: int, target: int) -> None:
        (word,) = struct.unpack_from("<I", self.block, place)
        if kind in (*_X86_RELATIVE, _ARM_RELATIVE):
            word = (target - place) & 0xFFFFFFFF
        elif kind in _ARM_BRANCHES:
            word |= (target - place) >> 2 & 0x3FFFFFF
        elif kind == _ARM_PAGE:
            distance = (target >> 12) - (place >> 12)
            word |= (distance & 3) << 29 | (distance >> 2 & 0x7FFFF) << 5
        else:
            word |= (target & 0xFFF) >> _ARM_LOW_BITS[kind] << 10
        struct.pack_into("<I", self.block, place, word)


def link_objects(files: Iterable[bytes], functions: Sequence[str]) -> Code:
    linker = _Linker()
    for file in files:
        linker.add(file)
    imports = tuple((name, stub + _STUB_BYTES // 2) for name, stub in linker.stubs.items())
    return Code(bytes(linker.block), tuple(linker.defined[name] for name in functions), imports)
