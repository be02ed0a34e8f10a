"""Rules that move transposes toward the outputs, until they meet their inverses and cancel."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from dunnock.ir import dims
from dunnock.ir.dims import Shape
from dunnock.ir.rules import left_pad
from dunnock.ir.values import Op, Pointwise, Value, data_of, scalar_of
from dunnock.ops.composites.dropout import Dropout
from dunnock.ops.composites.normalization import BatchNorm, Softmax, Standardize
from dunnock.ops.primitives.backward import OptimizationBarrier
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.movement import BroadcastTo, Concat, Pad, Reshape, Slice, Transpose, reshape, transpose
from dunnock.ops.primitives.reduction import Reduce


def merge_transposes(node: Value) -> Value | None:
    if not isinstance(node.op, Transpose):
        return None
    (source,) = node.inputs
    if isinstance(source.op, Transpose):
        return transpose(source.inputs[0], [source.op.order[axis] for axis in node.op.order])
    return source if node.op.order == tuple(range(node.rank)) else None


def sink_past_one_input(node: Value) -> Value | None:
    """op(Transpose(x)) becomes Transpose(op'(x))."""
    if not node.inputs or not isinstance(turn := node.inputs[0].op, Transpose):
        return None

    def unturned(shape: Shape) -> Shape:
        return tuple(shape[axis] for axis in turn.inverse)

    moved: Op
    match op := node.op:
        case Slice() | Softmax() | BatchNorm():
            moved = replace(op, axis=turn.order[op.axis])
        case OptimizationBarrier() | Dropout():
            moved = op
        case Take(axis) if node.inputs[1].rank == 1:
            moved = Take(turn.order[axis])
        case Reduce() | Standardize():
            moved = replace(op, axes=tuple(sorted(turn.order[axis] for axis in op.axes)))
        case Pad(before, after):
            moved = Pad(unturned(before), unturned(after))
        case BroadcastTo(shape) if len(shape) == len(turn.order):
            moved = BroadcastTo(unturned(shape))
        case _:
            return None
    return turn(moved(node.inputs[0].inputs[0], *node.inputs[1:]))


def majority_turn(node: Value, variable: list[Value]) -> Transpose | None:
    """The transpose that most of the large operands among `variable` come from."""
    large = [source for source in variable if source.shape == node.shape or isinstance(node.op, Concat)] or variable
    votes = Counter(s.op if isinstance(s.op, Transpose) and s.rank == node.rank else None for s in large)
    turn, count = votes.most_common(1)[0] if votes else (None, 0)
    return turn if 2 * count > len(large) else None


def sink_past_many_inputs(node: Value) -> Value | None:
    """Work in the layout that most of the large operands are stored in."""
    if not isinstance(node.op, Pointwise | Concat):
        return None
    if (turn := majority_turn(node, [source for source in node.inputs if data_of(source) is None])) is None:
        return None
    inputs = [
        source
        if scalar_of(source) is not None and isinstance(node.op, Pointwise)
        else transpose(reshape(source, left_pad(source.shape, node.rank)), turn.inverse)
        for source in node.inputs
    ]
    moved = Concat(turn.order[node.op.axis]) if isinstance(node.op, Concat) else node.op
    return turn(moved(*inputs))


def _regrouping(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]] | None:
    """Pair runs of old axes with the runs of new axes that hold the same elements. Old axes of 1 are left out."""
    groups: list[tuple[list[int], list[int]]] = []
    start = 0
    taken: list[int] = []
    for axis in (axis for axis, extent in enumerate(old) if extent != 1):
        taken.append(axis)
        size = dims.product(old[axis] for axis in taken)
        stop = next((stop for stop in range(start + 1, len(new) + 1) if dims.product(new[start:stop]) == size), None)
        if stop is not None:
            groups.append((taken, list(range(start, stop))))
            start, taken = stop, []
    if taken or not groups:
        return None
    groups[-1][1].extend(range(start, len(new)))
    return groups


def sink_past_reshape(node: Value) -> Value | None:
    """Possible where every run of axes that the reshape merges is also a run before the transpose."""
    if not isinstance(node.op, Reshape) or not isinstance(turn := node.inputs[0].op, Transpose):
        return None
    source = node.inputs[0].inputs[0]
    stored = [axis for axis, extent in enumerate(source.shape) if extent != 1]
    if 0 in source.shape or (groups := _regrouping(node.inputs[0].shape, node.shape)) is None:
        return None
    runs = [([stored.index(turn.order[axis]) for axis in old], new) for old, new in groups]
    if any(places != list(range(places[0], places[0] + len(places))) for places, _ in runs):
        return None
    order = [axis for _, new in sorted(runs) for axis in new]
    return transpose(reshape(source, [node.shape[axis] for axis in order]), Transpose(tuple(order)).inverse)


RULES = (merge_transposes, sink_past_one_input, sink_past_many_inputs, sink_past_reshape)
