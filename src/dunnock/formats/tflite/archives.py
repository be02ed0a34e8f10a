"""The zip archive after a TFLite model, which holds the files that its metadata names."""

from __future__ import annotations

import contextlib
import io
import zipfile
import zlib
from collections.abc import Mapping

_LARGEST_MEMBER = 1 << 28
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, OSError, OverflowError, RuntimeError, ValueError)


def archive_after(data: bytearray) -> bytes:
    """No run needs it, so a damaged one counts as none."""
    with contextlib.suppress(*_DAMAGE), zipfile.ZipFile(io.BytesIO(data)) as archive:
        return bytes(data[min(member.header_offset for member in archive.infolist()) :])
    return b""


def member_of(archive: bytes, name: str) -> bytes | None:
    with contextlib.suppress(*_DAMAGE), zipfile.ZipFile(io.BytesIO(archive)) as opened:
        return opened.read(name) if opened.getinfo(name).file_size <= _LARGEST_MEMBER else None
    return None


def members_of(archive: bytes) -> dict[str, bytes]:
    with contextlib.suppress(*_DAMAGE), zipfile.ZipFile(io.BytesIO(archive)) as opened:
        return {name: contents for name in opened.namelist() if (contents := member_of(archive, name)) is not None}
    return {}


def with_archive(model: bytes, members: Mapping[str, bytes]) -> bytes:
    """Readers map the members in place, so they are not compressed."""
    if not members:
        return model
    whole = io.BytesIO(model)
    whole.seek(0, io.SEEK_END)
    with zipfile.ZipFile(whole, "w") as archive:
        for name, contents in members.items():
            archive.writestr(zipfile.ZipInfo(name), contents)
    return whole.getvalue()
