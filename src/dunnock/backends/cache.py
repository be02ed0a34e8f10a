"""Compiled code on disk, under a digest of all that it depends on. The folder can be deleted at any time."""

from __future__ import annotations

import contextlib
import hashlib
import os
import uuid
from pathlib import Path

import platformdirs

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    return Path(os.environ.get("DUNNOCK_CACHE_DIR") or platformdirs.user_cache_dir("dunnock")).expanduser()


def name_of(description: str) -> str:
    return "k" + hashlib.sha256(description.encode()).hexdigest()[:32]


def read(name: str) -> bytes | None:
    with contextlib.suppress(OSError):
        stored = (cache_folder() / f"{name}.kernel").read_bytes()
        # Linking a damaged file would crash, or worse, run.
        if stored[:_DIGEST_BYTES] == _checksum(name, stored[_DIGEST_BYTES:]):
            return stored[_DIGEST_BYTES:]
    return None


def store(name: str, contents: bytes) -> None:
    path = cache_folder() / f"{name}.kernel"
    with contextlib.suppress(OSError):  # A device with a read-only disk compiles each time.
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = path.with_suffix(f".{uuid.uuid4().hex}")
        draft.write_bytes(_checksum(name, contents) + contents)
        draft.replace(path)


def _checksum(name: str, contents: bytes) -> bytes:
    return hashlib.sha256(name.encode() + contents).digest()
