"""Quantised operators, each as its float form between `Dequantize` and `Quantize`, or as an exact integer product."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from onnx import TensorProto, helper

from dunnock.formats.onnx.converters.microsoft_layers import plus
from dunnock.formats.onnx.converters.registry import MICROSOFT, convert, converts
from dunnock.formats.onnx.converters.scales import Scaling, read_scaling, spread
from dunnock.formats.onnx.converters.windows import sliding_window
from dunnock.formats.onnx.node import Node
from dunnock.formats.onnx.tensors import dtype_of
from dunnock.ir import dims
from dunnock.ir.rules import invalid
from dunnock.ir.types import FLOAT32, INT32, SMALL_FLOAT, UINT8, DType, kind_of
from dunnock.ir.values import Value, cast, constant, where
from dunnock.ops.composites.integer_gemm import IntegerGemm
from dunnock.ops.composites.quantization import dynamic_scale, dynamic_zero_point, saturate
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.matmul import MatMul, matmul
from dunnock.ops.primitives.movement import Concat, broadcast_to, move_axis, reshape, transpose, unsqueeze

_WINDOW = ("auto_pad", "kernel_shape", "pads", "strides")
_ROWS, _COLUMNS = -2, -1
_AXES_AS_ATTRIBUTES = 13


def _stated_dtype(node: Node, name: str) -> DType | None:
    code = node.integer(name, TensorProto.UNDEFINED)
    return None if code == TensorProto.UNDEFINED else dtype_of(code, f"its {name}")


def _stated_scaling(node: Node) -> Scaling:
    return replace(read_scaling(node, 1, node.integer("axis", 1)), block=node.integer("block_size", 0))


@converts("QuantizeLinear")
@converts("QuantizeLinear", domain=MICROSOFT)
def _quantize_linear(node: Node) -> Value:
    scaling = replace(_stated_scaling(node), saturates=node.flag("saturate", True))
    stated = _stated_dtype(node, "output_dtype")
    dtype = scaling.dtype_or(UINT8 if stated is None else stated)
    if stated is not None and stated != dtype:
        raise invalid(f"its output_dtype is {stated}, but its zero point is {dtype}")
    precision = _stated_dtype(node, "precision")
    return scaling.quantize(node.input(), dtype, FLOAT32 if precision is None else precision)


@converts("DequantizeLinear")
@converts("DequantizeLinear", domain=MICROSOFT)
def _dequantize_linear(node: Node) -> Value:
    stated = _stated_dtype(node, "output_dtype")
    dtype = node.input(1).dtype if stated is None else stated
    if kind_of(dtype) != "f":
        raise invalid(f"its result must be floating-point, but is {dtype}")
    return cast(_stated_scaling(node).dequantize(node.input()), dtype)


def _quantize_dynamically(x: Value) -> list[Value]:
    """The bytes, their scale and their zero point."""
    scale = dynamic_scale(x)
    zero_point = dynamic_zero_point(x, scale)
    return [saturate(x / scale, zero_point, UINT8), scale, zero_point]


@converts("DynamicQuantizeLinear")
def _dynamic_quantize_linear(node: Node) -> list[Value]:
    return _quantize_dynamically(cast(node.floating(), FLOAT32))


# Exact integer products.


def _offset(zero_point: Value | None, x: Value, axis: int | None) -> Value:
    if zero_point is None:
        return constant(0, INT32)
    if zero_point.dtype != x.dtype:
        raise invalid(f"the zero point of {x.type} must be of the same type, but is {zero_point.type}")
    return cast(spread(zero_point, x, axis), INT32)


def _as_matrices(a: Value, b: Value) -> tuple[Value, Value]:
    return unsqueeze(a, [0]) if a.rank == 1 else a, unsqueeze(b, [1]) if b.rank == 1 else b


def _without_added_axes(result: Value, a: Value, b: Value) -> Value:
    *batch, rows, columns = result.shape
    return reshape(result, [*batch, *([rows] if a.rank > 1 else []), *([columns] if b.rank > 1 else [])])


def _integer_matmul(a: Value, b: Value, a_zero: Value | None, b_zero: Value | None) -> Value:
    return IntegerGemm(MatMul())(a, b, _offset(a_zero, a, _ROWS), _offset(b_zero, b, _COLUMNS))


@converts("MatMulInteger")
def _matmul_integer(node: Node) -> Value:
    a, b = node.input(0, min_rank=1), node.input(1, min_rank=1)
    return _without_added_axes(_integer_matmul(*_as_matrices(a, b), node.optional(2), node.optional(3)), a, b)


def _scaled_matmul(a: Value, b: Value, a_scaling: Scaling, b_scaling: Scaling, y_scale: Value | None = None) -> Value:
    """Exact sums, and then one float32 multiplication."""
    left, right = _as_matrices(a, b)
    total = cast(_integer_matmul(left, right, a_scaling.zero_point, b_scaling.zero_point), FLOAT32)
    gain = spread(a_scaling.scale, left, _ROWS) * spread(b_scaling.scale, right, _COLUMNS)
    return _without_added_axes(total * (gain if y_scale is None else gain / spread(y_scale, total, None)), a, b)


@converts("MatMulIntegerToFloat", domain=MICROSOFT)
def _matmul_integer_to_float(node: Node) -> Value:
    a, b = node.input(0, min_rank=1), node.input(1, min_rank=1)
    scalings = read_scaling(node, 2, zero_index=4), read_scaling(node, 3, zero_index=5)
    return cast(plus(_scaled_matmul(a, b, *scalings), node.optional(6)), node.input(2).dtype)


@converts("DynamicQuantizeMatMul", domain=MICROSOFT)
def _dynamic_quantize_matmul(node: Node) -> Value:
    a, scale, zero_point = _quantize_dynamically(cast(node.floating(min_rank=1), FLOAT32))
    result = _scaled_matmul(a, node.input(1, min_rank=1), Scaling(scale, zero_point), read_scaling(node, 2))
    return plus(result, node.optional(4))


def _integer_conv(node: Node, x: Value, weights: Value, x_zero: Value | None, weights_zero: Value | None) -> Value:
    """Takes ONNX's layouts, and gives the channels last."""
    sizes = tuple(extent for extent in weights.shape[2:] if isinstance(extent, int))
    if not len(sizes) + 2 == weights.rank == x.rank or node.integers("kernel_shape", sizes) != sizes:
        raise invalid(f"its weights {weights.type} do not fit its kernel_shape, or its input {x.type}")
    conv = Conv(sliding_window(node, sizes, x.shape[2:]), node.positive("group", 1))
    per_filter = _offset(weights_zero, weights, 0)
    return IntegerGemm(conv)(
        move_axis(x, 1, -1),
        transpose(weights, [*range(2, x.rank), 1, 0]),
        _offset(x_zero, x, None),
        reshape(per_filter, per_filter.shape[:1]),
    )


