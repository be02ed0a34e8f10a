"""Remembers the frozen front's features of each sample, from one epoch to the next."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence

import numpy as np

from dunnock.ir.types import Array, fingerprint
from dunnock.train.batches import Part
from dunnock.train.engine import Engine
from dunnock.train.step import Data

MOST_BYTES = 64 << 20


def _digest(data: Data, row: int) -> bytes:
    digest = hashlib.sha256()
    for name, array in data.items():
        digest.update(ascii((name, array.shape[1:])).encode())
        digest.update(fingerprint(array[row : row + 1]))
    return digest.digest()


def joined(parts: Iterable[Data]) -> list[Data]:
    """Samples of different sizes may have features of one size."""
    groups: dict[object, list[Data]] = defaultdict(list)
    for data in parts:
        groups[tuple((name, array.shape[1:]) for name, array in data.items())].append(data)
    return [
        group[0] if len(group) == 1 else {name: np.concatenate([data[name] for data in group]) for name in group[0]}
        for group in groups.values()
    ]


class FeatureCache:
    """For one data set. A sample is known again by its contents, and one that changes is not kept a second time.

    A data set that `is_fixed` promises not to change, so its samples are not even read again.
    """

    def __init__(self, engine: Engine, dataset: object, most_bytes: int) -> None:
        self._engine = engine
        self._is_fixed = getattr(dataset, "_is_fixed", False) is True
        self._room = 0 if engine.front is None else most_bytes
        self._is_on = self._room > 0
        self._rows: dict[int, tuple[bytes, dict[str, Array]]] = {}
        self._changing: set[int] = set()

    @property
    def settled(self) -> Container[int]:
        return self._rows if self._is_fixed else ()

    def features(self, numbers: Sequence[int], parts: Sequence[Part]) -> list[Data]:
        """Of a batch. `parts` hold those of its samples that are not `settled`."""
        if not self._is_on:
            return joined(self._engine.features(part.data) for part in parts)
        fresh = {number: row for part in parts for number, row in self._computed(part).items()}
        return joined(fresh.get(number) or self._rows[number][1] for number in numbers)

    def _computed(self, part: Part) -> dict[int, Data]:
        missing = {}
        for row, number in enumerate(part.numbers):
            digest = b"" if self._is_fixed or number in self._changing else _digest(part.data, row)
            if number in self._rows and self._rows[number][0] != digest:
                self._room += _bytes_of(self._rows.pop(number)[1])
                self._changing.add(number)
            if number not in self._rows:
                missing[row] = digest
        if not missing:
            return {}
        is_whole = len(missing) == len(part.numbers)
        found = self._engine.features(part.data if is_whole else {n: x[list(missing)] for n, x in part.data.items()})
        rows: dict[int, Data] = {}
        for place, (row, digest) in enumerate(missing.items()):
            number = part.numbers[row]
            rows[number] = own = {name: array[place : place + 1] for name, array in found.items()}
            if number not in self._changing and _bytes_of(own) <= self._room:
                self._room -= _bytes_of(own)
                self._rows[number] = digest, {name: array.copy() for name, array in own.items()}
        return rows


def _bytes_of(row: Data) -> int:
    """With what Python takes for each array."""
    return sum(array.nbytes + 256 for array in row.values())
