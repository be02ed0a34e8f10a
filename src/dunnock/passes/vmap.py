"""vmap: makes a graph that was exported for one sample work on any number."""

from __future__ import annotations

from dataclasses import replace

from dunnock.ir.dims import Dim
from dunnock.ir.errors import Problem, raise_any
from dunnock.ir.graph import Graph, ancestry
from dunnock.ir.rules import left_pad, with_extent
from dunnock.ir.values import Composite, Op, Pointwise, Value
from dunnock.ops.composites.block_matmul import BlockMatMul
from dunnock.ops.composites.dropout import Dropout
from dunnock.ops.composites.integer_gemm import IntegerGemm
from dunnock.ops.composites.normalization import BatchNorm, Softmax, Standardize
from dunnock.ops.composites.quantization import Dequantize, Quantize
from dunnock.ops.functions.gathering import checked
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.movement import (
    BroadcastTo,
    Concat,
    Pad,
    Reshape,
    Slice,
    Transpose,
    along,
    broadcast_to,
    move_axis,
    reshape,
    transpose,
)
from dunnock.ops.primitives.pooling import AveragePool, Pool
from dunnock.ops.primitives.recurrence import Recurrence
from dunnock.ops.primitives.reduction import Reduce
from dunnock.ops.primitives.sources import Input, Iota


class _Vmap:
    """A sample's tensor of shape [1, ...] becomes [batch, ...]. Any other gains the batch as a new first axis."""

    def __init__(self, batch: Dim) -> None:
        self._batch = batch
        self.batched: dict[Value, Value] = {}
        self._same: set[Value] = set()
        self.problems: list[Problem] = []

    def add(self, node: Value) -> None:
        if node in self.batched or node in self._same:
            return
        if self.batched.keys().isdisjoint(node.inputs):
            self._same.add(node)
            return
        result = self._on_first_axis(node) or self._on_new_axis(node) or self._decomposed(node)
        if result is None:
            remedy = "export the model with a dynamic batch"
            self.problems.append(Problem(cause="it cannot be widened to a batch", remedy=remedy).at(node.origin))
            result = broadcast_to(node, (self._batch, *node.shape))
        self.batched[node] = reshape(result, (self._batch, *(node.shape[1:] if node.shape[:1] == (1,) else node.shape)))
        for fresh in ancestry([self.batched[node]], stop=[self.batched.get(x, x) for x in node.inputs]):
            fresh.origins = fresh.origins or node.origins

    def _decomposed(self, node: Value) -> Value | None:
        if not isinstance(node.op, Composite):
            return None
        result = node.op.decompose(*node.inputs)
        for part in ancestry([result], stop=node.inputs):
            part.origins = node.origins
            self.add(part)
        return self.batched.get(result)

    def _on_first_axis(self, node: Value) -> Value | None:
        """Where the operator already treats a first axis of 1 as a batch, it stays as it is."""
        own = [source for source in node.inputs if source in self.batched]
        if node.shape[:1] != (1,) or any(source.rank != node.rank or source.shape[0] != 1 for source in own):
            return None
        is_first_only = own == [node.inputs[0]]
        match op := node.op:
            case Pointwise() | Dropout():
                fits = True
            case Conv() | Pool() | AveragePool() | Quantize() | Dequantize() | BlockMatMul() | IntegerGemm():
                fits = is_first_only
            case BatchNorm(axis) | Softmax(axis) | Slice(axis):
                fits = is_first_only and axis != 0
            case Reduce(_, axes) | Standardize(axes):
                fits = 0 not in axes
            case Transpose(order):
                fits = order[0] == 0
            case MatMul():
                fits = is_first_only or node.rank > 2
            case _:
                fits = False
        return op(*(self.batched.get(source, source) for source in node.inputs)) if fits else None

    def _spread(self, source: Value, rank: int | None = None) -> Value:
        """As [batch, *shape], with the shape padded to `rank`. One that all samples share is repeated."""
        shape = left_pad(source.shape, source.rank if rank is None else rank)
        if source in self.batched:
            return reshape(self.batched[source], (self._batch, *shape))
        return broadcast_to(source, (self._batch, *shape))

    def _on_new_axis(self, node: Value) -> Value | None:
        """The batching rule of each operator: the batch becomes a new first axis, so its own axes move up by one."""
        first, *rest = node.inputs
        is_first_only = self.batched.keys().isdisjoint(rest)
        moved: Op
        match op := node.op:
            case Pointwise() | MatMul() | Dropout():
                return op(*(self._spread(x, node.rank) if x in self.batched else x for x in node.inputs))
            case Reshape():
                return self._spread(first)
            case BroadcastTo(shape):
                return broadcast_to(self._spread(first, node.rank), (self._batch, *shape))
            case Transpose(order):
                return transpose(self._spread(first), (0, *(axis + 1 for axis in order)))
            case Concat(axis):
                return Concat(axis + 1)(*map(self._spread, node.inputs))
            case Take(axis):
                return self._take(axis, first, rest[0])
            case Recurrence() if self.batched.keys().isdisjoint(node.inputs[1::2]):
                return self._recurrence(op, *node.inputs)
            case Conv() | Pool() | AveragePool() if is_first_only:
                return op(
                    reshape(self.batched[first], with_extent(first.shape, 0, self._batch * first.shape[0])), *rest
                )
            case Slice() | Softmax() | BatchNorm() if is_first_only:
                moved = replace(op, axis=op.axis + 1)
            case BlockMatMul() if is_first_only:
                moved = op
            case IntegerGemm(MatMul()):
                return op(*(self._spread(x, node.rank) if x in self.batched else x for x in node.inputs))
            case Reduce() | Standardize():
                moved = replace(op, axes=tuple(axis + 1 for axis in op.axes))
            case Pad(before, after) if is_first_only:
                moved = Pad((0, *before), (0, *after))
            case Quantize() | Dequantize() if op.quantization.axis is None:
                moved = op
            case _:
                return None
        return moved(self._spread(first), *rest)

    def _recurrence(self, op: Recurrence, gates: Value, weights: Value, initial: Value, parameters: Value) -> Value:
        steps, samples, *row = gates.shape
        merged = self._batch * samples
        rows = reshape(move_axis(self._spread(gates), 0, 1), (steps, merged, *row))
        history = op(rows, weights, reshape(self._spread(initial), (merged, *initial.shape[1:])), parameters)
        return move_axis(reshape(history, (steps, self._batch, *initial.shape)), 1, 0)

    def _take(self, axis: int, x: Value, indices: Value) -> Value:
        if indices not in self.batched:
            return Take(axis + 1)(self._spread(x), indices)
        positions = self._spread(indices)
        if x in self.batched:
            extent, rows = x.shape[axis], move_axis(self._spread(x), 0, axis)
            positions = checked(positions, extent) + along(Iota(self._batch)(), 0, positions.rank) * extent
            x = reshape(rows, with_extent(x.shape, axis, self._batch * extent))
        return move_axis(Take(axis)(x, positions), axis, 0)


def vmap(graph: Graph, names: list[str], batch: Dim) -> Graph:
    """The inputs in `names` have a first axis of 1, which becomes `batch`. Each sample is computed as if alone."""
    batcher, inputs = _Vmap(batch), dict(graph.inputs)
    for name in names:
        old = inputs[name]
        batcher.batched[old] = inputs[name] = Input(name, old.type.with_shape((batch, *old.shape[1:])))()
    for node in graph.nodes:
        batcher.add(node)
    raise_any(batcher.problems)
    return Graph(inputs, {name: batcher.batched.get(value, value) for name, value in graph.outputs.items()})
