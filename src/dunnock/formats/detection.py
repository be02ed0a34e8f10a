"""Telling a model's format, without importing any format's parser."""

from __future__ import annotations

from pathlib import Path

from dunnock.ir.problems import opening

TFLITE_IDENTIFIER = b"TFL3"
"""At byte 4 of every TFLite file. ONNX files have no such mark."""


def is_tflite(source: Path | bytes) -> bool:
    """By the contents. The suffix counts only for a file too short to tell."""
    if isinstance(source, bytes):
        return source.startswith(TFLITE_IDENTIFIER, 4)
    with opening(source):
        if not source.is_file():  # A pipe can be read only once.
            return source.suffix.lower() == ".tflite"
        with source.open("rb") as file:
            head = file.read(8)
    return is_tflite(head) or (len(head) < 8 and source.suffix.lower() == ".tflite")
