"""The gradient of each operator. A rule takes a node, the gradient of its result and the number of an input."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import singledispatch
from typing import TypeAlias

from dunnock.ir import dims
from dunnock.ir.dims import Shape
from dunnock.ir.rules import left_pad, with_extent
from dunnock.ir.types import FLOAT32, INT64
from dunnock.ir.values import Cast, Elementwise, Op, Value, apply, cast, constant, scalar_of, where
from dunnock.ops.composites.normalization import Softmax, Standardize
from dunnock.ops.control import WithSizes
from dunnock.ops.functions.transposed_convolution import transposed_conv
from dunnock.ops.primitives.backward import ConvWeightGradient, OptimizationBarrier, PoolChoice, Unpool
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.movement import (
    BroadcastTo,
    Concat,
    Pad,
    Reshape,
    Slice,
    Transpose,
    broadcast_to,
    flip,
    move_axis,
    narrow,
    pad,
    reshape,
    spaced_out,
    transpose,
)
from dunnock.ops.primitives.pooling import Pool
from dunnock.ops.primitives.reduction import Reduce, mean, reduce
from dunnock.ops.primitives.scattering import Scatter
from dunnock.ops.primitives.sources import Iota

_Slope: TypeAlias = Callable[..., Value]


def total(x: Value, axes: tuple[int, ...]) -> Value:
    """A sum. Over images it goes sample by sample first, which gives the threads rows to share."""
    if axes[:1] == (0,) and len(axes) > 2:
        return reduce("add", reduce("add", x, axes[1:]), [0])
    return reduce("add", x, axes)


def as_real(x: Value) -> Value:
    return x if x.dtype.kind not in "iu" else cast(x, FLOAT32)


def unbroadcast(gradient: Value, shape: Shape) -> Value:
    padded = left_pad(shape, gradient.rank)
    axes = tuple(axis for axis, (old, new) in enumerate(zip(padded, gradient.shape)) if old == 1 and new != 1)
    return reshape(total(gradient, axes), shape)


def _extreme(is_maximum: bool) -> tuple[_Slope, _Slope]:
    def slope(g: Value, y: Value, own: Value, other: Value) -> Value:
        # Against a fixed bound the result tells as much as the input, which then need not be kept.
        if scalar_of(other) is not None:
            return where(y > other if is_maximum else y < other, g, 0)
        return where(apply("equal", own, other), g * 0.5, where(apply("equal", own, y), g, 0))

    return slope, lambda g, y, a, b: slope(g, y, b, a)


def _power_base(g: Value, y: Value, a: Value, b: Value) -> Value:
    return where(apply("equal", b, 0), 0, g * b * apply("power", a, b - 1))


def _nothing(g: Value, y: Value, *inputs: Value) -> Value:
    return broadcast_to(constant(0, g.dtype), g.shape)


SLOPES: dict[str, tuple[_Slope, ...]] = {
    "add": (lambda g, y, a, b: g, lambda g, y, a, b: g),
    "subtract": (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    "multiply": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "divide": (lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b),
    "remainder": (lambda g, y, a, b: g, lambda g, y, a, b: g * apply("rint", (y - a) / b)),
    "fmod": (lambda g, y, a, b: g, lambda g, y, a, b: g * apply("rint", (y - a) / b)),
    "power": (_power_base, lambda g, y, a, b: where(a > 0, g * y * apply("log", a), 0)),
    "atan2": (lambda g, y, a, b: g * b / (a * a + b * b), lambda g, y, a, b: -g * a / (a * a + b * b)),
    "maximum": _extreme(is_maximum=True),
    "minimum": _extreme(is_maximum=False),
    "negative": (lambda g, y, x: -g,),
    "abs": (lambda g, y, x: where(x > 0, g, where(x < 0, -g, 0)),),
    "erf": (lambda g, y, x: g * apply("exp", -(x * x)) * (2 / math.sqrt(math.pi)),),
    "sigmoid": (lambda g, y, x: g * y * (1 - y),),
    "sqrt": (lambda g, y, x: g * 0.5 / y,),
    "exp": (lambda g, y, x: g * y,),
    "log": (lambda g, y, x: g / x,),
    "tanh": (lambda g, y, x: g * (1 - y * y),),
    "sin": (lambda g, y, x: g * apply("cos", x),),
    "cos": (lambda g, y, x: -g * apply("sin", x),),
    "tan": (lambda g, y, x: g * (y * y + 1),),
    **dict.fromkeys(("floor", "ceil", "rint"), (_nothing,)),
    "where": (_nothing, lambda g, y, c, a, b: where(c, g, 0), lambda g, y, c, a, b: where(c, 0, g)),
}
"""For each function and input: its gradient, from the result's gradient, the result and the inputs."""


