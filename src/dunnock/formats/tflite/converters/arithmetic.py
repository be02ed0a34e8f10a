"""Arithmetic, comparison, logic and changes of type."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from dunnock.formats.tflite.converters.activations import activated
from dunnock.formats.tflite.converters.registry import converts
from dunnock.formats.tflite.node import Node
from dunnock.ir.rules import check_kind, invalid
from dunnock.ir.types import FLOAT32, INT32, INT64
from dunnock.ir.values import Elementwise, Value, apply, cast, clip, constant, where
from dunnock.ops.composites.quantization import Dequantize, Quantize, fake_quantize
from dunnock.ops.functions.activations import sign
from dunnock.ops.functions.numerics import floor_divide
from dunnock.ops.primitives.bits import Bitcast, complex_from, complex_parts
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.movement import along, broadcast_to, reshape, unsqueeze
from dunnock.ops.primitives.reduction import reduce


def _square(x: Value) -> Value:
    return x * x


_UNARY: dict[str, Callable[[Value], Value]] = {
    **{name: Elementwise(name.lower()) for name in ("ABS", "CEIL", "COS", "EXP", "FLOOR", "LOG", "SIN", "SQRT")},
    "LOGICAL_NOT": Elementwise("not"),
    "ROUND": Elementwise("rint"),
    "RSQRT": lambda x: 1 / apply("sqrt", x),
    "SIGN": sign,
    "SQUARE": _square,
}
_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "ATAN2": Elementwise("atan2"),
    "LOGICAL_AND": Elementwise("and"),
    "LOGICAL_OR": Elementwise("or"),
    "POW": Elementwise("power"),
    "SQUARED_DIFFERENCE": lambda a, b: _square(a - b),
}
_ON_STORED_VALUES: dict[str, Callable[[Value, Value], Value]] = {
    "BITWISE_XOR": Elementwise("xor"),
    "FLOOR_DIV": floor_divide,
    "FLOOR_MOD": Elementwise("remainder"),
}
_COMPARISONS: dict[str, Callable[[Value, Value], Value]] = {
    **{name: Elementwise(name.lower()) for name in ("EQUAL", "LESS", "LESS_EQUAL")},
    "GREATER": lambda a, b: b < a,
    "GREATER_EQUAL": lambda a, b: apply("less_equal", b, a),
    "NOT_EQUAL": lambda a, b: apply("not", apply("equal", a, b)),
}
_WITH_ACTIVATION = {"ADD": "add", "SUB": "subtract", "MUL": "multiply", "DIV": "divide"}


@converts(*_UNARY)
def _unary(node: Node) -> Value:
    return _UNARY[node.operator](node.input())


@converts(*_BINARY)
def _binary(node: Node) -> Value:
    return _BINARY[node.operator](node.input(0), node.input(1))


@converts(*_ON_STORED_VALUES)
def _on_stored_values(node: Node) -> Value:
    """LiteRT takes no notice of these operators' scales."""
    return _ON_STORED_VALUES[node.operator](node.stored(0), node.stored(1))


@converts("NEG")
def _negative(node: Node) -> Value:
    return -node.stored()


@converts(*_COMPARISONS)
def _compare(node: Node) -> Value:
    is_scaled = node.stored().dtype.itemsize == 1 or node.operator in ("EQUAL", "NOT_EQUAL")  # As in LiteRT.
    return _COMPARISONS[node.operator](*map(node.input if is_scaled else node.stored, (0, 1)))


@converts(*_WITH_ACTIVATION)
def _with_activation(node: Node) -> Value:
    node.ignore("pot_scale_int16")  # It only chooses between two kernels.
    a, b = node.input(0), node.input(1)
    if node.operator == "MUL" and a.dtype.kind == b.dtype.kind == "c":
        (p, q), (r, s) = complex_parts(a), complex_parts(b)
        return complex_from(p * r - q * s, p * s + q * r)
    return activated(node, apply(_WITH_ACTIVATION[node.operator], a, b))


@converts("MAXIMUM", "MINIMUM")
def _extreme(node: Node) -> Value:
    return apply(node.operator.lower(), node.copied(0), node.copied(1))


@converts("ADD_N")
def _add_n(node: Node) -> Value:
    return functools.reduce(Value.__add__, map(node.input, range(1, node.input_count)), node.input())


@converts("SELECT", "SELECT_V2")
def _select(node: Node) -> Value:
    condition, chosen = node.stored(), node.copied(1)
    if node.operator == "SELECT" and condition.rank == 1 and chosen.rank > 1:
        condition = along(condition, 0, chosen.rank)
    return where(condition, chosen, node.copied(2))


@converts("RIGHT_SHIFT")
def _right_shift(node: Node) -> Value:
    x, shifts = node.stored(0), node.stored(1)
    check_kind("iu", input=x.type, shift=shifts.type)
    if x.dtype.itemsize > INT32.itemsize:
        raise invalid(f"it shifts at most 32 bits, but has {x.type}")
    bits = 8 * x.dtype.itemsize
    divisors = Take(0)(constant(2 ** np.arange(bits), INT64), clip(cast(shifts, INT64), 0, bits - 1))
    return cast(floor_divide(cast(x, INT64), divisors), x.dtype)


@converts("BUCKETIZE")
def _bucketize(node: Node) -> Value:
    x, boundaries = node.stored(), node.option("boundaries", ())
    if sorted(boundaries) != list(boundaries):
        raise invalid("its boundaries must be sorted")
    x = unsqueeze(x if x.dtype.kind == "f" else cast(x, FLOAT32), [-1])
    is_passed = apply("not", x < constant(boundaries, x.dtype))
    return reshape(reduce("add", cast(is_passed, INT32), [x.rank - 1]), x.shape[:-1])


@converts("CAST")
def _cast(node: Node) -> Value:
    node.ignore("in_data_type", "out_data_type")  # They repeat the tensors' types.
    x, dtype = node.stored(), node.output.dtype
    if x.dtype.kind == "c" and dtype.kind != "c":
        x = complex_parts(x)[0]
    if dtype.kind == "c" and x.dtype.kind != "c":
        x = cast(x, FLOAT32)
        return complex_from(x, broadcast_to(constant(0, FLOAT32), x.shape))
    return cast(x, dtype)


@converts("BITCAST")
def _bitcast(node: Node) -> Value:
    return Bitcast(node.output.dtype)(node.stored())


@converts("QUANTIZE")
def _quantize(node: Node) -> Value:
    result = node.output
    if result.quantization is None:
        raise invalid("its result has no scale")
    return Quantize(result.dtype, result.quantization)(_real(node))


def _real(node: Node) -> Value:
    x, quantization = node.stored(), node.tensor().quantization
    if x.dtype.kind == "f":
        return cast(x, FLOAT32)
    if quantization is None:
        raise invalid(f"its input is {x.dtype}, but has no scale")
    return Dequantize(quantization)(x)


@converts("DEQUANTIZE")
def _dequantize(node: Node) -> Value:
    return _real(node)


@converts("FAKE_QUANT")
def _fake_quant(node: Node) -> Value:
    return fake_quantize(node.floating(), node.option("min"), node.option("max"), node.option("num_bits"))
