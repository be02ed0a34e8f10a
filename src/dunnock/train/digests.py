"""Checksums by which a checkpoint knows the weights and the data that it came from."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass

from dunnock.ir.types import Array, fingerprint
from dunnock.train.objective import LABELS


def checksum(arrays: Iterable[Array], start: int = 0) -> int:
    for array in arrays:
        start = zlib.crc32(fingerprint(array), start)
    return start


def checksum_without(weights: Mapping[str, Array], left_out: Container[str]) -> int:
    return checksum(weights[name] for name in sorted(weights) if name not in left_out)


@dataclass
class Digest:
    """Sums over samples, so their order does not count. `labels` takes each label with its sample's number."""

    samples: int = 0
    labels: int = 0

    def add(self, numbers: Sequence[int], batch: Mapping[str, Array]) -> None:
        for row, number in enumerate(numbers):
            self.samples += checksum(array[row : row + 1] for array in batch.values())
            self.labels += checksum([batch[LABELS][row]], number)

    @staticmethod
    def of(batches: Iterable[tuple[Sequence[int], Mapping[str, Array]]]) -> Digest:
        digest = Digest()
        for numbers, batch in batches:
            digest.add(numbers, batch)
        return digest

    def contradicts(self, read: Callable[[], Digest]) -> bool:
        """Whether `read` gives other data. What changes from one reading to the next, by augmentation, is no sign."""
        first = read()
        if first.samples == self.samples:
            return False
        second = read()
        return second.samples == first.samples or second.labels == first.labels != self.labels
