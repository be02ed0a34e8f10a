"""TFLite files to graphs."""

from __future__ import annotations

from pathlib import Path

from dunnock.formats.imported import Imported
from dunnock.formats.tflite.importer import import_model
from dunnock.formats.tflite.reader import parse


def read(source: Path | bytes, signature: str | None = None) -> Imported:
    """Raises one `DunnockError` that holds every problem of the file."""
    file = parse(source)
    return import_model(file, file.entry(signature))
