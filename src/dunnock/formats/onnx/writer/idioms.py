"""Groups of our nodes that ONNX has one operator for, which people know and runtimes have kernels for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dunnock.formats.onnx.writer.reductions import normalization
from dunnock.formats.onnx.writer.standard import LaterOutput, Standard, standard, vector
from dunnock.ir import dims
from dunnock.ir.types import FLOAT32, UINT8, TensorType
from dunnock.ir.values import Elementwise, Value, as_value, data_of, is_call, scalar_of
from dunnock.ops.composites.normalization import Standardize
from dunnock.ops.composites.quantization import Saturate, dynamic_scale, dynamic_zero_point, saturate
from dunnock.ops.primitives.reduction import Reduce


def _is_same(node: Value, model: Value) -> bool:
    if node is model or (node.dtype, node.shape) != (model.dtype, model.shape):
        return node is model
    if (data := data_of(model)) is not None:
        return (own := data_of(node)) is not None and own.tobytes() == data.tobytes()
    return (
        node.op == model.op and len(node.inputs) == len(model.inputs) and all(map(_is_same, node.inputs, model.inputs))
    )


def _beneath(node: Value, *path: int) -> Value | None:
    for index in path:
        if index >= len(node.inputs):
            return None
        node = node.inputs[index]
    return node


def _with_number(node: Value, function: str) -> tuple[Value, Any] | None:
    """The tensor and the unnamed number that `node` combines by `function`."""
    if not is_call(node, function) or node.inputs[1].rank or (number := scalar_of(node.inputs[1])) is None:
        return None
    return node.inputs[0], number


def find_mean(node: Value) -> Value | None:
    if not is_call(node, "divide") or node.dtype.kind != "f" or not isinstance(total := node.inputs[0].op, Reduce):
        return None
    (x,) = node.inputs[0].inputs
    count = dims.product(x.shape[axis] for axis in total.axes)
    if total.function != "add" or not total.axes or not _is_same(node.inputs[1], as_value(count, node.dtype)):
        return None
    if x.dtype == FLOAT32 and x.rank > 3 and total.axes == tuple(range(2, x.rank)):
        return standard("GlobalAveragePool", node.type, x)
    return standard("ReduceMean", node.type, x, vector(total.axes))


def find_leaky_relu(node: Value) -> Value | None:
    if not is_call(node, "where") or node.dtype != FLOAT32:
        return None
    condition, scaled, x = node.inputs
    if _with_number(condition, "less") != (x, 0) or not is_call(scaled, "multiply") or scaled.inputs[0] is not x:
        return None
    if (sloped := _with_number(scaled, "multiply")) is not None:
        return standard("LeakyRelu", node.type, x, alpha=float(sloped[1]))
    return standard("PRelu", node.type, *scaled.inputs) if node.shape == x.shape else None


def find_hard_sigmoid(node: Value) -> Value | None:
    x, numbers = node, []
    for function in ("minimum", "maximum", "add", "multiply"):
        if (found := _with_number(x, function)) is None:
            return None
        x = found[0]
        numbers.append(float(found[1]))
    high, low, beta, alpha = numbers
    if node.dtype != FLOAT32 or (low, high) != (0, 1):
        return None
    return standard("HardSigmoid", node.type, x, alpha=alpha, beta=beta)


def find_normalization(node: Value, is_shared: Callable[[Value], bool]) -> Value | None:
    """A standardisation with the gain and the bias after it."""
    if not is_call(node, "add") or not is_call(scaled := node.inputs[0], "multiply"):
        return None
    unit, gain = scaled.inputs
    if not isinstance(unit.op, Standardize) or node.shape != unit.shape or is_shared(unit) or is_shared(scaled):
        return None
    return normalization(unit.op, unit.inputs[0], gain, node.inputs[1])


def _dynamic_outputs(x: Value) -> tuple[Value, Value, Value]:
    stored = Standard("DynamicQuantizeLinear", (), TensorType(UINT8, x.shape), outputs=3)(x)
    return stored, LaterOutput(1, TensorType(FLOAT32, ()))(stored), LaterOutput(2, TensorType(UINT8, ()))(stored)


def find_dynamic_quantization(node: Value) -> Value | None:
    """The scale is met first, so the other two outputs are looked for with that one already replaced."""
    if node.op == Elementwise("where") and node.dtype == FLOAT32 and not node.rank:
        x = _beneath(node, 0, 0, 0, 0, 0)
        return _dynamic_outputs(x)[1] if x and x.dtype == FLOAT32 and _is_same(node, dynamic_scale(x)) else None
    if not isinstance(node.op, Saturate):
        return None
    for scale in (_beneath(node, 0, 1, 1), _beneath(node, 0, 0, 0, 1)):
        if scale and (x := _beneath(scale, 0, 0)) and _is_same(scale, (outputs := _dynamic_outputs(x))[1]):
            if _is_same(node, dynamic_zero_point(x, scale)):
                return outputs[2]
            if _is_same(node, saturate(x / scale, outputs[2], UINT8)):
                return outputs[0]
    return None
