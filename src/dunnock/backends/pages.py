"""Large blocks of memory, straight from the operating system."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import weakref

import numpy as np

from dunnock.ir.errors import error
from dunnock.ir.types import Array

_HUGE_PAGE = 2 << 20
_LARGE_BLOCK = 32 << 20
_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.mmap.restype = ctypes.c_ssize_t
_LIBC.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
_LIBC.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
_LIBC.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def give_back() -> None:
    """glibc keeps what loading and compiling freed, which would add to the peak."""
    if trim := getattr(_LIBC, "malloc_trim", None):
        trim(0)


def allocate(size: int) -> Array:
    """Zeroed, page-aligned bytes. Huge pages are asked for, since kernels stride across many small ones."""
    if size >= _LARGE_BLOCK:
        give_back()
    slack = _HUGE_PAGE if 2 * size >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE") else 0
    try:
        mapping = mmap.mmap(-1, max(size + 2 * slack, 1), flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise error(f"the system refused {size:,} bytes of memory", "use smaller inputs, or free memory") from None
    block = np.frombuffer(mapping, np.uint8)
    start = -block.ctypes.data % slack if slack else 0
    if slack:
        with contextlib.suppress(OSError):  # A kernel may be built without huge pages.
            mapping.madvise(mmap.MADV_HUGEPAGE, start, (size + _HUGE_PAGE // 2) // _HUGE_PAGE * _HUGE_PAGE)
    return block[start : start + size]


class _Mapping:
    """Python's own keeps a descriptor open, and a process may have only so many."""

    def __init__(self, descriptor: int, size: int, is_writable: bool) -> None:
        access = mmap.PROT_READ | mmap.PROT_WRITE * is_writable
        if (address := _LIBC.mmap(None, size, access, mmap.MAP_SHARED, descriptor, 0)) == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, _LIBC.munmap, address, size).atexit = False  # A daemon thread may still be reading.
        self.__array_interface__ = {
            "version": 3,
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, not is_writable),
        }


def map_file(descriptor: int, size: int, *, is_writable: bool = False) -> Array:
    """Its first `size` bytes. Their pages are shared with every process that maps them."""
    return np.asarray(_Mapping(descriptor, size, is_writable)) if size else np.empty(0, np.uint8)


def drop_pages(mapped: Array) -> None:
    """Takes a part of what `map_file` gave out of resident memory, until it is next read."""
    start = mapped.ctypes.data // mmap.PAGESIZE * mmap.PAGESIZE
    _LIBC.madvise(start, mapped.ctypes.data + mapped.nbytes - start, mmap.MADV_DONTNEED)


def drop_if_mapped(array: Array) -> None:
    """For a weight, which may lie in its model's file or in swap."""
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if isinstance(owner, _Mapping) and array.flags.c_contiguous:
        drop_pages(array)


def drop_library(name: str) -> None:
    """Takes the code of a library whose work is done out of resident memory. It is read again if it is called."""
    with contextlib.suppress(OSError), open("/proc/self/smaps", "rb") as lines:
        place = None
        for line in lines:
            fields = line.split()
            if not fields[0].endswith(b":"):
                is_code = name.encode() in os.path.basename(fields[-1]) and fields[1] in (b"r-xp", b"r--p")
                place = [int(end, 16) for end in fields[0].split(b"-")] if is_code else None
            elif place and fields[:2] == [b"Anonymous:", b"0"]:  # Pages that the loader patched have no other copy.
                _LIBC.madvise(place[0], place[1] - place[0], mmap.MADV_DONTNEED)
