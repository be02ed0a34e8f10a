"""Gathers a data set's samples into batches."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from dunnock.ir.errors import error, quoted
from dunnock.ir.types import Array, TensorType


class Indexed(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> tuple[Any, Any]: ...


Dataset: TypeAlias = Iterable[tuple[Any, Any]] | Indexed
"""Samples of (inputs, label). The inputs are a dict of arrays, or one array for a model with one input."""


Numbered: TypeAlias = tuple[int, Any]
UNREAD = object()


class Part(NamedTuple):
    """Those samples of a batch that have one shape: their numbers, and their checked inputs and labels."""

    numbers: list[int]
    data: Mapping[str, Array]
    label_names: tuple[str, ...]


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


def samples_of(
    dataset: Any, skipped: int = 0, rng: np.random.Generator | None = None, unread: Container[int] = ()
) -> Iterator[Numbered]:
    """`rng` shuffles a data set that has a length and can be indexed. Its `unread` samples come as `UNREAD`."""
    if not _is_indexed(dataset):
        return itertools.islice(enumerate(dataset), skipped, None)
    order = range(len(dataset)) if rng is None else map(int, rng.permutation(len(dataset)))
    return ((at, UNREAD if at in unread else dataset[at]) for at in itertools.islice(order, skipped, None))


def in_batches(samples: Iterator[Numbered], size: int) -> Iterator[list[Numbered]]:
    """The last may be short."""
    while batch := list(itertools.islice(samples, size)):
        yield batch


def by_shape(
    samples: Iterable[Numbered], types: Mapping[str, TensorType]
) -> Iterator[tuple[list[int], dict[str, Array], Any]]:
    """For each shape among them: the samples' numbers, their stacked inputs and their labels. None is ever padded."""
    groups: dict[object, list[tuple[int, dict[str, Array], Any]]] = defaultdict(list)
    for number, sample in samples:
        inputs, label = _checked(number, sample, types)
        groups[tuple(inputs[name].shape for name in types), _shape_of(label)].append((number, inputs, label))
    firsts = [group[0] for group in groups.values()]
    for first, other in itertools.pairwise(firsts):
        _check_may_differ(first[:2], other[:2], types)
    for group in groups.values():
        numbers, inputs_by_sample, labels = map(list, zip(*group))
        stacked = {name: np.stack([each[name] for each in inputs_by_sample]) for name in types}
        is_named = isinstance(labels[0], Mapping)
        yield numbers, stacked, {name: [each[name] for each in labels] for name in labels[0]} if is_named else labels


def _check_may_differ(
    first: tuple[int, Mapping[str, Array]], other: tuple[int, Mapping[str, Array]], types: Mapping[str, TensorType]
) -> None:
    for name, type in types.items():
        one, two = first[1][name].shape, other[1][name].shape
        if len(one) != len(two) or any(isinstance(n, int) and a != b for n, a, b in zip(type.shape[1:], one, two)):
            raise error(
                f"input {name!r} has the shape {list(one)} in sample {first[0]}, but {list(two)} in sample {other[0]}",
                f"pad or resize the samples to one shape, since the trainer takes {list(type.shape[1:])}",
            )


def _shape_of(label: Any) -> object:
    if isinstance(label, Mapping):
        return frozenset((name, _shape_of(each)) for name, each in label.items())
    return (len(label),) if isinstance(label, list | tuple) else getattr(label, "shape", ())


def unstacked(inputs: Any, labels: Any) -> list[Numbered] | None:
    """The samples of a batch that holds lists of arrays of different shapes. None for any other."""

    def is_ragged(each: Any) -> bool:
        is_listed = isinstance(each, list | tuple) and all(isinstance(x, np.ndarray) for x in each)
        return is_listed and len({x.shape for x in each}) > 1

    columns = [*(labels.values() if isinstance(labels, Mapping) else [labels])]
    if not isinstance(inputs, Mapping) or not any(map(is_ragged, [*inputs.values(), *columns])):
        return None
    if len(counts := {length_of(each) for each in (*inputs.values(), *columns)}) > 1:
        raise error(f"the inputs and labels hold {quoted(map(str, counts))} samples", "give each one for every sample")

    def pick(whole: Any, at: int) -> Any:
        return {name: each[at] for name, each in whole.items()} if isinstance(whole, Mapping) else whole[at]

    return [(at, (pick(inputs, at), pick(labels, at))) for at in range(counts.pop() or 0)]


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
