"""Lowers attention to one kernel, made of two products and a softmax."""

from __future__ import annotations

from dataclasses import dataclass, replace

from dunnock.backends.cpu.kernels.attention import AttentionKernel
from dunnock.backends.cpu.lowering.gemm import lower_matmul
from dunnock.backends.cpu.lowering.parts import Held, Pieces
from dunnock.backends.cpu.lowering.reductions import lower_rows
from dunnock.backends.cpu.lowering.steps import Steps
from dunnock.backends.lowering.program_builder import Epilogue
from dunnock.backends.lowering.support import refusal_of
from dunnock.backends.lowering.views import View
from dunnock.ir import dims
from dunnock.ir.graph import Graph, ancestry
from dunnock.ir.rules import Checker
from dunnock.ir.types import FLOAT16, FLOAT32, TensorType
from dunnock.ir.values import Cast, Value, cast, data_of
from dunnock.ops.composites.attention import Attention
from dunnock.ops.composites.fused import Formula, Read
from dunnock.ops.composites.normalization import Softmax
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.movement import Reshape, Slice, Transpose

_MOST_QUERIES = 128
"""In a task. Their scores fit the cache, and they repay packing the keys and values."""


def attention_refusal(op: Attention, node: Value) -> str | None:
    if any(data_of(source) is not None for source in node.inputs[1:3]):
        return "constant keys and values are packed ahead, for plain products"
    parts = ancestry([op.decompose(*node.inputs)], stop=node.inputs)
    return next(filter(None, (refusal_of(part) for part in parts if part.inputs)), None)


@dataclass(frozen=True)
class _HalfAttention(Attention):
    """Its keys and values are float16, as a cache holds them."""

    def infer(
        self, check: Checker, query: TensorType, key: TensorType, value: TensorType, *operands: TensorType
    ) -> TensorType:
        return super().infer(check, query, *(replace(x, dtype=query.dtype) for x in (key, value)), *operands)

    def decompose(self, query: Value, key: Value, value: Value, *operands: Value) -> Value:
        return super().decompose(query, cast(key, query.dtype), cast(value, query.dtype), *operands)


def _before_widening(x: Value) -> Value | None:
    if isinstance(x.op, Cast):
        return x.inputs[0] if x.inputs[0].dtype == FLOAT16 else None
    narrow = _before_widening(x.inputs[0]) if isinstance(x.op, Reshape | Slice | Transpose) else None
    return None if narrow is None else x.op(narrow)


def read_halves_directly(graph: Graph) -> Graph:
    """Keys and values are widened as they are packed, and not first copied whole."""

    def change(old: Value, node: Value) -> Value | None:
        if type(node.op) is not Attention or node.dtype != FLOAT32:
            return None
        query, key, value, *operands = node.inputs
        if (keys := _before_widening(key)) is None or (values := _before_widening(value)) is None:
            return None
        direct = _HalfAttention(**vars(node.op))(query, keys, values, *operands)
        direct.origins, direct.labels = node.origins, node.labels
        return direct

    return graph.mapped(change) if any(node.dtype == FLOAT16 for node in graph.nodes) else graph


def _by_group(view: View, group_size: int) -> View:
    """[..., heads, rows, columns] as [..., key heads, rows, group, columns]."""
    *batch, rows, columns = view.shape
    *batch_strides, row_stride, column_stride = view.strides
    head_stride: dims.Dim = 0
    if group_size > 1:
        head_stride = batch_strides[-1]
        batch[-1] //= group_size
        batch_strides[-1] *= group_size
    return replace(
        view,
        shape=(*batch, rows, group_size, columns),
        strides=(*batch_strides, row_stride, head_stride, column_stride),
    )


def _with_used_operands(epilogue: Epilogue) -> Epilogue:
    """The two formulas share their operands, and a kernel loads all that it is given."""
    used = [0, *(term.index for term in epilogue.formula if isinstance(term, Read) and term.index)]
    formula = tuple(Read(used.index(term.index)) if isinstance(term, Read) else term for term in epilogue.formula)
    return Epilogue(epilogue.result, formula, tuple(epilogue.operands[index - 1] for index in used[1:]))


def lower_attention(steps: Steps, op: Attention, inputs: list[View], epilogue: Epilogue) -> None:
    """The heads of a group are more rows of the same products, so each key and value is packed once for them all."""
    query, key, value, *operands = inputs
    *heads, rows, value_size = epilogue.result.shape
    *batch, _, _, _ = _by_group(epilogue.result, op.group_size).shape
    columns = op.scores_shape(Checker(), *(view.type for view in (query, key, *operands)))[-1]
    blocks = dims.ceil_div(rows, max(_MOST_QUERIES // op.group_size, 1))
    block = dims.ceil_div(rows, dims.maximum(blocks, 1))
    ones = (1,) * len(batch)
    pieces = Pieces(steps, [*ones, block], epilogue.result)
    scores = View.whole(Held(0), TensorType(FLOAT32, (*ones, block, op.group_size, columns)))

    def rows_of(view: View, width: dims.Dim) -> View:
        return pieces.of(_by_group(view.broadcast((*heads, rows, width)), op.group_size))

    def matrix_of(view: View, height: dims.Dim, width: dims.Dim) -> View:
        return pieces.of(view.broadcast((*batch, height, width)), -1)

    def onto_scores(formula: Formula) -> Epilogue:
        return _with_used_operands(Epilogue(scores, formula, tuple(rows_of(view, columns) for view in operands)))

    queries = rows_of(query, query.shape[-1])
    keys = matrix_of(key, columns, key.shape[-1]).transpose([*range(len(batch)), -1, -2])
    values = matrix_of(value, value.shape[-2], value_size)
    result, *others = (rows_of(view, value_size) for view in epilogue.views)
    softmax = Softmax(len(scores.shape) - 1)
    parts = (
        pieces.part(lambda: lower_matmul(steps, MatMul(), queries, keys, onto_scores(op.score_formula))),
        pieces.part(lambda: lower_rows(steps, softmax, scores, onto_scores(op.weight_formula))),
        pieces.part(
            lambda: lower_matmul(steps, MatMul(), scores, values, Epilogue(result, epilogue.formula, tuple(others)))
        ),
    )
    steps.add(AttentionKernel(parts, tuple(batch), rows, blocks, block, scores.type.nbytes), pieces.operands)
