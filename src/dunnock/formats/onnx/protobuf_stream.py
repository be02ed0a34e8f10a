"""Parsing a model with its weights' bytes kept out of the message.

Given the whole file, protobuf would hold three copies of the weights at once: the file's, its own and the arrays'.
"""

from __future__ import annotations

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import BinaryIO

from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, TensorProto

_VARINT, _DELIMITED = 0, 2
_FIXED_LENGTHS = {1: 8, 5: 4}
_MOST_VARINT_BITS = 70


@dataclass(frozen=True)
class Parsed:
    """`raw_weights` holds the `raw_data` of the graph's initializers, by name. The model does not."""

    model: ModelProto
    raw_weights: dict[str, bytes]


def parse_stream(stream: BinaryIO) -> Parsed:
    """Raises `DecodeError` for what is no whole message."""
    parsed = Parsed(ModelProto(), {})

    def read_initializer(length: int) -> None:
        tensor, payloads = parsed.model.graph.initializer.add(), []
        rest = _all_but(stream, length, TensorProto.RAW_DATA_FIELD_NUMBER, lambda n: payloads.append(stream.read(n)))
        tensor.MergeFromString(rest)
        if payloads:
            parsed.raw_weights[tensor.name] = payloads[-1]

    def read_graph(length: int) -> None:
        parsed.model.graph.SetInParent()
        rest = _all_but(stream, length, GraphProto.INITIALIZER_FIELD_NUMBER, read_initializer)
        parsed.model.graph.MergeFromString(rest)

    size = stream.seek(0, io.SEEK_END)
    stream.seek(0)
    parsed.model.MergeFromString(_all_but(stream, size, ModelProto.GRAPH_FIELD_NUMBER, read_graph))
    return parsed


def _all_but(stream: BinaryIO, length: int, field_number: int, consume: Callable[[int], None]) -> bytes:
    """Read a message, but for one field, each occurrence of which `consume` reads, given its length."""
    kept: list[bytes] = []
    end = stream.tell() + length
    while (start := stream.tell()) < end:
        number, kind = divmod(_varint(stream), 8)
        stop = _payload_length(stream, kind) + stream.tell()
        if stop > end:
            raise DecodeError("a field runs past the end of its message")
        if (number, kind) == (field_number, _DELIMITED):
            consume(stop - stream.tell())
        else:
            stream.seek(start)
            kept.append(stream.read(stop - start))
    return b"".join(kept)


def _payload_length(stream: BinaryIO, kind: int) -> int:
    """How much of the field is left, once any varint that follows its key has been read."""
    if kind in _FIXED_LENGTHS:
        return _FIXED_LENGTHS[kind]
    if kind not in (_VARINT, _DELIMITED):
        raise DecodeError("a field is of no known kind")
    number = _varint(stream)
    return number if kind == _DELIMITED else 0


def _varint(stream: BinaryIO) -> int:
    number = 0
    for shift in range(0, _MOST_VARINT_BITS, 7):
        if not (byte := stream.read(1)):
            break
        number |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return number
    raise DecodeError("a number does not end")
