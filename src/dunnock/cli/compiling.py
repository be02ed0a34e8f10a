"""Shows how far a long compile has come."""

from __future__ import annotations

import sys
import time

_PATIENCE = 1
"""Seconds."""


class CompileProgress:
    """A line on a terminal that is written over, and wiped at the end."""

    def __init__(self) -> None:
        self._start = time.monotonic()
        self._shown = ""

    def __call__(self, ready: int, total: int) -> None:
        if time.monotonic() - self._start < _PATIENCE:
            return
        text = f"Compiling: {ready} of {total} kernels" if ready < total else ""
        if text != self._shown:
            print(f"\r{text}\x1b[K", end="", file=sys.stderr, flush=True)
            self._shown = text
