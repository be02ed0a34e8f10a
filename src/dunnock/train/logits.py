"""Finds the logits behind an output that holds probabilities, so that no loss applies a second softmax or sigmoid."""

from __future__ import annotations

from enum import IntEnum

from dunnock.ir.errors import error
from dunnock.ir.graph import ancestry
from dunnock.ir.types import FLOAT32
from dunnock.ir.values import Cast, Constant, Elementwise, Value, apply, cast, clip, is_call, scalar_of
from dunnock.ops.composites.normalization import Softmax
from dunnock.ops.composites.quantization import Dequantize, Quantize
from dunnock.ops.constant_folding import ConstantFolder
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.movement import Reshape, Slice, Transpose
from dunnock.ops.primitives.pooling import AveragePool, Pool
from dunnock.ops.primitives.reduction import Reduce
from dunnock.ops.primitives.sources import Input
from dunnock.train.uses import is_float, keeps_values

_GUARD = 1e-3
"""A clip or an offset no larger than this only keeps a probability away from 0 and 1."""
_LEAST_PROBABILITY = 1e-30
_LEAST_BELOW_ONE = 2.0**-24


def logits_of(output: Value, *, is_binary: bool) -> Value:
    """What a softmax, or with `is_binary` a sigmoid, turns into this output. Any other output is taken as logits."""
    if (exact := _before_last_activation(output, is_binary)) is not None:
        return exact
    kind = _Kinds(output).of(output)
    if kind == _Kind.SCALED:
        raise error(
            "the output is a probability that was scaled or shifted, so the loss can read neither it nor its logits",
            "train on the tensor before that, which model.with_outputs gives, or use the loss 'mse'",
            output.origin,
        )
    if kind != _Kind.PROBABILITY:
        return output
    p = cast(output, FLOAT32)
    if not is_binary:
        return apply("log", apply("maximum", p, _LEAST_PROBABILITY))
    p = clip(p, _LEAST_PROBABILITY, 1 - _LEAST_BELOW_ONE)
    return apply("log", p) - apply("log", 1 - p)


def _before_last_activation(output: Value, is_binary: bool) -> Value | None:
    """The activation's own input, moved as the output is. Its gradient survives where a probability rounds to 0."""
    moves: list[Value] = []
    node = output
    while True:
        if isinstance(node.op, Reshape | Transpose) or (is_binary and isinstance(node.op, Slice | Take)):
            moves.insert(0, node)
            node = node.inputs[0]
        elif (guarded := _unguarded(node)) is not None:
            node = guarded
        else:
            break
    if not (is_call(node, "sigmoid") if is_binary else isinstance(node.op, Softmax)):
        return None
    logits = node.inputs[0]
    for move in moves:
        logits = move.op(logits, *move.inputs[1:])
    return logits


def _with_scalar(node: Value) -> tuple[Value, float] | None:
    """The tensor and the number that a commutative node combines."""
    for tensor, other in (node.inputs, node.inputs[::-1]) if len(node.inputs) == 2 else ():
        if (number := _number(other)) is not None and tensor.shape == node.shape:
            return tensor, number
    return None


def _number(value: Value) -> float | None:
    while isinstance(value.op, Cast | Reshape):
        value = value.inputs[0]
    number = scalar_of(value)
    return None if number is None else float(number)


def _unguarded(node: Value) -> Value | None:
    """The input of a node that leaves a probability as it is, but for rounding."""
    if isinstance(node.op, Quantize | Dequantize):
        return node.inputs[0]
    if isinstance(node.op, Cast):
        return node.inputs[0] if is_float(node.inputs[0]) else None
    if not isinstance(node.op, Elementwise) or (pair := _with_scalar(node)) is None:
        return None
    tensor, number = pair
    is_guard = {"maximum": number <= _GUARD, "minimum": number >= 1 - _GUARD, "multiply": number == 1}
    return tensor if is_guard.get(node.op.function) else None


class _Kind(IntEnum):
    """A node that joins tensors is of the highest of their kinds."""

    SETTING = 0
    """A number, the weights of a resize or of classes, or a mask."""
    PROBABILITY = 1
    SCALED = 2
    OTHER = 3


