"""Compiled code on disk, under a digest of all that it depends on. The folder can be deleted at any time."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
import time
import uuid
from pathlib import Path

import platformdirs

MOST_BYTES = 256 * 10**6
_DAY = 24 * 3600
_OWN_NAME = re.compile(r"k[0-9a-f]{32}\.(kernel|[0-9a-f]{32}\.draft)")
_unpruned: dict[Path, int] = {}
_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    return Path(os.environ.get("DUNNOCK_CACHE_DIR") or platformdirs.user_cache_dir("dunnock")).expanduser()


def name_of(description: str) -> str:
    return "k" + hashlib.sha256(description.encode()).hexdigest()[:32]


def read(name: str) -> bytes | None:
    with contextlib.suppress(OSError), open(cache_folder() / f"{name}.kernel", "rb", opener=_without_waiting) as file:
        status = os.fstat(file.fileno())
        # It is about to be run, so no other user may have had a hand in it, and a damaged one would crash or worse.
        if status.st_uid == os.geteuid() and not status.st_mode & 0o022 and stat.S_ISREG(status.st_mode):
            stored = file.read()
            if stored[:_DIGEST_BYTES] == _checksum(name, stored[_DIGEST_BYTES:]):
                if time.time() - status.st_mtime > _DAY:  # Seldom, to spare a flash disk.
                    with contextlib.suppress(OSError):
                        os.utime(file.fileno())
                return stored[_DIGEST_BYTES:]
    return None


def _without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK, 0o600)


def store(name: str, contents: bytes) -> None:
    """A device with a full or read-only disk compiles each time."""
    folder = cache_folder()
    draft = folder / f"{name}.{uuid.uuid4().hex}.draft"
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Listing the folder costs as much as a kernel, so it is done once in a process, and then every so many bytes.
        if _unpruned.get(folder, MOST_BYTES) + len(contents) > MOST_BYTES // 16:
            _prune(folder)
            _unpruned[folder] = 0
        _unpruned[folder] += len(contents)
        try:
            with open(draft, "xb", opener=_without_waiting) as file:
                file.write(_checksum(name, contents) + contents)
            draft.replace(folder / f"{name}.kernel")
        finally:
            draft.unlink(missing_ok=True)


def _prune(folder: Path) -> None:
    """Drop the least recently used, and the drafts of writers that were killed. Other files are left alone."""
    entries = []
    for entry in (entry for entry in os.scandir(folder) if _OWN_NAME.fullmatch(entry.name)):
        with contextlib.suppress(OSError):  # Another process may be pruning too.
            entries.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    total = 0
    for used, size, path in sorted(entries, reverse=True):
        total += size
        if total > MOST_BYTES * 7 // 8 or (path.endswith(".draft") and time.time() - used > _DAY):
            with contextlib.suppress(OSError):
                os.unlink(path)


def _checksum(name: str, contents: bytes) -> bytes:
    return hashlib.sha256(name.encode() + contents).digest()
