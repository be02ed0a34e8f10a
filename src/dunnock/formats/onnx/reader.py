"""From a path or bytes to the parsed ONNX message, saying what the file is if it is no model."""

from __future__ import annotations

from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import ModelProto

from dunnock.ir.errors import DunnockError, error

_LOOKALIKES = {
    (0, b"version https://git-lfs"): (
        "is a Git LFS pointer, not the model itself",
        "run `git lfs pull` in its repository, or download the real file",
    ),
    (4, b"TFL3"): ("is a TFLite model, not an ONNX one", "convert it to ONNX"),
    (0, b"PK\x03\x04"): (
        "is a zip archive, such as a PyTorch checkpoint, not an ONNX model",
        "unpack it, or export the model to ONNX",
    ),
    (0, b"<"): ("is a web page or XML, not an ONNX model", "download the raw file, not the page that shows it"),
}


def parse(source: Path | bytes) -> ModelProto:
    data = _contents(source) if isinstance(source, Path) else source
    model = ModelProto()
    try:
        model.ParseFromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise _not_a_model(source, data) from None
    # Operator sets follow the graph in the file, so a cut that leaves the graph whole still loses them.
    if not (model.HasField("graph") and model.opset_import):
        raise _not_a_model(source, data)
    return model


def _contents(path: Path) -> bytes:
    try:
        if path.is_dir():
            raise error(f"{str(path)!r} is a directory", "give the path of the .onnx file inside it")
        return path.read_bytes()
    except FileNotFoundError:
        raise error(f"the file {str(path)!r} does not exist", "check the path") from None
    except OSError as failure:
        raise error(f"{str(path)!r} cannot be read ({failure.strerror})", "check the path and permissions") from None


def _not_a_model(source: Path | bytes, data: bytes) -> DunnockError:
    subject = repr(str(source)) if isinstance(source, Path) else "the data"
    if not data:
        return error(f"{subject} is empty", "download or export the model again")
    for (offset, signature), (cause, remedy) in _LOOKALIKES.items():
        if data.startswith(signature, offset):
            return error(f"{subject} {cause}", remedy)
    return error(
        f"{subject} ({len(data)} bytes) is not an ONNX model, or is truncated or damaged",
        "check that it is an .onnx file, and download or export it again",
    )
