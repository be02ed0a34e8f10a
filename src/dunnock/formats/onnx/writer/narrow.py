"""Types that NumPy lacks. ONNX Runtime can only cast them, so they are widened as soon as they are read or made."""

from __future__ import annotations

from dunnock.ir.errors import Problem, raise_any
from dunnock.ir.graph import Graph, copied
from dunnock.ir.types import TEXT, DType, is_half, is_numpy_type, widened_dtype
from dunnock.ir.values import Cast, Constant, Value
from dunnock.ops.primitives.bits import Bitcast
from dunnock.ops.primitives.movement import Movement

CAST_FROM_OPSET_21 = ("int4", "uint4", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")


def is_bfloat16(dtype: DType) -> bool:
    return is_half(dtype) and not is_numpy_type(dtype)


def _is_writable(node: Value, *, is_output: bool) -> bool:
    """ONNX's rounding to 8 bits and fewer has options that our casts do not record, so only weights have such types."""
    if is_numpy_type(node.dtype) or is_bfloat16(node.dtype):
        return node.dtype != TEXT
    return node.dtype.name in CAST_FROM_OPSET_21 and isinstance(node.op, Constant | Movement) and not is_output


def _check_types(graph: Graph) -> None:
    outputs = set(graph.outputs.values())
    refused = {node.dtype for node in graph.nodes if not _is_writable(node, is_output=node in outputs)}
    raise_any(
        Problem(
            cause=f"a model with such tensors of {name} can be saved only as it was loaded from ONNX",
            remedy="keep the original file, or export the model with float32 or float16 tensors",
        )
        for name in sorted("text" if dtype == TEXT else dtype.name for dtype in refused)
    )


def with_narrow_types_widened(graph: Graph) -> Graph:
    """Only casts read or make them afterwards. Arithmetic in bfloat16 must have been widened already."""
    _check_types(graph)
    wide: dict[Value, Value] = {}

    def widen(node: Value, copy: Value) -> Value:
        if not isinstance(node.op, Bitcast) and not all(is_numpy_type(source.dtype) for source in node.inputs):
            copy = node.op(*(wide[source] for source in node.inputs))
            copy.origins = node.origins
        wide[node] = copy if is_numpy_type(copy.dtype) else _cast(copy, widened_dtype(copy.dtype))
        return _cast(copy, node.dtype)

    return graph.with_ends(copied(graph.nodes, rule=widen))


def _cast(x: Value, dtype: DType) -> Value:
    if x.dtype == dtype:
        return x
    result = Cast(dtype)(x)
    result.origins = x.origins
    return result
