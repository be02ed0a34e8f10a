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
from dunnock.ir.types import Array

MAIN = ""
"""In the place of a location, for the model's own file."""


class _Part(NamedTuple):
    read: Callable[[int, int], bytes]
    size: int

    def chunks(self) -> Iterator[bytes]:
        return (self.read(CHUNK, offset) for offset in range(0, self.size, CHUNK))

    def mark(self) -> str:
        """Enough to find a copy by, though not to trust it."""
        return f"{self.size}:{checksum(self.read, 0, self.size)}"


_Place: TypeAlias = str | bytes
"""A path, or the contents."""


class _Changed(OSError):
    pass


@contextlib.contextmanager
def _opened(place: _Place) -> Iterator[_Part]:
    if isinstance(place, bytes):
        yield _Part(lambda size, offset: place[offset : offset + size], len(place))
        return
    if not os.path.isfile(place):  # A pipe can be read only once, and could block for ever.
        raise FileNotFoundError(place)
    with open(place, "rb", 0) as file:
        yield _Part(partial(os.pread, file.fileno()), os.fstat(file.fileno()).st_size)


def _sha256(chunks: Iterator[bytes]) -> str:
    import hashlib  # It loads OpenSSL, which a start from the cache does without.

    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def _key(marks: Sequence[str]) -> str:
    return f"{release_mark()} files {marks}"


class ModelFiles:
    """`digest` stands for their contents. Where they could not be read, it is empty, and nothing is stored."""

    def __init__(self, cache: Cache, place: _Place) -> None:
        self.cache = cache
        self.copies: Mapping[str, Array] = {}
        """By location, once they are kept."""
        self.digest = ""
        self._place = place if isinstance(place, bytes) else os.path.abspath(place)
        self._hashes: dict[str, str] = {}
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
        self.digest, self.copies, self._place = digest, copies, b""

    def note(self, location: str) -> None:
        """Call before a file is read. If it is the same when it is kept, then it is what was read."""
        if location not in self._hashes and self._waiting is not None:
            try:
                with _opened(self._beside(location)) as part:
                    self._hashes[location] = _sha256(part.chunks())
            except (OSError, ValueError):
                self._waiting = None
            self.digest = _sha256(iter([ascii(self._hashes).encode()]))

    def store(self, key: str, payload: bytes) -> None:
        if self.is_kept:
            self.cache.store(key, payload)
        elif (waiting := self._waiting) is not None:
            waiting[key] = payload

    def keep(self) -> bool:
        if not self.is_kept and (waiting := self._waiting) is not None:
            self._waiting = None  # It is tried once.
            with contextlib.suppress(*(() if self.cache.is_shipped else (OSError,))):
                self._copy()
            self._place = b""
            for key, payload in waiting.items():
                self.store(key, payload)
        return self.is_kept

    def _copy(self) -> None:
        starts: dict[str, int] = {}
        with contextlib.ExitStack() as files:
            parts = {location: files.enter_context(_opened(self._beside(location))) for location in self._hashes}

            def fill(draft: Draft) -> bytes:
                def copied(location: str) -> Iterator[bytes]:
                    for chunk in parts[location].chunks():
                        starts.setdefault(location, draft.add(chunk, is_checked=False))
                        yield chunk
                    starts.setdefault(location, 0)

                if any(_sha256(copied(location)) != expected for location, expected in self._hashes.items()):
                    raise _Changed("the model's file changed while it was compiled")
                return pickle.dumps((self.digest, starts))

            marks = [part.mark() for part in parts.values()]
            data = self.cache.write(_key(marks), sum(part.size for part in parts.values()), fill)
        if data is not None:
            if len(parts) > 1:
                self.cache.store(f"{_key(marks[:1])} locations", pickle.dumps(list(parts)[1:]))
            self._take(self.digest, {name: data[starts[name] :][: part.size] for name, part in parts.items()})
