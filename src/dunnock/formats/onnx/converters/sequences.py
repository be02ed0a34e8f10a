"""Sequences and optionals. They exist only while importing: what runs is the tensors within them."""

from __future__ import annotations

import itertools

from onnx import AttributeProto

from dunnock.formats.onnx.converters.registry import converts
from dunnock.formats.onnx.node import Node
from dunnock.ir.rules import check_same_dtype, invalid, mismatch
from dunnock.ir.types import INT64
from dunnock.ir.values import Value, constant
from dunnock.ops.functions.rearranging import pick
from dunnock.ops.primitives.movement import Concat, narrow, unsqueeze
from dunnock.passes.staging import Item


def _sequence(node: Node, index: int = 0) -> tuple[Value, ...]:
    item = node.item(index)
    if not isinstance(item, tuple):
        raise invalid(f"its input {index} must be a sequence")
    return tuple(part for part in item if isinstance(part, Value))


def _position(node: Node, index: int, length: int, most: int) -> int:
    position: int = node.scalar(index, "position", "i", fixed=True)
    if not -length <= position <= most:
        raise mismatch(f"position {position} is out of range for a sequence of {length}")
    return position + length if position < 0 else position


def _checked(tensors: tuple[Value, ...]) -> list[Item]:
    check_same_dtype(*(tensor.type for tensor in tensors))
    return [tensors]


@converts("SequenceEmpty")
def _empty(node: Node) -> list[Item]:
    node.ignore("dtype")
    return [()]


@converts("SequenceConstruct")
def _construct(node: Node) -> list[Item]:
    return _checked(tuple(node.all_inputs()))


@converts("SequenceLength")
def _length(node: Node) -> Value:
    return constant(len(_sequence(node)), INT64)


@converts("SequenceAt")
def _at(node: Node) -> Value:
    tensors = _sequence(node)
    return tensors[_position(node, 1, len(tensors), len(tensors) - 1)]


@converts("SequenceInsert")
def _insert(node: Node) -> list[Item]:
    tensors = _sequence(node)
    position = len(tensors) if node.optional(2) is None else _position(node, 2, len(tensors), len(tensors))
    return _checked((*tensors[:position], node.input(1), *tensors[position:]))


@converts("SequenceErase")
def _erase(node: Node) -> list[Item]:
    if not (tensors := _sequence(node)):
        raise mismatch("its sequence is empty")
    position = len(tensors) - 1 if node.optional(1) is None else _position(node, 1, len(tensors), len(tensors) - 1)
    return [tensors[:position] + tensors[position + 1 :]]


@converts("ConcatFromSequence")
def _concat(node: Node) -> Value:
    if not (tensors := _sequence(node)):
        raise mismatch("its sequence is empty, so the result has no shape")
    stacks = node.flag("new_axis")
    axis = node.axis(tensors[0].rank + stacks)
    return Concat(axis)(*(unsqueeze(tensor, [axis]) if stacks else tensor for tensor in tensors))


@converts("SplitToSequence")
def _split(node: Node) -> list[Item]:
    x, keeps = node.input(min_rank=1), node.flag("keepdims", True)
    axis = node.axis(x.rank, 0)
    extent = node.pin(x.shape[axis])
    if node.optional(1) is None:
        return [tuple(narrow(x, axis, at, 1) if keeps else pick(x, axis, at) for at in range(extent))]
    sizes = list(node.fixed_integers(1, "split"))
    if node.input(1).rank == 0 and sizes[0] > 0:
        sizes = [min(sizes[0], extent - start) for start in range(0, extent, sizes[0])]
    if sum(sizes) != extent or min(sizes, default=0) < 0:
        raise mismatch(f"its split {sizes} does not divide axis {axis} of {x.type}")
    return [tuple(narrow(x, axis, start, size) for start, size in zip(itertools.accumulate([0, *sizes]), sizes))]


@converts("SequenceMap")
def _map(node: Node) -> list[Item]:
    length, items, body = len(_sequence(node)), node.items(0), node.graph("body")
    if any(isinstance(item, tuple) and len(item) != length for item in items):
        raise mismatch("its sequences must all have one length")
    results = [
        node.call("body", [item[turn] if isinstance(item, tuple) else item for item in items], turn)
        for turn in range(length)
    ]
    return [tuple(row[place] for row in results) for place in range(len(body.output))]


@converts("Optional")
def _optional(node: Node) -> list[Item]:
    node.accept("type", AttributeProto.TYPE_PROTO)
    return [node.item(0)]


@converts("OptionalHasElement")
def _has_element(node: Node) -> Value:
    return constant(node.item(0) is not None)


@converts("OptionalGetElement")
def _get_element(node: Node) -> list[Item]:
    if (item := node.item(0)) is None:
        raise mismatch("its optional input holds nothing")
    return [item]
