"""Pooling."""

from __future__ import annotations

from dunnock.formats.onnx.converters.registry import converts
from dunnock.formats.onnx.converters.windows import auto_pad, channels_first, channels_last, per_axis, sliding_window
from dunnock.formats.onnx.node import Node
from dunnock.ir.rules import invalid
from dunnock.ir.values import Value, apply, cast
from dunnock.ops.functions.numerics import widened
from dunnock.ops.functions.window_positions import peak_positions
from dunnock.ops.primitives.pooling import AveragePool, Pool
from dunnock.ops.primitives.reduction import mean, reduce
from dunnock.ops.window import Window, rounded_up


def _windows(node: Node, x: Value) -> tuple[Window, Window]:
    """The window as the file pads it, and as `ceil_mode` extends it."""
    if not node.integers("kernel_shape"):
        raise invalid("its kernel_shape is empty")
    stated = sliding_window(node, per_axis(node, "kernel_shape", x.rank - 2, 1), x.shape[2:])
    rounds_up = node.flag("ceil_mode") and not auto_pad(node).startswith("SAME")
    return stated, tuple(map(rounded_up, stated, x.shape[2:])) if rounds_up else stated


@converts("MaxPool")
def _max_pool(node: Node) -> list[Value]:
    x, column_major = node.input(min_rank=3), node.flag("storage_order")
    _, window = _windows(node, x)
    peaks = channels_first(Pool("maximum", window)(channels_last(x)))
    if not any(node.output_names[1:]):
        return [peaks]
    return [peaks, peak_positions(x, peaks, window, column_major=column_major)]


@converts("AveragePool")
def _average_pool(node: Node) -> Value:
    x = node.floating(min_rank=3)
    stated, window = _windows(node, x)
    counted = tuple((axis.before, axis.after) if node.flag("count_include_pad") else (0, 0) for axis in stated)
    return channels_first(cast(AveragePool(window, counted)(widened(channels_last(x))), x.dtype))


@converts("LpPool", "GlobalLpPool")
def _lp_pool(node: Node) -> Value:
    x, order = node.floating(min_rank=3), node.positive("p", 2)
    powers = apply("power", apply("abs", widened(channels_last(x))), order)
    if node.operator == "LpPool":
        total = Pool("add", _windows(node, x)[1])(powers)
    else:
        total = reduce("add", powers, range(1, x.rank - 1))
    return channels_first(cast(apply("power", total, 1 / order), x.dtype))


@converts("GlobalAveragePool")
def _global_average_pool(node: Node) -> Value:
    x = channels_last(node.floating(min_rank=2))
    return channels_first(cast(mean(widened(x), range(1, x.rank - 1)), x.dtype))


@converts("GlobalMaxPool")
def _global_max_pool(node: Node) -> Value:
    x = channels_last(node.input(min_rank=2))
    return channels_first(reduce("maximum", x, range(1, x.rank - 1)))
