"""Places buffers in one arena, so that those alive at the same step do not overlap."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dunnock.backends.protocol import ALIGNMENT, Buffer
from dunnock.ir.dims import Sizes

_MOST_RETRIES = 24
_CLOSE_ENOUGH = 1.02


@dataclass(eq=False)
class _Block:
    """One buffer, or a chain of them in which each overwrites the one before."""

    size: int
    first: int
    last: int


@dataclass(frozen=True)
class Layout:
    offsets: dict[Buffer, int]
    size: int
    live: list[int]
    """The bytes alive at each step, until none are."""

    @property
    def largest_live(self) -> int:
        """No layout can be smaller."""
        return max(self.live, default=0)


def _chain(buffers: Sequence[Buffer], sizes: Sizes) -> dict[Buffer, _Block]:
    blocks: dict[Buffer, _Block] = {}
    taken: set[Buffer] = set()
    for buffer in sorted(buffers, key=lambda buffer: buffer.first):
        dying = next((old for old in buffer.overwrites if old.last == buffer.first and old not in taken), None)
        if dying is None:
            blocks[buffer] = _Block(-(-sizes(buffer.size) // ALIGNMENT) * ALIGNMENT, buffer.first, buffer.last)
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


def plan_layout(buffers: Sequence[Buffer], sizes: Sizes) -> Layout:
    blocks = _chain(buffers, sizes)
    distinct = list(dict.fromkeys(blocks.values()))
    live = _live_bytes(distinct)
    offsets = _search(distinct, max(live, default=0) * _CLOSE_ENOUGH)
    return Layout({buffer: offsets[block] for buffer, block in blocks.items()}, _extent(offsets), live)