class _Kinds:
    def __init__(self, output: Value) -> None:
        self._kinds: dict[Value, _Kind] = {}
        for node in ancestry([output]):
            self._kinds[node] = self._classify(node)

    def of(self, node: Value) -> _Kind:
        return self._kinds[node]

    def _classify(self, node: Value) -> _Kind:
        op = node.op
        if isinstance(op, Input):
            return _Kind.OTHER
        if isinstance(op, Constant):
            is_weight = bool(op.name) and op.data.size > 1 and is_float(node)
            return _Kind.OTHER if is_weight and not (op.data.min() >= 0 and op.data.max() <= 1) else _Kind.SETTING
        if isinstance(op, Quantize | Dequantize):
            return self.of(node.inputs[0])
        joined = max((self.of(source) for source in node.inputs if is_float(source)), default=_Kind.SETTING)
        if isinstance(op, Cast) and node.inputs[0].dtype.kind in "iu":
            return _Kind.SETTING
        if joined == _Kind.SETTING:
            return joined
        if _is_squashing(node):
            return _Kind.PROBABILITY
        if keeps_values(node) or isinstance(op, AveragePool):
            return joined
        if isinstance(op, Conv) and self.of(node.inputs[0]) != _Kind.OTHER and _is_blur(node):
            return self.of(node.inputs[0])
        if isinstance(op, Pool | Reduce):
            return _Kind.OTHER if op.function == "add" else joined
        return self._of_arithmetic(node, op.function, joined) if isinstance(op, Elementwise) else _Kind.OTHER

    def _of_arithmetic(self, node: Value, function: str, joined: _Kind) -> _Kind:
        first = node.inputs[0]
        pair = _with_scalar(node)
        is_divided = function == "divide" and self.of(node.inputs[1]) == _Kind.SETTING
        is_shrunk = function == "multiply" and pair is not None and 0 < pair[1] < 1
        total = _before_reshapes(pair[0] if pair and is_shrunk else first)
        if (is_divided or is_shrunk) and isinstance(total.op, Reduce):
            return self.of(total.inputs[0])  # A mean.
        if function == "sqrt" and joined == _Kind.PROBABILITY:
            return joined  # As in the geometric mean of two scores.
        if function == "subtract":
            return joined if _number(first) == 1 else _Kind.OTHER
        if function not in ("add", "multiply", "divide", "maximum", "minimum", "where"):
            return _Kind.OTHER
        if function in ("maximum", "minimum", "where") or pair is None:
            return joined
        tensor, number = pair
        if number < 0 or (function == "divide" and tensor is not first):
            return _Kind.OTHER
        is_within = {"add": number <= _GUARD, "multiply": number <= 1, "divide": number >= 1}[function]
        return joined if is_within else max(joined, _Kind.SCALED)


def _before_reshapes(node: Value) -> Value:
    while isinstance(node.op, Reshape):
        node = node.inputs[0]
    return node


def _is_blur(node: Value) -> bool:
    """Whether every filter of a convolution is a weighted mean."""
    if (weights := ConstantFolder()(node.inputs[1])) is None:
        return False
    taps = weights.reshape(-1, weights.shape[-1]).astype(FLOAT32)
    return bool((taps >= 0).all() and (abs(taps.sum(0) - 1) <= _GUARD).all())


def _is_halved_tanh(node: Value) -> bool:
    """(tanh(x) + 1) / 2, in any order, which is the sigmoid of 2x."""
    gain, offset = 1.0, 0.0
    while isinstance(node.op, Elementwise) and (pair := _with_scalar(node)) is not None:
        tensor, number = pair
        if node.op.function == "add":
            offset += gain * number
        elif node.op.function == "multiply":
            gain *= number
        elif node.op.function == "divide" and tensor is node.inputs[0] and number:
            gain /= number
        else:
            return False
        node = tensor
    return is_call(node, "tanh") and gain == offset == 0.5


def _is_squashing(node: Value) -> bool:
    """A softmax or a sigmoid: the operator, its formula spelt out, or a hard sigmoid's clip."""
    if isinstance(node.op, Softmax) or is_call(node, "sigmoid") or _is_halved_tanh(node):
        return True
    if is_call(node, "divide"):
        top = node.inputs[0]
        bottom = _before_reshapes(node.inputs[1])
        if isinstance(bottom.op, Reduce):
            return bottom.op.function == "add" and bottom.inputs[0] is top
        pair = _with_scalar(bottom) if is_call(bottom, "add") else None
        return pair is not None and pair[1] == 1 and is_call(pair[0], "exp") and (_number(top) == 1 or top is pair[0])
    if is_call(node, "exp"):
        return _is_log_softmax(node.inputs[0])
    if is_call(node, "minimum") and (upper := _with_scalar(node)) and is_call(upper[0], "maximum"):
        lower = _with_scalar(upper[0])
        return lower is not None and 0 <= lower[1] <= _GUARD and 1 - _GUARD <= upper[1] <= 1
    return False


def _is_log_softmax(node: Value) -> bool:
    """x less the logarithm of a sum, however that is spelt."""
    if not is_call(node, "subtract"):
        return False
    return any(is_call(part, "log") for part in ancestry(node.inputs[1:], stop=set(ancestry(node.inputs[:1]))))
