"""Random numbers, as a hash of a key and each element's position. They need no state, and no order of evaluation."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from dunnock.ir import dims
from dunnock.ir.dims import Dim, Shape
from dunnock.ir.rules import Checker
from dunnock.ir.runs import COUNT_BITS
from dunnock.ir.types import FLOAT32, FLOAT64, DType, TensorType
from dunnock.ir.values import Composite, Value, apply, cast, constant
from dunnock.ops.primitives.movement import reshape
from dunnock.ops.primitives.sources import Iota

_UINT64 = np.dtype(np.uint64)
# The constants of Steele, Lea and Flood's SplitMix64, with Stafford's thirteenth mixer.
_INCREMENT = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))


@dataclass(frozen=True)
class Random(Composite):
    """Standard uniform or normal numbers, in float32 or float64, drawn anew for each number of a run.

    Nodes with one `seed` draw alike, as in ONNX Runtime. Without one, `salt` keeps them apart.
    """

    distribution: Literal["uniform", "normal"]
    shape: Shape
    dtype: DType
    seed: float | None = None
    salt: int = 0

    def infer(self, check: Checker, run_number: TensorType) -> TensorType:
        return TensorType(self.dtype, self.shape)

    def decompose(self, run_number: Value) -> Value:
        stream = self.salt if self.seed is None else int.from_bytes(struct.pack(">d", self.seed))
        draw = _uniform if self.distribution == "uniform" else _normal
        if self.seed is not None:
            run_number = apply("and", run_number, _word(2**COUNT_BITS - 1))
        return draw(_stream_key(stream, run_number), self.shape, self.dtype)


def _word(number: int) -> Value:
    return constant(number % 2**64, _UINT64)


def _mixed(x: Value) -> Value:
    for shift, factor in _ROUNDS:
        x = apply("xor", x, x / _word(2**shift)) * _word(factor)
    return x


def _stream_key(seed: int, run_number: Value) -> Value:
    return _mixed(_mixed(_word(seed)) + run_number * _word(_INCREMENT))


def _uniform(key: Value, shape: Sequence[Dim], dtype: DType) -> Value:
    """From 0 up to but not including 1, in the finest even steps that `dtype` holds."""
    bits = _mixed(cast(Iota(dims.product(shape))(), _UINT64) * _word(_INCREMENT) + key)
    digits = {FLOAT64: 53, FLOAT32: 24}[dtype]
    return reshape(cast(bits / _word(2 ** (64 - digits)), dtype) * 2.0**-digits, shape)


def _normal(key: Value, shape: Sequence[Dim], dtype: DType) -> Value:
    """By the Box-Muller transform."""
    radius = apply("sqrt", apply("log", 1 - _uniform(key, shape, dtype)) * -2)
    return radius * apply("cos", _uniform(_mixed(key + _word(1)), shape, dtype) * math.tau)
