"""Places buffers in one arena, so that those alive at the same step do not overlap."""

from __future__ import annotations

import bisect
import heapq
import itertools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dunnock.backends.protocol import Buffer, aligned
from dunnock.ir.dims import Dim

_MOST_RETRIES = 24
_MOST_SEARCHED_BLOCKS = 1500
_MOST_PLACED_BLOCKS, _MOST_SWEPT_WASTE = 10_000, 8 << 20
_CLOSE_ENOUGH = 1.02


@dataclass(eq=False, repr=False)
class _Block:
    """One buffer, or a chain of them in which each overwrites the one before."""

    size: int
    first: int
    last: int


class Layout(NamedTuple):
    offsets: dict[Buffer, int]
    size: int
    live: list[int]
    """The bytes alive at each step, until none are."""

    @property
    def largest_live(self) -> int:
        """No layout can be smaller."""
        return max(self.live, default=0)


def _chain(buffers: Sequence[Buffer], sizes: Callable[[Dim], int]) -> dict[Buffer, _Block]:
    blocks: dict[Buffer, _Block] = {}
    taken: set[Buffer] = set()
    for buffer in sorted(buffers, key=lambda buffer: buffer.first):
        dying = next((old for old in buffer.overwrites if old.last == buffer.first and old not in taken), None)
        if dying is None:
            blocks[buffer] = _Block(aligned(sizes(buffer.size)), buffer.first, buffer.last)
        else:
            taken.add(dying)
            blocks[buffer] = blocks[dying]
            blocks[buffer].last = buffer.last
    return blocks


def _live_bytes(blocks: Sequence[_Block]) -> list[int]:
    changes = [0] * max((block.last + 2 for block in blocks), default=0)
    for block in blocks:
        changes[block.first] += block.size
        changes[block.last + 1] -= block.size
    return list(itertools.accumulate(changes))


def _place(blocks: Sequence[_Block]) -> dict[_Block, int]:
    """Give each block in turn the lowest offset that is free for all its life."""
    offsets: dict[_Block, int] = {}
    for block in blocks:
        offset = 0
        rivals = (
            (start, start + other.size)
            for other, start in offsets.items()
            if other.first <= block.last and block.first <= other.last
        )
        for start, end in sorted(rivals):
            if offset + block.size <= start:
                break
            offset = max(offset, end)
        offsets[block] = offset
    return offsets


def _sweep(blocks: Sequence[_Block]) -> dict[_Block, int]:
    """In the order of time, each takes the lowest gap that holds it. It packs less well, but its cost stays linear."""
    offsets: dict[_Block, int] = {}
    gaps: list[tuple[int, int]] = [(0, sys.maxsize)]
    alive: list[tuple[int, int, int]] = []
    for block in sorted(blocks, key=lambda block: (block.first, -block.size)):
        while alive and alive[0][0] < block.first:
            _, start, end = heapq.heappop(alive)
            low = high = bisect.bisect(gaps, (start, end))
            if low and gaps[low - 1][1] == start:
                start = gaps[low := low - 1][0]
            if gaps[high][0] == end:
                end, high = gaps[high][1], high + 1
            gaps[low:high] = [(start, end)]
        at = next(at for at, (start, end) in enumerate(gaps) if end - start >= block.size)
        offsets[block], end = gaps[at]
        if block.size:
            top = offsets[block] + block.size
            gaps[at : at + 1] = [(top, end)] * (top < end)
            heapq.heappush(alive, (block.last, offsets[block], top))
    return offsets


def _place_many(blocks: Sequence[_Block]) -> dict[_Block, int]:
    """As `_place`, in NumPy, which is the quicker from about a thousand blocks."""
    sizes, firsts, lasts = np.array([(block.size, block.first, block.last) for block in blocks], np.int64).T
    offsets = np.zeros_like(sizes)
    for number, block in enumerate(blocks):
        rivals = np.flatnonzero((firsts[:number] <= block.last) & (block.first <= lasts[:number]))
        rivals = rivals[offsets[rivals].argsort()]
        free = np.maximum.accumulate([0, *(offsets[rivals] + sizes[rivals]).tolist()])
        offsets[number] = free[np.append(free[:-1] + block.size <= offsets[rivals], True).argmax()]
    return dict(zip(blocks, offsets.tolist()))


def _extent(offsets: dict[_Block, int]) -> int:
    return max((offset + block.size for block, offset in offsets.items()), default=0)


_ORDERS: tuple[Callable[[_Block], int], ...] = (
    lambda block: -block.size,
    lambda block: -block.size * (block.last - block.first + 1),
    lambda block: block.first,
)


def _search(blocks: Sequence[_Block], goal: float) -> dict[_Block, int]:
    """Try a few orders. Within each, the block that sticks out the most moves to the front and all are placed again."""
    best = None
    for key in _ORDERS:
        order = sorted(blocks, key=key)
        for _ in range(_MOST_RETRIES // len(_ORDERS)):
            offsets = _place(order)
            if best is None or _extent(offsets) < _extent(best):
                best = offsets
            if _extent(best) <= goal:
                return best
            order.insert(0, order.pop(max(range(len(order)), key=lambda at: offsets[order[at]] + order[at].size)))
    assert best is not None
    return best


def plan_layout(buffers: Sequence[Buffer], sizes: Callable[[Dim], int]) -> Layout:
    blocks = _chain(buffers, sizes)
    distinct = list(dict.fromkeys(blocks.values()))
    live = _live_bytes(distinct)
    is_small = len(distinct) <= _MOST_SEARCHED_BLOCKS
    offsets = _search(distinct, max(live, default=0) * _CLOSE_ENOUGH) if is_small else _sweep(distinct)
    if not is_small and len(distinct) <= _MOST_PLACED_BLOCKS and _extent(offsets) > max(live) + _MOST_SWEPT_WASTE:
        offsets = min(offsets, _place_many(sorted(distinct, key=_ORDERS[0])), key=_extent)
    return Layout({buffer: offsets[block] for buffer, block in blocks.items()}, _extent(offsets), live)
