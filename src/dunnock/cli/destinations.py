"""Checks the files that a command will write, before it does any work."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from dunnock.cli.data.pictures import holds_picture, is_picture
from dunnock.formats.atomic import target_of
from dunnock.ir.errors import error

_Identity = tuple[int, int]


def check_destinations(written: Mapping[str, Path | None], read: Iterable[str | Path | None]) -> None:
    """Each file in `written`, by its option, can be written, and is neither another of them nor one that is `read`.

    A folder in `read` stands for the samples in it. `read` is gone through only if a file would be replaced.
    """
    options: dict[_Identity | Path, str] = {}
    for option, path in written.items():
        if path is None:
            continue
        target = _writable_target(path, option)
        other = options.setdefault(_identity(target) or target, option)
        if other != option:
            raise error(f"{other} and {option} name one file, {str(path)!r}", "give each its own")
    if all(isinstance(key, Path) for key in options):
        return
    for file in _files(read):
        if (identity := _identity(file)) in options:
            option = options[identity]
            raise error(f"{option} would write over {file!r}, which is being read", f"give {option} another path")


def check_model_suffix(path: Path | None) -> None:
    if path is not None and path.suffix not in (".onnx", ".tflite"):
        raise error(f"-o takes an .onnx or .tflite file, but got {str(path)!r}", "end the name in .onnx or .tflite")


def is_sample(file: str) -> bool:
    return is_picture(file) or file.lower().endswith((".npy", ".npz"))


def _writable_target(path: Path, option: str) -> Path:
    target = target_of(path)
    if not target.parent.is_dir():
        raise error(
            f"cannot write {str(path)!r}: its folder does not exist",
            f"create the folder, or give {option} another path",
        )
    # The new file is made in the folder, and then takes the old one's name.
    if not all(os.access(each, os.W_OK) for each in (target.parent, target) if each.exists()):
        raise error(f"cannot write {str(path)!r}: it or its folder is write-protected", f"give {option} another path")
    return target


def _identity(path: str | Path) -> _Identity | None:
    """The same for every name of a file that exists."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def _files(read: Iterable[str | Path | None]) -> Iterator[str]:
    visited: set[_Identity | None] = set()
    for path in map(os.path.expanduser, filter(None, read)):
        if not os.path.isdir(path):
            yield path
            continue
        for folder, inner, files in os.walk(path, followlinks=True):
            if _identity(folder) in visited:  # A link may lead back up.
                inner.clear()
                continue
            visited.add(_identity(folder))
            paths = (os.path.join(folder, file) for file in files)
            yield from (each for each in paths if is_sample(each) or holds_picture(Path(each)))
