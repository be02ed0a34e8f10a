"""Gathers a data set's samples into batches."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol, TypeAlias

import numpy as np

from dunnock.ir.errors import error, quoted
from dunnock.ir.types import Array, TensorType


class Indexed(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> tuple[Any, Any]: ...


Dataset: TypeAlias = Iterable[tuple[Any, Any]] | Indexed
"""Samples of (inputs, label). The inputs are a dict of arrays, or one array for a model with one input."""


def check_dataset(name: str, dataset: Any) -> None:
    if isinstance(dataset, Iterator):
        raise error(
            f"{name} is a {type(dataset).__name__}, which can be read only once",
            "give a list of its samples, or an object whose __iter__ starts again",
        )
    if isinstance(dataset, str | bytes | Mapping) or not (isinstance(dataset, Iterable) or _is_indexed(dataset)):
        raise error(f"{name} is a {type(dataset).__name__}", "give a list, or other re-iterable, of (inputs, label)")


def _is_indexed(dataset: Any) -> bool:
    return hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")


def length_of(dataset: Any) -> int | None:
    return len(dataset) if hasattr(dataset, "__len__") else None


def classes_of(dataset: Any) -> list[str] | None:
    """The names of its classes, if it has them where torchvision's data sets do."""
    classes = getattr(dataset, "classes", None)
    return list(map(str, classes)) if isinstance(classes, list | tuple) else None


def samples_of(dataset: Any, skipped: int = 0, rng: np.random.Generator | None = None) -> Iterator[tuple[int, Any]]:
    """Each with its number. `rng` shuffles a data set that has a length and can be indexed."""
    if not _is_indexed(dataset):
        return itertools.islice(enumerate(dataset), skipped, None)
    order = range(len(dataset)) if rng is None else map(int, rng.permutation(len(dataset)))
    return ((number, dataset[number]) for number in itertools.islice(order, skipped, None))


def batches_of(
    samples: Iterator[tuple[int, Any]], size: int, types: Mapping[str, TensorType]
) -> Iterator[tuple[list[int], dict[str, Array], list[Any]]]:
    """The samples' numbers, their stacked inputs and their labels. The last batch may be short."""
    while group := list(itertools.islice(samples, size)):
        numbers = [number for number, _ in group]
        inputs, labels = zip(*(_checked(number, sample, types) for number, sample in group))
        yield numbers, {name: _stacked(name, [each[name] for each in inputs], numbers) for name in types}, list(labels)


def _checked(number: int, sample: Any, types: Mapping[str, TensorType]) -> tuple[dict[str, Array], Any]:
    if not isinstance(sample, tuple | list) or len(sample) != 2:
        raise error(f"sample {number} is not a pair", "make each sample (inputs, label)")
    inputs, label = sample
    if not isinstance(inputs, Mapping) and len(types) == 1:
        inputs = dict.fromkeys(types, inputs)
    if not isinstance(inputs, Mapping) or inputs.keys() != types.keys():
        given = quoted(inputs) if isinstance(inputs, Mapping) else "one array"
        raise error(f"sample {number} has the inputs {given}", f"give a dict with the keys {quoted(types)}")
    arrays = {name: np.asarray(array) for name, array in inputs.items()}
    # A sample may come as the model takes it, in a batch of one.
    return {n: a[0] if a.ndim == types[n].rank and a.shape[:1] == (1,) else a for n, a in arrays.items()}, label


def _stacked(name: str, arrays: list[Array], numbers: list[int]) -> Array:
    for number, array in zip(numbers, arrays):
        if array.shape != arrays[0].shape:
            raise error(
                f"input {name!r} has the shape {list(arrays[0].shape)} in sample {numbers[0]}, "
                f"but {list(array.shape)} in sample {number}",
                "pad or resize the samples to one shape",
            )
    return np.stack(arrays)
