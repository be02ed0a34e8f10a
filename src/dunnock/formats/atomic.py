"""Writing a file so that it is either whole or as it was."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path

from dunnock.ir.errors import error


def write_atomically(path: Path, contents: bytes | Iterable[bytes]) -> None:
    """A link is written through, and a file that is replaced keeps its permissions."""
    try:
        target = Path(os.path.realpath(path))
        if target.exists() and not target.is_file():
            raise error(f"{str(path)!r} is not a plain file", "give the path of a file to write")
        _replace(target, [contents] if isinstance(contents, bytes) else contents)
    except (OSError, ValueError) as failure:
        reason = getattr(failure, "strerror", None) or failure
        raise error(
            f"{str(path)!r} cannot be written ({reason})", "check that its folder exists, is writable and has room"
        ) from None


def _replace(target: Path, pieces: Iterable[bytes]) -> None:
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            with contextlib.suppress(OSError):  # There may be no old file, or no permissions on this file system.
                shutil.copymode(target, partial)
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # Not every system can flush a folder.
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
