"""Opens the model of a command, as its options ask."""

from __future__ import annotations

import ast
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from dunnock.api.loading import load_for, model_files
from dunnock.api.model import Model, recipe_of
from dunnock.backends.cache import Cache, user_cache
from dunnock.cli.data.arrays import read_arrays, split_argument
from dunnock.cli.options import parse_shapes
from dunnock.ir.errors import error
from dunnock.ir.types import Array

T = TypeVar("T")


def open_model(
    source: str,
    *,
    signature: str | None,
    weights: str | None,
    shapes: Sequence[str] | None,
    values: Sequence[str] | None,
    states: Sequence[str] | None,
    tensors: Sequence[str] | None = None,
    is_other_form: bool = False,
    cache: Cache | None = None,
) -> tuple[Model, dict[str, tuple[int, ...]]]:
    """The model, and the shapes that `--shape` gives to the inputs that it still has.

    Another form of a model may have been saved with its values fixed and its state kept, so it takes what applies.
    """
    given = parse_shapes(shapes)
    model = load_for(cache or user_cache(), source, signature, weights)
    names = [info.name for info in model.inputs]
    texts = _pairs("--value", "sr=16000", values, names)
    pairs = _pairs("--state", "state=stateN", states, names)
    if is_other_form:
        given = _only(names, given)
        texts = _only(names, texts)
        pairs = _only(names, pairs)
    fixed = {name: _value(model, name, text) for name, text in texts.items()}
    model = model.specialize(shapes=_only(fixed, given), values=fixed)
    given = {name: shape for name, shape in given.items() if name not in fixed}
    if tensors:
        model = model.with_outputs([*tensors, *pairs.values()])
    if _needs_shapes(model, pairs):
        model = model.specialize(shapes=given)
    if pairs:
        model = model.specialize(shapes=_only(pairs, given)).with_state(pairs)
    return model, {name: shape for name, shape in given.items() if name not in pairs}


def _only(names: Container[str], entries: Mapping[str, T]) -> dict[str, T]:
    return {name: entry for name, entry in entries.items() if name in names}


def _needs_shapes(model: Model, states: Mapping[str, str]) -> bool:
    """Otherwise dimensions stay dynamic, so that a file that is written takes other sizes too."""
    extents = (extent for info in model.inputs if info.name in states for extent in info.shape or ())
    return not recipe_of(model).outline.is_whole or any(isinstance(extent, str) for extent in extents)


def _pairs(option: str, example: str, texts: Sequence[str] | None, names: Sequence[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts or ():
        name, rest = split_argument(text, names)
        if name is None:
            raise error(
                f"{option} takes an input's name and an equals sign, but got {text!r}",
                f"write it as in {option} {example}",
            )
        if name in pairs:
            raise error(f"{option} is given twice for {name!r}", "give it once for each input")
        pairs[name] = rest
    return pairs


def _value(model: Model, name: str, text: str) -> Any:
    """An `.npy` file, the text itself for an input of text, or else numbers with commas and brackets."""
    if text.lower().endswith(".npy"):
        return read_arrays(text)
    declared = next((info for info in model.inputs if info.name == name), None)
    if declared is None or declared.dtype == object:  # `specialize` tells of a wrong name.
        return text
    try:
        value = ast.literal_eval(text.strip().title())  # So that true is Python's True.
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        raise error(
            f"--value takes numbers, true or false, or an .npy file for {name!r}, but got {text!r}",
            f"write it as in --value {name}=16000, --value {name}=1,2,3 or --value {name}=file.npy",
        ) from None
    return [value] if declared.shape is not None and len(declared.shape) == 1 and np.isscalar(value) else value


def sample_inputs(model: Model, shapes: Sequence[str] | None, values: Sequence[str] | None) -> dict[str, Array] | None:
    """What `--value` gives, and zeros for the rest. None unless the options settle every shape."""
    given, texts = parse_shapes(shapes), _pairs("--value", "sr=16000", values, [info.name for info in model.inputs])
    sample = {}
    for info in model.inputs:
        shape: Any = given.get(info.name, info.shape)
        if info.name in texts:
            sample[info.name] = np.asarray(_value(model, info.name, texts[info.name]), info.dtype)
        elif info.is_sequence or shape is None or not all(isinstance(extent, int) for extent in shape):
            return None
        else:
            sample[info.name] = np.zeros(shape, info.dtype)
    return sample


def files_read(source: str, weights: str | None, values: Sequence[str] | None) -> Iterator[Path]:
    """Those that `open_model` reads, which a command must not overwrite."""
    yield from model_files(source, weights)
    yield from (Path(text.partition("=")[2]) for text in values or () if text.lower().endswith(".npy"))
