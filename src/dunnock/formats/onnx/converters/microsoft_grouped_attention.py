"""GroupQueryAttention: query heads share key heads, and each sample fills the cache to a length of its own."""

from __future__ import annotations

from dunnock.formats.onnx.converters.microsoft_attention import score_scale
from dunnock.formats.onnx.converters.microsoft_rotary import join_heads, rotate, split_heads
from dunnock.formats.onnx.converters.registry import MICROSOFT, converts
from dunnock.formats.onnx.node import Node
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.problems import unsupported
from dunnock.ir.rules import invalid
from dunnock.ir.types import INT64
from dunnock.ir.values import Value, apply, cast, clip, constant, extents, where
from dunnock.ops.composites.attention import attention, grouped_matmul, masked_scores
from dunnock.ops.composites.normalization import Softmax
from dunnock.ops.functions.gathering import checked, from_start, take_points
from dunnock.ops.functions.numerics import widened
from dunnock.ops.primitives.movement import Concat, along, broadcast_to, move_axis, narrow, reshape, unsqueeze
from dunnock.ops.primitives.sources import Iota


def _refuse_rarities(node: Node) -> None:
    node.refuse_inputs(k_scale=12, v_scale=13, q_norm_weight=14, k_norm_weight=15, query_seqlens=16)
    node.refuse_flags("sliding_window_cache", "qk_output", "kv_cache_bit_width")
    node.ignore("qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon")  # They concern only the weights refused above.
    for name in ("k_quant_type", "v_quant_type"):
        node.choice(name, ["NONE"])
    if not node.flag("causal", True):
        raise unsupported("causal=0")


def _projections(node: Node, heads: int, key_heads: int) -> list[Value]:
    if heads % key_heads:
        raise invalid(f"its num_heads, {heads}, must be a multiple of its kv_num_heads, {key_heads}")
    counts = heads, key_heads, key_heads
    if node.optional(1) is not None:
        return [split_heads(widened(node.floating(index)), count) for index, count in enumerate(counts)]
    packed = split_heads(widened(node.floating()), sum(counts))
    return [narrow(packed, 1, sum(counts[:place]), count) for place, count in enumerate(counts)]


def _stated_positions(given: Value, batch: Dim, length: Dim, total: Dim) -> Value:
    """For a first prompt only the first number counts, and every sample's positions follow on from it."""
    stated = broadcast_to(cast(given, INT64), (batch, length))
    first = narrow(narrow(stated, 0, 0, 1), 1, 0, 1)
    return where(extents((dims.equal(length, total),), ()) > 0, first + Iota(length)(), stated)


def _cache(past: Value | None, new: Value, starts: Value, capacity: Dim) -> Value:
    """For each sample, the past up to its start, then the new rows, then zeros."""
    batch, heads, length, size = new.shape

    def rows(first: Dim, count: Dim, earlier: Value | None) -> Value:
        places = along(Iota(count)(), 2, 3) + first - reshape(starts, (batch, 1, 1))
        coordinates = [along(Iota(batch)(), 0, 3), along(Iota(heads)(), 1, 3), clip(places, 0, length - 1)]
        places = unsqueeze(places, [3])
        own = where(apply("and", places > -1, places < length), take_points(new, coordinates), 0)
        return own if earlier is None else where(places < 0, earlier, own)

    if past is None:
        return rows(0, capacity, None)
    # In two parts, so that the past is read once, straight into the result.
    held = past.shape[2]
    past = reshape(cast(past, new.dtype), (batch, heads, held, size))
    return Concat(2)(rows(0, held, past), rows(held, capacity - held, None))


def _masks(node: Node, query: Value, total: Dim, positions: Value) -> list[Value]:
    batch, _, length, _ = query.shape
    ages = reshape(positions, (batch, 1, length, 1)) - Iota(total)()
    is_seen = ages > -1
    if (window := node.integer("local_window_size", -1)) != -1:
        is_seen = apply("and", is_seen, ages < node.positive("local_window_size", window))
    if (bias := node.optional(10)) is None:
        return [is_seen]
    return [cast(narrow(node.input(10, min_rank=4), bias.rank - 1, 0, total), query.dtype), is_seen]


def _attend(node: Node, query: Value, key: Value, value: Value, positions: Value) -> Value:
    total = key.shape[2]
    group_size = node.positive("num_heads") // node.positive("kv_num_heads")
    scale = score_scale(node, query.shape[3])
    cap = node.number("softcap", 0)
    masks = _masks(node, query, total, positions)
    is_smooth = node.integer("smooth_softmax", 0) == 1
    if (sinks := node.optional(11)) is None and not is_smooth:
        return join_heads(attention(query, key, value, scale=scale, soft_cap=cap, masks=masks, group_size=group_size))
    # A sink is a score that takes its share and is then dropped.
    scores = masked_scores(grouped_matmul(query, move_axis(key, 3, 2), group_size), scale, cap, masks)
    column = constant(0, scores.dtype) if sinks is None else along(cast(sinks, scores.dtype), 1, 4)
    weights = Softmax(3)(Concat(3)(scores, broadcast_to(column, (*scores.shape[:3], 1))))
    return join_heads(grouped_matmul(narrow(weights, 3, 0, total), value, group_size))


@converts("GroupQueryAttention", domain=MICROSOFT)
def _group_query_attention(node: Node) -> list[Value]:
    _refuse_rarities(node)
    query, key, value = _projections(node, node.positive("num_heads"), node.positive("kv_num_heads"))
    batch, _, length, _ = query.shape
    key, value = (reshape(x, (batch, x.shape[1], length, query.shape[3])) for x in (key, value))
    pasts = [None, None] if node.optional(3) is None else [node.input(index, min_rank=4) for index in (3, 4)]
    total, held = node.scalar(6, "total sequence length", "i"), 0 if pasts[0] is None else pasts[0].shape[2]
    # A length that the cache cannot have is an error, as an index out of range.
    room = dims.minimum(total, held + length)
    lasts = checked(from_start(reshape(node.input(5), (batch, 1)), room), room)
    starts = apply("maximum", lasts + (1 - length), 0)
    positions = starts + Iota(length)()
    is_interleaved, (cosines, sines, stated) = node.flag("rotary_interleaved"), map(node.optional, (7, 8, 9))
    if node.flag("do_rotary"):
        if cosines is None or sines is None:
            raise invalid("do_rotary needs the inputs cos_cache and sin_cache")
        angles = positions if stated is None else _stated_positions(stated, batch, length, total)
        pairs = node.pin(cosines.shape[-1])
        query, key = (rotate(x, angles, cosines, sines, pairs, interleaved=is_interleaved) for x in (query, key))
    caches = [_cache(past, new, starts, dims.maximum(total, held)) for past, new in zip(pasts, (key, value))]
    keys, values = (narrow(cache, 2, 0, total) for cache in caches)
    return [cast(result, node.input().dtype) for result in (_attend(node, query, keys, values, positions), *caches)]
