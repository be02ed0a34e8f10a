"""Lets a long command keep its work when it is told to stop."""

from __future__ import annotations

import itertools
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from dunnock.train.interrupts import STOPPING_SIGNALS, deferring_signals, handling


class Stopped(KeyboardInterrupt):
    """Ctrl-C, SIGTERM, or the loss of the terminal."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.status = 128 + number


@contextmanager
def stoppable() -> Iterator[Callable[[], None]]:
    """The first signal raises `Stopped`. Later ones are ignored, so that they cannot cut short what is being saved.

    It gives a function after which even the first is ignored.
    """
    is_saving = threading.Event()

    def stop(number: int, frame: FrameType | None) -> None:
        if not is_saving.is_set():
            is_saving.set()
            raise Stopped(number)

    heeded = [number for number in STOPPING_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]  # As under nohup.
    with handling(dict.fromkeys(heeded, stop)), deferring_signals():
        yield is_saving.set


def unfinished_paths(destination: Path, suffixes: Sequence[str]) -> list[Path]:
    """New names beside `destination`. Half a run must replace neither a finished model nor an earlier half."""
    for number in itertools.count(1):
        stem = f"{destination.stem}_unfinished{number if number > 1 else ''}"
        paths = [destination.expanduser().with_name(stem + suffix) for suffix in suffixes]
        if not any(map(os.path.lexists, paths)):
            break
    return paths
