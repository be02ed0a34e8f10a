"""The functions of datasets."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, TypeAlias

from dunnock.compat.codes import as_path, failure, member
from dunnock.compat.ml_train.enums import DatasetMode, Error
from dunnock.compat.ml_train.errors import c_function
from dunnock.compat.ml_train.handles import DataPart, Dataset, alive, free
from dunnock.compat.ml_train.parts import entries
from dunnock.formats.nntrainer.description import DATA_KEYS, DATA_PARTS
from dunnock.formats.nntrainer.properties import Properties
from dunnock.ir.errors import Problem, error
from dunnock.ir.types import Array
from dunnock.train.nntrainer.data import Generator, RawFile, Source, check_is_file

Callback: TypeAlias = Callable[[list[Array], list[Array], Any], bool]
PathName: TypeAlias = str | os.PathLike[str]


def source_of(part: DataPart) -> Source:
    def fill(inputs: list[Array], labels: list[Array]) -> bool:
        try:
            is_last = part.callback(inputs, labels, part.user_data)
            if is_last not in (True, False):
                raise TypeError(f"it returned {is_last!r}")
            return bool(is_last)
        except Exception as cause:
            remedy = "fill the flat arrays in place, and return whether the sample is the last"
            raise failure(Error.UNKNOWN, Problem(cause=f"the generator failed: {cause!r}", remedy=remedy)) from cause

    return RawFile(part.properties["path"]) if part.callback is None else Generator(fill)


@c_function
def dataset_create() -> Dataset:
    return Dataset()


@c_function
def dataset_destroy(dataset: Dataset) -> None:
    free(dataset, Dataset).destroy()


@c_function
def dataset_add_file(dataset: Dataset, mode: int, path: PathName) -> None:
    check_is_file(file := as_path(path).absolute())
    part = DataPart(Properties(DATA_KEYS, [("path", str(file))]))
    alive(dataset, Dataset).parts[DATA_PARTS[member(DatasetMode, mode)]] = part


@c_function
def dataset_add_generator(dataset: Dataset, mode: int, callback: Callback, user_data: Any = None) -> None:
    """`callback(inputs, labels, user_data)` fills flat arrays with one sample, and returns whether it is the last."""
    if not callable(callback):
        raise error(f"{callback!r} is no callback", "give a function of inputs, labels and user_data")
    part = DataPart(Properties({"buffer_size": DATA_KEYS["buffer_size"]}), callback, user_data)
    alive(dataset, Dataset).parts[DATA_PARTS[member(DatasetMode, mode)]] = part


@c_function
def dataset_set_property_for_mode(dataset: Dataset, mode: int, *properties: Any) -> None:
    """The word "user_data" is followed by the object itself."""
    name = DATA_PARTS[member(DatasetMode, mode)]
    if (part := alive(dataset, Dataset).parts.get(name)) is None:
        raise error(f"the dataset has no {name} part", "add a file or a generator for it first")
    texts, user_data, rest = [], part.user_data, iter(properties)
    for each in rest:
        if isinstance(each, str) and each.strip().lower() == "user_data":
            user_data = next(rest, None)
        else:
            texts.append(each)
    part.properties.update(entries(tuple(texts)))
    part.user_data = user_data


@c_function
def dataset_set_property(dataset: Dataset, *properties: Any) -> None:
    for name in alive(dataset, Dataset).parts:
        dataset_set_property_for_mode(dataset, DATA_PARTS.index(name), *properties)


def _filled(add: Callable[[Dataset, int, Any], None], *parts: Any) -> Dataset:
    dataset = Dataset()
    for mode, part in zip(DatasetMode, parts):
        if part is not None or mode == DatasetMode.TRAIN:
            add(dataset, mode, part)
    return dataset


def dataset_create_with_file(train: PathName, valid: PathName | None = None, test: PathName | None = None) -> Dataset:
    return _filled(dataset_add_file, train, valid, test)


def dataset_create_with_generator(
    train: Callback, valid: Callback | None = None, test: Callback | None = None
) -> Dataset:
    return _filled(dataset_add_generator, train, valid, test)
