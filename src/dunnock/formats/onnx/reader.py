"""From a path or bytes to the parsed ONNX message, saying what the file is if it is no model."""

from __future__ import annotations

import io
from pathlib import Path
from typing import BinaryIO

from google.protobuf.message import DecodeError

from dunnock.formats.onnx.protobuf_stream import Parsed, parse_stream
from dunnock.ir.errors import DunnockError, error
from dunnock.ir.problems import opening

_LOOKALIKES = {
    (0, b"version https://git-lfs"): (
        "is a Git LFS pointer, not the model itself",
        "run `git lfs pull` in its repository, or download the real file",
    ),
    (0, b"PK\x03\x04"): (
        "is a zip archive, such as a PyTorch checkpoint, not an ONNX model",
        "unpack it, or export the model to ONNX",
    ),
    (0, b"<"): ("is a web page or XML, not an ONNX model", "download the raw file, not the page that shows it"),
}


def parse(source: Path | bytes) -> Parsed:
    if not isinstance(source, Path):
        return _parse_model(io.BytesIO(source), "the data")
    with opening(source), source.open("rb") as file:
        return _parse_model(file if file.seekable() else io.BytesIO(file.read()), repr(str(source)))


def _parse_model(stream: BinaryIO, subject: str) -> Parsed:
    try:
        parsed = parse_stream(stream)
    except (DecodeError, UnicodeDecodeError):
        raise _not_a_model(stream, subject) from None
    # Operator sets follow the graph in the file, so a cut that leaves the graph whole still loses them.
    if not (parsed.model.HasField("graph") and parsed.model.opset_import):
        raise _not_a_model(stream, subject)
    return parsed


def _not_a_model(stream: BinaryIO, subject: str) -> DunnockError:
    size = stream.seek(0, io.SEEK_END)
    if not size:
        return error(f"{subject} is empty", "download or export the model again")
    for (offset, signature), (cause, remedy) in _LOOKALIKES.items():
        stream.seek(offset)
        if stream.read(len(signature)) == signature:
            return error(f"{subject} {cause}", remedy)
    return error(
        f"{subject} ({size} bytes) is not an ONNX model or a TFLite one, or is truncated or damaged",
        "check that it is an .onnx or .tflite file, and download or export it again",
    )
