"""Opens a language model, wherever it is, and from the cache if it was opened before."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

from dunnock.api.hub import HUB_PREFIX, parse_address, reaching_the_hub
from dunnock.api.loading import locate
from dunnock.api.model import Model, checked_options
from dunnock.api.model_files import UncopiedFiles
from dunnock.backends.cache import user_cache
from dunnock.generate import folders
from dunnock.generate.decoders import CachedDecoder
from dunnock.generate.description import Description, damaged
from dunnock.generate.genai import CONFIG_NAME, GenaiDecoder
from dunnock.generate.language_model import LanguageModel
from dunnock.generate.text import Text, TextSettings
from dunnock.ir.collector import young_collections_only
from dunnock.ir.counts import is_count
from dunnock.ir.errors import error, quoted, within_memory
from dunnock.ir.limits import check_fits
from dunnock.ir.types import Array
from dunnock.runtime.compiled_graph import CompiledGraph
from dunnock.runtime.program_store import ProgramStore
from dunnock.runtime.recipe import Recipe

_BITS = {None: None, "int8": 8, "int4": 4}
_USUAL_CONTEXT = 2048
_HUB_FILES = ["*.json", "*.jinja", "model*.safetensors"]


@within_memory()
def load(
    source: str | os.PathLike[str],
    *,
    weights: str | None = None,
    context: int | None = None,
    threads: int | None = None,
    adapters: str | os.PathLike[str] | None = None,
) -> LanguageModel:
    """Open a GGUF file, a folder of safetensors or an onnxruntime-genai folder, by its path or as `hf://owner/repo`.

    `weights` is "int8" or "int4" to quantise wider ones. `context` is the most tokens that it will hold: by default
    2,048, or the model's own limit if that is less. `adapters` is a file that training wrote.
    """
    _check_options(weights, context)
    checked_options(threads, "float32")
    if adapters is not None:
        from dunnock.formats.adapters import adapters_path, read_adapters

        read_adapters(adapters := adapters_path(adapters))  # A wrong one is refused before any download.
    path = _found(source)
    with _reading(path):
        if _is_genai(path) and adapters is None:
            return _load_genai(path, weights, context, threads)
        return _load_described(path, weights, context, threads, adapters)


@within_memory()
def load_trainable(source: str | os.PathLike[str], *, weights: str | None = None) -> Model:
    """The same language model as one for a `Trainer`: from "tokens" of [batch, length] to each one's "logits"."""
    from dunnock.generate.trainable import trainable_module

    _check_options(weights, None)
    with _reading(path := _found(source)):
        return Model(trainable_module(_opener(path)[1]()[0], _BITS[weights]))


def read_chats(
    path: str | os.PathLike[str], source: str | os.PathLike[str], *, context: int | None = None
) -> list[tuple[Array, Array]]:
    """A JSON Lines file of chats as (tokens, labels) for the model at `source`, with -100 for all but answers."""
    from dunnock.generate.chats import chat_samples

    _check_options(None, context)
    if not isinstance(path, str | os.PathLike) or not os.path.exists(os.path.expanduser(path)):
        raise error(f"the chats {str(path)!r} do not exist", "give the path of a JSON Lines file")
    with _reading(found := _found(source)):
        description, text = _opener(found)[1]()
    return chat_samples(Path(path).expanduser(), Text(text), _chosen_context(context, description.longest_context))


def source_files(source: str) -> list[str]:
    with _reading(path := _found(source)):
        return _opener(path)[0]


def _check_options(weights: object, context: object) -> None:
    if not isinstance(weights, str | None) or weights not in _BITS:
        raise error(f"weights is {weights!r}", "give 'int8' or 'int4', or leave it out to keep the file's precision")
    if context is not None and not is_count(context):
        raise error(f"context is {context!r}", "give a whole number of tokens, such as 2048")
    if absent := [name for name in ("tokenizers", "jinja2") if find_spec(name) is None]:
        raise _lacking(absent)


def _is_genai(path: str) -> bool:
    return os.path.isfile(os.path.join(path, CONFIG_NAME))


def _lacking(packages: list[str]) -> Exception:
    return error(f"generating text needs {quoted(packages)}", "pip install 'dunnock[generate]'")


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except KeyError as failure:
        raise error(f"the settings of {path!r} lack {failure}", "download or convert the model again") from None
    except (TypeError, ValueError, AttributeError, IndexError, ZeroDivisionError) as failure:
        raise damaged(path, f"a setting cannot be used: {failure}") from failure
    except OSError as failure:
        raise error(f"{failure.filename or path!r} cannot be read ({failure.strerror})", "check the path") from None


