"""Operators that keep the elements and their order."""

from __future__ import annotations

import math

from dunnock.formats.onnx.converters.registry import converts
from dunnock.formats.onnx.node import Node
from dunnock.ir import dims
from dunnock.ir.rules import invalid, normalize_axes, normalize_axis
from dunnock.ir.values import Value, extents
from dunnock.ops.functions.rearranging import reshape_open, squeeze
from dunnock.ops.functions.run_time_shapes import stated_shape
from dunnock.ops.primitives.movement import Reshape, reshape, unsqueeze
from dunnock.passes.staging import Item


@converts("Identity")
def _identity(node: Node) -> list[Item]:
    if not any(node.proto.input):
        raise invalid("its input 0 is required, but missing")
    return [node.item(0)]


@converts("Reshape")
def _reshape(node: Node) -> Value:
    x, stated = node.input(), node.signed(1, "shape")
    copies_zeros = not node.flag("allowzero")
    if copies_zeros and 0 in stated[x.rank :]:
        raise invalid(f"a 0 in its shape {stated} copies an axis that {x.type} does not have")
    shape = stated_shape(x, stated, node.sizes, copies_zeros=copies_zeros)
    result = reshape_open(x, shape)
    if not copies_zeros or all(
        isinstance(given, Value) or new == old or dims.at_least(new, 1) == 1 or new == -1
        for given, new, old in zip(stated, shape, x.shape)
    ):
        return result
    # A choice between two extents would hide from every later rule that sizes are equal. So it is only checked.
    is_as_stated = dims.call(_copying_changes_nothing, x.rank, *x.shape, *shape, *result.shape, within=(0, 1))
    return Reshape(result.shape, is_as_stated)(x)


def _copying_changes_nothing(rank: int, *numbers: int) -> int:
    """From the input's extents, the stated ones and the result's. Also 1 where copying gives no valid shape."""
    old = numbers[:rank]
    count = (len(numbers) - rank) // 2
    stated = numbers[rank : rank + count]
    copied = [old[axis] if extent == 0 and axis < rank else extent for axis, extent in enumerate(stated)]
    if -1 in copied and 0 not in copied:
        copied[copied.index(-1)] = math.prod(old) // -math.prod(copied)
    is_valid = -1 not in copied and math.prod(copied) == math.prod(old)
    return int(not is_valid or tuple(copied) == numbers[rank + count :])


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
