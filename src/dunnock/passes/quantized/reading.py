"""Rules that put off `Dequantize`, by doing the work after it on the stored integers."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from dunnock.ir import dims
from dunnock.ir.types import FLOAT32, INT8, INT16, INT32, INT64, UINT8, Array, Quantization, parameters
from dunnock.ir.values import Value, cast, constant, data_of, is_call, scalar_of
from dunnock.ops.composites.integer_gemm import SIGN_SHIFT, IntegerGemm, flip_sign
from dunnock.ops.composites.quantization import Dequantize, with_axis_moved
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.movement import BroadcastTo, Concat, Pad, Reshape, Slice, Transpose
from dunnock.ops.primitives.pooling import AveragePool, Pool
from dunnock.ops.primitives.reduction import Reduce

_MOST_DEPTH = 2**31 // 255**2
"""A longer product could overflow its 32-bit sums."""
_LARGEST_BIAS = 2**30


@dataclass(frozen=True)
class Stored:
    """The integers behind a `Dequantize`. `scale` and `zero_point` broadcast against them."""

    integers: Value
    scale: Array
    zero_point: Array

    @property
    def is_uniform(self) -> bool:
        return not self.scale.ndim and not self.zero_point.ndim

    @property
    def is_narrow(self) -> bool:
        return self.integers.dtype.itemsize <= 2

    def real(self) -> Value:
        scale, zero_point = (
            n.item() if not n.ndim else tuple(n.ravel().tolist()) for n in (self.scale, self.zero_point)
        )
        axis = None if self.is_uniform else self.integers.rank - max(self.scale.ndim, self.zero_point.ndim)
        return Dequantize(Quantization(scale=scale, zero_point=zero_point, axis=axis))(self.integers)

    def holding(self, integers: Value) -> Value:
        return replace(self, integers=integers).real()


def stored(value: Value) -> Stored | None:
    if not isinstance(value.op, Dequantize):
        return None
    return Stored(value.inputs[0], *parameters(value.op.quantization, value.rank))


def never_reads_only_padding(op: Pool) -> bool:
    return all(
        dims.at_least(axis.size - 1, dims.maximum(axis.before, axis.after)) == 1 and axis.dilation == 1
        for axis in op.window
    )


def make_unsigned(node: Value) -> Value | None:
    """All 8-bit activations are held unsigned, which is what the dot-product instructions of x86 take."""
    x = stored(node)
    if x is None or x.integers.dtype != INT8 or data_of(x.integers) is not None:
        return None
    return Stored(flip_sign(x.integers), x.scale, np.asarray(x.zero_point + SIGN_SHIFT)).real()


def move_integers(node: Value) -> Value | None:
    x = stored(node.inputs[0]) if node.inputs else None
    # Wide sums are better narrowed first, and then moved.
    if x is None or not (x.is_narrow or data_of(x.integers) is not None):
        return None
    if not x.is_uniform:
        return _move_channels(node)
    integers, limits = x.integers, np.iinfo(x.integers.dtype)
    match op := node.op:
        case Reshape() | Transpose() | Slice() | BroadcastTo() | Take():
            return x.holding(op(integers, *node.inputs[1:]))
        case Pool("maximum") if never_reads_only_padding(op):
            return x.holding(op(integers))
        case Pad() if scalar_of(node.inputs[1]) == 0 and limits.min <= x.zero_point <= limits.max:
            return x.holding(op(integers, constant(x.zero_point, integers.dtype)))
        case Concat() if all(p.op == node.inputs[0].op and p.inputs[0].dtype == integers.dtype for p in node.inputs):
            return x.holding(op(*(part.inputs[0] for part in node.inputs)))
    return None


def _move_channels(node: Value) -> Value | None:
    """Where each channel has its own scale, the move must keep the channels as one axis."""
    real = node.inputs[0]
    assert isinstance(real.op, Dequantize)
    moved: Quantization | None = None
    if isinstance(node.op, Transpose | Reshape):
        moved = with_axis_moved(real.op.quantization, node)
    elif isinstance(node.op, Slice) and node.op.axis != real.op.quantization.axis:
        moved = real.op.quantization
    return None if moved is None else Dequantize(moved)(node.op(real.inputs[0]))


def multiply_integers(node: Value) -> Value | None:
    """Exact sums, whose scale is the float32 product of the operands' scales."""
    if not isinstance(node.op, Conv | MatMul):
        return None
    x, w = map(stored, node.inputs)
    if x is None or w is None or not x.is_uniform or max(w.scale.ndim, w.zero_point.ndim) > 1:
        return None
    depth = dims.product(w.integers.shape[:-1] if isinstance(node.op, Conv) else w.integers.shape[-2:-1])
    if w.integers.dtype.itemsize != 1 or dims.at_least(_MOST_DEPTH, depth) == 0:
        return None
    product = IntegerGemm(node.op)

    def multiply(part: Value, zero_point: Array | int) -> Value:
        return product.decompose(part, w.integers, constant(zero_point, INT32), constant(w.zero_point, INT32))

    if x.integers.dtype.itemsize == 1:
        sums = multiply(x.integers, x.zero_point)
    elif x.integers.dtype == INT16 and x.zero_point == 0:
        low = cast(x.integers, UINT8)
        high = cast((x.integers - cast(low, INT16)) / 256, INT8)
        sums = cast(multiply(high, 0), INT64) * 256 + cast(multiply(low, 0), INT64)
    else:
        return None
    return Stored(sums, np.asarray(x.scale * w.scale, FLOAT32), np.asarray(0)).real()


def add_bias(node: Value) -> Value | None:
    """A bias on the scale of the sums is added to them as an integer."""
    if not is_call(node, "add"):
        return None
    sums, bias = map(stored, node.inputs)
    if sums is None or bias is None or sums.is_narrow or bias.is_narrow or sums.integers.shape != node.shape:
        return None
    data = data_of(bias.integers)
    if data is None or sums.zero_point.any() or bias.zero_point.any() or data_of(sums.integers) is not None:
        return None
    fits = sums.integers.dtype == INT64 or np.abs(data.astype(np.float64)).max(initial=0) < _LARGEST_BIAS
    if not fits or not np.allclose(bias.scale, sums.scale, rtol=1e-5, atol=0) or not _is_product(sums.integers):
        return None
    return sums.holding(sums.integers + constant(data, sums.integers.dtype))


def _is_product(value: Value) -> bool:
    """Sums that were made here have room for a bias; a user's own 32-bit tensor may have none."""
    while is_call(value, "add") or is_call(value, "subtract"):
        value = value.inputs[0]
    return isinstance(value.op, Conv | MatMul) or value.dtype == INT64


def sum_integers(node: Value) -> Value | None:
    """A float sum would depend on its order."""
    x = stored(node.inputs[0]) if node.inputs else None
    if x is None or not x.is_uniform or not x.is_narrow:
        return None
    match op := node.op:
        case AveragePool():
            return op.decompose(*node.inputs)
        case Pool("add", window):
            count = dims.product(axis.size for axis in window)
        case Reduce("add", axes):
            count = dims.product(x.integers.shape[axis] for axis in axes)
        case _:
            return None
    largest = 256**x.integers.dtype.itemsize + abs(int(x.zero_point))
    wide = INT32 if dims.at_least(2**31 // largest, count) == 1 else INT64
    return Stored(op(cast(x.integers, wide) - int(x.zero_point)), x.scale, np.asarray(0)).real()


RULES = (make_unsigned, move_integers, multiply_integers, add_bias, sum_integers)
