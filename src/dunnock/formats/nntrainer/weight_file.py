"""The `.bin` file: bare floats, and then perhaps Adam's moments and two counters. Only its size tells which."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np

from dunnock.formats.atomic import write_atomically
from dunnock.formats.nntrainer.weights import Weight
from dunnock.ir.errors import error
from dunnock.ir.problems import opening
from dunnock.ir.types import Array

STORED_FLOAT = np.dtype("<f4")
_MARKER = b"adam"
_COUNTERS = struct.Struct("<II")
_CHUNK_FLOATS = 1 << 18


@dataclass
class Progress:
    """The epochs finished, the steps taken, and each trained weight's two moments, where there are any yet."""

    epochs: int = 0
    steps: int = 0
    moments: dict[str, tuple[Array, ...]] = field(default_factory=dict)


def _chunks(stored: Array) -> Iterator[Array]:
    """Views that together are `stored`, in the file's order, so that no whole copy is made."""
    if stored.size <= _CHUNK_FLOATS:
        yield stored
    elif (rows := _CHUNK_FLOATS // math.prod(stored.shape[1:])) == 0:
        for row in stored:
            yield from _chunks(row)
    else:
        yield from (stored[start : start + rows] for start in range(0, len(stored), rows))


def _read_array(file: BinaryIO, weight: Weight, path: Path) -> Array:
    used = weight.zeros()
    for chunk in _chunks(weight.as_stored(used)):
        numbers = np.frombuffer(file.read(chunk.nbytes), STORED_FLOAT)
        if numbers.size < chunk.size or not np.isfinite(numbers).all():
            raise error(f"{str(path)!r} holds NaN or infinity for {weight.name!r}", "use an undamaged weight file")
        chunk[...] = numbers.reshape(chunk.shape)
    return used


def read_weights(
    path: Path, weights: Sequence[Weight], *, with_moments: bool, keep: Callable[[Array], Array] = np.asarray
) -> tuple[dict[str, Array], Progress]:
    """Moments are left out where the file has them for other layers than those that now train."""
    needed = sum(weight.nbytes for weight in weights)
    trained = [weight for weight in weights if weight.is_trained]
    with opening(path):
        size = path.stat().st_size
        if not path.is_file():
            raise error(f"{str(path)!r} is not a plain file", "give the path of a weight file")
        with path.open("rb") as file:
            file.seek(min(needed, size))
            rest = size - needed
            is_marked = file.read(len(_MARKER)) == _MARKER
            moment_bytes = rest - len(_MARKER) - _COUNTERS.size
            is_adam = is_marked and 0 <= moment_bytes <= 2 * needed and moment_bytes % 8 == 0
            if not is_adam and (is_marked or rest not in (0, _COUNTERS.size)):
                raise error(
                    f"{str(path)!r} has {size:,} bytes, but the model's weights take {needed:,}, "
                    "and only the counters and Adam's moments may follow them",
                    "give a whole file that was saved from a model with these layers",
                )
            file.seek(0)
            arrays = {weight.name: keep(_read_array(file, weight, path)) for weight in weights}
            progress = Progress()
            if with_moments and is_adam and moment_bytes == 2 * sum(weight.nbytes for weight in trained):
                file.read(len(_MARKER))
                progress.moments = {w.name: tuple(keep(_read_array(file, w, path)) for _ in range(2)) for w in trained}
            if rest:
                file.seek(size - _COUNTERS.size)
                progress.epochs, progress.steps = _COUNTERS.unpack(file.read(_COUNTERS.size))
    return arrays, progress


def write_weights(
    path: Path,
    weights: Sequence[Weight],
    arrays: Mapping[str, Array],
    progress: Progress,
    *,
    is_adam: bool,
    done: Callable[[Array], None] = lambda _: None,
) -> None:
    """`done` is told of each array once it is written."""

    def floats(weight: Weight, used: Array) -> Iterator[bytes]:
        yield from (chunk.astype(STORED_FLOAT, copy=False).tobytes() for chunk in _chunks(weight.as_stored(used)))
        done(used)

    def pieces() -> Iterator[bytes]:
        for weight in weights:
            yield from floats(weight, arrays[weight.name])
        if is_adam:
            yield _MARKER
            for weight in (weight for weight in weights if weight.is_trained and progress.moments):
                for moment in progress.moments.get(weight.name) or (weight.zeros(),) * 2:
                    yield from floats(weight, moment)
        yield _COUNTERS.pack(progress.epochs % 2**32, progress.steps % 2**32)

    write_atomically(path, pieces())
