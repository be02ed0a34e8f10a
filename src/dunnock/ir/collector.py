"""Spares Python's collector its passes over the whole heap while a graph is built. They find nothing there to free."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 2**30
_usual: list[int] = []


def _restore() -> None:
    if _usual:
        gc.set_threshold(*gc.get_threshold()[:2], _usual.pop())


@contextmanager
def young_collections_only() -> Iterator[None]:
    """Of calls that overlap, the first decides."""
    *young, old = gc.get_threshold()
    if is_first := old != _NEVER:
        _usual.append(old)
        gc.set_threshold(young[0], young[1], _NEVER)
    try:
        yield
    finally:
        if is_first:
            _restore()


os.register_at_fork(after_in_child=_restore)
