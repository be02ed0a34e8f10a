"""Object files on disk, under a digest of all that their code depends on. The folder can be deleted at any time."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import uuid
from collections.abc import Callable
from pathlib import Path

import platformdirs

from dunnock.backends.cpu.native.compiler import LLVM_VERSION, compile_object
from dunnock.backends.cpu.target import Target

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    return Path(os.environ.get("DUNNOCK_CACHE_DIR") or platformdirs.user_cache_dir("dunnock")).expanduser()


@functools.cache
def _generator_digest() -> str:
    """Of the source that writes kernels, so that an upgrade or an edit never meets stale code."""
    package = Path(__file__).parents[3]
    files = sorted(file for part in ("backends/cpu", "ir", "ops") for file in (package / part).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files) + LLVM_VERSION.encode()).hexdigest()


def cached_object(description: str, target: Target, write_source: Callable[[str], str]) -> tuple[str, bytes]:
    """The name of a function and its object code. `write_source` is given that name, if it must be compiled."""
    name = "k" + hashlib.sha256(f"{_generator_digest()} {target} {description}".encode()).hexdigest()[:32]
    path = cache_folder() / f"{name}.kernel"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        # Linking a damaged file would crash, or worse, run.
        if stored[:_DIGEST_BYTES] == _checksum(name, stored[_DIGEST_BYTES:]):
            return name, stored[_DIGEST_BYTES:]
    code = compile_object(write_source(name), target)
    with contextlib.suppress(OSError):  # A device with a read-only disk compiles each time.
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = path.with_suffix(f".{uuid.uuid4().hex}")
        draft.write_bytes(_checksum(name, code) + code)
        draft.replace(path)
    return name, code


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()
