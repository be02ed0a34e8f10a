"""Matrix products, exact integer products, and products with their bias."""

from __future__ import annotations

from collections.abc import Callable

from dunnock.formats.onnx.writer.standard import common_integer, standard, stored_data, writes
from dunnock.formats.onnx.writer.windows import convolution
from dunnock.ir import dims
from dunnock.ir.types import FLOAT64, UINT8, DType
from dunnock.ir.values import Cast, Value, cast, constant, is_call
from dunnock.ops.composites.integer_gemm import SIGN_SHIFT, IntegerGemm, flip_sign
from dunnock.ops.composites.quantization import Dequantize
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.movement import Transpose, pad, reshape


@writes(MatMul)
def _matmul(op: MatMul, node: Value, a: Value, b: Value) -> Value:
    if a.dtype != b.dtype:  # With unsigned weights, whose products ONNX Runtime never saturates.
        # An empty sum is left unwritten there, so it is given one term of zero.
        more = dims.maximum(1 - a.shape[-1], 0)
        a = pad(a, (0,) * a.rank, (*[0] * (a.rank - 1), more), op.zero_point)
        b = pad(b, (0,) * b.rank, (*[0] * (b.rank - 2), more, 0))
        zero_points = constant(op.zero_point, UINT8), constant(SIGN_SHIFT, UINT8)
        return standard("MatMulInteger", node.type, a, flip_sign(b), *zero_points)
    if a.dtype.kind == "f" or a.dtype == (common := common_integer(a.dtype)):
        return standard("MatMul", node.type, a, b)
    return cast(op(cast(a, common), cast(b, common)), node.dtype)


def _narrowed(zero_point: Value, dtype: DType) -> Value | None:
    """An int32 zero point in the type of its tensor, if it is sure to fit."""
    if isinstance(zero_point.op, Cast) and zero_point.inputs[0].dtype == dtype:
        return zero_point.inputs[0]
    data = stored_data(zero_point)
    return cast(zero_point, dtype) if data is not None and (data == data.astype(dtype)).all() else None


def write_integer_product(node: Value) -> Value | None:
    """Whole where ONNX Runtime takes such zero points. The decomposition serves the rest."""
    if not isinstance(node.op, IntegerGemm):
        return None
    product, (x, weights, *zero_points) = node.op.product, node.inputs
    x_zero, weights_zero = map(_narrowed, zero_points, (x.dtype, weights.dtype))
    if x_zero is None or weights_zero is None or x_zero.type.size != 1:
        return None
    x_zero = reshape(x_zero, ())
    if weights_zero.type.size == 1:
        weights_zero = reshape(weights_zero, ())
    elif isinstance(product, MatMul) and weights.rank == 2 and _is_per_column(weights_zero, node):
        weights_zero = reshape(weights_zero, node.shape[-1:])
    else:
        return None
    if isinstance(product, MatMul):
        return standard("MatMulInteger", node.type, x, weights, x_zero, weights_zero)
    return convolution(product, node, x, weights, x_zero, weights_zero) if x.dtype == weights.dtype == UINT8 else None


def _is_per_column(addend: Value, product: Value) -> bool:
    return 0 < addend.rank <= product.rank and addend.shape[-1] == product.shape[-1] == addend.type.size


def join_bias(node: Value, is_shared: Callable[[Value], bool]) -> Value | None:
    if not is_call(node, "add") or node.dtype.kind != "f" or node.dtype == FLOAT64:
        return None
    for product, addend in (node.inputs, node.inputs[::-1]):
        if isinstance(product.op, Conv | MatMul) and _is_per_column(addend, product) and not is_shared(product):
            bias = reshape(addend, product.shape[-1:])
            if isinstance(product.op, Conv):
                return convolution(product.op, node, *product.inputs, bias)
            return _gemm(node, product.inputs[0], product.inputs[1], bias)
    return None


def _gemm(node: Value, a: Value, b: Value, bias: Value) -> Value | None:
    """A stack of float rows stays a MatMul and an Add. A quantised one would then not be fused with its bias."""
    if b.rank != 2 or (a.rank != 2 and not isinstance(bias.op, Dequantize)):
        return None
    rows, is_turned = dims.product(a.shape[:-1]), b.op == Transpose((1, 0))
    operands = reshape(a, (rows, a.shape[-1])), b.inputs[0] if is_turned else b, bias
    result = standard("Gemm", node.type.with_shape((rows, node.shape[-1])), *operands, transB=int(is_turned))
    return reshape(result, node.shape)
