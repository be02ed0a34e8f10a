"""The rule that makes `Quantize` concrete, as near to the integers that its input came from as it can."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from dunnock.ir.types import FLOAT32, INT8, INT32, INT64, UINT8, Array, parameters
from dunnock.ir.values import Elementwise, Pointwise, Value, cast, constant, data_of, is_call, scalar_of
from dunnock.ops.composites.integer_gemm import SIGN_SHIFT, flip_sign
from dunnock.ops.composites.normalization import Softmax
from dunnock.ops.composites.quantization import Quantize, Saturate, centered
from dunnock.ops.primitives.lookup import all_values, look_up
from dunnock.ops.primitives.movement import Concat, Reshape, Transpose
from dunnock.ops.primitives.pooling import Pool
from dunnock.ops.primitives.reduction import reduce
from dunnock.passes.quantized.reading import Stored, never_reads_only_padding, stored

_INEXACT = {"exp", "log", "tanh", "erf", "sigmoid", "sin", "cos", "tan", "atan2", "power"}
"""Functions whose last bit depends on who computes them."""
_MOST_TABULATED_NODES = 64
_SOFTMAX_ONE = 2**30


@dataclass(frozen=True)
class _Format:
    scale: Array
    saturate: Saturate

    def store(self, real: Array) -> Array:
        with np.errstate(all="ignore"):
            return self.saturate.evaluate(real.astype(FLOAT32) / self.scale)


def lower_quantize(node: Value) -> Value | None:
    if not isinstance(op := node.op, Quantize):
        return None
    (real,), (scale, zero_point) = node.inputs, parameters(op.quantization, node.rank)
    if scale.ndim or zero_point.ndim or op.dtype.itemsize > 2 or data_of(real) is not None:
        return op.decompose(real)
    dtype, shift = (UINT8, SIGN_SHIFT) if op.dtype == INT8 else (op.dtype, 0)
    limits = np.iinfo(dtype)
    result = _quantize(real, _Format(scale, Saturate(dtype, int(zero_point) + shift, limits.min, limits.max)))
    return flip_sign(result) if shift else result


def _quantize(real: Value, form: _Format) -> Value:
    result = _through_clamp(real, form) or _through_movement(real, form) or _tabulate(real, form)
    if result is not None:
        return result
    if (x := stored(real)) is not None:
        return _requantize(x, form)
    return form.saturate((_exact_softmax(real) or real) / constant(form.scale))


def _through_clamp(real: Value, form: _Format) -> Value | None:
    """Rounding keeps order, so a bound on the real number is a bound on the integer."""
    if not (is_call(real, "maximum") or is_call(real, "minimum")):
        return None
    for inner, bound in (real.inputs, real.inputs[::-1]):
        if (number := scalar_of(bound)) is not None and not np.isnan(number) and inner.shape == real.shape:
            edge = int(form.store(np.asarray(number)))
            saturate = (
                replace(form.saturate, low=edge) if is_call(real, "maximum") else replace(form.saturate, high=edge)
            )
            return _quantize(inner, replace(form, saturate=saturate))
    return None


def _through_movement(real: Value, form: _Format) -> Value | None:
    op = real.op
    is_largest = isinstance(op, Pool) and op.function == "maximum" and never_reads_only_padding(op)
    if not is_largest and not isinstance(op, Reshape | Transpose | Concat):
        return None
    moved = op(*(_quantize(source, form) for source in real.inputs))
    moved.origins = real.origins
    return moved


def _requantize(x: Stored, form: _Format) -> Value:
    """One float32 multiplication, by the float32 ratio of the scales."""
    saturate, limits = form.saturate, np.iinfo(x.integers.dtype)
    is_same = x.is_uniform and x.scale == form.scale and x.zero_point == saturate.zero_point
    if is_same and (x.integers.dtype, limits.min, limits.max) == (saturate.dtype, saturate.low, saturate.high):
        return x.integers
    with np.errstate(all="ignore"):
        return saturate(centered(x.integers, x.zero_point) * constant(x.scale / form.scale, FLOAT32))


def _chain(real: Value) -> tuple[Value, list[Value]] | None:
    """The one dequantised tensor that `real` is an element-wise function of, and that function's nodes in order."""
    sources: set[Value] = set()
    nodes: set[Value] = set()
    pending = [real]
    while pending and len(nodes) < _MOST_TABULATED_NODES:
        node = pending.pop()
        if isinstance(node.op, Pointwise):
            pending.extend(() if node in nodes else node.inputs)
            nodes.add(node)
        elif scalar_of(node) is None:
            sources.add(node)
    if pending or len(sources) != 1:
        return None
    return sources.pop(), sorted(nodes, key=lambda node: node.depth)


def _tabulate(real: Value, form: _Format) -> Value | None:
    source, nodes = _chain(real) or (real, [])
    if not any(isinstance(node.op, Elementwise) and node.op.function in _INEXACT for node in nodes):
        return None
    if (x := stored(source)) is None or not x.is_uniform or not x.is_narrow or source.shape != real.shape:
        return None
    values = {source: (all_values(x.integers.dtype) - x.zero_point).astype(FLOAT32) * x.scale}
    for node in nodes:
        assert isinstance(node.op, Pointwise)
        operands = [values[v] if v in values else np.asarray(scalar_of(v), v.dtype) for v in node.inputs]
        # Through float64, so that each result is rounded correctly whatever NumPy's float32 code does on this CPU.
        with np.errstate(all="ignore"):
            wide = node.op.evaluate(*(a.astype(np.float64) if a.dtype == FLOAT32 else a for a in operands))
            values[node] = wide.astype(node.dtype)
    return look_up(form.store(values[real]), x.integers)


def _exact_softmax(real: Value) -> Value | None:
    """The powers come from a table, as integers, so that their sum is exact."""
    if not isinstance(real.op, Softmax):
        return None
    logits, gain = real.inputs[0], 1.0
    if is_call(logits, "multiply") and (scalar_of(logits.inputs[1]) or 0) > 0:
        logits, gain = logits.inputs[0], scalar_of(logits.inputs[1])
    if (x := stored(logits)) is None or not x.is_uniform or not x.is_narrow or logits.shape != real.shape:
        return None
    unsigned, axes = np.dtype(f"u{x.integers.dtype.itemsize}"), [real.op.axis]
    below_largest = cast(reduce("maximum", x.integers, axes) - x.integers, unsigned)
    table = np.rint(np.exp(all_values(unsigned) * (-gain * float(x.scale))) * _SOFTMAX_ONE).astype(INT32)
    powers = look_up(table, below_largest)
    return cast(powers, FLOAT32) / cast(reduce("add", cast(powers, INT64), axes), FLOAT32)
