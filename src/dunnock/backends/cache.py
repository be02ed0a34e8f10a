"""Entries on disk, each under a key that says all that it depends on. The folder can be deleted at any time.

An entry is one file: blocks of data, then its key and payload, then a trailer. It is never changed once it has its
name, so a process that has mapped it keeps what it mapped.
"""

from __future__ import annotations

import contextlib
import os
import re
import stat
import struct
import time
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import BinaryIO, NamedTuple

import numpy as np

from dunnock.backends import pages
from dunnock.ir.types import Array

MOST_BYTES = 4 * 10**9
_SHARE_OF_DISK = 10
"""The cache takes at most a tenth of its disk, and never more than half of what was free."""
_DAY = 24 * 3600
_OWN_NAME = r"k[0-9a-f]{16,32}\.(kernel|entry|[0-9a-f]{32}\.draft)"
_TRAILER = struct.Struct("<QQI")
"""Where the checked part starts, where the key does, and the checksum."""
_ALIGNMENT = 64
CHUNK = 1 << 18
_PAGE_WORDS = 512
_unpruned: dict[str, int] = {}


class Entry(NamedTuple):
    payload: bytes
    data: Array
    """The whole file, mapped and read-only."""
    read: Callable[[int, int], bytes]
    """Takes a size and an offset. Unlike `data` it adds nothing to resident memory, but it ends with the `with`."""


def cache_folder() -> str:
    usual = os.path.join(os.environ.get("XDG_CACHE_HOME", "").strip() or "~/.cache", "dunnock")
    return os.path.expanduser(os.environ.get("DUNNOCK_CACHE_DIR") or usual)


def checksum(read: Callable[[int, int], bytes], start: int, stop: int) -> int:
    """A CRC of sums along and across the pages, which is several times as quick as one of the bytes."""
    total = 0
    for offset in range(start, stop, CHUNK):
        chunk = read(min(CHUNK, stop - offset), offset)
        if len(chunk) == CHUNK:
            words = np.frombuffer(chunk, np.uint64).reshape(-1, _PAGE_WORDS)
            chunk = words.sum(0).tobytes() + words.sum(1).tobytes()
        total = zlib.crc32(chunk, total)
    return total


def _without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)


def _is_trusted(status: os.stat_result) -> bool:
    """An entry is about to be run, so no other user may have had a hand in it."""
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & 0o022 and stat.S_ISREG(status.st_mode)


def _verified(descriptor: int, key: str) -> Entry | None:
    status, read = os.fstat(descriptor), partial(os.pread, descriptor)
    end = status.st_size - _TRAILER.size
    if not _is_trusted(status) or end < 0:
        return None
    checked, start, expected = _TRAILER.unpack(read(_TRAILER.size, end))
    if not checked <= start <= end or checksum(read, checked, end) != expected:
        return None
    stored_key, _, payload = read(end - start, start).partition(b"\0")
    if stored_key != _encoded(key):
        return None
    if time.time() - status.st_mtime > _DAY:  # Seldom, to spare a flash disk.
        with contextlib.suppress(OSError):
            os.utime(descriptor)
    return Entry(payload, pages.map_file(descriptor, start), read)


def _encoded(key: str) -> bytes:
    return ascii(key).encode()


class Cache(NamedTuple):
    """One that is shipped is readable by all, is never pruned, and reports what it could not write."""

    folder: str
    is_shipped: bool = False

    def _path(self, key: str) -> str:
        encoded = _encoded(key)
        return os.path.join(self.folder, f"k{zlib.crc32(encoded):08x}{zlib.adler32(encoded):08x}")

    @contextlib.contextmanager
    def opened(self, key: str) -> Iterator[Entry | None]:
        with contextlib.ExitStack() as files:
            entry = None
            for suffix in ("shipped",) if self.is_shipped else ("entry", "shipped"):
                with contextlib.suppress(OSError):
                    path = f"{self._path(key)}.{suffix}"
                    entry = entry or _verified(
                        files.enter_context(open(path, "rb", 0, opener=_without_waiting)).fileno(), key
                    )
            yield entry

    def read(self, key: str) -> bytes | None:
        with self.opened(key) as entry:
            return None if entry is None else entry.payload

    def store(self, key: str, payload: bytes) -> None:
        self.write(key, len(payload), lambda draft: payload)

    def write(self, key: str, size: int, fill: Callable[[Draft], bytes]) -> Array | None:
        """`fill` adds about `size` bytes of data and gives the payload. The result is that data, if it was written."""
        path = self._path(key)
        name = f"{path}.{os.urandom(16).hex()}.draft"
        try:
            os.makedirs(self.folder, 0o755 if self.is_shipped else 0o700, exist_ok=True)
            if not (self.is_shipped or _make_room(self.folder, size)):
                return None
            with open(name, "x+b", opener=partial(os.open, mode=0o600)) as file:
                draft = Draft(file)
                data = draft.finish(_encoded(key) + b"\0" + fill(draft))
                os.fchmod(file.fileno(), 0o644 if self.is_shipped else 0o600)
            os.replace(name, f"{path}.{'shipped' if self.is_shipped else 'entry'}")
        except OSError:
            if self.is_shipped:
                raise
            return None  # A device with a full or read-only disk compiles each time.
        finally:
            with contextlib.suppress(OSError):
                os.unlink(name)
        return data


class Draft:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._checked = 0

    def add(self, block: bytes | Array, *, is_checked: bool = True) -> int:
        """Gives its offset. Blocks that the reader will check in its own way must come first."""
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        offset = self._file.tell()
        self._file.write(block.data if isinstance(block, np.ndarray) else block)
        if not is_checked:
            self._checked = self._file.tell()
        return offset

    def finish(self, ending: bytes) -> Array:
        start, descriptor = self.add(ending), self._file.fileno()
        self._file.flush()
        total = checksum(partial(os.pread, descriptor), self._checked, start + len(ending))
        self._file.write(_TRAILER.pack(self._checked, start, total))
        self._file.flush()
        return pages.map_file(descriptor, start)


def user_cache() -> Cache:
    return Cache(cache_folder())


def _make_room(folder: str, size: int) -> bool:
    disk = os.statvfs(folder)
    most = min(MOST_BYTES, disk.f_blocks * disk.f_frsize // _SHARE_OF_DISK)
    if size > most * 7 // 8:
        return False
    # Listing the folder costs as much as a kernel, so it is done once in a process, and then every so many bytes.
    if _unpruned.get(folder, most) + size > most // 16:
        _prune(folder, most * 7 // 8 - size)
        _unpruned[folder] = -size
        disk = os.statvfs(folder)
    _unpruned[folder] += size
    return 2 * size <= disk.f_bavail * disk.f_frsize


def _prune(folder: str, room: int) -> None:
    """Drop the least recently used, and the drafts of writers that were killed. Other files are left alone."""
    entries = []
    for entry in (entry for entry in os.scandir(folder) if re.fullmatch(_OWN_NAME, entry.name)):
        with contextlib.suppress(OSError):  # Another process may be pruning too.
            entries.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    total = 0
    for used, size, path in sorted(entries, reverse=True):
        total += size
        if total > room or (path.endswith(".draft") and time.time() - used > _DAY):
            with contextlib.suppress(OSError):
                os.unlink(path)
