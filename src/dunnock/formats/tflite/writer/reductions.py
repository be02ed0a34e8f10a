"""Operators along axes: reductions, softmax, running sums, sorting, and a detector's last step."""

from __future__ import annotations

from flatbuffers import flexbuffers

from dunnock.formats.tflite.writer.builtin import Builtin, builtin, results_of, scalar, unwritable, vector, writes
from dunnock.formats.tflite.writer.pointwise import in_int32
from dunnock.ir import dims
from dunnock.ir.rules import with_extent
from dunnock.ir.types import BOOL, FLOAT32, INT32, INT64, TensorType
from dunnock.ir.values import Value, as_value, cast, is_call
from dunnock.ops.composites.cumulative import Accumulate
from dunnock.ops.composites.detection import DetectionPostProcess, split_detections
from dunnock.ops.composites.normalization import Softmax
from dunnock.ops.constant_folding import ConstantFolder, contents
from dunnock.ops.primitives.movement import Slice, move_axis, reshape
from dunnock.ops.primitives.reduction import ArgExtreme, Reduce
from dunnock.ops.primitives.sorting import ArgSort

_REDUCTIONS = {"add": "SUM", "multiply": "REDUCE_PROD", "maximum": "REDUCE_MAX", "minimum": "REDUCE_MIN"}
_LOGICAL = {"maximum": "REDUCE_ANY", "minimum": "REDUCE_ALL"}
_WITH_KERNELS = (FLOAT32, INT32, INT64)


@writes(Reduce)
def _reduce(op: Reduce, node: Value, x: Value) -> Value:
    if x.dtype not in (*_WITH_KERNELS, BOOL):
        return cast(op(*in_int32(x)), node.dtype)
    name = (_LOGICAL if x.dtype == BOOL else _REDUCTIONS)[op.function]
    return builtin(name, node.type, x, vector(op.axes), keep_dims=True)


def find_mean(node: Value) -> Value | None:
    if not is_call(node, "divide") or node.dtype != FLOAT32 or not isinstance(total := node.inputs[0].op, Reduce):
        return None
    (x,), divisor = node.inputs[0].inputs, contents(node.inputs[1])
    count = ConstantFolder()(as_value(dims.product(x.shape[axis] for axis in total.axes), FLOAT32))
    if total.function != "add" or divisor is None or count is None or divisor.size != 1 or node.rank != x.rank:
        return None
    return builtin("MEAN", node.type, x, vector(total.axes), keep_dims=True) if divisor.item() == count.item() else None


@writes(Softmax)
def _softmax(op: Softmax, node: Value, x: Value) -> Value | None:
    last = move_axis(x, op.axis, -1)
    return move_axis(builtin("SOFTMAX", last.type, last, beta=1.0), -1, op.axis) if x.dtype == FLOAT32 else None


@writes(ArgExtreme)
def _arg_extreme(op: ArgExtreme, node: Value, x: Value) -> Value | None:
    if op.prefer_last or x.dtype not in (FLOAT32, INT32):
        return None
    name, found = f"ARG_{op.function[:3].upper()}", TensorType(INT64, with_extent(x.shape, op.axis))
    return reshape(builtin(name, found, x, scalar(op.axis), output_type=INT64), node.shape)


@writes(Accumulate)
def _accumulate(op: Accumulate, node: Value, x: Value) -> Value | None:
    has_kernel = op.function == "add" and x.dtype in _WITH_KERNELS
    return builtin("CUMSUM", node.type, x, scalar(op.axis)) if has_kernel else None


def _first_in_order(op: ArgSort, x: Value, count: dims.Dim) -> Value:
    if x.dtype not in _WITH_KERNELS:
        (x,) = in_int32(x)
    if not op.descending:
        x = -x if x.dtype == FLOAT32 else -1 - x
    x = move_axis(x, op.axis, -1)
    shape = (*x.shape[:-1], count)
    top = Builtin("TOPK_V2", (), (TensorType(x.dtype, shape), TensorType(INT32, shape)))
    return move_axis(cast(results_of(top, x, scalar(count))[1], INT64), -1, op.axis)


@writes(ArgSort)
def _sort(op: ArgSort, node: Value, x: Value) -> Value:
    return _first_in_order(op, x, x.shape[op.axis])


def find_top_k(node: Value) -> Value | None:
    if not isinstance(node.op, Slice) or not isinstance(order := node.inputs[0].op, ArgSort):
        return None
    is_first = (node.op.axis, node.op.start, node.op.step) == (order.axis, 0, 1)
    return _first_in_order(order, node.inputs[0].inputs[0], node.op.count) if is_first else None


def _same_moves(value: Value, model: Value, table: Value) -> bool:
    if table in (value, model):
        return value is model
    return value.op == model.op and _same_moves(value.inputs[0], model.inputs[0], table)


def find_detections(node: Value) -> Value | None:
    """One of the four parts of a post-process's table. Programs expect them straight from the custom operator."""
    table = node
    while len(table.inputs) == 1:
        table = table.inputs[0]
    if not isinstance(op := table.op, DetectionPostProcess):
        return None
    parts = split_detections(table)
    place = next((place for place, part in enumerate(parts) if _same_moves(node, part, table)), None)
    if place is None:
        return None
    settings = {
        "num_classes": op.class_count,
        "max_detections": op.max_detections,
        "max_classes_per_detection": op.classes_per_detection,
        "detections_per_class": op.detections_per_class,
        "use_regular_nms": op.suppresses_by_class,
        "nms_score_threshold": op.score_threshold,
        "nms_iou_threshold": op.iou_threshold,
        **{f"{name}_scale": scale for name, scale in zip("yxhw", op.scales)},
    }
    results = tuple(part.type for part in parts)
    custom = Builtin("TFLite_Detection_PostProcess", (), results, bytes(flexbuffers.Dumps(settings)))
    return results_of(custom, *table.inputs)[place]


@writes(DetectionPostProcess)
def _detection_table(op: DetectionPostProcess, node: Value, *inputs: Value) -> Value:
    raise unwritable("whose post-process gives its four outputs only as they are")
