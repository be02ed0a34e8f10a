"""Linked machine code as plain data, and how a process takes it in."""

from __future__ import annotations

import ctypes
import mmap
from typing import NamedTuple

from dunnock.ir.errors import error


class Code(NamedTuple):
    block: bytes
    functions: tuple[int, ...]
    """The offset of each."""
    imports: tuple[tuple[str, int], ...]
    """The name of each function of the process that it calls, and the offset of the word for its address."""


class Library:
    """The code in executable memory, which is freed with this object."""

    def __init__(self, code: Code) -> None:
        self._memory = memory = mmap.mmap(-1, max(len(code.block), 1), flags=mmap.MAP_PRIVATE)
        memory.write(code.block)
        process, start = ctypes.CDLL(None), ctypes.addressof(ctypes.c_char.from_buffer(memory))
        for name, offset in code.imports:
            ctypes.c_void_p.from_address(start + offset).value = ctypes.cast(process[name], ctypes.c_void_p).value
        # On Arm, the kernel brings the instruction cache up to date as a page first becomes executable.
        if process.mprotect(ctypes.c_void_p(start), ctypes.c_size_t(len(memory)), mmap.PROT_READ | mmap.PROT_EXEC):
            raise error("the system refused to make memory executable", "allow that, or use backends=['reference']")
        self.addresses = [start + offset for offset in code.functions]
