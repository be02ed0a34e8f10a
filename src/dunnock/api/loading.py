"""Opening a model, wherever it is."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from dunnock.api.hub import HUB_PREFIX, download, download_beside, parse_address
from dunnock.api.model import Model, recipe_of, with_metadata, with_random_weights
from dunnock.api.model_files import ModelFiles
from dunnock.backends.cache import Cache, user_cache
from dunnock.ir.collector import young_collections_only
from dunnock.ir.errors import DunnockError, error, within_memory
from dunnock.ir.info import TensorInfo
from dunnock.runtime.recipe import Recipe

if TYPE_CHECKING:
    from pathlib import Path

    from dunnock.ir.module import Module

_CONFIG_NAME = "preprocessor_config.json"
RANDOM_WEIGHTS = "random"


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
    return load_for(user_cache(), source, signature, weights)


@within_memory()
def load_for(
    cache: Cache, source: str | os.PathLike[str] | bytes, signature: str | None, weights: str | os.PathLike[str] | None
) -> Model:
    found = locate(source)
    if isinstance(found, str) and is_ini(found):
        model = _load_ini(found, signature, weights)
    elif weights is not None:
        raise error("only an INI model has its weights in a file to name", "leave the weights out")
    else:
        model = Model(open_recipe(cache, found, signature))
    return model if isinstance(found, bytes) else _with_configured_scaling(model, source, found)


def open_recipe(cache: Cache, found: str | bytes, signature: str | None) -> Recipe:
    """A file that the cache knows is not parsed. Any other is, and a bad one is refused."""
    held, given = ModelFiles(cache, found), [found]

    def read() -> Module:
        from dunnock.api.reading import read_model

        return read_model(given.pop() if given else b"", held, signature)

    recipe = Recipe(read, held, f"load {signature!r}")
    recipe.outline  # noqa: B018
    given.clear()  # Bytes are parsed once at most. After that the module is held, or the cache's copy.
    return recipe


def _load_ini(path: str, signature: str | None, weights: str | os.PathLike[str] | None) -> Model:
    from pathlib import Path

    from dunnock.formats.nntrainer import importer

    if signature is not None:
        raise error(f"an INI model has no signatures, but {signature!r} was asked for", "leave the signature out")
    if isinstance(weight_file := None if weights in (None, RANDOM_WEIGHTS) else locate(weights), bytes):
        raise error("weights cannot be loaded from bytes", "give the path of the .bin file")
    with young_collections_only():
        model = Model(importer.read(Path(path), None if weight_file is None else Path(weight_file)))
    return with_random_weights(model) if weights == RANDOM_WEIGHTS else model


def is_ini(path: str | os.PathLike[str]) -> bool:
    """By the suffix, since text has no mark."""
    return os.path.splitext(path)[1].lower() == ".ini"


def _with_configured_scaling(model: Model, source: object, path: str) -> Model:
    """Records what a `preprocessor_config.json` says of pictures, unless the model's own file has said it."""
    names = [info.name for info in model.inputs if _may_be_picture(info)]
    if "pixel_values" in names:  # The processor's own name for them. Other inputs are masks or embeddings.
        names = ["pixel_values"]
    if not names or (config := next(_configs(source, path), None)) is None:
        return model
    from dunnock.formats.preprocessor import read_config
    from dunnock.formats.scaling import recorded_scaling, scaling_entry

    if any(recorded_scaling(recipe_of(model).outline.metadata, name) for name in names):
        return model
    scaling = read_config(config)
    return model if scaling is None else with_metadata(model, scaling_entry(dict.fromkeys(names, scaling)))


def _may_be_picture(info: TensorInfo) -> bool:
    if info.dtype is None or not (info.dtype.kind == "f" or info.quantization):
        return False
    if info.shape is None:
        return True
    if len(info.shape) not in (3, 4):
        return False
    return any(isinstance(extent, str) or extent in (1, 3) for extent in (info.shape[-3], info.shape[-1]))


def _config_places(model: str) -> list[str]:
    """In order of preference. The hub keeps a repository's ONNX files in a folder below its configuration."""
    folder = os.path.dirname(model)
    folders = [folder, os.path.dirname(folder)] if os.path.basename(folder) == "onnx" else [folder]
    return [os.path.join(each, _CONFIG_NAME) for each in folders]


def _configs(source: object, path: str) -> Iterator[str]:
    if not (isinstance(source, str) and source.startswith(HUB_PREFIX)):
        yield from filter(os.path.isfile, _config_places(os.path.abspath(path)))
        return
    for place in _config_places(parse_address(source).path):
        with contextlib.suppress(DunnockError):  # Most repositories have none.
            yield download_beside(source, path, place)


def model_files(source: str, weights: str | None = None) -> Iterator[Path]:
    """The files that `load` reads for these arguments. What is wrong with them is left for `load` to say."""
    from pathlib import Path

    from dunnock.formats.detection import is_tflite

    if weights not in (None, RANDOM_WEIGHTS):
        yield Path(str(locate(weights)))
    path = Path(str(locate(source)))
    yield path
    if not os.path.isfile(path):  # A pipe can be read only once.
        return
    yield from map(Path, _config_places(os.path.abspath(path)))
    with contextlib.suppress(DunnockError):
        if is_ini(path):
            from dunnock.formats.nntrainer.reader import read_description

            description = read_description(path)
            yield from description.backbones
            for layer in description.layers:
                if layer.type == "backbone_tflite":
                    yield layer.properties["model_path"]
        elif not is_tflite(path):
            from dunnock.formats.onnx.external import external_locations

            yield from (path.parent / location for location in external_locations(path))


def locate(source: str | os.PathLike[str] | bytes) -> str | bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, str) and source.startswith(HUB_PREFIX):
        return download(source)
    if isinstance(source, str | os.PathLike):
        return os.path.expanduser(source)
    raise error(f"a model cannot be loaded from a {type(source).__name__}", "give a path, or the bytes of the file")
