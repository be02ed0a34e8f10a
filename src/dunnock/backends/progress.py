"""Lets a command show how far compiling has come."""

from __future__ import annotations

from collections.abc import Callable

listeners: list[Callable[[int, int], None]] = []
"""Each is told how many of a program's kernels are ready, and how many it has."""


def report(ready: int, total: int) -> None:
    for listener in listeners:
        listener(ready, total)
