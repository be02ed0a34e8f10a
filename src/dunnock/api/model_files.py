"""Knows a model's files again by their contents, and holds a copy of them in the cache.

A model that was loaded from the cache is parsed only if something asks for its graph. By then its own file may have
changed, so it is the copy that is parsed.
"""

from __future__ import annotations

import contextlib
import os
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from dunnock.backends.cache import CHUNK, Cache, Draft, checksum
from dunnock.backends.release import release_mark
from dunnock.ir.errors import error
from dunnock.ir.types import Array

MAIN = ""
"""In the place of a location, for the model's own file."""


class _Part(NamedTuple):
    read: Callable[[int, int], bytes]
    size: int
    stamp: object = None
    """Changes whenever the file is written."""

    def chunks(self) -> Iterator[bytes]:
        return (self.read(CHUNK, offset) for offset in range(0, self.size, CHUNK))

    def mark(self) -> str:
        """Enough to find a copy by, though not to trust it."""
        return f"{self.size}:{checksum(self.read, 0, self.size)}"


_Place: TypeAlias = str | bytes
"""A path, or the contents."""


@contextlib.contextmanager
def _opened(place: _Place) -> Iterator[_Part]:
    if isinstance(place, bytes):
        yield _Part(lambda size, offset: place[offset : offset + size], len(place))
        return
    if not os.path.isfile(place):  # A pipe can be read only once, and could block for ever.
        raise FileNotFoundError(place)
    with open(place, "rb", 0) as file:
        status = os.fstat(file.fileno())
        yield _Part(partial(os.pread, file.fileno()), status.st_size, (status.st_ino, status.st_ctime_ns))


def _key(marks: Sequence[str]) -> str:
    return f"{release_mark()} files {marks}"


class ModelFiles:
    """Once they are kept, `key` stands for their contents and this release."""

    def __init__(self, cache: Cache, place: _Place) -> None:
        self.cache = cache
        self.copies: Mapping[str, Array] = {}
        """By location, once they are kept."""
        self.key = ""
        self._place = place if isinstance(place, bytes) else os.path.abspath(place)
        self._as_read: dict[str, tuple[str, object]] = {}
        self._waiting: dict[str, bytes] | None = {}
        with contextlib.suppress(OSError):
            self._recall()

    @property
    def is_kept(self) -> bool:
        return bool(self.copies)

    def _beside(self, location: str) -> _Place:
        if location == MAIN:
            return self._place
        if isinstance(self._place, bytes):
            raise FileNotFoundError(location)
        return os.path.join(os.path.dirname(self._place), location)

    def _recall(self) -> None:
        with contextlib.ExitStack() as files:
            parts = {MAIN: files.enter_context(_opened(self._place))}
            marks = [parts[MAIN].mark()]
            self._as_read[MAIN] = marks[0], parts[MAIN].stamp
            if listed := self.cache.read(f"{_key(marks)} locations"):
                parts |= {each: files.enter_context(_opened(self._beside(each))) for each in pickle.loads(listed)}
                marks += [part.mark() for location, part in parts.items() if location != MAIN]
            if (entry := files.enter_context(self.cache.opened(_key(marks)))) is None:
                return
            digest, starts = pickle.loads(entry.payload)
            for location, part in parts.items():
                for offset, chunk in zip(range(starts[location], starts[location] + part.size, CHUNK), part.chunks()):
                    if chunk != entry.read(min(CHUNK, starts[location] + part.size - offset), offset):
                        return
            self._take(digest, {name: entry.data[starts[name] :][: part.size] for name, part in parts.items()})

    def _take(self, digest: str, copies: Mapping[str, Array]) -> None:
        self.key, self.copies, self._place = f"{release_mark()} {digest}", copies, b""

    def note(self, location: str) -> None:
        """Call before a file is read. If it is the same when it is kept, then it is what was read."""
        if location not in self._as_read and self._waiting is not None:
            try:
                with _opened(self._beside(location)) as part:
                    self._as_read[location] = part.mark(), part.stamp
            except (OSError, ValueError):
                self._waiting = None

    def store(self, name: str, payload: bytes) -> None:
        if self.is_kept:
            self.cache.store(f"{self.key} {name}", payload)
        elif (waiting := self._waiting) is not None:
            waiting[name] = payload

    def keep(self) -> bool:
        if not self.is_kept and (waiting := self._waiting) is not None:
            self._waiting = None  # It is tried once.
            with contextlib.suppress(*(() if self.cache.is_shipped else (OSError,))):
                self._copy()
            self._place = b""
            for name, payload in waiting.items():
                self.store(name, payload)
        return self.is_kept

    def _copy(self) -> None:
        import hashlib  # It loads OpenSSL, which a start from the cache does without.

        starts: dict[str, int] = {}
        marks, digest = [mark for mark, _ in self._as_read.values()], hashlib.sha256()
        with contextlib.ExitStack() as files:
            parts = {location: files.enter_context(_opened(self._beside(location))) for location in self._as_read}

            def fill(draft: Draft) -> bytes:
                for location, part in parts.items():
                    starts[location] = draft.add(b"", is_checked=False)
                    digest.update(ascii((location, part.size)).encode())
                    for chunk in part.chunks():
                        draft.add(chunk, is_checked=False)
                        digest.update(chunk)
                    with _opened(self._beside(location)) as now:
                        if (now.mark(), now.stamp) != self._as_read[location]:
                            raise OSError("the model's file changed while it was compiled")
                return pickle.dumps((digest.hexdigest(), starts))

            data = self.cache.write(_key(marks), sum(part.size for part in parts.values()), fill)
        if data is not None:
            if len(parts) > 1:
                self.cache.store(f"{_key(marks[:1])} locations", pickle.dumps(list(parts)[1:]))
            self._take(digest.hexdigest(), {name: data[starts[name] :][: part.size] for name, part in parts.items()})


class UncopiedFiles:
    """Files that are read whole before their model is used, and so need no copy. They are known by their SHA-256."""

    is_kept = True

    def __init__(self, cache: Cache, paths: Sequence[str]) -> None:
        self.cache = cache
        self._paths = paths
        self._as_read = self._marks()
        self.key = f"{release_mark()} {self._digest()}"

    def _digest(self) -> str:
        """Remembered for files that have the same checksums, and have not been written or replaced since."""
        key = f"digest of {[os.path.realpath(path) for path in self._paths]} {self._as_read}"
        if (known := self.cache.read(key)) is not None:
            return bytes(known).hex()
        import hashlib

        digests = b""
        for path in self._paths:
            with open(path, "rb") as file:
                digests += hashlib.file_digest(file, "sha256").digest()
        self.check_unchanged()
        self.cache.store(key, digest := hashlib.sha256(digests).digest())
        return digest.hex()

    def _marks(self) -> list[tuple[str, object]]:
        with contextlib.ExitStack() as files:
            parts = (files.enter_context(_opened(path)) for path in self._paths)
            return [(part.mark(), part.stamp) for part in parts]

    def check_unchanged(self) -> None:
        if self._marks() != self._as_read:
            raise error("the model's files changed while they were read", "load it again once they are whole")

    def keep(self) -> bool:
        return True

    def store(self, name: str, payload: bytes) -> None:
        self.cache.store(f"{self.key} {name}", payload)
