"""Makes Ctrl-C and its like wait until a step and its bookkeeping are whole."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

STOPPING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class _Hold(threading.local):
    def __init__(self) -> None:
        self.depth = 0
        self.waiting: list[Callable[[], object]] = []


_HOLD = _Hold()


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Within `deferring_signals`, a handler runs only once this block has ended."""
    _HOLD.depth += 1
    try:
        yield
    finally:
        _HOLD.depth -= 1
        while _HOLD.waiting and not _HOLD.depth:
            _HOLD.waiting.pop()()


def _defer(handler: Callable[..., Any], number: int, frame: FrameType | None) -> None:
    if _HOLD.depth:
        _HOLD.waiting[:] = [partial(handler, number, None)]
    else:
        handler(number, frame)


@contextmanager
def handling(handlers: dict[signal.Signals, Callable[[int, FrameType | None], Any]]) -> Iterator[None]:
    """Only the main thread can set handlers, and only it is interrupted."""
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number, handler in handlers.items() if is_main}
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old)


@contextmanager
def deferring_signals() -> Iterator[None]:
    """The program's own handlers stay in charge. A signal that has none still ends the process at once."""
    own = {number: signal.getsignal(number) for number in STOPPING_SIGNALS}
    with handling({number: partial(_defer, handler) for number, handler in own.items() if callable(handler)}):
        yield
