"""The micro-kernel for floats that are scaled bytes. Its panel is a row of scales, and then the bytes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dunnock.backends.cpu.codegen.builder import Builder
from dunnock.backends.cpu.codegen.memory import Pointer
from dunnock.backends.cpu.codegen.vectors import Vec
from dunnock.backends.cpu.gemm.accumulators import Accumulators, Prefetch
from dunnock.backends.cpu.gemm.micro_kernel import MicroKernel, Packer, Panel
from dunnock.ir.dims import Dim
from dunnock.ir.types import FLOAT32, INT8, Array


def column_scales(weights: Array) -> Array | None:
    """Those by which int8 levels give exactly these [depth, column] weights, as a dynamic-range file's do."""
    # Ordinary weights show it in their first column, which saves reading the rest.
    if np.unique(weights[:, 0]).size > 255:
        return None
    sizes = np.abs(weights)
    nominal = sizes.max(0) / np.float32(127)
    least = np.full_like(nominal, sizes[sizes > 0].min(initial=1))
    scales = np.zeros_like(nominal)
    with np.errstate(all="ignore"):
        for guess in (least, nominal, np.nextafter(nominal, 0), np.nextafter(nominal, np.inf)):
            levels = np.rint(weights / guess)
            scales = np.where(((levels * guess == weights) & (np.abs(levels) <= 127)).all(0), guess, scales)
    return scales if scales.all() else None


@dataclass(frozen=True)
class Int8Weights(MicroKernel):
    step_bytes = INT8.itemsize

    @property
    def header_bytes(self) -> int:
        return FLOAT32.itemsize

    def accumulators(self, k: Builder, rows: int, vectors: int, header: Pointer) -> Accumulators:
        return _ScaledSums(k, rows, vectors, header.of(FLOAT32))

    def scaled_packer(self, weights: Array, scales: Array, panel: Panel) -> Packer:
        return self.packer(np.rint(weights / scales).astype(INT8), panel, header=scales)

    def _fill(self, header: Array, body: Array, weights: Array) -> None:
        body.view(INT8).reshape(weights.shape)[...] = weights


class _ScaledSums(Accumulators):
    def __init__(self, k: Builder, rows: int, vectors: int, scales: Pointer) -> None:
        super().__init__(k, rows, vectors)
        self._scales = scales

    def accumulate(
        self, rows: Sequence[Pointer], stride: Dim, panel: Pointer, depth: Dim, prefetch: Prefetch | None, unroll: int
    ) -> None:
        self._steps(rows, stride, panel.of(INT8), depth, prefetch, unroll)

    def _weights(self, start: Pointer) -> list[Vec]:
        return [levels.convert("sitofp", FLOAT32) for levels in self._load_row(start)]

    def rows(self) -> Iterator[list[Vec]]:
        scales = self._load_row(self._scales)
        return ([total * scale for total, scale in zip(row, scales)] for row in super().rows())
