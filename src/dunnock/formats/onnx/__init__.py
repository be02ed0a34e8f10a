"""ONNX files to graphs."""

from __future__ import annotations

from pathlib import Path

from dunnock.formats.onnx.importer import import_model
from dunnock.formats.onnx.reader import parse
from dunnock.formats.onnx.tensors import TensorReader
from dunnock.ir.module import Module


def read(source: Path | bytes) -> Module:
    """Raises one `DunnockError` that holds every problem of the file."""
    return import_model(parse(source), TensorReader(source if isinstance(source, Path) else None))
