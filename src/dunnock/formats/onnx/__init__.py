"""ONNX files to graphs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import BinaryIO

from dunnock.formats.onnx.importer import import_model
from dunnock.formats.onnx.protobuf_stream import parse_stream
from dunnock.formats.onnx.reader import parse
from dunnock.formats.onnx.tensors import TensorReader
from dunnock.ir.module import Module
from dunnock.ir.types import Array


def read(source: Path | bytes, note: Callable[[str], object] = str) -> Module:
    """Raises one `DunnockError` that holds every problem of the file. `note` is told of each file beside it."""
    return import_model(parse(source), TensorReader(source if isinstance(source, Path) else None, note))


def read_copy(stream: BinaryIO, copies: Mapping[str, Array]) -> Module:
    """Of a file that was read before. `copies` holds its other files, by their locations."""
    return import_model(parse_stream(stream), TensorReader(None, copies=copies))