@converts("ConvInteger")
def _conv_integer(node: Node) -> Value:
    total = _integer_conv(node, node.input(min_rank=3), node.input(1), node.optional(2), node.optional(3))
    return move_axis(total, -1, 1)


# Float operators between a dequantisation and a quantisation.


def _in_float(
    node: Node, operator: str, inputs: Sequence[Value | None], shared: Sequence[str] = (), opset: int | None = None
) -> Value:
    """The standard `operator`, with the attributes of `node` that are named in `shared`."""
    node.ignore(*shared)
    proto = helper.make_node(operator, [], node.output_names)
    proto.attribute.extend(attribute for attribute in node.proto.attribute if attribute.name in shared)
    result = convert(node.inner(proto, inputs, opset or _AXES_AS_ATTRIBUTES))[0]
    assert isinstance(result, Value)
    return result


def _real_input(node: Node, index: int = 0) -> Value:
    """An input that its scale and zero point follow."""
    return read_scaling(node, index + 1).dequantize(node.input(index))


def _stored(node: Node, result: Value, index: int, like: int = 0) -> Value:
    scaling = read_scaling(node, index)
    return scaling.quantize(result, scaling.dtype_or(node.input(like).dtype))


def _channels_first(node: Node, x: Value) -> Value:
    return move_axis(x, -1, 1) if node.flag("channels_last") else x


def _as_given(node: Node, result: Value) -> Value:
    return move_axis(result, 1, -1) if node.flag("channels_last") else result