@singledispatch
def gradient_of(op: Op, node: Value, g: Value, index: int) -> Value:
    raise AssertionError(f"{op} has no gradient")


def has_gradient(op: Op) -> bool:
    if isinstance(op, Elementwise):
        return op.function in SLOPES
    if isinstance(op, Scatter):
        return op.function in (None, "add")
    return type(op) in gradient_of.registry


@gradient_of.register
def _elementwise(op: Elementwise, node: Value, g: Value, index: int) -> Value:
    return unbroadcast(SLOPES[op.function][index](g, node, *node.inputs), node.inputs[index].shape)


def gradient_in_branch(node: Value, g: Value, index: int) -> Value:
    """For an element-wise node that only `where` reads. Where it is passed over, its slope may be infinite or NaN."""
    assert isinstance(node.op, Elementwise)
    slope = SLOPES[node.op.function][index](g, node, *node.inputs)
    return unbroadcast(slope if slope is g else where(apply("equal", g, 0), 0, slope), node.inputs[index].shape)


@gradient_of.register
def _cast(op: Cast, node: Value, g: Value, index: int) -> Value:
    return cast(g, as_real(node.inputs[0]).dtype)


@gradient_of.register
def _reshape(op: Reshape | OptimizationBarrier | WithSizes, node: Value, g: Value, index: int) -> Value:
    return reshape(g, node.inputs[0].shape)


@gradient_of.register
def _transpose(op: Transpose, node: Value, g: Value, index: int) -> Value:
    return transpose(g, op.inverse)


@gradient_of.register
def _broadcast(op: BroadcastTo, node: Value, g: Value, index: int) -> Value:
    return unbroadcast(g, node.inputs[0].shape)


def _padded_on(x: Value, axis: int, before: dims.Dim, after: dims.Dim) -> Value:
    zeros = (0,) * x.rank
    return pad(x, with_extent(zeros, axis, before), with_extent(zeros, axis, after))


@gradient_of.register
def _slice(op: Slice, node: Value, g: Value, index: int) -> Value:
    axis, count, start, step, shape = op.axis, op.count, op.start, abs(op.step), node.inputs[0].shape
    if count == 0:
        return broadcast_to(constant(0, g.dtype), shape)
    if op.step < 0:
        g, start = flip(g, axis), start - (count - 1) * step
    span = dims.maximum((count - 1) * step + 1, 0) if step > 1 else count
    if step > 1:
        g = narrow(spaced_out(g, axis, step), axis, 0, span)
    return reshape(_padded_on(g, axis, start, shape[axis] - start - span), shape)


@gradient_of.register
def _concat(op: Concat, node: Value, g: Value, index: int) -> Value:
    start, part = sum(earlier.shape[op.axis] for earlier in node.inputs[:index]), node.inputs[index]
    return reshape(narrow(g, op.axis, start, part.shape[op.axis]), part.shape)


@gradient_of.register
def _pad(op: Pad, node: Value, g: Value, index: int) -> Value:
    inner, axes = g, range(g.rank)
    for axis, start, extent in zip(axes, op.before, node.inputs[0].shape):
        inner = narrow(inner, axis, start, extent)
    return inner if index == 0 else reshape(reduce("add", g, axes) - reduce("add", inner, axes), ())


