"""Opening a model, wherever it is."""

from __future__ import annotations

import os
from pathlib import Path

from dunnock.api.model import Model, with_random_weights
from dunnock.formats.detection import is_ini, is_tflite
from dunnock.ir.collector import young_collections_only
from dunnock.ir.errors import error, within_memory

_HUB_PREFIX = "hf://"
RANDOM_WEIGHTS = "random"


@within_memory()
@young_collections_only()
def load(
    source: str | os.PathLike[str] | bytes,
    *,
    signature: str | None = None,
    weights: str | os.PathLike[str] | None = None,
) -> Model:
    """Open an ONNX, TFLite or NNTrainer INI model: a path, `hf://owner/repo/file`, or the bytes of the first two.

    `signature` chooses one of a TFLite file's signatures, whose names the inputs and outputs then have.
    `weights` is an INI model's `.bin` file, or "random". Without it the model can be trained and timed, but no more.
    Raises one `DunnockError` that lists all that is wrong with the model.
    """
    found = locate(source)
    if isinstance(found, Path) and is_ini(found):
        return _load_ini(found, signature, weights)
    if weights is not None:
        raise error("only an INI model has its weights in a file to name", "leave the weights out")
    # The onnx package costs 15 MB and the tflite one 80 ms, so only its users import each.
    if is_tflite(found):
        from dunnock.formats import tflite

        return Model(tflite.read(found, signature))
    from dunnock.formats import onnx

    imported = onnx.read(found)
    if signature is not None:
        raise error(f"an ONNX model has no signatures, but {signature!r} was asked for", "leave the signature out")
    return Model(imported)


def _load_ini(path: Path, signature: str | None, weights: str | os.PathLike[str] | None) -> Model:
    from dunnock.formats.nntrainer import importer

    if signature is not None:
        raise error(f"an INI model has no signatures, but {signature!r} was asked for", "leave the signature out")
    if weights == RANDOM_WEIGHTS:
        return with_random_weights(Model(importer.read(path, None)))
    if isinstance(weight_file := None if weights is None else locate(weights), bytes):
        raise error("weights cannot be loaded from bytes", "give the path of the .bin file")
    return Model(importer.read(path, weight_file))


def locate(source: str | os.PathLike[str] | bytes) -> Path | bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, str) and source.startswith(_HUB_PREFIX):
        return _download(source)
    if isinstance(source, str | os.PathLike):
        return Path(source).expanduser()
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
