"""Opening a model, wherever it is."""

from __future__ import annotations

import os
from pathlib import Path

from dunnock.api.model import Model
from dunnock.ir.errors import error

_HUB_PREFIX = "hf://"


def load(source: str | os.PathLike[str] | bytes) -> Model:
    """Open an ONNX model: a path, `hf://owner/repo/file`, or the bytes of a file.

    Raises one `DunnockError` that lists all that is wrong with it.
    """
    from dunnock.formats import onnx  # The onnx package costs 15 MB, so only its users import it.

    if isinstance(source, bytes | bytearray | memoryview):
        return Model(onnx.read(bytes(source)))
    if isinstance(source, str) and source.startswith(_HUB_PREFIX):
        return Model(onnx.read(_download(source)))
    if isinstance(source, str | os.PathLike):
        return Model(onnx.read(Path(source).expanduser()))
    raise error(f"a model cannot be loaded from a {type(source).__name__}", "give a path, or the bytes of the file")


def _download(address: str) -> Path:
    from huggingface_hub import hf_hub_download

    parts = address.removeprefix(_HUB_PREFIX).split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise error(f"{address!r} does not name a file", "write it as hf://owner/repo/file")
    owner, repository, file = parts
    try:
        return Path(hf_hub_download(f"{owner}/{repository}", file))
    except Exception as failure:  # The hub's errors share no base: they come from it, its HTTP client and the disk.
        reason = " ".join(str(failure).split())
        raise error(
            f"{address!r} could not be downloaded: {reason}", "check the address, the network and your access"
        ) from failure
