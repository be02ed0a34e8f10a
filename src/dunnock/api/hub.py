"""Files on the Hugging Face hub, by their `hf://` addresses."""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
from collections.abc import Iterator
from typing import NamedTuple

from dunnock.backends.cache import user_cache
from dunnock.ir.errors import DunnockError, error

HUB_PREFIX = "hf://"
_ADDRESS = r"(?:(model|dataset|space)s/)?([^/@]+/[^/@]+)(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(.*))?"


class Address(NamedTuple):
    """`path` is empty for the repository itself."""

    repo_id: str
    repo_type: str | None
    revision: str | None
    path: str


def parse_address(address: str) -> Address:
    from urllib.parse import unquote

    if (match := re.fullmatch(_ADDRESS, address.removeprefix(HUB_PREFIX))) is None:
        raise error(
            f"{address!r} does not name a repository",
            "write it as hf://owner/repo/file, or hf://owner/repo@revision/file",
        )
    kind, repository, revision, path = match.groups()
    return Address(repository, kind, revision and unquote(revision), path or "")


def download(address: str) -> str:
    """An ONNX file comes with its external data."""
    from huggingface_hub import hf_hub_download

    place = parse_address(address)
    if not place.path or place.path.endswith("/"):
        raise error(f"{address!r} does not name a file", "write it as hf://owner/repo/file")
    with reaching_the_hub(address):
        found = hf_hub_download(place.repo_id, place.path, repo_type=place.repo_type, revision=place.revision)
    for location in _external_data(found):
        download_beside(address, found, posixpath.join(posixpath.dirname(place.path), location))
    return found


def download_beside(address: str, found: str, path: str) -> str:
    """Another file of the commit that gave `found`, since a branch may move in between."""
    from huggingface_hub import hf_hub_download

    place, path = parse_address(address), posixpath.normpath(path)
    commit = os.path.basename(os.path.dirname(found.removesuffix(place.path)))
    with reaching_the_hub(f"{path} of {address}"):
        return hf_hub_download(place.repo_id, path, repo_type=place.repo_type, revision=commit)


def _external_data(found: str) -> list[str]:
    """Remembered, so that a warm start parses nothing. The hub names a file's copy by its contents."""
    if not found.lower().endswith(".onnx"):
        return []
    cache, key = user_cache(), f"external data of {os.path.realpath(found)} {os.path.getsize(found)}"
    if (known := cache.read(key)) is None:
        from pathlib import Path

        from dunnock.formats.onnx.external import external_locations

        locations = []
        with contextlib.suppress(DunnockError):  # The reader says what is wrong, also with a location that is outside.
            locations = [each for each in external_locations(Path(found)) if each and not re.search(r"^/|\.\./", each)]
        cache.store(key, known := "\0".join(["", *locations]).encode())
    return bytes(known).decode().split("\0")[1:]


@contextlib.contextmanager
def reaching_the_hub(address: str) -> Iterator[None]:
    try:
        yield
    except Exception as failure:  # The hub's errors share no base: they come from it, its HTTP client and the disk.
        reason = " ".join(str(failure).split())
        raise error(
            f"{address!r} could not be downloaded: {reason}", "check the address, the network and your access"
        ) from failure
