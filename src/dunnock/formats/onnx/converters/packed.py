"""Codes and weights that are packed into bytes or words."""

from __future__ import annotations

import math

from onnx import TensorProto

from dunnock.formats.onnx.converters.registry import converts
from dunnock.formats.onnx.node import Node
from dunnock.formats.onnx.tensors import dtype_of
from dunnock.ir.problems import unsupported
from dunnock.ir.rules import invalid
from dunnock.ir.types import UINT8, DType, kind_of
from dunnock.ir.values import Value, cast
from dunnock.ops.functions.packing import Packing
from dunnock.ops.host.gguf_blocks import FORMATS, DecodeBlocks
from dunnock.ops.primitives.movement import move_axis, reshape

_MOST_GROUP_BITS = 63
_BLOCK_FORMATS = {f"gguf:{name}": name for name in FORMATS}


def _packing(node: Node, word: DType) -> Packing:
    if word.name not in ("uint8", "uint32"):
        raise invalid(f"its words must be uint8 or uint32, but are {word}")
    if node.has("bits"):
        if node.has("radix") or node.has("group_size") or not 1 <= node.integer("bits") <= 8:
            raise invalid("its bits must be from 1 to 8, and cannot be given with radix or group_size")
        return Packing(2 ** node.integer("bits"), 1)
    radix, group = node.integer("radix"), node.positive("group_size")
    if not 2 <= radix <= 256 or group >= _MOST_GROUP_BITS or radix**group >= 2**_MOST_GROUP_BITS:
        raise invalid(f"its radix must be from 2 to 256 and a group fit int64, but it has {group} digits of {radix}")
    return Packing(radix, group)


@converts("Pack")
def _pack(node: Node) -> Value:
    codes, word = node.input(min_rank=1), dtype_of(node.integer("output_type", TensorProto.UINT8), "its result")
    if codes.dtype != UINT8:
        raise invalid(f"its input must be uint8, but is {codes.type}")
    axis = node.axis(codes.rank, -1)
    return move_axis(_packing(node, word).pack(move_axis(codes, axis, -1), word), -1, axis)


@converts("Unpack")
def _unpack(node: Node) -> Value:
    words = node.input(min_rank=1)
    axis, packing, count = node.axis(words.rank, -1), _packing(node, words.dtype), node.scalar(1, "count", "i")
    rows = move_axis(words, axis, -1)
    rows = reshape(rows, [*rows.shape[:-1], packing.word_count(count, words.dtype)])  # Checks the number of words.
    return move_axis(packing.unpack(rows, count), -1, axis)


@converts("DequantizePacked")
def _dequantize_packed(node: Node) -> Value:
    x, shape, stated = node.input(), node.integers("shape"), node.text("format")
    dtype = dtype_of(node.integer("output_dtype", TensorProto.FLOAT), "its result")
    if stated not in _BLOCK_FORMATS:
        raise unsupported(f"the format {stated!r}", f"quantise the weights to one of {', '.join(_BLOCK_FORMATS)}")
    layout = FORMATS[_BLOCK_FORMATS[stated]]
    if min(shape, default=-1) < 0 or shape[-1] % layout.elements:
        raise invalid(f"the rows of its shape {list(shape)} must be whole blocks of {layout.elements}")
    if x.rank != 1 or kind_of(dtype) != "f":
        raise invalid(f"it must make floats from a vector of bytes, not {dtype} from {x.type}")
    blocks = reshape(x, [math.prod(shape) // layout.elements, layout.size])
    return cast(reshape(DecodeBlocks(_BLOCK_FORMATS[stated])(blocks), shape), dtype)