@converts("QLinearConv")
@converts("QLinearConv", domain=MICROSOFT)
def _qlinear_conv(node: Node) -> Value:
    x, weights, bias = node.input(min_rank=3), node.input(3), node.optional(8)
    x_scaling, scaling, y_scaling = read_scaling(node, 1), read_scaling(node, 4, 0), read_scaling(node, 6)
    if bias is not None and (bias.dtype != INT32 or bias.shape != weights.shape[:1]):
        raise invalid(f"its bias must be one int32 for each filter of {weights.type}, but is {bias.type}")
    if x_scaling.is_fixed and scaling.is_fixed and y_scaling.is_fixed:
        real_bias = None if bias is None else x_scaling.times(scaling, 0).dequantize(bias)
        inputs = [_channels_first(node, x_scaling.dequantize(x)), scaling.dequantize(weights), real_bias]
        return _stored(node, _as_given(node, _in_float(node, "Conv", inputs, (*_WINDOW, "dilations", "group"))), 6)
    total = _integer_conv(node, _channels_first(node, x), weights, x_scaling.zero_point, scaling.zero_point)
    gain = spread(x_scaling.scale, total, None) * spread(scaling.scale, total, -1) / spread(y_scaling.scale, x, None)
    result = y_scaling.round(cast(plus(total, bias), FLOAT32) * gain, y_scaling.dtype_or(x.dtype))
    return _as_given(node, move_axis(result, -1, 1))


@converts("QLinearMatMul")
def _qlinear_matmul(node: Node) -> Value:
    a, b = node.input(0, min_rank=1), node.input(3, min_rank=1)
    a_scaling = read_scaling(node, 1, _ROWS if a.rank > 1 else None)
    b_scaling, y_scaling = read_scaling(node, 4, _COLUMNS if b.rank > 1 else None), read_scaling(node, 6)
    has_floats = SMALL_FLOAT in (kind_of(a.dtype), kind_of(b.dtype))
    if has_floats or (a_scaling.is_fixed and b_scaling.is_fixed and y_scaling.is_fixed):
        return _stored(node, matmul(a_scaling.dequantize(a), b_scaling.dequantize(b)), 6)
    return y_scaling.round(_scaled_matmul(a, b, a_scaling, b_scaling, y_scaling.scale), y_scaling.dtype_or(a.dtype))


@converts("QGemm", domain=MICROSOFT)
def _qgemm(node: Node) -> Value:
    a_scaling, b_scaling = read_scaling(node, 1), read_scaling(node, 4, 0 if node.flag("transB") else 1)
    operands = [a_scaling.dequantize(node.input(0)), b_scaling.dequantize(node.input(3))]
    result = _in_float(node, "Gemm", operands, ("transA", "transB"))
    if (bias := node.optional(6)) is not None:
        if dims.equal(b_scaling.scale.type.size, 1) != 1:
            bias = broadcast_to(bias, (*bias.shape[:-1], result.shape[-1]))
        result = plus(result, a_scaling.times(b_scaling, -1).dequantize(bias))
    if (alpha := node.number("alpha", 1)) != 1:
        result = result * alpha
    return result if node.optional(7) is None else _stored(node, result, 7)


@converts("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def _qlinear_binary(node: Node) -> Value:
    a, b = _real_input(node, 0), _real_input(node, 3)
    return _stored(node, a + b if node.operator == "QLinearAdd" else a * b, 6)


_UNARY_ATTRIBUTES = {
    "QLinearLeakyRelu": ("alpha",),
    "QLinearReduceMean": ("axes", "keepdims"),
    "QLinearSigmoid": (),
}


@converts(*_UNARY_ATTRIBUTES, domain=MICROSOFT)
def _qlinear_unary(node: Node) -> Value:
    operator, shared = node.operator.removeprefix("QLinear"), _UNARY_ATTRIBUTES[node.operator]
    return _stored(node, _in_float(node, operator, [_real_input(node)], shared), 3)


@converts("QLinearSoftmax", domain=MICROSOFT)
def _qlinear_softmax(node: Node) -> Value:
    opset = node.positive("opset")  # In every opset, the axis is by default the last.
    return _stored(
        node, _in_float(node, "Softmax", [_real_input(node)], ("axis",), opset if node.has("axis") else 13), 3
    )


@converts("QLinearAveragePool", "QLinearGlobalAveragePool", domain=MICROSOFT)
def _qlinear_pool(node: Node) -> Value:
    node.input(min_rank=3)
    operator, x = node.operator.removeprefix("QLinear"), _channels_first(node, _real_input(node))
    result = _in_float(node, operator, [x], (*_WINDOW, "ceil_mode", "count_include_pad"))
    return _stored(node, _as_given(node, result), 3)


@converts("QLinearConcat", domain=MICROSOFT)
def _qlinear_concat(node: Node) -> Value:
    parts = [_real_input(node, index) for index in range(2, max(len(node.proto.input), 3), 3)]
    return _stored(node, Concat(node.axis(parts[0].rank))(*parts), 0, like=2)


@converts("QLinearWhere", domain=MICROSOFT)
def _qlinear_where(node: Node) -> Value:
    return _stored(node, where(node.input(), _real_input(node, 1), _real_input(node, 4)), 7, like=1)
