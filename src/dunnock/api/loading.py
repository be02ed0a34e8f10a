"""Opening a model, wherever it is."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from dunnock.api.model import Model, module_of, with_metadata, with_random_weights
from dunnock.formats.detection import is_ini, is_tflite
from dunnock.formats.preprocessor import config_places, read_config
from dunnock.formats.scaling import recorded_scaling, scaling_entry
from dunnock.ir.collector import young_collections_only
from dunnock.ir.errors import DunnockError, error, within_memory
from dunnock.ir.info import TensorInfo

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
    model = _read(found, signature, weights)
    return model if isinstance(found, bytes) else _with_configured_scaling(model, source, found)


def _read(found: Path | bytes, signature: str | None, weights: str | os.PathLike[str] | None) -> Model:
    if isinstance(found, Path) and is_ini(found):
        return _load_ini(found, signature, weights)
    if weights is not None:
        raise error("only an INI model has its weights in a file to name", "leave the weights out")
    # The onnx package costs 15 MB and the tflite one 80 ms, so only its users import each.
    if is_tflite(found):
        from dunnock.formats import tflite

        return Model(tflite.read(found, signature))
    from dunnock.formats import onnx

    module = onnx.read(found)
    if signature is not None:
        raise error(f"an ONNX model has no signatures, but {signature!r} was asked for", "leave the signature out")
    return Model(module)


def _load_ini(path: Path, signature: str | None, weights: str | os.PathLike[str] | None) -> Model:
    from dunnock.formats.nntrainer import importer

    if signature is not None:
        raise error(f"an INI model has no signatures, but {signature!r} was asked for", "leave the signature out")
    if weights == RANDOM_WEIGHTS:
        return with_random_weights(Model(importer.read(path, None)))
    if isinstance(weight_file := None if weights is None else locate(weights), bytes):
        raise error("weights cannot be loaded from bytes", "give the path of the .bin file")
    return Model(importer.read(path, weight_file))


def _with_configured_scaling(model: Model, source: object, path: Path) -> Model:
    """Records what a `preprocessor_config.json` says of pictures, unless the model's own file has said it."""
    names = [info.name for info in model.inputs if _may_be_picture(info)]
    if "pixel_values" in names:  # The processor's own name for them. Other inputs are masks or embeddings.
        names = ["pixel_values"]
    if not names or any(recorded_scaling(module_of(model).metadata, name) for name in names):
        return model
    config = next(_configs(source, path), None)
    scaling = None if config is None else read_config(config)
    return model if scaling is None else with_metadata(model, scaling_entry(dict.fromkeys(names, scaling)))


def _may_be_picture(info: TensorInfo) -> bool:
    if info.dtype is None or not (info.dtype.kind == "f" or info.quantization):
        return False
    if info.shape is None:
        return True
    if len(info.shape) not in (3, 4):
        return False
    return any(isinstance(extent, str) or extent in (1, 3) for extent in (info.shape[-3], info.shape[-1]))


def _configs(source: object, path: Path) -> Iterator[Path]:
    if not (isinstance(source, str) and source.startswith(_HUB_PREFIX)):
        yield from filter(os.path.isfile, config_places(Path(os.path.abspath(path))))
        return
    owner, repository, file = source.removeprefix(_HUB_PREFIX).split("/", 2)
    for place in config_places(PurePosixPath(file)):
        with contextlib.suppress(DunnockError):  # Most repositories have none.
            yield _download(f"{_HUB_PREFIX}{owner}/{repository}/{place}")


def model_files(source: str, weights: str | None = None) -> Iterator[Path]:
    """The files that `load` reads for these arguments. What is wrong with them is left for `load` to say."""
    if weights not in (None, RANDOM_WEIGHTS):
        yield Path(str(locate(weights)))
    path = Path(str(locate(source)))
    yield path
    if not os.path.isfile(path):  # A pipe can be read only once.
        return
    yield from config_places(Path(os.path.abspath(path)))
    with contextlib.suppress(DunnockError):
        if is_ini(path):
            from dunnock.formats.nntrainer.reader import read_description

            description = read_description(path)
            yield from description.backbones
            for layer in description.layers:
                if layer.type == "backbone_tflite":
                    yield layer.properties["model_path"]
        elif not is_tflite(path):
            from dunnock.formats.onnx.external import external_files

            yield from external_files(path)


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
