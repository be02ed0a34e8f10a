"""Where a trainer keeps its weights and the optimiser's state: in memory, or in a swap file."""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from dunnock.backends import pages
from dunnock.backends.protocol import aligned
from dunnock.ir.errors import error
from dunnock.ir.types import Array, DType

_SMALLEST_MAPPED_BYTES = 1 << 16


class Memory:
    def reserve(self, size: int, count: int) -> None:
        """`count` arrays of `size` bytes in all will be asked for."""

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> Array:
        if (size := math.prod(shape) * dtype.itemsize) < _SMALLEST_MAPPED_BYTES:
            return np.zeros(shape, dtype)
        return pages.allocate(size).view(dtype).reshape(shape)

    def another(self, size: int, count: int) -> Memory:
        """Of the same kind, for arrays that may outlive these."""
        return self

    def share(self, array: Array) -> Array:
        """For an array that never changes."""
        return array

    def copy(self, array: Array) -> Array:
        own = self.zeros(array.shape, array.dtype)
        own[...] = array
        self.release()
        return own

    def release(self) -> None:
        """Takes what was lately used out of resident memory, where it has another home."""


class Swap(Memory):
    """The files have no names, so they are gone however the process ends, and two trainers can share a folder."""

    def __init__(self, path: object) -> None:
        if not isinstance(path, str | os.PathLike):
            raise error(f"swap is {path!r}", "give the path of a folder")
        self._folder = Path(os.path.expanduser(path))
        self._mappings: list[Array] = []
        self._free = np.empty(0, np.uint8)
        self.reserve(1, 1)

    @contextlib.contextmanager
    def _making(self, size: int) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as failure:
            reason = getattr(failure, "strerror", None) or failure
            need = f"of {size:,} bytes " if size > mmap.PAGESIZE else ""
            raise error(
                f"a swap file {need}cannot be made in the folder {str(self._folder)!r} ({reason})",
                "give a folder that can be written, on a disk with room",
            ) from None

    def reserve(self, size: int, count: int) -> None:
        """The disk's blocks are taken now, since a page that found none later would kill the process."""
        if (size := size + count * aligned(1)) <= self._free.size:
            return
        with self._making(size):
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self._folder) as file:
                os.posix_fallocate(file.fileno(), 0, size)
                self._mappings.append(pages.map_file(file.fileno(), size, is_writable=True))
        self._free = self._mappings[-1]

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> Array:
        self.reserve(size := math.prod(shape) * dtype.itemsize, 1)
        own, self._free = self._free[:size], self._free[aligned(size) :]
        return own.view(dtype).reshape(shape)

    def another(self, size: int, count: int) -> Swap:
        other = Swap(self._folder)
        other.reserve(size, count)
        return other

    def share(self, array: Array) -> Array:
        own = self.copy(array)
        pages.drop_if_mapped(array)
        return own

    def release(self) -> None:
        for mapping in self._mappings:
            pages.drop_pages(mapping)
