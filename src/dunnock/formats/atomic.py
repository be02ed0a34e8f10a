"""Writing files so that they are either whole or as they were."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import stat
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from dunnock.ir.errors import error


def write_atomically(path: Path, contents: bytes | Iterable[bytes]) -> None:
    """A link is written through, and a file that is replaced keeps its permissions."""
    write_together({path: contents})


def write_together(files: Mapping[Path, bytes | Iterable[bytes]]) -> None:
    """For files that are of use only as a set: none is replaced until all are on the disk."""
    targets = {path: target_of(path) for path in files}
    partials = {path: _hidden_beside(target) for path, target in targets.items()}
    with contextlib.ExitStack() as cleanup:
        for path, contents in files.items():
            cleanup.callback(_discard, partials[path])
            with _writing(path):
                _write(partials[path], targets[path], [contents] if isinstance(contents, bytes) else contents)
        with contextlib.ExitStack() as undo:
            for path, target in targets.items():
                with _writing(path):
                    if len(files) > 1:
                        _prepare_undo(target, undo, cleanup)
                    partials[path].replace(target)
            undo.pop_all()
    for folder in {target.parent for target in targets.values()}:
        _flush(folder)


def target_of(path: Path) -> Path:
    """The file that writing to `path` makes or replaces."""
    with _writing(path):
        target = Path(os.path.realpath(os.path.expanduser(path)))
        with contextlib.suppress(FileNotFoundError):
            if not stat.S_ISREG(target.stat().st_mode):
                kind = "a folder, " if target.is_dir() else ""
                raise error(f"{str(path)!r} is {kind}not a plain file", "give the path of a file to write")
        return target


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as failure:
        reason = getattr(failure, "strerror", None) or failure
        raise error(
            f"{str(path)!r} cannot be written ({reason})", "check that its folder exists, is writable and has room"
        ) from None


def _hidden_beside(target: Path) -> Path:
    return target.with_name(f".{secrets.token_hex(8)}.partial")


def _write(partial: Path, target: Path, pieces: Iterable[bytes]) -> None:
    with partial.open("xb") as file:
        with contextlib.suppress(OSError):  # There may be no old file, or no permissions on this file system.
            shutil.copymode(target, partial)
        file.writelines(pieces)
        file.flush()
        os.fsync(file.fileno())


def _prepare_undo(target: Path, undo: contextlib.ExitStack, cleanup: contextlib.ExitStack) -> None:
    if not target.exists():
        undo.callback(_discard, target)
        return
    old = _hidden_beside(target)
    cleanup.callback(_discard, old)
    with contextlib.suppress(OSError):  # Not every file system has hard links.
        os.link(target, old)
        undo.callback(old.replace, target)


def _discard(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _flush(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Not every system can flush a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
