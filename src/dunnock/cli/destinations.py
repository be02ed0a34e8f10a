"""Checks the files that a command will write."""

from __future__ import annotations

import os
from pathlib import Path

from dunnock.ir.errors import error


def check_writable(path: Path, option: str) -> None:
    """Called ahead, so that a long run is not lost to a mistyped path."""
    file = str(path)
    if not os.path.isdir(path.parent):
        raise error(
            f"cannot write {file!r}: its folder does not exist", f"create the folder, or give {option} another path"
        )
    if os.path.isdir(path) or not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        raise error(f"cannot write {file!r}: it is a folder, or is write-protected", f"give {option} another path")


def check_spares(path: Path, source: str, option: str) -> None:
    """What is written cannot be turned back into `source`, so it must not replace it."""
    source = os.path.expanduser(source)
    if os.path.exists(path) and os.path.exists(source) and os.path.samefile(path, source):
        raise error(f"{option} would write over {source!r}, which is being read", f"give {option} another path")


def check_onnx_destination(path: Path, source: str) -> None:
    if path.suffix != ".onnx":
        raise error(f"-o takes an .onnx file, but got {str(path)!r}", "end the name in .onnx")
    check_writable(path, "-o")
    check_spares(path, source, "-o")
