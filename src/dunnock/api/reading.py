"""Parses a model's file, or the cache's copy of it."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dunnock.api.model_files import MAIN, ModelFiles
from dunnock.backends import pages
from dunnock.formats.detection import is_tflite
from dunnock.ir.collector import young_collections_only
from dunnock.ir.errors import error, within_memory
from dunnock.ir.module import Module
from dunnock.ir.types import Array


class _Window(io.RawIOBase):
    """A mapped file as a stream. `BytesIO` would copy it whole."""

    def __init__(self, data: Array) -> None:
        self._data = data
        self._place = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._place = offset + (0, self._place, self._data.size)[whence]
        return self._place

    def readinto(self, buffer: Any) -> int:
        part = self._data[self._place :][: len(buffer)]
        buffer[: part.size] = part.data
        self._place += part.size
        pages.drop_pages(part)
        return part.size


@contextmanager
def _parsing() -> Iterator[None]:
    with within_memory(), young_collections_only():
        yield


def tflite_source(found: str | bytes, files: ModelFiles) -> Path | bytes:
    """What to parse."""
    if files.is_kept:
        return _Window(files.copies[MAIN]).read(files.copies[MAIN].size) or b""
    files.note(MAIN)
    return found if isinstance(found, bytes) else Path(found)


@_parsing()
def read_model(found: str | bytes, files: ModelFiles, signature: str | None) -> Module:
    # The onnx package costs 15 MB and the tflite one 80 ms, so only its users import each.
    source = found if isinstance(found, bytes) else Path(found)
    if is_tflite(files.copies[MAIN][:8].tobytes() if files.is_kept else source):
        from dunnock.formats.tflite.importing import read

        return read(tflite_source(found, files), signature)
    from dunnock.formats import onnx

    if files.is_kept:
        module = onnx.read_copy(io.BufferedReader(_Window(files.copies[MAIN])), files.copies)
    else:
        files.note(MAIN)
        module = onnx.read(source, files.note)
    if signature is not None:
        raise error(f"an ONNX model has no signatures, but {signature!r} was asked for", "leave the signature out")
    return module
