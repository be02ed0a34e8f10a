"""A small detector in YOLO's style, which ends in a score filter and suppression."""

import numpy as np
import onnx
from onnx import numpy_helper

from tests.quantizer.models import normal

SIDE, CLASSES = 32, 3
CELLS = (SIDE // 4) ** 2

_HEAD = """
    hidden = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(image, first)
    active = Relu(hidden)
    grid = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(active, second)
    flat = Reshape(grid, by_cell)
    cells = Transpose<perm = [1, 0]>(flat)
    shares = Sigmoid(cells)
    moves, class_scores = Split<axis = 1>(shares, parts)
    pixels = Mul(moves, reach)
    all_boxes = Add(pixels, anchors)
    all_scores = ReduceMax<keepdims = 0>(class_scores, one)
    all_classes = ArgMax<axis = 1, keepdims = 0>(class_scores)
    passes = Greater(all_scores, least)
    where = NonZero(passes)
    passed = Squeeze(where, zero)
    some_boxes = Gather(all_boxes, passed)
    some_scores = Gather(all_scores, passed)
    some_classes = Gather(all_classes, passed)
    batch_boxes = Unsqueeze(some_boxes, zero)
    batch_scores = Unsqueeze(some_scores, zero_one)
    selected = NonMaxSuppression<center_point_box = 1>(batch_boxes, batch_scores, most, iou)
    kept = Gather<axis = 1>(selected, two)
    boxes = Gather(some_boxes, kept)
    scores = Gather(some_scores, kept)
    classes = Gather(some_classes, kept)
"""


def yolo(more_nodes: str = "", more_outputs: str = "", **more_weights: np.ndarray) -> bytes:
    outputs = f"float[found, 4] boxes, float[found] scores, int64[found] classes {more_outputs}"
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 18]>
        yolo (float[1, 3, {SIDE}, {SIDE}] image) => ({outputs}) {{ {_HEAD} {more_nodes} }}""")
    corners = np.mgrid[0:SIDE:4, 0:SIDE:4].reshape(2, -1).T
    weights = {
        "first": normal(0, 16, 3, 3, 3) / 5,
        "second": normal(1, 4 + CLASSES, 16, 3, 3) / 8,
        "by_cell": np.int64([4 + CLASSES, CELLS]),
        "parts": np.int64([4, CLASSES]),
        "reach": np.float32([4, 4, 12, 12]),
        "anchors": np.hstack([corners, np.full((CELLS, 2), 4)]).astype(np.float32),
        "least": np.float32(0.7),
        "most": np.int64([2**63 - 1]),
        "iou": np.float32([0.3]),
        "zero": np.int64([0]),
        "one": np.int64([1]),
        "two": np.int64(2),
        "zero_one": np.int64([0, 1]),
        **more_weights,
    }
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items())
    return model.SerializeToString()


PICTURES = [{"image": normal(seed, 1, 3, SIDE, SIDE)} for seed in range(10, 14)]
BLANK = {"image": np.zeros((1, 3, SIDE, SIDE), np.float32)}
"""Nothing in it passes the filter."""
