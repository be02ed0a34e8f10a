"""Softmax and the normalisation layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnx import TensorProto

from dunnock.formats.onnx.converters.registry import converts
from dunnock.formats.onnx.converters.windows import channels_first, channels_last
from dunnock.formats.onnx.node import Node
from dunnock.formats.onnx.tensors import dtype_of
from dunnock.ir import dims
from dunnock.ir.rules import invalid, normalize_axes
from dunnock.ir.types import FLOAT64
from dunnock.ir.values import Value, apply, cast, where
from dunnock.ops.composites.normalization import BatchNorm, Softmax, Standardize, sum_of_neighbours
from dunnock.ops.composites.shape_assertions import expect_shape
from dunnock.ops.functions.activations import log_softmax
from dunnock.ops.functions.numerics import widened
from dunnock.ops.primitives.movement import along, broadcast_to, reshape
from dunnock.ops.primitives.reduction import ArgExtreme, mean, reduce
from dunnock.ops.primitives.sources import Iota


def _hardmax(x: Value, axis: int) -> Value:
    positions = along(Iota(x.shape[axis])(), axis, x.rank)
    return cast(apply("equal", positions, ArgExtreme("maximum", axis)(x)), x.dtype)


_SOFTMAXES: dict[str, Callable[[Value, int], Value]] = {
    "Softmax": lambda x, axis: Softmax(axis)(x),
    "LogSoftmax": log_softmax,
    "Hardmax": _hardmax,
}


@converts(*_SOFTMAXES)
def _softmax(node: Node) -> Value:
    x = node.floating()
    flattens = node.opset < 13
    axis = node.axis(x.rank, 1 if flattens else -1)
    rows = reshape(x, [*x.shape[:axis], dims.product(x.shape[axis:])]) if flattens else x
    return reshape(cast(_SOFTMAXES[node.operator](widened(rows), axis), x.dtype), x.shape)


def _epsilon(node: Node) -> float:
    return node.number("epsilon", 1e-5)


def for_statistics(node: Node, x: Value) -> Value:
    """`x` in at least the precision that `stash_type` asks for."""
    return cast(x, FLOAT64) if node.integer("stash_type", TensorProto.FLOAT) == TensorProto.DOUBLE else widened(x)


def _scale_channels(node: Node, x: Value) -> Value:
    gain, bias = (expect_shape(node.input(index), x.shape[1:2], role) for index, role in ((1, "scale"), (2, "bias")))
    return broadcast_to(x * along(gain, 1, x.rank) + along(bias, 1, x.rank), x.shape)


@converts("BatchNormalization")
def _batch_normalization(node: Node) -> list[Value]:
    x, momentum = node.floating(min_rank=1), node.number("momentum", 0.9)
    gain, bias, *stored = map(node.floating, range(1, 5))
    channelled = reshape(x, [*x.shape, 1]) if x.rank == 1 else x
    if not node.flag("spatial", True):  # Every element of a sample has statistics of its own.
        channelled = reshape(x, [x.shape[0], dims.product(x.shape[1:])])
        gain, bias, *stored = (reshape(part, [part.type.size]) for part in (gain, bias, *stored))
    normalize = BatchNorm(1, _epsilon(node), momentum)
    if not (node.flag("training_mode") if node.opset >= 14 else any(node.output_names[1:])):
        return [reshape(normalize(channelled, gain, bias, *stored), x.shape)]
    wide, axes = widened(channelled), [0, *range(2, channelled.rank)]
    center = mean(wide, axes)
    measured = [reshape(part, wide.shape[1:2]) for part in (center, mean((wide - center) * (wide - center), axes))]
    running = (
        reshape(old * momentum + cast(new, old.dtype) * (1 - momentum), node.input(3).shape)
        for old, new in zip(stored, measured)
    )
    return [reshape(normalize(channelled, gain, bias, *measured), x.shape), *running]


@converts("InstanceNormalization")
def _instance_normalization(node: Node) -> Value:
    x = node.floating(min_rank=3)
    return _scale_channels(node, cast(Standardize(tuple(range(2, x.rank)), _epsilon(node))(widened(x)), x.dtype))


@converts("GroupNormalization")
def _group_normalization(node: Node) -> Value:
    x, groups = node.floating(min_rank=2), node.positive("num_groups")
    batch, channels, *space = x.shape
    grouped = reshape(x, [batch, groups, channels // groups * dims.product(space)])
    standard = cast(Standardize((2,), _epsilon(node))(for_statistics(node, grouped)), x.dtype)
    if node.opset < 21:  # The scale and the bias had one element for each group, not for each channel.
        return reshape(_scale_channels(node, standard), x.shape)
    return _scale_channels(node, reshape(standard, x.shape))


@converts("LayerNormalization")
def _layer_normalization(node: Node) -> list[Value]:
    x, epsilon = node.floating(), _epsilon(node)
    axes, wide = tuple(range(node.axis(x.rank, -1), x.rank)), for_statistics(node, x)
    result = cast(Standardize(axes, epsilon)(wide), x.dtype) * node.input(1)
    if (bias := node.optional(2)) is not None:
        result = result + bias
    center = mean(wide, axes)
    centered = wide - center
    inverse_deviation = 1 / root_mean_square(centered, axes, epsilon)
    stash = dtype_of(node.integer("stash_type", TensorProto.FLOAT), "its stash_type")
    return [broadcast_to(result, x.shape), cast(center, stash), cast(inverse_deviation, stash)]


@converts("RMSNormalization")
def _rms_normalization(node: Node) -> Value:
    x, gain = node.floating(), node.floating(1)
    axes, wide = range(node.axis(x.rank, -1), x.rank), for_statistics(node, x)
    unit = wide / root_mean_square(wide, axes, _epsilon(node))
    return broadcast_to(cast(unit, gain.dtype) * gain, x.shape)


@converts("MeanVarianceNormalization")
def _mean_variance_normalization(node: Node) -> Value:
    """Not by ONNX's definition, which before opset 29 loses the variance of values far from zero."""
    x = node.floating()
    axes, wide = normalize_axes(node.integers("axes", (0, 2, 3)), x.rank) or range(x.rank), widened(x)
    centered = wide - mean(wide, axes)
    return cast(centered / (apply("sqrt", mean(centered * centered, axes)) + node.number("epsilon", 1e-9)), x.dtype)


@converts("LpNormalization")
def _lp_normalization(node: Node) -> Value:
    x, order = node.floating(), node.integer("p", 2)
    if order not in (1, 2):
        raise invalid(f"its p must be 1 or 2, but is {order}")
    wide = widened(x)
    total = reduce("add", apply("abs", wide) if order == 1 else wide * wide, [node.axis(x.rank, -1)])
    norm = total if order == 1 else apply("sqrt", total)
    return cast(where(apply("equal", norm, 0), 0, wide / norm), x.dtype)


@converts("LRN")
def _local_response_normalization(node: Node) -> Value:
    x, size = channels_last(node.floating(min_rank=2)), node.positive("size")
    wide = widened(x)
    nearby = sum_of_neighbours(wide * wide, size)
    level = nearby * (node.number("alpha", 1e-4) / size) + node.number("bias", 1)
    return channels_first(cast(wide / apply("power", level, node.number("beta", 0.75)), x.dtype))


def root_mean_square(x: Value, axes: Sequence[int], epsilon: float) -> Value:
    return apply("sqrt", mean(x * x, axes) + epsilon)
