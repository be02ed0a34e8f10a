"""Rules that remove needless work, and that find composites which an exporter took apart."""

from __future__ import annotations

from dataclasses import replace

from dunnock.ir.values import Cast, Constant, Extents, Value, apply, data_of, is_call, scalar_of
from dunnock.ops import constant_folding
from dunnock.ops.composites.normalization import Standardize
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.movement import BroadcastTo, Concat, Pad, Reshape, Slice, reshape
from dunnock.ops.primitives.nms import table_of_kept_rows
from dunnock.ops.primitives.reduction import Reduce

_LARGEST_FOLDED_GROWTH = 1 << 20


def fold_constants(node: Value) -> Value | None:
    """Compute what needs no input, unless the result would be far larger than what it is made from."""
    if not all(isinstance(source.op, Constant | Extents) for source in node.inputs):
        return None
    size = node.type.nbytes
    held = sum(data.nbytes for data in map(data_of, node.inputs) if data is not None)
    if isinstance(size, int) and size > 8 * held + _LARGEST_FOLDED_GROWTH:
        return None
    return constant_folding.fold(node)


def drop_no_ops(node: Value) -> Value | None:
    match node.op:
        case Reshape(shape) if isinstance(node.inputs[0].op, Reshape):
            return reshape(node.inputs[0].inputs[0], shape)
        case BroadcastTo() if isinstance(node.inputs[0].op, BroadcastTo):
            return node.op(*node.inputs[0].inputs)
        case Reshape() | BroadcastTo() | Cast() | Slice(start=0, step=1) | Pad() if node.type == node.inputs[0].type:
            return node.inputs[0]
        case Concat() if len(node.inputs) == 1:
            return node.inputs[0]
        case Slice(axis=0) if (table := table_of_kept_rows(node.inputs[0])) is not None:
            return node.op(table)  # Or all the unused rows would be copied to the program that knows the count.
    return None


def expand_small_powers(node: Value) -> Value | None:
    if not is_call(node, "power") or node.inputs[0].shape != node.shape:
        return None
    x, exponent = node.inputs[0], scalar_of(node.inputs[1])
    match exponent:
        case 1:
            return x
        case 2:
            return x * x
        case 3:
            return x * x * x
        case 4:
            return (x * x) * (x * x)
        case -1 if x.dtype.kind == "f":
            return 1 / x
        case 0.5:
            return apply("sqrt", x)
    return None


def absorb_padding(node: Value) -> Value | None:
    """Turn Conv(Pad(x)) into one Conv with wider borders."""
    if not isinstance(node.op, Conv) or not isinstance(pad := node.inputs[0].op, Pad):
        return None
    image, fill = node.inputs[0].inputs
    if scalar_of(fill) != node.op.zero_point or any(
        amounts[axis] != 0 for amounts in (pad.before, pad.after) for axis in (0, -1)
    ):
        return None
    window = tuple(
        replace(axis, before=axis.before + before, after=axis.after + after)
        for axis, before, after in zip(node.op.window, pad.before[1:], pad.after[1:])
    )
    return replace(node.op, window=window)(image, node.inputs[1])


def _mean_of(value: Value) -> tuple[Value, tuple[int, ...]] | None:
    """The tensor and the axes, if `value` is a mean."""
    if not is_call(value, "divide") or not isinstance(total := value.inputs[0].op, Reduce):
        return None
    source = value.inputs[0].inputs[0]
    if total.function != "add" or value.shape != value.inputs[0].shape:
        return None
    count = source.type.with_shape(tuple(source.shape[axis] for axis in total.axes)).size
    return (source, total.axes) if scalar_of(value.inputs[1]) == count else None


def find_standardize(node: Value) -> Value | None:
    """Recognise (x - mean) / sqrt(variance + epsilon), as files before opset 17 spell layer norm."""
    if not is_call(node, "divide") or node.dtype.kind != "f":
        return None
    centered, deviation = node.inputs
    if not (is_call(centered, "subtract") and is_call(deviation, "sqrt") and is_call(deviation.inputs[0], "add")):
        return None
    x, center = centered.inputs
    variance, epsilon = deviation.inputs[0].inputs
    first, second = _mean_of(center), _mean_of(variance)
    if first is None or second is None or scalar_of(epsilon) is None or node.shape != x.shape:
        return None
    squares, axes = second
    if first != (x, axes) or not is_call(squares, "multiply") or squares.inputs != (centered, centered):
        return None
    return Standardize(axes, scalar_of(epsilon))(x)
