"""Finds the elements of a strided tensor."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from dunnock.ir import dims
from dunnock.ir.dims import Dim


def unflatten(flat: Dim, extents: Sequence[Dim]) -> list[Dim]:
    """The coordinates of the element at `flat`, which must lie within `extents`."""
    quotients = [flat // dims.product(extents[axis + 1 :]) for axis in range(len(extents))]
    return [inner - outer * extent for outer, inner, extent in zip([0, *quotients], quotients, extents)]


@dataclass(frozen=True)
class Axes:
    """Strided axes, as few as can describe the same walk through memory."""

    extents: tuple[Dim, ...] = ()
    strides: tuple[Dim, ...] = ()

    @staticmethod
    def of(extents: Iterable[Dim], strides: Iterable[Dim]) -> Axes:
        merged: list[tuple[Dim, Dim]] = []
        for extent, stride in zip(extents, strides):
            if merged and merged[-1][1] == extent * stride:
                merged[-1] = (merged[-1][0] * extent, stride)
            elif extent != 1:
                merged.append((extent, stride))
        return Axes(*zip(*merged))

    @property
    def size(self) -> Dim:
        return dims.product(self.extents)

    def offset(self, flat: Dim) -> Dim:
        return self.offset_at(unflatten(flat, self.extents))

    def offset_at(self, coordinates: Sequence[Dim]) -> Dim:
        return sum(coordinate * stride for coordinate, stride in zip(coordinates, self.strides))

    def split_last(self) -> tuple[Axes, Dim, Dim]:
        """The other axes, and the extent and stride of the last."""
        if not self.extents:
            return self, 1, 1
        return Axes(self.extents[:-1], self.strides[:-1]), self.extents[-1], self.strides[-1]
