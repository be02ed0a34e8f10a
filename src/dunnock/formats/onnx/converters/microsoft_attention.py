"""ONNX Runtime's fused attention, with as many key heads as query heads."""

from __future__ import annotations

import math

import numpy as np

from dunnock.formats.onnx.converters.microsoft_layers import plus
from dunnock.formats.onnx.converters.microsoft_rotary import join_heads, split_heads
from dunnock.formats.onnx.converters.registry import MICROSOFT, converts
from dunnock.formats.onnx.node import Node
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.problems import unsupported
from dunnock.ir.rules import invalid
from dunnock.ir.types import FLOAT32, INT32, INT64
from dunnock.ir.values import Value, apply, cast, constant, where
from dunnock.ops.composites.attention import attention, causal_mask
from dunnock.ops.composites.integer_gemm import IntegerGemm
from dunnock.ops.functions.numerics import widened
from dunnock.ops.functions.rearranging import pick, split
from dunnock.ops.primitives.matmul import MatMul, matmul
from dunnock.ops.primitives.movement import Concat, broadcast_to, narrow, reshape, transpose, unsqueeze
from dunnock.ops.primitives.sources import Iota


def score_scale(node: Node, head_size: Dim) -> float:
    return node.number("scale", 0) or 1 / math.sqrt(max(node.pin(head_size), 1))


def _is_attended(node: Node, mask: Value, batch: Dim, length: Dim, total: Dim) -> Value:
    """Broadcasts to [batch, heads, length, total]."""
    if mask.rank == 2:
        return reshape(broadcast_to(mask > 0, (batch, total)), (batch, 1, 1, total))
    if mask.rank == 3:
        return reshape(broadcast_to(mask > 0, (batch, length, total)), (batch, 1, length, total))
    if mask.rank != 1:
        raise unsupported(f"a mask of {mask.rank} axes", "give it the axes batch, sequence and total sequence")
    keys, bounds = Iota(total)(), reshape(cast(mask, INT64), (mask.shape[0], 1, 1, 1))
    if node.pin(dims.equal(mask.shape[0], batch)):
        return keys < reshape(bounds, (batch, 1, 1, 1))
    if not node.pin(dims.equal(mask.shape[0], 2 * batch)):
        raise unsupported("a mask that is a vector, but not of ends, or of ends and then starts,", "use a 2-D mask")
    ends, starts = (narrow(bounds, 0, first, batch) for first in (0, batch))
    return apply("and", keys < ends, apply("less_equal", starts, keys))


def _attend(
    node: Node, query: Value, key: Value, value: Value, past: Dim, mask: Value | None, bias: Value | None
) -> Value:
    """Each of the three is [batch, heads, length, size]. The first `past` keys come before every query."""
    (batch, _, length, size), total = query.shape, key.shape[2]
    penalty = constant(node.number("mask_filter_value", -10000), query.dtype)
    masks = [] if bias is None else [cast(bias, query.dtype)]
    if mask is not None:
        masks.append(where(_is_attended(node, mask, batch, length, total), 0, penalty))
    if node.flag("unidirectional"):
        # A lone query sees every key, however many are new.
        masks.append(causal_mask(length, total, past + dims.equal(length, 1) * total))
    lowest = float(np.finfo(query.dtype).min)
    return join_heads(attention(query, key, value, scale=score_scale(node, size), masks=masks, masked_score=lowest))


def _after(past: Value, new: Value) -> Value:
    return Concat(2)(cast(past, new.dtype), new)


def _self_attention(
    node: Node, projected: Value, mask: Value | None, past: Value | None, bias: Value | None
) -> list[Value]:
    node.refuse_flags("do_rotary", "past_present_share_buffer")
    heads, sizes = node.positive("num_heads"), node.integers("qkv_hidden_sizes", ()) or (projected.shape[-1] // 3,) * 3
    if len(sizes) != 3 or (past is not None and past.rank != 5):
        raise invalid("its qkv_hidden_sizes must be three numbers, and its past must have five axes")
    query, key, value = (split_heads(part, heads) for part in split(projected, projected.rank - 1, sizes))
    if past is not None:
        key, value = _after(pick(past, 0, 0), key), _after(pick(past, 0, 1), value)
    result = _attend(node, query, key, value, 0 if past is None else past.shape[3], mask, bias)
    if not any(node.output_names[1:]):
        return [result]
    return [result, Concat(0)(unsqueeze(key, [0]), unsqueeze(value, [0]))]


@converts("Attention", domain=MICROSOFT)
def _attention(node: Node) -> list[Value]:
    node.refuse_inputs(past_sequence_length=6)
    node.ignore("rotary_embedding_dim")  # It means nothing without do_rotary.
    x = node.floating(min_rank=3)
    projected = plus(matmul(widened(x), widened(node.input(1, min_rank=2))), node.optional(2))
    return [cast(result, x.dtype) for result in _self_attention(node, projected, *map(node.optional, (3, 4, 5)))]


@converts("QAttention", domain=MICROSOFT)
def _quantized_attention(node: Node) -> list[Value]:
    def zero_point(index: int) -> Value:
        return cast(node.optional(index) or constant(0), INT32)

    sums = IntegerGemm(MatMul())(node.input(0, min_rank=3), node.input(1, min_rank=2), zero_point(6), zero_point(7))
    gain = cast(node.floating(3), FLOAT32) * cast(node.floating(4), FLOAT32)
    projected = plus(cast(sums, FLOAT32) * gain, node.floating(2))
    results = _self_attention(node, projected, node.optional(5), node.optional(8), None)
    return [cast(result, node.input(2).dtype) for result in results]


def _unpacked(packed: Value, parts: int) -> list[Value]:
    """[batch, length, heads, parts, size] to `parts` of [batch, heads, length, size]."""
    if packed.rank != 5 or packed.shape[3] != parts:
        raise invalid(f"{packed.type} must have five axes, of which the fourth holds {parts} packed tensors")
    return [transpose(pick(widened(packed), 3, part), (0, 2, 1, 3)) for part in range(parts)]


def _projections(node: Node, heads: int) -> list[Value]:
    """The query, key and value, by heads, with their bias."""
    query, key, bias = node.floating(), node.optional(1), node.optional(3)
    if key is None:
        parts = _unpacked(query, 3)
    elif key.rank == 5:
        parts = [split_heads(widened(query), heads), *_unpacked(key, 2)]
    else:
        parts = [x if x.rank == 4 else split_heads(x, heads) for x in map(widened, (query, key, node.input(2)))]
    if bias is None:
        return parts
    biases = [
        reshape(b, (heads, 1, x.shape[3]))
        for b, x in zip(split(bias, bias.rank - 1, [heads * x.shape[3] for x in parts]), parts)
    ]
    # A key and a value that come by heads are from a cache, and have their bias already.
    biased = 1 if key is not None and key.rank == 4 else 3
    return [*map(plus, parts[:biased], biases), *parts[biased:]]


@converts("MultiHeadAttention", domain=MICROSOFT)
def _multi_head_attention(node: Node) -> list[Value]:
    node.refuse_inputs(past_sequence_length=8, cache_indirection=9)
    (query, key, value), past = _projections(node, node.positive("num_heads")), node.optional(6)
    if past is not None:
        key, value = _after(node.input(6, min_rank=4), key), _after(node.input(7, min_rank=4), value)
    result = _attend(node, query, key, value, 0 if past is None else past.shape[2], node.optional(4), node.optional(5))
    return [cast(output, node.input().dtype) for output in (result, key, value)]
