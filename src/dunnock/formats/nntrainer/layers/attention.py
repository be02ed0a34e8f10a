"""Attention, and the encoding of positions."""

from __future__ import annotations

import math

from dunnock.formats.nntrainer import properties as p
from dunnock.formats.nntrainer.layers.registry import WEIGHTED, Layer, builds
from dunnock.formats.nntrainer.properties import REQUIRED
from dunnock.ir.dims import Dim
from dunnock.ir.types import FLOAT32, FLOAT64
from dunnock.ir.values import Value, apply, cast, where
from dunnock.ops.composites.attention import attention, causal_mask, masked_scores
from dunnock.ops.composites.normalization import Softmax
from dunnock.ops.functions.rearranging import split
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.movement import along, move_axis, reshape
from dunnock.ops.primitives.reduction import mean, reduce
from dunnock.ops.primitives.sources import Iota


def _places(count: Dim, axis: int) -> Value:
    return along(Iota(count)(), axis, 4)


@builds("attention", {"scaled_dot_product": (p.flag, False), "causal_mask": (p.flag, False)}, inputs=(2, 3))
def _attention(layer: Layer) -> Value:
    query, value, key = layer.x, layer.inputs[1], layer.inputs[-1]
    assert isinstance(key.shape[3], int)
    scale = 1 / math.sqrt(key.shape[3]) if layer["scaled_dot_product"] else 1
    masks = [causal_mask(query.shape[2], key.shape[2])] if layer["causal_mask"] else []
    return attention(query, key, value, scale=scale, masks=masks)


@builds(
    "multi_head_attention",
    {
        **WEIGHTED,
        "num_heads": (p.count, 1),
        "projected_key_dim": (p.count, None),
        "projected_value_dim": (p.count, None),
        "output_shape": (p.count, None),
        "dropout_rate": (p.fraction, 0.0),
        "return_attention_weight": (p.one_of("none", "before", "after"), "none"),
        "average_attention_weight": (p.flag, True),
    },
    inputs=(3, 4),
)
def _multi_head_attention(layer: Layer) -> list[Value]:
    """One attention operator, unless dropout or a second output needs the weights, which it never stores."""
    (query, key, value, *masks) = layer.inputs
    heads = layer["num_heads"]
    batch, _, length, width = query.shape
    if any(x.shape[1] != 1 for x in (query, key, value)) or key.shape[2] != value.shape[2]:
        raise layer.misfit("a query, a key and a value of one channel, the last two of one height")
    if layer["projected_key_dim"] is None and width % heads:
        raise layer.misfit(f"a projected_key_dim, or a query whose width divides into {heads} heads")
    if any(mask.shape != (batch, heads, length, key.shape[2]) for mask in masks):
        raise layer.misfit(f"a mask of {heads}:{length}:{key.shape[2]}")
    key_size = layer["projected_key_dim"] or width // heads
    value_size = layer["projected_value_dim"] or key_size

    def projected(prefix: str, x: Value, size: Dim) -> Value:
        product = MatMul()(x, layer.weight(f"{prefix}fc_weight", (x.shape[3], size)))
        return layer.biased(product, f"{prefix}fc_bias", initializer=layer["weight_initializer"])

    query, key, value = (
        move_axis(reshape(projected(prefix, x, heads * size), (batch, x.shape[2], heads, size)), 2, 1)
        for prefix, x, size in (("query_", query, key_size), ("key_", key, key_size), ("value_", value, value_size))
    )
    scale = 1 / math.sqrt(key_size)
    before = Softmax(3)(masked_scores(MatMul()(query, move_axis(key, 3, 2)), scale, 0, masks))
    after = layer.dropout(before)
    needs_weights = after is not before or layer["return_attention_weight"] != "none"
    mixed = MatMul()(after, value) if needs_weights else attention(query, key, value, scale=scale, masks=masks)
    joined = reshape(move_axis(mixed, 1, 2), (batch, 1, length, heads * value_size))
    output = projected("", joined, layer["output_shape"] or width)
    if layer["return_attention_weight"] == "none":
        return [output]
    shown = before if layer["return_attention_weight"] == "before" else after
    return [output, mean(shown, [1]) if layer["average_attention_weight"] else shown]


@builds("mol_attention", {**WEIGHTED, "unit": (p.count, REQUIRED), "mol_k": (p.count, REQUIRED)}, inputs=(3, 4))
def _mol_attention(layer: Layer) -> list[Value]:
    """Attends through a mixture of logistic distributions, whose means are the state and only move forward."""
    (query, value, state, *lengths), units, parts = layer.inputs, layer["unit"], layer["mol_k"]
    shapes = [query.shape[1:3], value.shape[1:2], state.shape[1:], *(length.shape[1:] for length in lengths)]
    if shapes != [(1, 1), (1,), (1, 1, parts), (1, 1, 1)][: len(shapes)]:
        raise layer.misfit(f"a flat query, a value of one channel, a state of 1:1:{parts} and perhaps one length")
    hidden = MatMul()(query, layer.weight("fc_w", (query.shape[3], units))) + layer.bias("fc_bias", units)
    mixture = MatMul()(apply("tanh", hidden), layer.weight("fc_proj_w", (units, 3 * parts)))
    advance, spread, share = split(mixture, 3, [parts] * 3)
    centres, scale = state + apply("exp", advance), apply("exp", spread) + 1e-8
    places = cast(_places(value.shape[2], 2), FLOAT32)
    upper, lower = (apply("sigmoid", (places + edge - centres) / scale) for edge in (1.5, 0.5))
    scores = reduce("add", (upper - lower) * Softmax(3)(share), [3])
    for length in lengths:
        scores = where(places + 1 > length, 0, scores)
    return [MatMul()(move_axis(scores, 2, 3), value), centres][: max(layer.read, default=0) + 1]


@builds("positional_encoding", {"max_timestep": (p.count, REQUIRED)})
def _positional_encoding(layer: Layer) -> Value:
    _, _, steps, width = layer.x.shape
    if steps > layer["max_timestep"]:
        raise layer.misfit(f"a height of at most its max_timestep, {layer['max_timestep']}")
    columns = _places(width, 3)
    evens = columns / 2 * 2
    angles = cast(_places(steps, 2), FLOAT64) / apply("power", 10000, cast(evens, FLOAT64) / width)
    return layer.x + cast(where(apply("equal", columns, evens), apply("sin", angles), apply("cos", angles)), FLOAT32)
