"""The order of a training file's samples: `std::shuffle` of GCC's library on `std::mt19937`, seeded with 0."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

_WORD = 2**32


def _words() -> Iterator[int]:
    twister = np.random.RandomState(0)
    while True:
        yield from twister.randint(0, _WORD, 1024, np.uint32).tolist()


def _below(bound: int, words: Iterator[int]) -> int:
    """By Lemire's method."""
    return next(word * bound // _WORD for word in words if word * bound % _WORD >= _WORD % bound)


def orders(count: int) -> Iterator[list[int]]:
    """One for each epoch."""
    words = _words()
    while True:
        order, place = list(range(count)), 1
        while place < count:
            # Where one word holds enough bits, it places two samples.
            if count * count < _WORD and (count - place) % 2 == 0:
                others: tuple[int, ...] = divmod(_below((place + 1) * (place + 2), words), place + 2)
            else:
                others = (_below(place + 1, words),)
            for other in others:
                order[place], order[other], place = order[other], order[place], place + 1
        yield order
