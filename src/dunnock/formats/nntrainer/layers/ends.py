"""The layers that take a label. Each gives the prediction; what it costs is for training to say."""

from __future__ import annotations

import numpy as np

from dunnock.formats.nntrainer import properties as p
from dunnock.formats.nntrainer.layers.activations import ACTIVATIONS
from dunnock.formats.nntrainer.layers.registry import Layer, builds
from dunnock.formats.nntrainer.properties import REQUIRED
from dunnock.ir import dims
from dunnock.ir.values import Value, apply, where
from dunnock.ops.primitives.movement import reshape
from dunnock.ops.primitives.reduction import reduce


@builds("mse", has_label=True)
@builds("constant_derivative", has_label=True)
def _unchanged(layer: Layer) -> Value:
    return layer.x


@builds("cross_sigmoid", has_label=True)
def _cross_sigmoid(layer: Layer) -> Value:
    return ACTIVATIONS["sigmoid"](layer.x)


@builds("cross_softmax", has_label=True)
def _cross_softmax(layer: Layer) -> Value:
    return ACTIVATIONS["softmax"](layer.x)


@builds("centroid_knn", {"num_class": (p.count, REQUIRED)}, has_label=True)
def _centroid_knn(layer: Layer) -> Value:
    """Minus the distance to each class's mean. A class that has not been seen is the farthest."""
    classes, features = layer["num_class"], dims.product(layer.x.shape[1:])
    centroids = layer.statistic("map", (classes, features), initializer="zeros")
    seen = layer.statistic("num_samples", (classes,), initializer="zeros")
    gaps = reshape(layer.x, (layer.batch, 1, features)) - centroids
    distances = reshape(apply("sqrt", reduce("add", gaps * gaps, [2])), (layer.batch, 1, 1, classes))
    return where(seen > 0, -distances, float(np.finfo(np.float32).min))
