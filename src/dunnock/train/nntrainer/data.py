"""Sources of samples. Each fills the rows of one batch, again and again, and drops a last batch that is not full."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from dunnock.ir.errors import error
from dunnock.ir.problems import opening
from dunnock.ir.types import Array
from dunnock.train.nntrainer.shuffling import orders


@dataclass(frozen=True)
class Batch:
    """Each array is [sample, value]."""

    inputs: list[Array]
    labels: list[Array]

    def __len__(self) -> int:
        return len(self.inputs[0])

    def sample(self, row: int) -> tuple[list[Array], list[Array]]:
        return [array[row] for array in self.inputs], [array[row] for array in self.labels]


class Source(Protocol):
    def passes(self, batch: Batch, shuffled_from: int | None) -> Iterator[Iterator[None]]:
        """Passes over the data, each of which yields whenever `batch` is full. Training gives its finished epochs."""


def check_is_file(path: Path) -> int:
    """Gives its size."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise error(f"{str(path)!r} is not a plain file", "give the path of a data file")
    with opening(path), path.open("rb"):
        return path.stat().st_size


@dataclass(frozen=True)
class RawFile:
    """Records of float32: each input, and then each label."""

    path: Path

    def passes(self, batch: Batch, shuffled_from: int | None) -> Iterator[Iterator[None]]:
        record, size = sum(array[0].nbytes for array in (*batch.inputs, *batch.labels)), check_is_file(self.path)
        count, rest = divmod(size, record)
        if rest:
            widths = " and ".join(str(array.shape[1]) for array in (*batch.inputs, *batch.labels))
            cause = f"{str(self.path)!r} has {size:,} bytes, which is no whole number of samples of {record:,}"
            raise error(cause, f"write each sample's inputs and then its labels, as {widths} float32 values")
        if count < len(batch):
            cause = f"{str(self.path)!r} holds {count} sample(s), which is no full batch of {len(batch)}"
            raise error(cause, "give more data, or a smaller batch_size")
        if shuffled_from is None:
            return (self._read(batch, range(count), record) for _ in itertools.count())
        return (self._read(batch, order, record) for order in itertools.islice(orders(count), shuffled_from, None))

    def _read(self, batch: Batch, order: Sequence[int], record: int) -> Iterator[None]:
        with opening(self.path), self.path.open("rb", buffering=0) as file:
            for start in range(0, len(order) - len(batch) + 1, len(batch)):
                for row, number in enumerate(order[start : start + len(batch)]):
                    inputs, labels = batch.sample(row)
                    if os.preadv(file.fileno(), [part.data for part in inputs + labels], number * record) != record:
                        raise error(f"{str(self.path)!r} grew shorter while it was read", "train again")
                yield


@dataclass(frozen=True)
class Generator:
    """`fill` writes one sample into the arrays that it is lent, and says whether that was the last."""

    fill: Callable[[list[Array], list[Array]], bool]

    def passes(self, batch: Batch, shuffled_from: int | None) -> Iterator[Iterator[None]]:
        return (self._generate(batch) for _ in itertools.count())

    def _generate(self, batch: Batch) -> Iterator[None]:
        count, is_last = 0, False
        while not is_last:
            is_last, count = self.fill(*batch.sample(count % len(batch))), count + 1
            if count % len(batch) == 0:
                yield
        if count < len(batch):
            cause = f"the generator gave {count} sample(s), which is no full batch of {len(batch)}"
            raise error(cause, "give more data, or a smaller batch_size")
