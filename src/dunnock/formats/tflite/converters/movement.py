"""Operators that rearrange, repeat, join or pad."""

from __future__ import annotations

import functools

from dunnock.formats.tflite.converters.activations import refuse_activation
from dunnock.formats.tflite.converters.registry import converts
from dunnock.formats.tflite.node import Node
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.rules import invalid, normalize_axes, normalize_axis, with_extent
from dunnock.ir.types import UINT8
from dunnock.ir.values import Operand, Value, apply, where
from dunnock.ops.composites.shape_assertions import expect
from dunnock.ops.data_sizes import Integer, scalar
from dunnock.ops.functions import rearranging
from dunnock.ops.primitives.movement import Concat, flip, pad, reshape, transpose, unsqueeze


@converts("TRANSPOSE")
def _transpose(node: Node) -> Value:
    x = node.copied()
    return transpose(x, normalize_axes(tuple(node.fixed(1, "permutation", x.rank)), x.rank))


@converts("CONCATENATION")
def _concatenation(node: Node) -> Value:
    refuse_activation(node)
    read = node.input if node.output.dtype == UINT8 else node.copied  # LiteRT rescales only uint8.
    parts = [read(index) for index in range(max(node.input_count, 1))]
    return Concat(normalize_axis(node.option("axis"), parts[0].rank))(*parts)


@converts("PACK")
def _pack(node: Node) -> Value:
    parts = [node.copied(index) for index in range(node.positive("values_count"))]
    axis = normalize_axis(node.option("axis"), parts[0].rank + 1)
    return Concat(axis)(*(unsqueeze(part, [axis]) for part in parts))


@converts("UNPACK")
def _unpack(node: Node) -> list[Value]:
    x = node.copied()
    axis = normalize_axis(node.option("axis"), x.rank)
    parts = rearranging.split(x, axis, [1] * _part_count(node, "num"))
    return [reshape(part, with_extent(x.shape, axis)) for part in parts]


def _part_count(node: Node, option: str) -> int:
    if (count := node.positive(option)) != len(node.outputs):
        raise invalid(f"its {option} is {count}, but it has {len(node.outputs)} outputs")
    return count


@converts("SPLIT")
def _split(node: Node) -> list[Value]:
    x, count = node.copied(1), _part_count(node, "num_splits")
    axis = node.axis(0, x.rank)
    return rearranging.split(x, axis, [x.shape[axis] // count] * count)


@converts("SPLIT_V")
def _split_v(node: Node) -> list[Value]:
    x, stated = node.copied(), node.signed(1, "sizes", _part_count(node, "num_splits"))
    axis = node.axis(2, x.rank)
    extent = x.shape[axis]
    rest = apply("subtract", extent - 1, functools.reduce(Value.__add__, map(scalar, stated)))

    def size(number: Integer) -> Dim:
        if isinstance(number, Value):
            return node.sizes.size(where(apply("equal", number, -1), rest, number), extent)
        return node.sizes.size(rest, extent) if number == -1 else number

    return rearranging.split(x, axis, list(map(size, stated)))


@converts("TILE")
def _tile(node: Node) -> Value:
    return rearranging.tile(node.copied(), node.extents(1, "multiples"))


@converts("REVERSE_V2")
def _reverse(node: Node) -> Value:
    x = node.copied()
    for axis in normalize_axes(tuple(node.fixed(1, "axes")), x.rank):
        x = flip(x, axis)
    return x


def _amounts(node: Node, index: int, role: str, rank: int) -> tuple[list[Dim], list[Dim]]:
    """What comes before each axis, and what comes after."""
    amounts = node.extents(index, role, 2 * rank)
    if any(dims.at_least(amount, 0) == 0 for amount in amounts):
        raise invalid(f"its {role} must not be negative, but are {amounts}")
    return amounts[::2], amounts[1::2]


@converts("PAD", "PADV2")
def _pad(node: Node) -> Value:
    x = node.copied()
    fill: Operand = reshape(node.copied(2), ()) if node.has(2) else 0
    return pad(x, *_amounts(node, 1, "paddings", x.rank), fill)


@converts("MIRROR_PAD")
def _mirror_pad(node: Node) -> Value:
    x, mode = node.copied(), node.choice("mode", ("reflect", "symmetric"))
    for axis, (before, after) in enumerate(zip(*_amounts(node, 1, "paddings", x.rank))):
        if before == after == 0:
            continue
        room = x.shape[axis] - 1 if mode == "reflect" else x.shape[axis]
        cause = f"axis {axis} of {{}} is too short to mirror by {before} and {after}"
        x = expect(x, dims.at_least(room, dims.maximum(before, after)), cause)
        x = rearranging.pad_from_itself(x, axis, before, after, mode)
    return x


@converts("DEPTH_TO_SPACE")
def _depth_to_space(node: Node) -> Value:
    return rearranging.depth_to_space(node.copied(rank=4), node.positive("block_size"))


@converts("SPACE_TO_DEPTH")
def _space_to_depth(node: Node) -> Value:
    return rearranging.space_to_depth(node.copied(rank=4), node.positive("block_size"))


def _blocks(node: Node) -> tuple[Value, list[int]]:
    x = node.copied(min_rank=3)
    blocks = node.fixed(1, "block shape", x.rank - 2)
    if min(blocks) < 1:
        raise invalid(f"its block shape must be positive, but is {blocks}")
    return x, blocks


@converts("SPACE_TO_BATCH_ND")
def _space_to_batch(node: Node) -> Value:
    x, blocks = _blocks(node)
    return rearranging.space_to_batch(x, blocks, *_amounts(node, 2, "paddings", len(blocks)))


@converts("BATCH_TO_SPACE_ND")
def _batch_to_space(node: Node) -> Value:
    x, blocks = _blocks(node)
    return rearranging.batch_to_space(x, blocks, *_amounts(node, 2, "crops", len(blocks)))
