"""ONNX Runtime's rotary position embedding, and the split into heads that it shares with attention."""

from __future__ import annotations

from dunnock.formats.onnx.converters.microsoft_layers import rows_of
from dunnock.formats.onnx.converters.registry import MICROSOFT, converts
from dunnock.formats.onnx.node import Node
from dunnock.ir.problems import unsupported
from dunnock.ir.rules import invalid
from dunnock.ir.types import INT64
from dunnock.ir.values import Value, cast
from dunnock.ops.functions.numerics import widened
from dunnock.ops.primitives.movement import Concat, broadcast_to, narrow, reshape, transpose, unsqueeze
from dunnock.ops.primitives.sources import Iota


def split_heads(x: Value, heads: int) -> Value:
    """[batch, length, heads * size] to [batch, heads, length, size]."""
    if x.rank != 3:
        raise invalid(f"{x.type} must have the axes batch, sequence and hidden")
    batch, length, hidden = x.shape
    return transpose(reshape(x, (batch, length, heads, hidden // heads)), (0, 2, 1, 3))


def join_heads(x: Value) -> Value:
    batch, heads, length, size = x.shape
    return reshape(transpose(x, (0, 2, 1, 3)), (batch, length, heads * size))


def rotate(x: Value, positions: Value, cosines: Value, sines: Value, pairs: int, *, interleaved: bool) -> Value:
    """Turn the first `pairs` pairs of each head of `x`, [batch, heads, length, size], at [batch, length] positions."""
    if cosines.rank != 2 or sines.rank != 2:
        raise invalid(f"its cos and sin caches must be matrices, but are {cosines.type} and {sines.type}")
    *outer, size = x.shape
    cos, sin = (
        cast(unsqueeze(narrow(rows_of(table, positions), 2, 0, pairs), [1]), x.dtype) for table in (cosines, sines)
    )
    real, imaginary = (
        narrow(x, 3, part, pairs, 2) if interleaved else narrow(x, 3, part * pairs, pairs) for part in (0, 1)
    )
    parts = real * cos - imaginary * sin, imaginary * cos + real * sin
    turned = Concat(4)(*(unsqueeze(part, [4]) for part in parts)) if interleaved else Concat(3)(*parts)
    turned = reshape(turned, (*outer, 2 * pairs))
    return turned if size == 2 * pairs else Concat(3)(turned, narrow(x, 3, 2 * pairs, size - 2 * pairs))


@converts("RotaryEmbedding", domain=MICROSOFT)
def _rotary_embedding(node: Node) -> Value:
    if node.flag("is_packed_batching"):
        raise unsupported("is_packed_batching=1")
    if (scale := node.number("scale", 1)) != 1:
        raise unsupported(f"scale={scale}", "scale the positions in the cos and sin caches")
    given, positions, cosines = node.floating(min_rank=3), cast(node.input(1), INT64), node.floating(2, min_rank=2)
    heads, turned = node.integer("num_heads", 0), node.integer("rotary_embedding_dim", 0)
    if given.rank > 4 or heads < 0 or turned < 0 or turned % 2 or (turned and not heads and given.rank == 3):
        raise invalid(f"{given.type} does not fit num_heads={heads} and rotary_embedding_dim={turned}")
    x = widened(given)
    if given.rank == 3:
        x = split_heads(x, heads or node.pin(x.shape[2] // (2 * cosines.shape[1])))
    batch, _, length, size = x.shape
    if positions.rank < 2:  # One number, the position of the first token.
        positions = reshape(positions, (1, 1)) + Iota(length)()
    positions, pairs = broadcast_to(positions, (batch, length)), (turned or node.pin(size)) // 2
    result = rotate(x, positions, cosines, node.floating(3), pairs, interleaved=node.flag("interleaved"))
    return cast(join_heads(result) if given.rank == 3 else result, given.dtype)
