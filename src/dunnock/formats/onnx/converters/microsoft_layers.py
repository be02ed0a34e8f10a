"""ONNX Runtime's fused forms of GELU, layer norm and the matrix product."""

from __future__ import annotations

from dunnock.formats.onnx.converters.normalization import for_statistics, root_mean_square
from dunnock.formats.onnx.converters.registry import MICROSOFT, converts
from dunnock.formats.onnx.node import Node
from dunnock.ir.problems import unsupported
from dunnock.ir.rules import invalid
from dunnock.ir.types import FLOAT32, INT32
from dunnock.ir.values import Value, apply, cast, constant
from dunnock.ops.composites.normalization import Standardize
from dunnock.ops.functions.activations import gelu
from dunnock.ops.functions.gathering import from_start
from dunnock.ops.functions.numerics import widened
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.matmul import matmul
from dunnock.ops.primitives.movement import broadcast_to, move_axis, narrow, reshape
from dunnock.ops.primitives.reduction import mean, reduce

_BERT_EPSILON = 1e-12


def plus(x: Value, addend: Value | None) -> Value:
    """The addend may be left out, and may not enlarge `x`."""
    return x if addend is None else broadcast_to(x + cast(addend, x.dtype), x.shape)


def rows_of(table: Value, positions: Value) -> Value:
    """A negative position is an error."""
    return Take(0)(table, from_start(positions, table.shape[0]))


@converts("Gelu", "BiasGelu", "FastGelu", domain=MICROSOFT)
def _gelu(node: Node) -> Value:
    x = node.floating()
    bias = None if node.operator == "Gelu" else node.input(1) if node.operator == "BiasGelu" else node.optional(1)
    return cast(gelu(plus(widened(x), bias), approximate=node.operator == "FastGelu"), x.dtype)


@converts("QuickGelu", domain=MICROSOFT)
def _quick_gelu(node: Node) -> Value:
    x = node.floating()
    return x * apply("sigmoid", x * node.number("alpha", 1.702))


def _factor(node: Node, index: int, name: str) -> Value:
    x, swaps, has_rows_first = node.input(index, min_rank=1), node.flag(f"trans{name}"), node.flag(f"transBatch{name}")
    if has_rows_first:
        x = move_axis(node.input(index, min_rank=3), 0, -2)
    return move_axis(x, -1, -2) if swaps and x.rank > 1 else x


@converts("FusedMatMul", domain=MICROSOFT)
def _fused_matmul(node: Node) -> Value:
    node.floating()
    product, alpha = matmul(_factor(node, 0, "A"), _factor(node, 1, "B")), node.number("alpha", 1)
    return product if alpha == 1 else product * alpha


def _with_gain(x: Value, gain: Value) -> Value:
    return broadcast_to(x * cast(gain, x.dtype), x.shape)


@converts("SimplifiedLayerNormalization")
def _simplified_layer_normalization(node: Node) -> list[Value]:
    """ONNX Runtime writes this one into the standard domain."""
    x, gain = node.floating(), node.floating(1)
    wide = for_statistics(node, x)
    level = root_mean_square(wide, tuple(range(node.axis(x.rank, -1), x.rank)), node.number("epsilon", 1e-5))
    return [cast(_with_gain(wide / level, gain), gain.dtype), 1 / level]


@converts("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def _skip_layer_normalization(node: Node) -> list[Value]:
    x, gain, epsilon = node.floating(min_rank=1), node.floating(2), node.number("epsilon", _BERT_EPSILON)
    is_centered, axes = node.operator == "SkipLayerNormalization", (x.rank - 1,)
    total = plus(plus(widened(x), node.optional(4 if is_centered else 3)), node.input(1))
    if is_centered:
        center = mean(total, axes)
        level = root_mean_square(total - center, axes, epsilon)
        result = plus(_with_gain(Standardize(axes, epsilon)(total), gain), node.optional(3))
    else:
        level = root_mean_square(total, axes, epsilon)
        center, result = broadcast_to(constant(0, FLOAT32), level.shape), _with_gain(total / level, gain)
    return [cast(result, x.dtype), cast(center, FLOAT32), cast(1 / level, FLOAT32), cast(total, x.dtype)]


@converts("EmbedLayerNormalization", domain=MICROSOFT)
def _embed_layer_normalization(node: Node) -> list[Value]:
    if (kind := node.integer("mask_index_type", 1)) not in (0, 1):
        raise unsupported(f"mask_index_type={kind}")
    tokens, words, places = node.input(0), node.floating(2, min_rank=2), node.floating(3, min_rank=2)
    if tokens.rank != 2 or (node.optional(1) is None) != (node.optional(4) is None):
        raise invalid("its tokens must have two axes, and its segments come with their embedding or not at all")
    (batch, length), positions = tokens.shape, node.optional(8)
    placed = narrow(places, 0, 0, length) if positions is None else rows_of(places, positions)
    total = plus(widened(rows_of(words, tokens)), placed)
    if (segments := node.optional(1)) is not None:
        total = plus(total, rows_of(node.floating(4, min_rank=2), segments))
    standard = Standardize((total.rank - 1,), node.number("epsilon", _BERT_EPSILON))(total)
    result = plus(_with_gain(standard, node.input(5)), node.input(6))
    lengths = broadcast_to(constant(0, INT32), (batch,))
    if (mask := node.optional(7)) is not None:
        lengths = reshape(
            reduce("add", cast(apply("equal", broadcast_to(mask, tokens.shape), 1), INT32), [1]), (batch,)
        )
    return [cast(result, words.dtype), lengths, cast(total, words.dtype)]
