"""Block-wise matrices: from GGUF's block formats, and from floats."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from dunnock.generate.description import Blocks, Description, Matrix
from dunnock.ir.types import FLOAT16, FLOAT32, INT8, UINT8, Array

BLOCK = 32
_CHUNK_BLOCKS = 1 << 11
"""Searched together, so that the search stays in the cache."""
_INT4_PEAK_LEVELS = (8, 7, 7.5, 8.5, 9)
"""Where a block's largest weight may land before it is rounded and clamped. Q4_0 always takes the first."""


def _halves(records: Array, start: int) -> Array:
    return np.ascontiguousarray(records[:, start : start + 2]).view(FLOAT16).astype(FLOAT32)


def _fields(records: Array, run: int, bits: int) -> Array:
    """Each run of bytes gives all its lowest fields, then all the next ones, and so on."""
    shifts = np.arange(0, 8, bits, dtype=UINT8)[:, None]
    return np.asarray(records.reshape(len(records), -1, 1, run) >> shifts & 2**bits - 1).reshape(len(records), -1)


def _five_bits(records: Array, start: int) -> Array:
    high = np.unpackbits(records[:, start : start + 4], 1, bitorder="little")
    return np.asarray(_fields(records[:, start + 4 :], 16, 4) | high << 4)


def _sub_scales(records: Array) -> tuple[Array, Array]:
    """Q4_K and Q5_K give each of their 8 blocks a 6-bit scale and a 6-bit minimum."""
    scales, minimums, shared = records[:, 4:8], records[:, 8:12], records[:, 12:16]
    scales = np.concatenate([scales & 63, shared & 15 | scales >> 6 << 4], 1)
    minimums = np.concatenate([minimums & 63, shared >> 4 | minimums >> 6 << 4], 1)
    return _halves(records, 0) * scales, -_halves(records, 2) * minimums


_FORMATS: dict[str, tuple[int, int, Callable[[Array], tuple[Array, Array, Array | int]]]] = {
    "Q4_0": (18, 4, lambda x: (_fields(x[:, 2:], 16, 4), _halves(x, 0), 8)),
    "Q4_1": (20, 4, lambda x: (_fields(x[:, 4:], 16, 4), _halves(x, 0), _halves(x, 2))),
    "Q5_0": (22, 8, lambda x: (_five_bits(x, 2), _halves(x, 0), 16)),
    "Q5_1": (24, 8, lambda x: (_five_bits(x, 4), _halves(x, 0), _halves(x, 2))),
    "Q8_0": (34, 8, lambda x: (x[:, 2:] ^ np.uint8(128), _halves(x, 0), 128)),
    "Q4_K": (144, 4, lambda x: (_fields(x[:, 16:], 32, 4), *_sub_scales(x))),
    "Q5_K": (176, 8, lambda x: (_fields(x[:, 48:], 32, 4) | _fields(x[:, 16:48], 32, 1) << 4, *_sub_scales(x))),
    "Q6_K": (
        210,
        8,
        lambda x: (
            _fields(x[:, :128], 64, 4) | _fields(x[:, 128:192], 32, 2) << 4,
            _halves(x, 208) * x[:, 192:208].view(INT8),
            32,
        ),
    ),
}
"""The bytes of a record, the bits that hold a level here, and its levels, scales, and zero point or offsets."""
BLOCK_FORMATS = tuple(_FORMATS)


