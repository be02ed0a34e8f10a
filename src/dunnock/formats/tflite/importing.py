"""From a TFLite file to a module."""

from __future__ import annotations

from pathlib import Path

from dunnock.formats.tflite.file import Entry, File, Source
from dunnock.formats.tflite.importer import import_model
from dunnock.formats.tflite.metadata import metadata_of
from dunnock.formats.tflite.reader import parse
from dunnock.ir.module import Description, Module


def read(source: Path | bytes, signature: str | None = None) -> Module:
    """Raises one `DunnockError` that holds every problem of the file."""
    file = parse(source)
    return module_for(file, file.entry(signature))


def module_for(file: File, entry: Entry) -> Module:
    description = Description(tflite=Source(file, entry))
    return import_model(file, entry).relabelled(metadata=metadata_of(file, entry), description=description)
