"""The layout rules for a graph that is being saved, where quantisation stays whole and weights may stay unfolded."""

from __future__ import annotations

from dataclasses import replace

from dunnock.ir.graph import ancestry
from dunnock.ir.rules import left_pad
from dunnock.ir.values import Constant, Op, Pointwise, Value
from dunnock.ops.composites.normalization import BatchNorm
from dunnock.ops.composites.quantization import Dequantize, Quantize
from dunnock.ops.primitives.movement import Concat, Transpose, reshape, transpose
from dunnock.ops.primitives.reduction import ArgExtreme
from dunnock.passes import layout
from dunnock.passes.rewrite import Rule


class _Fixed:
    """Whether a value follows from constants alone. A runtime computes those once, so their layout costs nothing."""

    def __init__(self, stored: tuple[type[Op], ...]) -> None:
        self._stored = stored
        self._known: dict[Value, bool] = {}

    def __call__(self, value: Value) -> bool:
        for node in ancestry([value], stop=self._known):
            from_inputs = bool(node.inputs) and all(self._known[source] for source in node.inputs)
            self._known[node] = from_inputs or isinstance(node.op, self._stored)
        return self._known[value]


def _sink_past_whole_operator(node: Value) -> Value | None:
    if not node.inputs or not isinstance(turn := node.inputs[0].op, Transpose):
        return None
    moved: Op
    match op := node.op:
        case Quantize() | Dequantize():
            axis = op.quantization.axis
            moved = replace(op, quantization=replace(op.quantization, axis=None if axis is None else turn.order[axis]))
        case BatchNorm() | ArgExtreme():
            moved = replace(op, axis=turn.order[op.axis])
        case _:
            return None
    return turn(moved(node.inputs[0].inputs[0], *node.inputs[1:]))


def _sink_past_many_inputs(node: Value, is_fixed: _Fixed) -> Value | None:
    """Fixed operands have no vote: the transposes that they are given here would otherwise move straight back."""
    if not isinstance(node.op, Pointwise | Concat):
        return None
    if (turn := layout.majority_turn(node, [source for source in node.inputs if not is_fixed(source)])) is None:
        return None
    inputs = [
        transpose(reshape(source, left_pad(source.shape, node.rank)), turn.inverse) if source.rank else source
        for source in node.inputs
    ]
    return turn((Concat(turn.order[node.op.axis]) if isinstance(node.op, Concat) else node.op)(*inputs))


def rules(*stored: type[Op]) -> list[Rule]:
    """`stored` are the operators that hold data, besides `Constant`."""
    is_fixed = _Fixed((Constant, *stored))

    def sink(node: Value) -> Value | None:
        if not node.inputs or is_fixed(node):
            return None
        if (sunk := _sink_past_many_inputs(node, is_fixed)) is not None or is_fixed(node.inputs[0]):
            return sunk
        return _sink_past_whole_operator(node) or layout.sink_past_one_input(node) or layout.sink_past_reshape(node)

    return [sink]


def reshape_for_transpose(node: Value) -> Value | None:
    """A transpose that moves only axes of 1 moves no element."""
    if not isinstance(node.op, Transpose):
        return None
    (source,) = node.inputs
    moved = [axis for axis in node.op.order if source.shape[axis] != 1]
    return reshape(source, node.shape) if moved == sorted(moved) else None
