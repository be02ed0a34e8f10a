"""Heads whose output holds boxes in pixels beside scores. The scores are differences of near features."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import dunnock
from tests.quantizer.models import build, node, normal, samples

ROWS = 64
BATCHES = samples(ROWS, 32, count=4)
_FEATURES = normal(0, 32, 32) / 2
_FEATURES[:, 8:16] = _FEATURES[:, :8] + 0.01 * normal(1, 32, 8)
_MIX = np.vstack([12 * np.eye(8), -12 * np.eye(8), np.zeros((16, 8))]).astype(np.float32)
_WEIGHTS = {
    "a": _FEATURES,
    "box": normal(2, 32, 4),
    "cls": _MIX,
    "both": np.hstack([normal(2, 32, 4), _MIX]),
    "mild": np.hstack([0.01 * normal(2, 32, 4), _MIX]),
    "centre": np.float32(160),
    "low": np.float32([-2] * 8),
    "offsets": np.float32([160] * 4 + [-2] * 8),
    "gains": np.float32([640] * 4 + [1] * 8),
    "small": np.float32(1 / 16),
    "places": np.tile(np.arange(4), (ROWS, 1)),
    "flat": np.int64([-1]),
    "order": np.int64([4, 0, 5, 1, 6, 2, 7, 3]),
}
_BRANCHES = [
    node("Gemm", "f box centre", "pixels"),
    node("Gemm", "f cls low", "logits"),
    node("Sigmoid", "logits", "scores"),
]
_JOINED = [*_BRANCHES, node("Concat", "pixels scores", "joined", axis=1)]


class Head(NamedTuple):
    nodes: list
    scores: Callable[[np.ndarray], np.ndarray]

    def model(self, **changed: np.ndarray) -> dunnock.Model:
        return build([node("MatMul", "x a", "f"), *self.nodes], {"x": (ROWS, 32)}, "y", **_WEIGHTS | changed)


HEADS = {
    "transposed": Head([*_JOINED, node("Transpose", "joined", "y")], lambda y: y[4:]),
    "scaled-and-flat": Head(
        [*_JOINED, node("Mul", "joined small", "scaled"), node("Reshape", "scaled flat", "y")],
        lambda y: y.reshape(-1, 12)[:, 4:],
    ),
    "gathered": Head([*_JOINED, node("Gather", "joined order", "y", axis=1)], lambda y: y[:, ::2]),
    "rows-chosen-by-the-input": Head(
        [*_JOINED, node("ArgMax", "x", "best", axis=0, keepdims=0), node("Gather", "joined best", "y", axis=0)],
        lambda y: y[:, 4:],
    ),
    "written-in-place": Head(
        [*_BRANCHES, node("ScatterElements", "scores places pixels", "y", axis=1)], lambda y: y[:, 4:]
    ),
    "one-layer": Head(
        [node("Gemm", "f both offsets", "z"), node("Reshape", "z flat", "y")], lambda y: y.reshape(-1, 12)[:, 4:]
    ),
    "one-sigmoid": Head(
        [node("MatMul", "f mild", "z"), node("Sigmoid", "z", "unit"), node("Mul", "unit gains", "y")],
        lambda y: y[:, 4:],
    ),
}
