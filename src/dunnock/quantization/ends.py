"""Makes a model's inputs and outputs 8-bit."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from dunnock.formats.scaling import WHITE, Scaling, recorded_scaling
from dunnock.ir.graph import Graph
from dunnock.ir.module import Module
from dunnock.ir.types import FLOAT32, INT8, UINT8, DType, Quantization, TensorType
from dunnock.ir.values import Value
from dunnock.ops.composites.integer_gemm import SIGN_SHIFT
from dunnock.ops.composites.quantization import Dequantize, Quantize
from dunnock.ops.primitives.sources import Input
from dunnock.quantization.ranges import Histogram
from dunnock.quantization.selections import after_selections

END_TYPES = {"int8": INT8, "uint8": UINT8}


def float_ends(graph: Graph, module: Module) -> list[Value]:
    """The tensors at its ends that can be stored. A detector's list of boxes stays in float, as programs expect."""
    listed, used = after_selections(graph), set(graph.nodes)
    ends = [*(graph.inputs[name] for name in module.inputs), *(graph.outputs[name] for name in module.outputs)]
    return [value for value in dict.fromkeys(ends) if value.dtype == FLOAT32 and value in used and value not in listed]


def widen_to_pictures(module: Module, histograms: Mapping[Value, Histogram]) -> None:
    """An input's range then holds every picture. With one scaling for all channels, its levels are the pixels."""
    for name, value in module.inputs.items():
        if value in histograms and isinstance(scaling := recorded_scaling(module.metadata, name), Scaling):
            histograms[value].add(((np.array([[0], [WHITE]]) - scaling.mean) / scaling.std).astype(FLOAT32))


def _with_sign(quantization: Quantization, old: DType, new: DType) -> Quantization:
    shift = 0 if old == new else SIGN_SHIFT if new == UINT8 else -SIGN_SHIFT
    assert isinstance(quantization.zero_point, int)
    return replace(quantization, zero_point=quantization.zero_point + shift)


def _is_stored(value: Value) -> bool:
    quantization = value.type.quantization
    return value.dtype in (INT8, UINT8) and quantization is not None and quantization.axis is None


def _new_inputs(graph: Graph, module: Module, dtype: DType) -> Iterator[tuple[Value, Value, Value]]:
    """Each input that changes, the new one, and what stands for the old."""
    roundings = {node.inputs[0]: node for node in graph.nodes if isinstance(node.op, Quantize)}
    uses = graph.use_counts()
    for name in module.inputs:
        old = graph.inputs[name]
        stored = roundings.get(old, old) if old.dtype == FLOAT32 and uses[old] == 1 else old
        if _is_stored(stored) and old.dtype != dtype:
            assert stored.type.quantization is not None
            quantization = _with_sign(stored.type.quantization, stored.dtype, dtype)
            new = Input(name, TensorType(dtype, old.shape, quantization))()
            yield stored, new, Quantize(stored.dtype, stored.type.quantization)(Dequantize(quantization)(new))


def with_stored_ends(graph: Graph, module: Module, dtype: DType) -> Graph:
    """The ends that are rounded at once, or that are 8-bit already, get this type."""
    changes = list(_new_inputs(graph, module, dtype))
    inputs = graph.inputs | {new.op.name: new for _, new, _ in changes if isinstance(new.op, Input)}
    outputs = graph.mapped(replacements={old: stand_in for old, _, stand_in in changes}).outputs
    for name in module.outputs:
        value = outputs[name]
        if _is_stored(value) and value.dtype != dtype and value.type.quantization is not None:
            value = Dequantize(value.type.quantization)(value)
        if (
            isinstance(value.op, Dequantize)
            and value.inputs[0].dtype in (INT8, UINT8)
            and value.op.quantization.axis is None
        ):
            outputs[name] = Quantize(dtype, _with_sign(value.op.quantization, value.inputs[0].dtype, dtype))(value)
            outputs[name].origins = value.origins
    return Graph(inputs, outputs).mapped(lambda _, copy: _without_second_rounding(copy))


def _levels(conversion: Value) -> Quantization | None:
    """Those of a `Quantize` or a `Dequantize` with one scale, as uint8 would hold them."""
    if not isinstance(op := conversion.op, Quantize | Dequantize):
        return None
    dtype = conversion.dtype if isinstance(op, Quantize) else conversion.inputs[0].dtype
    return (
        _with_sign(op.quantization, dtype, UINT8) if dtype in (INT8, UINT8) and op.quantization.axis is None else None
    )


def _without_second_rounding(node: Value) -> Value | None:
    """Of three conversions in a row with the same levels, in either sign, one is enough."""
    if (levels := _levels(node)) is None or _levels(second := node.inputs[0]) != levels:
        return None
    if _levels(first := second.inputs[0]) != levels:
        return None
    return first if isinstance(node.op, Dequantize) else node.with_inputs(first.inputs)
