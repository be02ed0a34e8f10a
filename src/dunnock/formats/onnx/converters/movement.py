"""Operators that rearrange, repeat, cut or pad."""

from __future__ import annotations

from collections.abc import Sequence

from dunnock.formats.onnx.converters.registry import converts
from dunnock.formats.onnx.converters.windows import channels_first, channels_last
from dunnock.formats.onnx.node import Node
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.rules import invalid, mismatch, normalize_axes
from dunnock.ir.values import Operand, Value
from dunnock.ops.composites.shape_assertions import expand
from dunnock.ops.data_sizes import Integer
from dunnock.ops.functions.rearranging import depth_to_space, pad_from_itself, space_to_depth, split, tile
from dunnock.ops.functions.run_time_shapes import sliced
from dunnock.ops.primitives.movement import Concat, narrow, pad, reshape, transpose


@converts("Transpose")
def _transpose(node: Node) -> Value:
    x = node.input()
    return transpose(x, node.integers("perm", range(x.rank)[::-1]))


@converts("Concat")
def _concat(node: Node) -> Value:
    parts = node.all_inputs()
    axis = node.axis(parts[0].rank)
    return parts[0] if len(parts) == 1 else Concat(axis)(*parts)


@converts("Split")
def _split(node: Node) -> list[Value]:
    x, count = node.input(), len(node.output_names)
    axis = node.axis(x.rank, 0)
    extent = x.shape[axis]
    sizes: Sequence[Dim] = node.integers("split", ()) if node.opset < 13 else ()
    if node.opset >= 13 and node.optional(1) is not None:
        sizes = [node.sizes.size(size, extent) for size in node.signed(1, "split")]
    if not sizes and node.has("num_outputs"):
        if node.integer("num_outputs") != count:
            raise invalid(f"its num_outputs is {node.integer('num_outputs')}, but it has {count} outputs")
        size = dims.ceil_div(extent, count)
        sizes = [*[size] * (count - 1), extent - size * (count - 1)]
    sizes = sizes or [extent // count] * count
    if len(sizes) != count:
        raise mismatch(f"the sizes {list(sizes)} do not split axis {axis} of {x.type} into {count} parts")
    return split(x, axis, sizes)


@converts("Expand")
def _expand(node: Node) -> Value:
    return expand(node.input(), tuple(node.extents(1, "shape")))


@converts("Tile")
def _tile(node: Node) -> Value:
    return tile(node.input(), node.extents(1, "repeats"))


@converts("Slice")
def _slice(node: Node) -> Value:
    x = node.input()
    starts: Sequence[Integer]
    ends: Sequence[Integer]
    if node.opset < 10:
        starts, ends, steps = node.integers("starts"), node.integers("ends"), tuple[int, ...]()
    else:
        starts, ends, steps = node.signed(1, "starts"), node.signed(2, "ends"), node.fixed_integers(4, "steps")
    axes = normalize_axes(node.axes(3, input_since=10) or tuple(range(len(starts))), x.rank)
    steps = steps or (1,) * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        raise invalid("its starts, ends, axes and steps must be equally long, and no step may be 0")
    for axis, start, end, step in zip(axes, starts, ends, steps):
        x = sliced(x, axis, start, end, step, node.sizes)
    return x


def _added_and_cut(node: Node, amount: Integer) -> tuple[Dim, Dim]:
    """A negative amount of padding removes elements."""
    added = node.sizes.at_least_zero(amount)
    if not isinstance(amount, Value):
        return added, added - amount
    return added, 0 if node.sizes.interval(amount).starts_from(0) else node.sizes.at_least_zero(-amount)


@converts("Pad")
def _pad(node: Node) -> Value:
    x, mode = node.input(), node.choice("mode", ("constant", "reflect", "edge", "wrap"))
    fill: Operand
    if node.opset < 11:
        pads: Sequence[Integer] = node.integers("pads")
        fill = node.number("value", 0)
    else:
        pads, given = node.signed(1, "pads"), node.optional(2)
        fill = 0 if given is None or given.type.size == 0 else reshape(given, ())
    axes = normalize_axes(node.fixed_integers(3, "axes"), x.rank) or range(x.rank)
    if len(pads) != 2 * len(axes):
        raise invalid(f"it needs {2 * len(axes)} pads for {x.type}, but has {list(pads)}")
    before, after = list[Dim]([0] * x.rank), list[Dim]([0] * x.rank)
    cuts = {}
    for axis, first, last in zip(axes, pads, pads[len(axes) :]):
        before[axis], start = _added_and_cut(node, first)
        after[axis], excess = _added_and_cut(node, last)
        cuts[axis] = start, excess
    if mode == "constant":
        x = pad(x, before, after, fill)
    for axis, (start, excess) in cuts.items():
        x = narrow(x, axis, start, x.shape[axis] - start - excess)
        if mode != "constant":
            x = pad_from_itself(x, axis, before[axis], after[axis], mode)
    return x


def _blocks(node: Node) -> tuple[Value, int, bool]:
    """The image with its channels last, the block size, and whether a block's elements are adjacent channels."""
    x = node.input()
    if x.rank != 4:
        raise invalid(f"its input must have 4 axes, but is {x.type}")
    return channels_last(x), node.positive("blocksize"), node.choice("mode", ("DCR", "CRD")) == "CRD"


@converts("DepthToSpace")
def _depth_to_space(node: Node) -> Value:
    x, size, adjacent = _blocks(node)
    return channels_first(depth_to_space(x, size, adjacent=adjacent))


@converts("SpaceToDepth")
def _space_to_depth(node: Node) -> Value:
    x, size, adjacent = _blocks(node)
    return channels_first(space_to_depth(x, size, adjacent=adjacent))