def _found(source: str | os.PathLike[str]) -> str:
    if not isinstance(source, str | os.PathLike):
        raise error(
            f"a language model cannot be loaded from a {type(source).__name__}", "give a path, or hf://owner/repo"
        )
    if isinstance(source, str) and source.startswith(HUB_PREFIX) and not source.lower().endswith(".gguf"):
        return _downloaded_folder(source)
    if not os.path.exists(path := str(locate(source))):
        raise error(f"{path!r} does not exist", "give a .gguf file, a model's folder, or hf://owner/repo")
    return path


def _downloaded_folder(address: str) -> str:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class LateBar(tqdm):
        """Files that are already here show no progress."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"delay": 1, "leave": False})  # type: ignore[no-untyped-call]

    place = parse_address(address)

    def fetch(patterns: list[str]) -> str:
        inner = "".join(f"{part}/" for part in place.path.split("/") if part)
        with reaching_the_hub(address):
            # A star matches slashes too, so deeper folders are left out by name.
            options = {"allow_patterns": [inner + each for each in patterns], "ignore_patterns": [f"{inner}*/*"]}
            root = snapshot_download(
                place.repo_id, repo_type=place.repo_type, revision=place.revision, tqdm_class=LateBar, **options
            )  # type: ignore[call-overload]
            return os.path.join(root, inner)

    folder = fetch(_HUB_FILES[:2])
    if _is_genai(folder):
        return fetch(["*.onnx*"])
    _check_is_model(folder, address)
    with _reading(address):
        folders.check_config(folders.read_json(folder, "config.json"))  # Before gigabytes are fetched.
    return fetch(_HUB_FILES[2:])


def _check_is_model(folder: str, shown: str) -> None:
    if not os.path.isfile(os.path.join(folder, "config.json")):
        raise error(f"{shown!r} holds no config.json", "give a model's own folder, or name its .gguf file in full")


def _chosen_context(context: int | None, longest: int) -> int:
    if context is not None and context > longest:
        raise error(f"context is {context}, but the model was trained for {longest} tokens", f"give at most {longest}")
    return int(context or min(longest, _USUAL_CONTEXT))


def _load_genai(folder: str, weights: str | None, context: int | None, threads: int | None) -> LanguageModel:
    if weights is not None:
        raise error("an onnxruntime-genai folder runs in the precision that it was built in", "leave out weights")
    settings = folders.read_json(folder, CONFIG_NAME)["model"]
    text, length = folders.folder_text(folder, settings), _chosen_context(context, settings["context_length"])
    return LanguageModel(GenaiDecoder(folder, settings, length, threads), Text(text), length)


def _opener(path: str) -> tuple[list[str], Callable[[], tuple[Description, TextSettings]]]:
    """The files that a model's program and text follow from, and what reads them."""
    if _is_genai(path):
        remedy = "give the model's folder of safetensors, or its GGUF file"
        raise error("an onnxruntime-genai folder can neither be trained nor take adapters", remedy)
    if os.path.isdir(path):
        _check_is_model(path, path)
        names = "config.json", *folders.TEXT_FILES, *folders.weight_files(path)
        files = [file for name in names if os.path.isfile(file := os.path.join(path, name))]
        return files, lambda: (
            folders.describe_folder(path),
            folders.folder_text(path, folders.read_json(path, "config.json")),
        )

    def read() -> tuple[Description, TextSettings]:
        if find_spec("gguf") is None:
            raise _lacking(["gguf"])
        from dunnock.generate.gguf_files import GgufFile

        file = GgufFile(path)
        return file.description(), file.text()

    return [path], read


def _no_module() -> NoReturn:
    raise AssertionError("a language model's graph is built from its description")


def _load_described(
    path: str, weights: str | None, context: int | None, threads: int | None, adapters: Path | None
) -> LanguageModel:
    paths, read = _opener(path)
    files = UncopiedFiles(user_cache(), paths if adapters is None else [*paths, str(adapters)])
    recipe = Recipe(_no_module, files, f"generate {weights} {context and int(context)}")
    store = ProgramStore(recipe, ("cpu",), checked_options(threads, "float32"), {})

    @young_collections_only()
    def draft() -> tuple[CompiledGraph, tuple[int, TextSettings]]:
        from dunnock.formats.adapters import read_adapters
        from dunnock.generate.graph import decoder_graph

        description, text = read()
        length = _chosen_context(context, description.longest_context)
        cache_bytes = 2 * description.layers * description.key_heads * description.head_size * length * 2
        check_fits("the key-value cache", cache_bytes)
        graph = decoder_graph(
            description, _BITS[weights], length, None if adapters is None else read_adapters(adapters)
        )
        files.check_unchanged()
        return CompiledGraph(graph, store.backends, is_draft=True), (length, text)

    compiled, (length, text) = store.find("decoder") or store.compile("decoder", draft)
    return LanguageModel(CachedDecoder(compiled, length), Text(text), length)
