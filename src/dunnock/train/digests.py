"""Checksums by which a checkpoint knows the weights and the data that it came from."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass

from dunnock.backends.pages import drop_if_mapped
from dunnock.ir.types import Array, fingerprint
from dunnock.train.batches import Part


def checksum(arrays: Iterable[Array], start: int = 0) -> int:
    for array in arrays:
        start = zlib.crc32(fingerprint(array), start)
        drop_if_mapped(array)
    return start


def checksum_without(weights: Mapping[str, Array], left_out: Container[str]) -> int:
    return checksum(weights[name] for name in sorted(weights) if name not in left_out)


@dataclass
class Digest:
    """Sums over samples, so their order does not count. `labels` takes each label with its sample's number."""

    samples: int = 0
    labels: int = 0

    def add(self, parts: Iterable[Part]) -> None:
        for part in parts:
            for row, number in enumerate(part.numbers):
                self.samples += checksum(array[row : row + 1] for array in part.data.values())
                self.labels += checksum((part.data[name][row : row + 1] for name in part.label_names), number)

    @staticmethod
    def of(batches: Iterable[Iterable[Part]]) -> Digest:
        digest = Digest()
        for parts in batches:
            digest.add(parts)
        return digest

    def contradicts(self, read: Callable[[], Digest]) -> bool:
        """Whether `read` gives other data. What changes from one reading to the next, by augmentation, is no sign."""
        first = read()
        if first.samples == self.samples:
            return False
        second = read()
        return second.samples == first.samples or second.labels == first.labels != self.labels
