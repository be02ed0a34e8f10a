"""Turns float operators between `Dequantize` and `Quantize` into TFLite's 8-bit ones. Any others stay in float."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from dunnock.formats.tflite.writer.builtin import Builtin, Stored, is_builtin, vector
from dunnock.formats.tflite.writer.products import PRODUCTS
from dunnock.formats.tflite.writer.stored import (
    Format,
    as_sign,
    constant_in,
    format_of,
    integer_bias,
    labelled,
    quantized,
    stored_weights,
)
from dunnock.ir.graph import Graph
from dunnock.ir.types import FLOAT32, INT8, INT16, UINT8, DType, Quantization, TensorType
from dunnock.ir.values import Constant, Value, constant, data_of, scalar_of
from dunnock.ops.composites.quantization import Dequantize, Quantize
from dunnock.ops.constant_folding import ConstantFolder
from dunnock.passes.rewrite import Rewriter

_MOVES = (
    *("RESHAPE", "TRANSPOSE", "SLICE", "STRIDED_SLICE", "GATHER", "BROADCAST_TO", "CONCATENATION", "PAD", "PADV2"),
    *("RESIZE_NEAREST_NEIGHBOR", "MAX_POOL_2D", "REDUCE_MAX", "REDUCE_MIN", "MAXIMUM", "MINIMUM"),
)
"""Rounding their inputs is the same as rounding their result."""
_KEEP_THEIR_SCALE = ("AVERAGE_POOL_2D", "RESIZE_BILINEAR")
_RESCALE = ("ADD", "SUB", "MUL", "MEAN", "RELU", "RELU6", "RELU_N1_TO_1", "LEAKY_RELU", "PRELU", "HARD_SWISH", "GELU")
_RESCALE_INT8 = ("BATCH_MATMUL", "SUM", "EXP")
_FIXED_RESULTS = {
    "SOFTMAX": Format(INT8, 1 / 256, -128),
    "LOGISTIC": Format(INT8, 1 / 256, -128),
    "TANH": Format(INT8, 1 / 128, 0),
}
_IGNORE_SCALES = ("CAST", "SHAPE", "ARG_MAX", "ARG_MIN")
_LARGEST_MULTIPLIER = 256
"""XNNPACK refuses a layer whose sums are scaled up by more."""
_LEAST_STORED_SIZE = 64


def with_integer_operators(graph: Graph) -> Graph:
    # A uint8 tensor can meet only the older weights that have a zero point, and an int8 one only those that have none.
    layers = (stored_weights(node, INT8) for node in graph.nodes if is_builtin(node, *PRODUCTS))
    usual = UINT8 if any(weights is not None and weights.dtype == UINT8 for weights in layers) else INT8
    graph = Rewriter(graph).apply([lambda node: _in_usual_sign(node, usual)])
    rewriter = Rewriter(graph)
    graph = rewriter.apply([_put_off_dequantize, lambda node: _fuse_quantize(node, rewriter.is_shared)])
    graph = Rewriter(graph).apply([_with_hybrid_weights])
    return Rewriter(graph).apply([_write_conversion, _without_scales])


def _in_usual_sign(node: Value, usual: DType) -> Value | None:
    if (form := format_of(node)) is None or form.dtype == usual or data_of(node.inputs[0]) is not None:
        return None
    other = form.with_sign(usual)
    if isinstance(node.op, Quantize):
        return as_sign(Quantize(usual, other.quantization)(*node.inputs), form.dtype)
    return Dequantize(other.quantization)(as_sign(labelled(node.inputs[0], form.quantization), usual))


def _integers(real: Value, dtype: DType) -> Value | None:
    """The 8-bit tensor that `real` is read from. One number can be held exactly."""
    if (number := scalar_of(real)) is not None and np.isfinite(number):
        return constant_in(real, Format(INT8, float(np.float32(abs(number) or 1)), 0).with_sign(dtype))
    if not isinstance(real.op, Dequantize) or (form := format_of(real)) is None:
        return None
    if data_of(real.inputs[0]) is not None:
        return constant_in(real, form.with_sign(dtype))
    return as_sign(labelled(real.inputs[0], form.quantization), dtype)


def _put_off_dequantize(node: Value) -> Value | None:
    if not isinstance(op := node.op, Builtin) or op.name not in _MOVES or node.dtype != FLOAT32:
        return None
    reals = [x for x in node.inputs if x.dtype == FLOAT32]
    read = [x for x in reals if data_of(x) is None]
    if not read or not all(isinstance(x.op, Dequantize) for x in read) or (form := format_of(read[0])) is None:
        return None
    fixed = (data for x in reals if (data := data_of(x)) is not None and not op.pads_a_pool)
    if any(format_of(x) != form for x in read) or not all(map(form.holds, fixed)):
        return None
    stored = {x: (_integers(x, form.dtype) if x in read else None) or constant_in(x, form) for x in reals}
    return Dequantize(form.quantization)(quantized(op, form, *(stored.get(x, x) for x in node.inputs)))


def _fuse_quantize(node: Value, is_shared: Callable[[Value], bool]) -> Value | None:
    if not isinstance(node.op, Quantize) or (form := format_of(node)) is None:
        return None
    (real,) = node.inputs
    if data_of(real) is not None:
        return constant_in(real, form)
    if isinstance(real.op, Dequantize):
        if (x := _integers(real, form.dtype)) is None:
            return None
        return _requantized(x, form)
    if not isinstance(op := real.op, Builtin):
        return None
    if op.name not in _MOVES:
        fused = _integer_product(op, real, form) if op.name in PRODUCTS else _integer_function(op, real, form)
    elif is_shared(real):
        return None
    else:
        fused = quantized(op, form, *(node.op(x) if x.dtype == FLOAT32 else x for x in real.inputs))
    if fused is None:
        return None
    fused.origins = real.origins
    return as_sign(fused, form.dtype)


def _requantized(x: Value, form: Format) -> Value:
    assert x.type.quantization is not None
    if x.type.quantization == form.quantization:
        return x
    if x.type.quantization.scale == form.scale:
        return quantized(Builtin("QUANTIZE", (), (x.type,)), form, x)
    # XNNPACK's QUANTIZE holds the ratio of two scales in 8 bits, and its MUL as a float.
    one = constant_in(constant(1, FLOAT32), Format(INT8, 1, 0).with_sign(form.dtype))
    return quantized(Builtin("MUL", (), (x.type,)), form, x, one)


def _integer_function(op: Builtin, real: Value, form: Format) -> Value | None:
    form = form.with_sign(INT8) if op.name in _RESCALE_INT8 else form
    inputs = [_integers(x, form.dtype) if x.dtype == FLOAT32 else x for x in real.inputs]
    if not (operands := list(filter(None, inputs))) or len(operands) < len(inputs):
        return None
    if op.name in (*_RESCALE, *_RESCALE_INT8) or _FIXED_RESULTS.get(op.name) == form.with_sign(INT8):
        return quantized(op, form, *operands)
    if op.name in _KEEP_THEIR_SCALE and operands[0].type.quantization == form.quantization:
        return quantized(op, form, *operands)
    window = op.option("filter_height"), op.option("filter_width")
    if op.name == "AVERAGE_POOL_2D" and (real.shape[1:3], operands[0].shape[1:3]) == ((1, 1), window):
        return quantized(Builtin("MEAN", (("keep_dims", True),), op.results), form, operands[0], vector((1, 2)))
    return None


def _integer_product(op: Builtin, real: Value, form: Format) -> Value | None:
    weights = stored_weights(real, form.dtype)
    if weights is None or (x := _integers(real.inputs[0], weights.dtype)) is None:
        return None
    assert x.type.quantization is not None and weights.type.quantization is not None
    if (
        np.max(np.multiply(x.type.quantization.scale, weights.type.quantization.scale))
        >= _LARGEST_MULTIPLIER * form.scale
    ):
        return None
    bias = integer_bias(real, x.type.quantization, weights.type.quantization)
    return None if bias is None else quantized(op, form.with_sign(weights.dtype), x, weights, bias)


def _with_hybrid_weights(node: Value) -> Value | None:
    """A dense layer with a float result still multiplies integers, in the form that rounds its input itself."""
    if not isinstance(op := node.op, Builtin) or op.name != "FULLY_CONNECTED":
        return None
    x, weights = node.inputs[0], stored_weights(node, INT8)
    if not isinstance(x.op, Dequantize) or format_of(x) is None or weights is None or weights.dtype != INT8:
        return None
    return replace(op.with_options(asymmetric_quantize_inputs=True), is_quantized=True)(x, weights, *node.inputs[2:])


def has_conversion(quantization: Quantization, dtype: DType) -> bool:
    """Whether TFLite has QUANTIZE and DEQUANTIZE for such activations."""
    is_wide = dtype == INT16 and not np.any(quantization.zero_point)
    is_uniform = np.size(quantization.scale) == np.size(quantization.zero_point) == 1
    return is_uniform and (Format.of(dtype, quantization) is not None or (is_wide and bool(np.all(quantization.scale))))


def _write_conversion(node: Value) -> Value | None:
    if isinstance(node.op, Quantize):
        return Builtin("QUANTIZE", (), (node.type,), is_quantized=True)(*node.inputs)
    if not isinstance(node.op, Dequantize):
        return None
    (x,), quantization = node.inputs, node.op.quantization
    if not isinstance(stored := x.op, Constant):
        x = labelled(x, quantization)
    elif x.dtype == INT8 and stored.data.size >= _LEAST_STORED_SIZE and not np.any(quantization.zero_point):
        x = Stored(stored.data, TensorType(INT8, x.shape, quantization), stored.name)()
    else:
        real = ConstantFolder()(node)
        assert real is not None
        return Constant(real, stored.name)()
    return Builtin("DEQUANTIZE", (), (node.type,), is_quantized=True)(x)


def _without_scales(node: Value) -> Value | None:
    """For an operator that works on integers as they are stored."""
    if not isinstance(op := node.op, Builtin) or op.is_quantized or op.name in _IGNORE_SCALES:
        return None
    bare = tuple(labelled(x, None) for x in node.inputs)
    return None if bare == node.inputs else op(*bare)
