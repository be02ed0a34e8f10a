"""Gradients through quantised layers, by the straight-through estimator: rounding counts as no change.

The gradient of stored integers is float32, and is that of the whole numbers which they hold.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from dunnock.ir.graph import ancestry
from dunnock.ir.types import FLOAT32, INT32, parameters
from dunnock.ir.values import Cast, Value, apply, cast, constant, is_call, scalar_of, where
from dunnock.ops.composites.block_matmul import BlockMatMul, TransposedBlockMatMul
from dunnock.ops.composites.integer_gemm import IntegerGemm
from dunnock.ops.composites.quantization import Dequantize, Quantize, Saturate
from dunnock.ops.primitives.backward import OptimizationBarrier
from dunnock.ops.primitives.movement import narrow
from dunnock.ops.primitives.reduction import Reduce
from dunnock.train.autodiff import CustomVjp
from dunnock.train.gradients import gradient_of, unbroadcast

_MOST_OUTPUTS = 2048
"""Of one transposed product, whose panels are as deep. A vocabulary's would not fit the cache."""


def is_quantized(node: Value) -> bool:
    return isinstance(node.op, Quantize | Dequantize | IntegerGemm | BlockMatMul)


def straight_through(nodes: Iterable[Value]) -> dict[Value, CustomVjp]:
    rules = {}
    for node in nodes:
        match op := node.op:
            case Quantize():
                rules[node] = _quantize(op, node)
            case Dequantize():
                rules[node] = _dequantize(op, node)
            case Saturate():
                rules |= _saturate(op, node)
            case IntegerGemm():
                rules[node] = _integer_gemm(op, node)
            case BlockMatMul():
                rules[node] = _block_matmul(op, node)
    return rules


def _quantize(op: Quantize, node: Value) -> CustomVjp:
    """None passes an end of the range. A clamp before it is such an end, so the backward pass keeps only the bytes."""
    (x,), (scale, zero_point) = node.inputs, parameters(op.quantization, node.rank)
    limits = np.iinfo(op.dtype)
    low, high = np.asarray(limits.min, np.float64), np.asarray(limits.max, np.float64)
    with np.errstate(all="ignore"):
        while (is_call(x, "maximum") or is_call(x, "minimum")) and x.inputs[0].shape == x.shape:
            if (bound := scalar_of(x.inputs[1])) is None:
                break
            edge = np.rint(np.float32(bound) / scale) + zero_point
            low, high = (np.fmax(low, edge), high) if is_call(x, "maximum") else (low, np.fmin(high, edge))
            x = x.inputs[0]
        slope = np.where(scale > 0, 1 / scale, 0)

    def gradient(g: Value, _: int) -> Value:
        levels = cast(OptimizationBarrier("levels")(node), FLOAT32)
        is_inside = apply("and", levels > constant(low, FLOAT32), levels < constant(high, FLOAT32))
        return where(is_inside, g * constant(slope, FLOAT32), 0)

    return CustomVjp((x,), gradient)


def _dequantize(op: Dequantize, node: Value) -> CustomVjp:
    return CustomVjp(node.inputs, lambda g, _: g * constant(parameters(op.quantization, node.rank)[0], FLOAT32))


def unrounded(node: Value) -> Value:
    """What a `Saturate` rounds. A zero point that arrives at run time is added between two roundings."""
    (x,) = node.inputs
    is_shifted = is_call(x, "add") and is_call(x.inputs[0], "rint") and isinstance(x.inputs[1].op, Cast)
    return x.inputs[0].inputs[0] if is_shifted and x.inputs[0].shape == x.shape else x


def _saturate(op: Saturate, node: Value) -> dict[Value, CustomVjp]:
    """A scale that is found from the data is a constant here, since it divides and then multiplies again."""
    x, level = unrounded(node), node.inputs[0] + op.zero_point
    if is_call(x, "divide") and any(isinstance(each.op, Reduce) for each in ancestry(x.inputs[1:], x.inputs[:1])):
        return {node: CustomVjp((x,), lambda g, _: g), x.inputs[1]: CustomVjp((), lambda g, _: g)}
    is_inside = apply("and", level > op.low - 0.5, level < op.high + 0.5)
    return {node: CustomVjp((x,), lambda g, _: where(is_inside, g, 0))}


def _integer_gemm(op: IntegerGemm, node: Value) -> CustomVjp:
    def gradient(g: Value, index: int) -> Value:
        x, w = (cast(cast(part, INT32) - zero, FLOAT32) for part, zero in zip(node.inputs[:2], node.inputs[2:]))
        return unbroadcast(gradient_of(op.product, op.product(x, w), g, index), node.inputs[index].shape)

    return CustomVjp(node.inputs[:2], gradient)


def _block_matmul(op: BlockMatMul, node: Value) -> CustomVjp:
    a, *weights = node.inputs

    def gradient(g: Value, _: int) -> Value:
        outputs, last, shares = node.shape[-1], g.rank - 1, []
        assert isinstance(outputs, int)
        for start in range(0, max(outputs, 1), _MOST_OUTPUTS):
            count = min(_MOST_OUTPUTS, outputs - start)
            parts = (narrow(x, 0, start, count) if x.shape[0] == outputs else x for x in weights)
            shares.append(TransposedBlockMatMul(op)(narrow(g, last, start, count), *parts))
        return narrow(sum(shares[1:], shares[0]), last, 0, a.shape[-1])

    return CustomVjp((a,), gradient)
