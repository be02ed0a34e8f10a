"""Memory for large outputs whose size changes, such as a decoder's cache. It is used again once the caller lets go.

Fresh memory costs a page fault for every 4 KiB, which takes several times as long as filling it.
"""

from __future__ import annotations

import math
import sys

import numpy as np

from dunnock.ir.types import Array, DType

_LEAST_BYTES = 1 << 17
"""Below it, the C library keeps freed memory itself."""
_BLOCKS = 2
"""For each output: the one that is fed back, and the next."""
_GROWTH = 1.25


def _users(blocks: list[Array], place: int) -> int:
    return sys.getrefcount(blocks[place])


_UNUSED = _users([np.empty(0)], 0)


class OutputPool:
    def __init__(self, numbers: list[int]) -> None:
        self._blocks: dict[int, list[Array]] = {number: [] for number in numbers}

    def __call__(self, number: int, shape: tuple[int, ...], dtype: DType) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size < _LEAST_BYTES or (blocks := self._blocks.get(number)) is None:
            return np.empty(shape, dtype)
        # Every view of a block, however it was made, holds a reference to it.
        fitting = (at for at in range(len(blocks)) if size <= blocks[at].size <= 2 * size)
        if (place := next((at for at in fitting if _users(blocks, at) == _UNUSED), None)) is None:
            blocks[:] = *blocks[1 - _BLOCKS :], np.empty(int(size * _GROWTH), np.uint8)
            place = -1
        return blocks[place][:size].view(dtype).reshape(shape)
