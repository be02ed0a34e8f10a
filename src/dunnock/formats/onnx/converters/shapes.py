"""Operators that keep the elements and their order."""

from __future__ import annotations

from dunnock.formats.onnx.converters.registry import converts
from dunnock.formats.onnx.node import Node
from dunnock.formats.staged import Item
from dunnock.ir import dims
from dunnock.ir.graph import Value
from dunnock.ops.base import invalid, normalize_axes, normalize_axis
from dunnock.ops.movement import reshape, unsqueeze
from dunnock.ops.rearranging import reshape_open, squeeze
from dunnock.ops.sources import extents


@converts("Identity")
def _identity(node: Node) -> list[Item]:
    if not any(node.proto.input):
        raise invalid("its input 0 is required, but missing")
    return [node.item(0)]


@converts("Reshape")
def _reshape(node: Node) -> Value:
    x, shape = node.input(), node.extents(1, "shape")
    if not node.flag("allowzero"):
        if 0 in shape[x.rank :]:
            raise invalid(f"a 0 in its shape {shape} copies an axis that {x.type} does not have")
        shape = [x.shape[axis] if extent == 0 else extent for axis, extent in enumerate(shape)]
    return reshape_open(x, shape)


@converts("Flatten")
def _flatten(node: Node) -> Value:
    x, axis = node.input(), node.integer("axis", 1)
    axis = axis if axis == x.rank else normalize_axis(axis, x.rank)
    return reshape(x, [dims.product(x.shape[:axis]), dims.product(x.shape[axis:])])


@converts("Squeeze")
def _squeeze(node: Node) -> Value:
    x = node.input()
    axes = normalize_axes(node.axes(1, input_since=13), x.rank)
    if not axes:
        is_one = node.exactly(extents(tuple(dims.equal(extent, 1) for extent in x.shape), (x.rank,)))
        axes = tuple(axis for axis in range(x.rank) if is_one[axis])
    return squeeze(x, axes) if axes else x


@converts("Unsqueeze")
def _unsqueeze(node: Node) -> Value:
    if not node.has("axes") and node.optional(1) is None:
        raise invalid("its axes are required, but missing")
    return unsqueeze(node.input(), node.axes(1, input_since=13))
