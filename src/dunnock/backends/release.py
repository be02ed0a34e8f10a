"""Tells this release from every other, so that an upgrade or an edit never meets stale entries in the cache."""

from __future__ import annotations

import functools
import os
import zlib
from collections.abc import Iterator

_MOST_FILE_BYTES = 1 << 17
_PASSED_OVER = {"__pycache__", "builder", "cli", "debugging", "export", "ml_train", "nnrt", "nntrainer", "opencl"}
_PASSED_OVER |= {"plugin", "quantization", "train", "writer"}
"""Nothing that is stored under this mark comes from these folders, and reading them would slow every start."""


def _sources(folder: str) -> Iterator[str]:
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.endswith(".py"):
            yield entry.path
        elif entry.name not in _PASSED_OVER and entry.is_dir():
            yield from _sources(entry.path)


@functools.cache
def release_mark() -> str:
    """Of the source itself, which is the same wherever and however it is installed."""
    total = 0
    for path in _sources(os.path.dirname(os.path.dirname(__file__))):
        descriptor = os.open(path, os.O_RDONLY)
        total = zlib.crc32(os.read(descriptor, _MOST_FILE_BYTES), total)
        os.close(descriptor)
    return f"{total:08x}"
