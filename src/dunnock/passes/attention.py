"""Finds attention in a graph that spells it out, and spells it out for those that work on its parts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dunnock.ir.dims import Shape
from dunnock.ir.graph import Graph, ancestry, copied
from dunnock.ir.rules import left_pad, with_extent
from dunnock.ir.types import FLOAT32
from dunnock.ir.values import Pointwise, Value, data_of, is_call, scalar_of
from dunnock.ops.composites.attention import Attention, formula_of
from dunnock.ops.composites.normalization import Softmax
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.movement import BroadcastTo, Reshape, Transpose, broadcast_to, move_axis, reshape

Readers = Mapping[Value, Sequence[Value | None]]
"""None stands for being an output."""

_MOST_FORMULA_NODES = 32
"""Beyond this, a formula runs out of registers and compiles slowly."""
_LEAST_MOVED_GAIN = 2.0**-8
"""A gain that is smaller, or above 1, may be there to keep the product in range, so it stays before it."""


@dataclass(frozen=True)
class _Match:
    scores: list[Value]
    """From the first product to the input of the softmax."""
    weights: list[Value]
    """From the softmax to the input of the second product."""
    shape: Shape
    """Of the scores, as their masks see them."""


def spell_out_attention(graph: Graph) -> Graph:
    return graph.mapped(lambda _, node: node.op.decompose(*node.inputs) if isinstance(node.op, Attention) else None)


def find_attention(graph: Graph) -> Graph:
    """Join a product, a softmax and a product, with whatever element-wise nodes and reshapes lie between them."""
    readers: dict[Value, list[Value | None]] = defaultdict(list, {value: [None] for value in graph.outputs.values()})
    for node in graph.nodes:
        for source in dict.fromkeys(node.inputs):
            readers[source].append(node)
    matches: dict[Value, _Match] = {}
    for node in graph.nodes:
        if node not in matches and (found := _match_from(node, readers)) is not None:
            matches[found[0]] = found[1]
    if not matches:
        return graph
    copies: dict[Value, Value] = {}
    lone: set[Value] = set()

    def join(old: Value, node: Value) -> Value:
        copies[old] = (_joined(matches[old], node, copies, lone) if old in matches else None) or node
        if len(readers[old]) == 1:
            lone.add(copies[old])
        return copies[old]

    return graph.mapped(join)


def _multiplies_activations(node: Value) -> bool:
    """A product with a constant does better by itself, since its weights are packed ahead."""
    return isinstance(node.op, MatMul) and node.dtype == FLOAT32 and data_of(node.inputs[1]) is None


def _follow(source: Value, readers: Readers) -> tuple[list[Value], Value] | None:
    """`source` and the nodes that keep its rows, in order, and the one node that reads the last of them."""
    nodes = [source]
    exits: set[tuple[Value, Value | None]] = set()
    for node in nodes:
        for reader in readers[node]:
            if reader is None or not _keeps_rows(reader, node):
                exits.add((node, reader))
            elif reader not in nodes:
                nodes.append(reader)
        if len(nodes) > _MOST_FORMULA_NODES or len(exits) > 1:
            return None
    ((last, reader),) = exits
    if reader is None or reader.inputs[0] is not last or last in reader.inputs[1:]:
        return None
    return sorted(nodes, key=lambda node: node.depth), reader


def _keeps_rows(reader: Value, source: Value) -> bool:
    if isinstance(reader.op, Reshape):
        return reader.rank > 2 and reader.shape[-1] == source.shape[-1]
    # Dynamic extents that differ in form are equal in all but a rare run.
    is_enlarged = any(old == 1 != new for old, new in zip(source.shape, reader.shape))
    return isinstance(reader.op, Pointwise) and reader.rank == source.rank and not is_enlarged


def _match_from(product: Value, readers: Readers) -> tuple[Value, _Match] | None:
    """The second product, and what leads to it."""
    if not _multiplies_activations(product) or product.rank < 3 or (before := _follow(product, readers)) is None:
        return None
    scores, softmax = before
    if softmax.op != Softmax(softmax.rank - 1) or softmax.dtype != FLOAT32:
        return None
    if (after := _follow(softmax, readers)) is None:
        return None
    weights, result = after
    if not _multiplies_activations(result) or result.shape[:-1] != weights[-1].shape[:-1]:
        return None
    nodes = [*scores, *weights]
    if not any(isinstance(node.op, Reshape) for node in nodes):
        is_whole = all(node.shape == softmax.shape for node in weights)
        return (result, _Match(scores, weights, softmax.shape)) if is_whole else None
    masked_shapes = set()
    for node in (node for node in nodes if isinstance(node.op, Pointwise)):
        if any(source in nodes and source.shape != node.shape for source in node.inputs):
            return None
        if any(source not in nodes and source.type.size != 1 for source in node.inputs):
            masked_shapes.add(node.shape)
    if len(masked_shapes) > 1:
        return None
    return result, _Match(scores, weights, next(iter(masked_shapes), softmax.shape))


def _joined(match: _Match, result: Value, copies: Mapping[Value, Value], lone: set[Value]) -> Value | None:
    """`lone` holds the values that have one reader."""
    scores = [copies[node] for node in match.scores]
    weights = [copies[node] for node in match.weights]
    product = scores[0]
    query, query_gain = _without_gain(product.inputs[0], lone)
    key, key_gain = _without_gain(product.inputs[1], lone)
    value = result.inputs[1]
    group_size = 1
    if any(isinstance(node.op, Reshape) for node in (*scores, *weights)):
        group_size = _group_size(product.shape, match.shape)
        if not group_size or group_size != _group_size(result.shape, match.shape):
            return None
        *batch, heads, rows, _ = match.shape
        query = _rebatched(query, product, (*batch, heads, rows, query.shape[-1]))
        key = _rebatched(key, product, (*batch, heads // group_size, *key.shape[-2:]))
        value = _rebatched(value, result, (*batch, heads // group_size, *value.shape[-2:]))
    if group_size == 1:
        shared_key, key_repeats = _without_repeats(key, key.rank - 3)
        shared_value, value_repeats = _without_repeats(value, value.rank - 3)
        if key_repeats == value_repeats and query.shape[-3:-2] == key.shape[-3:-2]:
            key, value, group_size = shared_key, shared_value, key_repeats
    if (gain := query_gain * key_gain) != 1:
        scores = _with_gain(scores, gain)
    operands: list[Value] = []
    op = Attention(formula_of(scores, operands), formula_of(weights, operands), group_size)
    # A scalar may have more axes than the scores, where it met them in another shape.
    operands = [reshape(x, ()) if x.type.size == 1 else x for x in operands]
    joined = op(query, move_axis(key, -1, -2), value, *operands)
    joined.origins = tuple(dict.fromkeys(origin for node in (*scores, *weights, result) for origin in node.origins))
    replacement = reshape(joined, result.shape)
    for fresh in ancestry([replacement], stop=set(copies.values())):
        fresh.origins = fresh.origins or joined.origins
    replacement.labels = result.labels
    return replacement


def _group_size(product: Shape, scores: Shape) -> int:
    """How many heads of the scores each matrix of the product holds as rows, or 0 if it cuts across them."""
    heads, rows, _ = scores[-3:]
    counts = [count for count in range(1, heads + 1) if heads % count == 0] if isinstance(heads, int) else [1]
    return next((count for count in counts if count * rows == product[-2]), 0)


def _rebatched(factor: Value, product: Value, shape: Shape) -> Value:
    return reshape(broadcast_to(factor, (*product.shape[:-2], *factor.shape[-2:])), shape)


def _without_gain(factor: Value, lone: set[Value]) -> tuple[Value, float]:
    """Exporters scale the query and the key apart. On the scores, the gain costs no pass over memory."""
    if factor not in lone:
        return factor, 1
    if isinstance(factor.op, Transpose | Reshape):
        source, gain = _without_gain(factor.inputs[0], lone)
        return (factor, 1) if gain == 1 else (factor.op(source), gain)  # A new node, since its labels would be untrue.
    if is_call(factor, "multiply"):
        source, other = factor.inputs
        is_epilogue = source in lone and isinstance(source.op, Pointwise | MatMul)
        if not is_epilogue and source.shape == factor.shape and _LEAST_MOVED_GAIN <= (scalar_of(other) or 0) <= 1:
            return source, scalar_of(other)
    return factor, 1


def _with_gain(scores: Sequence[Value], gain: float) -> list[Value]:
    """The same nodes, reading their first one times `gain`."""
    scaled = copied(scores[1:], {scores[0]: scores[0] * gain})
    return [scores[0], *scaled.values()]


def _without_repeats(x: Value, axis: int) -> tuple[Value, int]:
    """Where `x` repeats each head on `axis`, as PyTorch does for grouped keys: those heads once, and how often."""
    if axis < 0:
        return x, 1
    if isinstance(x.op, Transpose):
        source, count = _without_repeats(x.inputs[0], x.op.order[axis])
        return (x, 1) if count == 1 else (x.op(source), count)
    if not (isinstance(x.op, Reshape) and isinstance(x.inputs[0].op, BroadcastTo) and x.inputs[0].rank == x.rank + 1):
        return x, 1
    repeated = x.inputs[0]
    (source,) = repeated.inputs
    heads, repeats = repeated.shape[axis : axis + 2]
    is_merged = repeated.shape == with_extent(x.shape, axis, heads, repeats)
    is_repeated = left_pad(source.shape, repeated.rank) == with_extent(x.shape, axis, heads, 1)
    if is_merged and is_repeated and isinstance(repeats, int) and repeats > 1:
        return reshape(source, with_extent(x.shape, axis, heads)), repeats
    return x, 1
