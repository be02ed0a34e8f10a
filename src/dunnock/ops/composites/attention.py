"""Scaled dot-product attention."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from dunnock.ir import dims
from dunnock.ir.dims import Dim, Shape
from dunnock.ir.graph import ancestry
from dunnock.ir.rules import Checker, broadcast_shapes, check_kind, check_same_dtype, invalid, mismatch
from dunnock.ir.types import BOOL, TensorType
from dunnock.ir.values import Composite, Constant, Operand, Value, apply, cast, constant, where
from dunnock.ops.composites.fused import COPY, Formula, compute_formula, trace_formula
from dunnock.ops.composites.normalization import Softmax
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.movement import Reshape, move_axis, reshape, unsqueeze
from dunnock.ops.primitives.reduction import reduce
from dunnock.ops.primitives.sources import Input, Iota


@dataclass(frozen=True)
class Attention(Composite):
    """`softmax(query @ key.T) @ value`, each [..., heads, length, size], with a formula on each side of the softmax.

    The first formula scales, caps and masks the scores. The second says what a wholly masked row becomes, on which
    formats differ. Each reads its tensor, and then all the inputs after the first three, which broadcast to it.
    """

    score_formula: Formula = COPY
    weight_formula: Formula = COPY
    group_size: int = 1
    """How many neighbouring query heads share a head of the key and the value."""

    def infer(
        self, check: Checker, query: TensorType, key: TensorType, value: TensorType, *operands: TensorType
    ) -> TensorType:
        check_same_dtype(query, key, value)
        check_kind("f", query=query)
        if min(query.rank, key.rank, value.rank) < (2 if self.group_size == 1 else 3):
            raise invalid(f"its query {query}, key {key} and value {value} have too few axes")
        if check.fails(dims.equal(query.shape[-1], key.shape[-1])):
            raise mismatch(f"its query {query} and its key {key} must have one head size")
        *batch, rows, columns = self.scores_shape(check, query, key, *operands)
        if check.fails(dims.equal(columns, value.shape[-2])):
            raise mismatch(f"it has {columns} keys, but {value.shape[-2]} values")
        heads = broadcast_shapes(check, tuple(batch), self._heads_served(value))
        return TensorType(query.dtype, (*heads, rows, value.shape[-1]))

    def scores_shape(self, check: Checker, query: TensorType, key: TensorType, *operands: TensorType) -> Shape:
        heads = broadcast_shapes(check, query.shape[:-2], self._heads_served(key))
        return broadcast_shapes(check, (*heads, query.shape[-2], key.shape[-2]), *(x.shape for x in operands))

    def _heads_served(self, shared: TensorType) -> Shape:
        batch = shared.shape[:-2]
        return batch if self.group_size == 1 else (*batch[:-1], batch[-1] * self.group_size)

    def decompose(self, query: Value, key: Value, value: Value, *operands: Value) -> Value:
        scores = _computed(self.score_formula, grouped_matmul(query, move_axis(key, -1, -2), self.group_size), operands)
        weights = _computed(self.weight_formula, Softmax(scores.rank - 1)(scores), operands)
        return grouped_matmul(weights, value, self.group_size)


def _computed(formula: Formula, first: Value, operands: Sequence[Value]) -> Value:
    return compute_formula(formula, [first, *operands], constant, lambda op, *arguments: op(*arguments))


def grouped_matmul(by_head: Value, shared: Value, group_size: int) -> Value:
    """The heads that share a matrix are only more rows of its product, so it is not copied."""
    if group_size == 1:
        return MatMul()(by_head, shared)
    *batch, heads, rows, depth = by_head.shape
    product = MatMul()(reshape(by_head, (*batch, heads // group_size, group_size * rows, depth)), shared)
    return reshape(product, (*product.shape[:-3], heads, rows, product.shape[-1]))


def formula_of(nodes: Sequence[Value], operands: list[Value]) -> Formula:
    """The last of `nodes` as a formula of the first, passing over reshapes. What else it reads joins `operands`."""
    reads = [Input("", TensorType(value.dtype, ()))() for value in (nodes[0], *operands)]
    traced = dict(zip((nodes[0], *operands), reads))
    for node in nodes[1:]:
        for source in node.inputs:
            # A weight of the user's stays in the graph, where it can be trained.
            if isinstance(source.op, Constant) and source.op.name is None and source.type.size == 1:
                traced[source] = source
            elif source not in traced:
                operands.append(source)
                reads.append(Input("", TensorType(source.dtype, ()))())
                traced[source] = reads[-1]
        arguments = [traced[source] for source in node.inputs]
        traced[node] = arguments[0] if isinstance(node.op, Reshape) else node.op(*arguments)
    return trace_formula(traced[nodes[-1]], reads)


def causal_mask(queries: Dim, keys: Dim, past: Dim = 0) -> Value:
    """Each query sees the first `past` keys, and the others up to its own place."""
    return apply("less_equal", Iota(keys)(), unsqueeze(Iota(queries)(), [1]) + past)


def masked_scores(
    products: Value, scale: Operand, soft_cap: float, masks: Sequence[Value], masked_score: float = -math.inf
) -> Value:
    """A float mask is added. Where a boolean one is false, the score is `masked_score`."""
    scores = products if scale == 1 else products * scale
    if soft_cap > 0:
        scores = apply("tanh", scores * (1 / soft_cap)) * soft_cap
    for mask in masks:
        scores = where(mask, scores, masked_score) if mask.dtype == BOOL else scores + cast(mask, scores.dtype)
    return scores


def _sees_a_key(masks: Sequence[Value]) -> Value:
    """For each row, whether the masks leave it any key."""
    allowed = [mask if mask.dtype == BOOL else apply("not", apply("equal", mask, -math.inf)) for mask in masks]
    by_all = functools.reduce(functools.partial(apply, "and"), allowed)
    return reduce("maximum", by_all, [by_all.rank - 1]) if by_all.rank else by_all


def attention(
    query: Value,
    key: Value,
    value: Value,
    *,
    scale: Operand,
    soft_cap: float = 0,
    masks: Sequence[Value] = (),
    masked_score: float = -math.inf,
    zeroes_masked_rows: bool = False,
    group_size: int = 1,
) -> Value:
    """Without `zeroes_masked_rows`, a row whose scores are all minus infinity gives NaN."""
    products = Input("products", TensorType(query.dtype, ()))()
    probabilities = Input("probabilities", products.type)()
    scores = masked_scores(products, scale, soft_cap, masks, masked_score)
    weights = probabilities
    if zeroes_masked_rows and masks:
        sees_a_key = _sees_a_key(masks)
        scores = where(sees_a_key, scores, 0)  # Or else the row's gradient would be NaN.
        weights = where(sees_a_key, probabilities, 0)
    operands: list[Value] = []
    score_formula = formula_of(_nodes_between(products, scores, masks), operands)
    weight_formula = formula_of(_nodes_between(probabilities, weights, masks), operands)
    return Attention(score_formula, weight_formula, group_size)(query, key, value, *operands)


def _nodes_between(first: Value, last: Value, masks: Sequence[Value]) -> list[Value]:
    nodes = [first]
    for node in ancestry([last], stop=masks):
        if any(source in nodes for source in node.inputs):
            nodes.append(node)
    return nodes
