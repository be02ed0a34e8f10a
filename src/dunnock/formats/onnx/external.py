"""The other files in which an ONNX model keeps its tensors."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from google.protobuf.message import Message
from onnx import TensorProto

from dunnock.formats.onnx.reader import parse


def external_locations(path: Path) -> list[str]:
    return list(dict.fromkeys(_locations(parse(path).model)))


def _locations(message: Message) -> Iterator[str]:
    """Tensors also stand in attributes, branches and functions, so every field is searched."""
    if isinstance(message, TensorProto):
        yield from (str(entry.value) for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for part in [value] if isinstance(value, Message) else value:
                yield from _locations(part)