@gradient_of.register
def _take(op: Take, node: Value, g: Value, index: int) -> Value:
    (x, indices), axis = node.inputs, op.axis
    indices = cast(reshape(indices, [indices.type.size]), INT64)
    rows = move_axis(reshape(g, with_extent(x.shape, axis, indices.type.size)), axis, 0)
    zeros = broadcast_to(constant(0, g.dtype), (x.shape[axis], *with_extent(x.shape, axis)))
    return move_axis(Scatter("add")(zeros, where(indices < 0, indices + x.shape[axis], indices), rows), 0, axis)


@gradient_of.register
def _scatter(op: Scatter, node: Value, g: Value, index: int) -> Value:
    x, indices, updates = node.inputs
    if index == 0:
        return g if op.function else op(g, indices, broadcast_to(constant(0, g.dtype), updates.shape))
    rows, counts = apply("maximum", indices, 0), indices > -1
    if op.function is None:
        # Of several updates to one row, only the last is seen.
        order = reshape(Iota(indices.type.size)(), indices.shape)
        last = op(broadcast_to(constant(-1, INT64), x.shape[:1]), indices, order)
        counts = apply("equal", Take(0)(last, rows), order)
    return where(reshape(counts, (*indices.shape, *[1] * (x.rank - 1))), Take(0)(g, rows), 0)


@gradient_of.register
def _reduce(op: Reduce, node: Value, g: Value, index: int) -> Value:
    (x,) = node.inputs
    if op.function == "add":
        return broadcast_to(g, x.shape)
    if op.function == "multiply":
        is_zero = apply("equal", x, 0)
        safe, zeros = where(is_zero, 1, x), reduce("add", cast(is_zero, x.dtype), op.axes)
        return where(zeros > cast(is_zero, x.dtype), 0, g * op(safe) / safe)
    is_extreme = cast(apply("equal", x, node), x.dtype)
    return is_extreme * (g / reduce("add", is_extreme, op.axes))


def _turned(x: Value) -> Value:
    return move_axis(x, -1, -2)


@gradient_of.register
def _matmul(op: MatMul, node: Value, g: Value, index: int) -> Value:
    a, b = node.inputs
    if index == 0:
        return unbroadcast(op(g, _turned(b)), a.shape)
    if b.rank == 2:
        a, g = (reshape(x, (dims.product(x.shape[:-1]), x.shape[-1])) for x in (a, g))
    return unbroadcast(op(_turned(a), g), b.shape)


@gradient_of.register
def _conv(op: Conv, node: Value, g: Value, index: int) -> Value:
    x, weights = node.inputs
    if index == 1:
        return reshape(ConvWeightGradient(op.window, op.groups)(x, g), weights.shape)
    by_filter = transpose(weights, (weights.rank - 1, weights.rank - 2, *range(weights.rank - 2)))
    return reshape(transposed_conv(g, by_filter, op.window, x.shape[1:-1], op.groups), x.shape)


@gradient_of.register
def _pool(op: Pool, node: Value, g: Value, index: int) -> Value:
    (x,) = node.inputs
    return Unpool(op.window, x.shape)(g, *([PoolChoice(op.window)(as_real(x))] if op.function == "maximum" else []))


@gradient_of.register
def _softmax(op: Softmax, node: Value, g: Value, index: int) -> Value:
    return node * (g - reduce("add", g * node, [op.axis]))


@gradient_of.register
def _standardize(op: Standardize, node: Value, g: Value, index: int) -> Value:
    (x,) = node.inputs
    centered = x - mean(x, op.axes)
    deviation = apply("sqrt", mean(centered * centered, op.axes) + op.epsilon)
    return (g - mean(g, op.axes) - node * mean(g * node, op.axes)) / deviation
