"""ONNX Runtime's operators on weights that are quantised in blocks and packed several to a byte."""

from __future__ import annotations

from statistics import NormalDist

import numpy as np

from dunnock.formats.onnx.converters.microsoft_layers import plus
from dunnock.formats.onnx.converters.registry import MICROSOFT, converts
from dunnock.formats.onnx.node import Node
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.problems import unsupported
from dunnock.ir.rules import check_kind, invalid, normalize_axis, with_extent
from dunnock.ir.types import FLOAT32, INT64, UINT8, Array, kind_of
from dunnock.ir.values import Value, apply, cast, constant, where
from dunnock.ops.composites.block_matmul import BlockMatMul
from dunnock.ops.functions.numerics import widened
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.matmul import matmul
from dunnock.ops.primitives.movement import Concat, broadcast_to, narrow, reshape, transpose, unsqueeze

_BYTE = 8
_ALLOWS_INT8 = 4


def _bits(node: Node) -> int:
    if (bits := node.integer("bits", 4)) not in (2, 4, 8):
        raise unsupported(f"bits={bits}", "quantise the model to 2, 4 or 8 bits")
    return bits


def _unpack(packed: Value, bits: int, count: Dim) -> Value:
    """The first `count` numbers along the last axis, a byte each. The earlier lie in the lower bits."""
    if packed.dtype != UINT8:
        raise invalid(f"its packed numbers must be uint8, but are {packed.type}")
    if bits < _BYTE:
        fields = (unsqueeze(apply("and", packed / 2**shift, 2**bits - 1), [-1]) for shift in range(0, _BYTE, bits))
        packed = reshape(Concat(packed.rank)(*fields), (*packed.shape[:-1], packed.shape[-1] * (_BYTE // bits)))
    return narrow(packed, packed.rank - 1, 0, count)


def _for_each_element(x: Value, axis: int, block: int, count: Dim) -> Value:
    """From one number for each block of `axis`, to `count` of them."""
    blocks = dims.ceil_div(count, block)
    column = reshape(x, with_extent(x.shape, axis, blocks, 1))
    repeated = broadcast_to(column, with_extent(x.shape, axis, blocks, block))
    return narrow(reshape(repeated, with_extent(x.shape, axis, blocks * block)), axis, 0, count)


def _column_zero_points(given: Value | None, bits: int, columns: int, blocks: int) -> Value:
    if given is None:
        return constant([[2 ** (bits - 1)]], UINT8)
    if kind_of(given.dtype) == "f":
        return reshape(widened(given), (columns, blocks))
    return _unpack(reshape(given, (columns, dims.ceil_div(blocks * bits, _BYTE))), bits, blocks)


@converts("MatMulNBits", domain=MICROSOFT)
def _matmul_nbits(node: Node) -> Value:
    node.refuse_inputs(g_idx=4)
    node.refuse_flags("weight_prepacked")
    may_quantize = node.integer("accuracy_level", 0) == _ALLOWS_INT8
    a, bits, block = node.floating(min_rank=1), _bits(node), node.positive("block_size")
    depth, columns = node.positive("K"), node.positive("N")
    if block * bits % _BYTE:
        raise invalid(f"a block of {block} numbers of {bits} bits does not fill whole bytes")
    blocks = (depth + block - 1) // block
    rows = reshape(widened(a), (*(a.shape[:-1] or (1,)), depth))
    packed = reshape(node.input(1), (columns, blocks * block * bits // _BYTE))
    scales = reshape(cast(node.floating(2), rows.dtype), (columns, blocks))
    zero_points = _column_zero_points(node.optional(3), bits, columns, blocks)
    if bits in (4, 8):
        product = BlockMatMul(block, bits, may_quantize=may_quantize)(rows, packed, scales, zero_points)
    else:
        zero_points = cast(broadcast_to(zero_points, scales.shape), rows.dtype)
        levels = cast(_unpack(packed, bits, depth), rows.dtype) - _for_each_element(zero_points, 1, block, depth)
        product = matmul(rows, transpose(levels * _for_each_element(scales, 1, block, depth), (1, 0)))
    return cast(plus(reshape(product, (*a.shape[:-1], columns)), node.optional(5)), a.dtype)


def _bnb4_levels(kind: int) -> Array:
    """FP4, or NF4: evenly spaced quantiles of the normal distribution, as the QLoRA paper defines them."""
    if kind == 0:
        return np.outer([1 / 12, -1 / 12], [0, 1 / 16, 8, 12, 4, 6, 2, 3]).ravel()
    outermost, quantile = 0.9677083, NormalDist().inv_cdf
    below, above = ([quantile(p) for p in np.linspace(outermost, 0.5, count + 1)[:-1]] for count in (7, 8))
    return np.array([level / above[0] for level in (*(-level for level in below), 0, *above[::-1])])


@converts("MatMulBnb4", domain=MICROSOFT)
def _matmul_bnb4(node: Node) -> Value:
    """The blocks run through the whole matrix, and the earlier number lies in the higher bits."""
    node.ignore("training_mode")
    a, kind, block = node.floating(min_rank=1), node.integer("quant_type"), node.positive("block_size")
    depth, columns = node.positive("K"), node.positive("N")
    if kind not in (0, 1) or node.input(1).dtype != UINT8:
        raise invalid(f"it needs the quant_type 0 or 1 and bytes, but has {kind} and {node.input(1).type}")
    count, levels = depth * columns, _bnb4_levels(kind)
    by_byte = constant(np.stack([levels.repeat(16), np.tile(levels, 16)], 1), FLOAT32)
    pairs = Take(0)(by_byte, cast(reshape(node.input(1), [(count + 1) // 2]), INT64))
    scales = _for_each_element(cast(reshape(node.floating(2), [dims.ceil_div(count, block)]), FLOAT32), 0, block, count)
    weights = cast(narrow(reshape(pairs, [pairs.type.size]), 0, 0, count) * scales, a.dtype)
    weights = reshape(weights, (columns, depth))
    return matmul(a, transpose(weights, (1, 0)) if node.flag("transB", True) else weights)


@converts("GatherBlockQuantized", domain=MICROSOFT)
def _gather_block_quantized(node: Node) -> Value:
    """Only the rows that are picked become floats. An index out of range gives zeros."""
    data = node.input(min_rank=1)
    scales = node.floating(2)
    bits = _bits(node)
    check_kind("i", indices=node.input(1).type)
    axis = normalize_axis(node.integer("gather_axis", 0), data.rank)
    blocked = normalize_axis(node.integer("quantize_axis", 1), data.rank)
    block = node.positive("block_size", 128)
    is_packed = data.dtype == UINT8 and bits < _BYTE
    if scales.rank != data.rank or (is_packed and axis == data.rank - 1):
        raise invalid(f"{data.type} and the scales {scales.type} cannot be gathered along axis {axis}")
    indices = cast(node.input(1), INT64)
    extent = data.shape[axis]
    indices = where(indices < 0, indices + extent, indices)
    is_inside = apply("and", indices > -1, indices < extent)
    indices = where(is_inside, indices, 0)
    levels = Take(axis)(data, indices)
    levels = _unpack(levels, bits, data.shape[-1] * (_BYTE // bits)) if is_packed else levels

    def picked(table: Value, *, is_packed: bool = False) -> Value:
        rows = Take(axis)(table, indices / block if axis == blocked else indices)
        rows = cast(_unpack(rows, bits, scales.shape[-1]) if is_packed else rows, FLOAT32)
        place = blocked if blocked < axis else blocked + indices.rank - 1
        return rows if axis == blocked else _for_each_element(rows, place, block, levels.shape[place])

    real = cast(levels, FLOAT32)
    if (zero_points := node.optional(3)) is not None:
        real = real - picked(zero_points, is_packed=is_packed)
    elif data.dtype == UINT8:
        real = real - 2 ** (bits - 1)
    is_inside = reshape(is_inside, (*indices.shape, *(1,) * (data.rank - 1 - axis)))
    return cast(where(is_inside, broadcast_to(real * picked(scales), levels.shape), 0), scales.dtype)
