"""Large blocks of memory, straight from the operating system."""

from __future__ import annotations

import contextlib
import ctypes
import mmap

import numpy as np

from dunnock.ir.errors import error
from dunnock.ir.types import Array

_HUGE_PAGE = 2 << 20
_LARGE_BLOCK = 32 << 20


def allocate(size: int) -> Array:
    """Zeroed, page-aligned bytes. Huge pages are asked for, since kernels stride across many small ones."""
    if size >= _LARGE_BLOCK and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)  # glibc keeps what loading and compiling freed, which would add to the peak.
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
