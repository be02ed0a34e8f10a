"""Reads training data: a folder of pictures for each class, an .npz, or a CSV."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from dunnock import TensorInfo
from dunnock.cli.data.arrays import read_arrays
from dunnock.cli.data.csv_columns import in_order_of
from dunnock.cli.data.csv_files import Table, read_table
from dunnock.cli.data.image_preprocessing import PictureFitter
from dunnock.cli.data.pictures import check_picture, holds_picture, open_picture
from dunnock.cli.printing import format_shape
from dunnock.ir.errors import error, quoted
from dunnock.ir.types import Array

_LABEL_KEYS = ("labels", "label", "y", "targets", "target")
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}


@dataclass(frozen=True)
class LabelledData:
    """Samples that are read when they are asked for. `labels` are numbers, or the names of classes."""

    read: Callable[[int], Mapping[str, Array]]
    labels: Array
    places: Array
    """Those of the file's samples that belong to this set."""
    table: Table | None = None
    """The CSV file that they came from."""
    classes: list[str] | None = None
    """The names that the labels stand for, once they are numbered. A checkpoint records them."""

    _is_fixed = True
    """Tells a trainer that a sample is the same in every epoch."""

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
            if self.labels.dtype.kind == "U":
                raise error("the validation data names its classes, but the training data numbers them", "name both")
            return self
        # A CSV's 7 is read as 7.0, and is the class of a folder called 7.
        given = [f"{label:.15g}" if isinstance(label, float) else str(label) for label in _flat(self.labels).tolist()]
        numbers = {name: number for number, name in enumerate(names)}
        if unknown := sorted(set(given) - numbers.keys()):
            raise error(f"the classes {quoted(unknown[:5])} are not in the training data", "give both the same classes")
        return replace(self, labels=np.array([numbers[label] for label in given]), classes=list(names))

    def split(self, share: float, seed: int) -> tuple[LabelledData, LabelledData]:
        """The rest, and a random `share` of the samples."""
        order, count = np.random.default_rng(seed).permutation(self.places), math.ceil(share * len(self))
        return replace(self, places=np.sort(order[count:])), replace(self, places=np.sort(order[:count]))


def _flat(labels: Array) -> Array:
    """A column of labels as a row of them."""
    return labels.reshape(-1) if labels.size == len(labels) else labels


def read_data(
    path: Path,
    inputs: Sequence[TensorInfo],
    fitter: PictureFitter,
    label: str | None,
    like: LabelledData | None = None,
) -> LabelledData:
    """`like` is the training set, to whose named columns those of a validation file are matched."""
    path = path.expanduser()
    if path.is_dir():
        return _from_folders(path, _only(inputs, "a folder of pictures"), fitter)
    if path.suffix.lower() == ".npz":
        return _from_archive(path, inputs, label)
    if path.suffix.lower() not in (".csv", ".tsv", ".txt"):
        cause = "is not a folder, an .npz or a .csv" if path.exists() else "does not exist"
        raise error(f"the data {str(path)!r} {cause}", "give a folder with a folder for each class, or such a file")
    return _from_csv(path, _only(inputs, "a CSV"), label, None if like is None else like.table)


def _only(inputs: Sequence[TensorInfo], kind: str) -> TensorInfo:
    if len(inputs) != 1:
        raise error(f"{kind} feeds one input, but the model has {quoted(i.name for i in inputs)}", "give an .npz")
    return inputs[0]


def _from_csv(path: Path, info: TensorInfo, label: str | None, like: Table | None) -> LabelledData:
    if not all(isinstance(extent, int) for extent in info.shape[1:]):
        raise error(f"a row cannot be fitted to the shape {format_shape(info.shape)}", "give its sizes with --shape")
    shape = tuple(map(int, info.shape[1:]))
    label_title = like.titles[like.label_column] if like and like.titles else ""
    table = read_table(path, math.prod(shape), label, label_title, "f" if info.dtype == np.float32 else "d")
    features = table.features if like is None else in_order_of(like, table, path)
    return replace(_from_arrays(path, {info.name: features.reshape(-1, *shape)}, table.labels, [info]), table=table)


