"""Reads training data: a folder of pictures for each class, an .npz, or a CSV."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from dunnock import TensorInfo
from dunnock.cli.arrays import read_arrays
from dunnock.cli.fitting import PictureFitter
from dunnock.cli.pictures import is_picture
from dunnock.cli.printing import format_shape
from dunnock.cli.tables import read_table
from dunnock.ir.errors import error, quoted
from dunnock.ir.types import Array

_LABEL_KEYS = ("labels", "label", "y", "targets", "target")


@dataclass(frozen=True)
class LabelledData:
    """Samples that are read when they are asked for. `labels` are numbers, or the names of classes."""

    read: Callable[[int], Mapping[str, Array]]
    labels: Array
    places: Array
    """Those of the file's samples that belong to this set."""

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: int) -> tuple[Mapping[str, Array], Any]:
        return self.read(self.places[index]), self.labels[self.places[index]]

    def class_names(self) -> list[str] | None:
        """In alphabetical order, or by value where all are numbers."""
        if self.labels.dtype.kind != "U":
            return None
        names = sorted(set(self.labels.tolist()))
        return sorted(names, key=int) if all(map(str.isdecimal, names)) else names

    def numbered(self, names: Sequence[str] | None) -> LabelledData:
        if names is None:
            return self
        numbers = {name: number for number, name in enumerate(names)}
        if unknown := sorted(set(map(str, self.labels.tolist())) - numbers.keys()):
            raise error(f"the classes {quoted(unknown[:5])} are not in the training data", "give both the same classes")
        return replace(self, labels=np.array([numbers[str(label)] for label in self.labels.tolist()]))

    def split(self, share: float, seed: int) -> tuple[LabelledData, LabelledData]:
        """The rest, and a random `share` of the samples."""
        order, count = np.random.default_rng(seed).permutation(self.places), math.ceil(share * len(self))
        return replace(self, places=np.sort(order[count:])), replace(self, places=np.sort(order[:count]))


def read_data(path: Path, inputs: Sequence[TensorInfo], fitter: PictureFitter, label: str | None) -> LabelledData:
    path = path.expanduser()
    if path.is_dir():
        return _from_folders(path, _only(inputs, "a folder of pictures"), fitter)
    if path.suffix.lower() == ".npz":
        return _from_archive(path, inputs, label)
    if path.suffix.lower() not in (".csv", ".tsv", ".txt"):
        cause = "is not a folder, an .npz or a .csv" if path.exists() else "does not exist"
        raise error(f"the data {str(path)!r} {cause}", "give a folder with a folder for each class, or such a file")
    info = _only(inputs, "a CSV")
    if not all(isinstance(extent, int) for extent in info.shape[1:]):
        raise error(f"a row cannot be fitted to the shape {format_shape(info.shape)}", "give its sizes with --shape")
    shape = tuple(map(int, info.shape[1:]))
    table = read_table(path, math.prod(shape), label)
    return _from_arrays(path, {info.name: table.features.reshape(-1, *shape)}, table.labels, inputs)


def _only(inputs: Sequence[TensorInfo], kind: str) -> TensorInfo:
    if len(inputs) != 1:
        raise error(f"{kind} feeds one input, but the model has {quoted(i.name for i in inputs)}", "give an .npz")
    return inputs[0]


def _from_folders(root: Path, info: TensorInfo, fitter: PictureFitter) -> LabelledData:
    found = (file.relative_to(root).parts for file in root.glob("*/**/*") if is_picture(file.name))
    # macOS leaves __MACOSX in archives, and files that start with ._ on other disks.
    files = sorted(parts for parts in found if not any(part.startswith((".", "__MACOSX")) for part in parts))
    if len(classes := {parts[0] for parts in files}) < 2:
        raise error(
            f"{str(root)!r} has {len(classes)} folder(s) with pictures in them",
            "give it a folder for each of at least two classes, as in cats/1.jpg and dogs/1.jpg",
        )
    labels = np.array([parts[0] for parts in files])
    return LabelledData(
        lambda at: {info.name: fitter(info.name, str(root.joinpath(*files[at])))}, labels, np.arange(len(files))
    )


def _from_archive(path: Path, inputs: Sequence[TensorInfo], label: str | None) -> LabelledData:
    arrays, names = read_arrays(str(path)), [info.name for info in inputs]
    if not isinstance(arrays, dict):
        raise error(f"{str(path)!r} holds one array with no name", "write it with numpy.savez")
    keys = [key for key in ([label] if label else _LABEL_KEYS) if key in arrays and key not in names]
    others = [key for key in arrays if key not in keys[:1]]
    if len(names) == len(others) == 1:
        arrays[names[0]] = arrays[others[0]]
    if not keys or not arrays.keys() >= set(names):
        raise error(
            f"{str(path)!r} holds {quoted(arrays)}",
            f"give it an array for each of {quoted([*names, label or 'labels'])}",
        )
    return _from_arrays(path, {name: arrays[name] for name in names}, arrays[keys[0]], inputs)


def _from_arrays(path: Path, arrays: dict[str, Array], labels: Array, inputs: Sequence[TensorInfo]) -> LabelledData:
    for info in inputs:
        array = arrays[info.name]
        if array.shape[:1] != labels.shape[:1] or not array.size or not array.ndim:
            sizes = f"{info.name!r} is {format_shape(array.shape)} and the labels {format_shape(labels.shape)}"
            raise error(
                f"in {str(path)!r}, {sizes}",
                "give both a first axis with one place for each sample",
            )
        arrays[info.name] = _as_input(path, array, info)
    return LabelledData(lambda at: {name: each[at] for name, each in arrays.items()}, labels, np.arange(len(labels)))


def _as_input(path: Path, array: Array, info: TensorInfo) -> Array:
    """In the input's type, where that loses nothing but a float's last digits, and with its axes of 1."""
    if array.dtype.kind in "biuf" and array.dtype != info.dtype:
        with np.errstate(invalid="ignore"):
            converted = array.astype(info.dtype)
        if info.dtype.kind != "f" and not np.array_equal(converted, array):
            raise error(
                f"{str(path)!r} has numbers that the {info.dtype} input {info.name!r} cannot hold",
                "give whole numbers in its range, quantised as the model expects",
            )
        array = converted
    sample = info.shape[1:]
    if [extent for extent in sample if extent != 1] == [extent for extent in array.shape[1:] if extent != 1]:
        return array.reshape(len(array), *map(int, sample))
    return array
