"""Meanings that owe nothing to the product: ONNX Runtime's, LiteRT's, and plain loops. Images have channels last."""

import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter
from flatbuffers import flexbuffers
from onnx import helper, numpy_helper

from tests.tflite_import import files


def ort(operator, *arrays, outputs=1, opset=21, **attributes):
    names = ["" if array is None else f"x{place}" for place, array in enumerate(arrays)]
    results = [f"y{place}" for place in range(outputs)]
    weights = [numpy_helper.from_array(np.asarray(a), name) for name, a in zip(names, arrays) if name]
    node = helper.make_node(operator, names, results, **attributes)
    graph = helper.make_graph([node], "g", [], list(map(helper.make_empty_tensor_value_info, results)), weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    found = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {})
    return found if outputs > 1 else found[0]


def first(x):
    return np.moveaxis(x, -1, 1)


def ort_last(operator, x, *others, **attributes):
    return np.moveaxis(ort(operator, first(x), *others, **attributes), 1, -1)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def standardized(x, axis, epsilon):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + epsilon)


def stored(x, scale, zero_point=0, dtype=np.int8):
    return np.clip(np.rint(x / np.float32(scale)) + zero_point, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def space_to_batch(x, rows, columns):
    return np.concatenate([x[:, row::rows, column::columns] for row, column in np.ndindex(rows, columns)])


def batch_to_space(x, rows, columns):
    batch = len(x) // (rows * columns)
    result = np.zeros((batch, x.shape[1] * rows, x.shape[2] * columns, x.shape[3]), x.dtype)
    for place, (row, column) in enumerate(np.ndindex(rows, columns)):
        result[:, row::rows, column::columns] = x[place * batch : (place + 1) * batch]
    return result


def lstm(steps, driving, recurrent, bias, *, peepholes=None, gains=None, projection=None, clip=np.inf, scales=None):
    """With `scales`, the state and the cell are rounded to those after each step."""
    units = len(bias) // 4
    state, cell, outputs = np.zeros((steps.shape[1], recurrent.shape[1])), np.zeros((steps.shape[1], units)), []
    looks = np.zeros((4, units)) if peepholes is None else np.insert(peepholes.reshape(3, -1), 2, 0, axis=0)

    def gate(totals, number):
        total = totals[number] + cell * looks[number]
        total = total if gains is None else standardized(total, 1, 1e-8) * gains.reshape(4, -1)[number]
        return total + bias.reshape(4, -1)[number]

    for x in steps:
        totals = np.split(x @ driving.T + state @ recurrent.T, 4, axis=1)
        cell = np.clip(
            sigmoid(gate(totals, 1)) * cell + sigmoid(gate(totals, 0)) * np.tanh(gate(totals, 2)), -clip, clip
        )
        cell = cell if scales is None else np.rint(cell / scales[1]) * scales[1]
        state = sigmoid(gate(totals, 3)) * np.tanh(cell)
        state = state if projection is None else state @ projection.T
        outputs.append(state := state if scales is None else np.rint(state / scales[0]) * scales[0])
    return np.float32(outputs), np.float32(state), np.float32(cell)


def detections(encodings, scores, anchors, most):
    settings = {"num_classes": scores.shape[2] - 1, "max_detections": most, "max_classes_per_detection": 1}
    settings |= {"nms_score_threshold": 0.0, "nms_iou_threshold": 0.5}
    settings |= {"y_scale": 10.0, "x_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0}
    operands = list(map(files.weight, (encodings, scores, anchors)))
    results = [files.Tensor([]) for _ in range(4)]
    operator = files.Operator("TFLite_Detection_PostProcess", operands, results, flexbuffers.Dumps(settings))
    interpreter = Interpreter(model_content=files.write(files.Subgraph([], [operator], results)))
    interpreter.allocate_tensors()
    interpreter.invoke()
    return [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]


def decoded(boxes, deltas):
    rows = []
    for (left, top, right, bottom), (dx, dy, dw, dh) in zip(boxes, deltas):
        width, height = right - left + 1, bottom - top + 1
        x, y, w, h = left + width * (0.5 + dx), top + height * (0.5 + dy), width * np.exp(dw), height * np.exp(dh)
        rows.append([x - w / 2, y - h / 2, x + w / 2, y + h / 2])
    return np.float32(rows)


def assert_close(found, expected):
    """A float is held to rounding, and all else exactly."""
    expected = np.asarray(expected)
    assert (found.shape, found.dtype.kind) == (expected.shape, expected.dtype.kind)
    if found.dtype.kind == "f":
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=2e-5)
    else:
        np.testing.assert_array_equal(found, expected)