def _files_under(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Follows links, except back up. Unlike `glob`, it fails on a folder that it cannot read."""
    above |= {folder.resolve()}
    for entry in folder.iterdir():
        # macOS leaves __MACOSX in archives, and files that start with ._ on other disks.
        if entry.name.startswith((".", "__MACOSX")) or entry.name == "lost+found":
            continue
        if not entry.is_dir():
            yield entry
        elif entry.resolve() not in above:
            yield from _files_under(entry, above)


def _from_folders(root: Path, info: TensorInfo, fitter: PictureFitter) -> LabelledData:
    try:
        found = [file for file in _files_under(root) if file.parent != root and holds_picture(file)]
    except OSError as failure:
        raise error(f"cannot read {failure.filename!r}: {failure.strerror}", "allow that, or move it away") from None
    files = sorted(file.relative_to(root).parts for file in found)
    if len(classes := {parts[0] for parts in files}) < 2:
        raise error(
            f"{str(root)!r} has {len(classes)} folder(s) with pictures in them",
            "give it a folder for each of at least two classes, as in cats/1.jpg and dogs/1.jpg",
        )
    if {name.casefold() for name in classes} <= _SPLITS and all(len(parts) > 2 for parts in files):
        raise error(
            f"the folders {quoted(sorted(classes))} of {str(root)!r} look like a split, and not like classes",
            "give one as the data and another to --validation, or if they are classes, rename one",
        )
    if fitter.follows_pictures(info.name):
        sizes = {open_picture(str(file)).size: file for file in sorted(found)}
        if len(sizes) > 1:
            cause = f"the model leaves the size of {info.name!r} open, and the pictures differ in size"
            example = ",".join(str(extent if isinstance(extent, int) else 224) for extent in (1, *info.shape[1:]))
            raise error(
                f"{cause}: {quoted(map(str, list(sizes.values())[:2]))}",
                f"choose one, as in --shape {info.name}={example}",
            )
    for file in found:
        check_picture(str(file))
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
    labels = arrays[keys[0]]
    for key in keys[1:]:
        if arrays[key].shape[:1] == labels.shape[:1] and not np.array_equal(arrays[key], labels):
            raise error(
                f"the labels of {str(path)!r} could be {keys[0]!r} or {key!r}", "choose one with --label-column"
            )
    return _from_arrays(path, {name: arrays[name] for name in names}, labels, inputs)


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
    labels = _as_labels(path, labels)
    return LabelledData(lambda at: {name: each[at] for name, each in arrays.items()}, labels, np.arange(len(labels)))


def _as_labels(path: Path, labels: Array) -> Array:
    """One name for each sample, or numbers that the loss can hold."""
    if labels.dtype.kind in "SU" and labels.size == len(labels):
        return _flat(labels if labels.dtype.kind == "U" else np.char.decode(labels, "utf-8", "surrogateescape"))
    if labels.dtype.kind not in "biuf":
        raise error(
            f"the labels of {str(path)!r} are {labels.dtype}{format_shape(labels.shape)}",
            "give real numbers, or one name for each sample",
        )
    with np.errstate(over="ignore"):
        wrong = np.argwhere(~np.isfinite(labels.astype(np.float32)))
    if len(wrong):
        raise error(
            f"sample {wrong[0][0]} of {str(path)!r} has the label {labels[tuple(wrong[0])]}",
            "give finite numbers that fit float32, or remove that sample",
        )
    return labels


def _as_input(path: Path, array: Array, info: TensorInfo) -> Array:
    """In the input's type, where that loses nothing but a float's last digits, and with its axes of 1."""
    if array.dtype.kind in "biuf" and array.dtype != info.dtype:
        with np.errstate(invalid="ignore", over="ignore"):
            converted = array.astype(info.dtype)
        if "float" in info.dtype.name:
            is_lost = np.isfinite(converted) != np.isfinite(array)
            remedy = "scale them down"
        else:
            is_lost = converted != array
            remedy = "give whole numbers in its range, quantised as the model expects"
        if is_lost.any():
            cause = f"{str(path)!r} has numbers that the {info.dtype} input {info.name!r} cannot hold"
            raise error(f"{cause}, such as {array.flat[is_lost.argmax()]}", remedy)
        array = converted
    sample = info.shape[1:]
    if [extent for extent in sample if extent != 1] == [extent for extent in array.shape[1:] if extent != 1]:
        return array.reshape(len(array), *map(int, sample))
    return array
