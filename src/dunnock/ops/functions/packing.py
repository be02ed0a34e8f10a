"""Small codes packed densely into words along the last axis, lowest digit and lowest bit first."""

from __future__ import annotations

from dataclasses import dataclass

from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.types import INT64, UINT8, DType, bit_width
from dunnock.ir.values import Value, apply, cast, constant
from dunnock.ops.primitives.movement import narrow, pad, reshape, unsqueeze
from dunnock.ops.primitives.reduction import reduce


def _numbers(digits: Value, radix: int, size: int, dtype: DType) -> Value:
    """Each run of `size` digits as one number. The last run is filled up with zeros."""
    *rows, length = digits.shape
    count = dims.ceil_div(length, size)
    filled = pad(digits, [0] * digits.rank, [*[0] * len(rows), count * size - length])
    terms = cast(reshape(filled, [*rows, count, size]), dtype) * constant([radix**n for n in range(size)], dtype)
    return reshape(reduce("add", terms, [digits.rank]), [*rows, count])


def _digits(numbers: Value, radix: int, size: int) -> Value:
    """The `size` digits of each number, in a row."""
    shifted = unsqueeze(numbers, [-1]) / constant([radix**n for n in range(size)], numbers.dtype)
    digits = cast(apply("remainder", shifted, radix), UINT8)
    return reshape(digits, [*numbers.shape[:-1], numbers.shape[-1] * size])


@dataclass(frozen=True)
class Packing:
    """Each `group` of codes below `radix` is one number, which takes as many bits as the largest needs."""

    radix: int
    group: int

    @property
    def _bits(self) -> int:
        largest: int = self.radix**self.group - 1
        return largest.bit_length()

    def word_count(self, codes: Dim, word: DType) -> Dim:
        return dims.ceil_div(dims.ceil_div(codes, self.group) * self._bits, bit_width(word))

    def pack(self, codes: Value, word: DType) -> Value:
        bits = _digits(_numbers(codes, self.radix, self.group, INT64), 2, self._bits)
        return _numbers(bits, 2, bit_width(word), word)

    def unpack(self, words: Value, count: Dim) -> Value:
        last, used = words.rank - 1, dims.ceil_div(count, self.group) * self._bits
        bits = narrow(_digits(words, 2, bit_width(words.dtype)), last, 0, used)
        return narrow(_digits(_numbers(bits, 2, self._bits, INT64), self.radix, self.group), last, 0, count)