def _blocks(bits: int, levels: Array, scales: Array, shifts: Array | int, outputs: int) -> Blocks:
    levels, scales = levels.reshape(outputs, -1), scales.reshape(outputs, -1)
    packed = levels[:, ::2] | levels[:, 1::2] << 4 if bits == 4 else levels
    table = np.full((1, 1), shifts, FLOAT32) if isinstance(shifts, int) else shifts.reshape(outputs, -1)
    return Blocks(levels.shape[1] // scales.shape[1], bits, not isinstance(shifts, int), packed, scales, table)


def from_gguf(name: str, rows: Array) -> Blocks:
    """`rows` holds the bytes of each output."""
    size, bits, read = _FORMATS[name]
    return _blocks(bits, *read(rows.reshape(-1, size)), len(rows))


def expanded(matrix: Matrix) -> Array:
    if not isinstance(matrix, Blocks):
        return matrix
    packed = matrix.packed
    levels = np.stack([packed & 15, packed >> 4], -1) if matrix.bits == 4 else packed
    levels, scales, shifts = (
        levels.reshape(*matrix.scales.shape, -1),
        matrix.scales[..., None],
        matrix.shifts[..., None],
    )
    return np.asarray(levels * scales + shifts if matrix.adds_shifts else (levels - shifts) * scales).reshape(
        len(packed), -1
    )


def _inverse(scales: Array) -> Array:
    return np.asarray(np.divide(1, scales, out=np.zeros_like(scales), where=scales != 0))


def _best_int4_scales(blocks: Array) -> Array:
    """Of a few ways to round each block, the one whose best scale leaves the least error. Large weights count more."""
    peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(1)[:, None], 1)
    importance = np.square(blocks)
    importance += importance.mean(1, keepdims=True)
    best, best_gain = peaks / -8, np.zeros_like(peaks)
    for level in _INT4_PEAK_LEVELS:
        levels = np.rint(blocks * (_inverse(peaks) * -level)).clip(-8, 7)
        along, norm = (np.einsum("ij,ij->i", importance * levels, other)[:, None] for other in (blocks, levels))
        scales = along * _inverse(norm)
        best, best_gain = np.where(scales * along > best_gain, scales, best), np.maximum(scales * along, best_gain)
    return np.asarray(best)


def quantized(matrix: Matrix, bits: int) -> Matrix:
    """One that is no wider already, or whose inputs do not fill whole blocks, stays as it is."""
    if isinstance(matrix, Blocks) and matrix.bits <= bits:
        return matrix
    if (real := expanded(matrix)).shape[1] % BLOCK:
        return matrix
    blocks, zero_point = real.reshape(-1, BLOCK), 2 ** (bits - 1)
    levels, scales = np.empty(blocks.shape, UINT8), np.empty((len(blocks), 1), FLOAT32)
    for start in range(0, len(blocks), _CHUNK_BLOCKS):
        part = blocks[own := slice(start, start + _CHUNK_BLOCKS)]
        exact = _best_int4_scales(part) if bits == 4 else np.abs(part).max(1, keepdims=True) / 127
        scales[own] = np.where(np.abs(exact) < np.finfo(FLOAT16).max, exact.astype(FLOAT16), exact)
        levels[own] = np.rint(part * _inverse(scales[own])).clip(-zero_point, zero_point - 1) + zero_point
    return _blocks(bits, levels, scales, zero_point, len(real))


def stacked(matrices: Sequence[Matrix]) -> Matrix | None:
    """One matrix with all their outputs, if they are of one format."""
    blocks = [each for each in matrices if isinstance(each, Blocks)]
    if not blocks:
        return np.concatenate(list(map(expanded, matrices)))
    first = blocks[0]
    if len(blocks) < len(matrices) or any(each[:3] != first[:3] for each in blocks):
        return None
    if not first.adds_shifts and any(each.shifts != first.shifts for each in blocks):
        return None
    packed, scales, shifts = (np.concatenate(parts) for parts in zip(*(each[3:] for each in blocks)))
    return first._replace(packed=packed, scales=scales, shifts=shifts if first.adds_shifts else first.shifts)


def in_halves(description: Description) -> Description:
    """With the rows of queries and keys in Hugging Face's order, so that adapters fit a model in either format."""
    if not description.is_interleaved:
        return description

    def reordered(read: Callable[[], Matrix]) -> Matrix:
        def rows(x: Array) -> Array:
            pairs = (-1, description.head_size // 2, 2, *x.shape[1:])
            return x if x.shape == (1, 1) else x.reshape(pairs).swapaxes(1, 2).reshape(x.shape)

        if isinstance(matrix := read(), Blocks):
            return matrix._replace(packed=rows(matrix.packed), scales=rows(matrix.scales), shifts=rows(matrix.shifts))
        return rows(matrix)

    tensors = {
        name: partial(reordered, read) if ".attn_q." in name or ".attn_k." in name else read
        for name, read in description.tensors.items()
    }
    return description._replace(is_interleaved=False, tensors=tensors)
