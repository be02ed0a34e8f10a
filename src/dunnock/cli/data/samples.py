"""Reads calibration samples from arrays, pictures and folders, a batch at a time."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from dunnock.cli.data.arrays import read_inputs, split_argument
from dunnock.cli.data.image_preprocessing import PictureFitter
from dunnock.cli.data.pictures import is_picture
from dunnock.cli.destinations import is_sample
from dunnock.cli.printing import format_shape
from dunnock.ir.errors import error
from dunnock.ir.types import Array

_Shape = tuple[int | str, ...]


class Samples:
    """Yields batches. `current` names the files of the one in hand, for errors."""

    def __init__(self, arguments: Sequence[str], shapes: Mapping[str, _Shape], fitter: PictureFitter) -> None:
        self._shapes, self._fitter = shapes, fitter
        self._groups = _group(arguments, list(self._shapes))
        self.current: Sequence[str] = ()

    @property
    def files(self) -> list[str]:
        return [split_argument(argument, list(self._shapes))[1] for group in self._groups for argument in group]

    def check_pictures(self) -> None:
        """Fits the first of them, so that an unknown scaling is refused before any work."""
        first = next((group for group in self._groups if any(map(is_picture, group))), ())
        read_inputs(first, list(self._shapes), self._fitter)
        self._fitter.check_scaling_was_used()

    def __iter__(self) -> Iterator[dict[str, Array]]:
        for group in self._groups:
            batches = _split(read_inputs(group, list(self._shapes), self._fitter), self._shapes, group)
            self.current = group
            yield from batches
            self.current = ()


def _group(arguments: Sequence[str], names: Sequence[str]) -> list[Sequence[str]]:
    """Files that are read together. Those given for different inputs pair up in order."""
    files: dict[str | None, list[str]] = {}
    for argument in arguments:
        name, path = split_argument(argument, names)
        files.setdefault(name, []).extend(file if name is None else f"{name}={file}" for file in _files_in(path))
    alone: list[Sequence[str]] = [[file] for file in files.pop(None, [])]
    if len({len(listed) for listed in files.values()}) > 1:
        counts = ", ".join(f"{len(listed)} for {name!r}" for name, listed in files.items())
        raise error(f"the inputs have different numbers of files: {counts}", "give as many for each input")
    return [*alone, *zip(*files.values())]


def _files_in(path: str) -> list[str]:
    folder = Path(os.path.expanduser(path))
    if not folder.is_dir():
        return [path]
    visible = (file for file in folder.rglob("*") if not any(p.startswith(".") for p in file.relative_to(folder).parts))
    files = sorted(str(file) for file in visible if is_sample(file.name))
    if not files:
        raise error(f"the folder {path!r} holds no pictures, and no .npy or .npz files", "give a folder of samples")
    return files


def _split(
    arrays: Mapping[str, Array], shapes: Mapping[str, _Shape], files: Sequence[str]
) -> Iterator[dict[str, Array]]:
    stacks = {name: _as_stack(array, shapes[name]) for name, array in arrays.items()}
    counts = {len(stack) for stack in stacks.values()}
    if len(counts - {1}) > 1:
        sizes = ", ".join(f"{name!r} is {format_shape(array.shape)}" for name, array in arrays.items())
        raise error(f"in {' and '.join(files)} the inputs have different numbers of samples: {sizes}", "give as many")
    # An input that is given once, such as a sampling rate, goes with every sample.
    batches = zip(*(itertools.cycle(stack) for stack in stacks.values())) if stacks else [()]
    return (dict(zip(stacks, batch)) for batch in itertools.islice(batches, max(counts, default=1)))


def _as_stack(array: Array, shape: _Shape) -> Sequence[Array]:
    """The batches in an array: along an extra first axis, or along a first axis that is longer than the model's."""
    if array.ndim == len(shape) + 1:
        return [array[index, ...] for index in range(len(array))]
    if array.ndim == len(shape) > 0 and isinstance(size := shape[0], int) and size > 0:
        if len(array) % size == 0:
            return [array[start : start + size] for start in range(0, len(array), size)]
    elif array.ndim == len(shape) > 1:
        return [array[index : index + 1] for index in range(len(array))]
    return [array]
