"""Small models and data to train."""

import numpy as np
import onnxruntime

import dunnock
from tests.quantizer.models import model_bytes, node, normal


def dense_bytes(batch="n", ending=()):
    """Four features, eight hidden units and three classes."""
    nodes = [node("Gemm", "x first.weight first.bias", "hidden", transB=1), node("Tanh", "hidden", "active")]
    nodes.append(node("Gemm", "active last.weight last.bias", "logits" if ending else "y", transB=1))
    nodes += [node(operator, "logits", "y") for operator in ending]
    shapes = {"first.weight": (8, 4), "first.bias": (8,), "last.weight": (3, 8), "last.bias": (3,)}
    weights = {name: normal(seed, *shape) / 2 for seed, (name, shape) in enumerate(shapes.items())}
    return model_bytes(nodes, {"x": (batch, 4)}, "y", weights)


def dense(batch="n", ending=()):
    return dunnock.load(dense_bytes(batch, ending))


def convolutional_bytes(*, norm=True, dropout=0.0, layers=2, size=8, width=8):
    """Exported for one picture, with a reshape that says so."""
    nodes, weights, x = [], {"flat": np.array([1, -1])}, "x"
    for layer in range(layers):
        name = f"conv{layer}"
        weights[f"{name}.weight"] = normal(layer, width, width if layer else 3, 3, 3) / (width + 1) ** 0.5 / 2
        nodes.append(node("Conv", f"{x} {name}.weight", x := name, pads=[1] * 4))
        if norm:
            parts = {f"norm{layer}.{part}": np.full(width, number, np.float32) for part, number in NORM.items()}
            weights |= parts
            nodes.append(node("BatchNormalization", " ".join([x, *parts]), x := f"norm{layer}", momentum=0.8))
        nodes.append(node("Relu", x, x := f"relu{layer}"))
    nodes += [node("MaxPool", x, "pooled", kernel_shape=[2, 2], strides=[2, 2]), node("Reshape", "pooled flat", "row")]
    features = width * size * size // 4
    weights |= {"rate": np.float32(dropout), "fc.weight": normal(9, 3, features) / features, "fc.bias": normal(8, 3)}
    nodes += [node("Dropout", "row rate", "kept"), node("Gemm", "kept fc.weight fc.bias", "y", transB=1)]
    return model_bytes(nodes, {"x": (1, 3, size, size)}, "y", weights)


NORM = {"gain": 1.5, "bias": 0.1, "mean": 0.2, "variance": 2}


def convolutional(**options):
    return dunnock.load(convolutional_bytes(**options))


def points(count, seed=0):
    """Three clusters."""
    labels = np.arange(count) % 3
    return (np.eye(3, 4)[labels] * 2 + normal(seed, count, 4) / 2).astype(np.float32), labels


def pictures(count, seed=0, size=8):
    """The class is the brightest channel."""
    labels = np.arange(count) % 3
    return (normal(seed, count, 3, size, size) + np.eye(3)[labels][..., None, None]).astype(np.float32), labels


def samples(inputs, labels):
    return list(zip(inputs, labels))


def in_onnx_runtime(model, folder, inputs):
    model.save(folder / "saved.onnx")
    return onnxruntime.InferenceSession(folder / "saved.onnx").run(None, inputs)[0]


def assert_same_weights(first, second, **tolerances):
    assert first.weights.keys() == second.weights.keys()
    for name, array in first.weights.items():
        np.testing.assert_allclose(array, second.weights[name], **({"rtol": 0} | tolerances), err_msg=name)


def with_constants():
    """Scales its input, and has a matrix that an exporter renamed."""
    nodes = [node("Sub", "x shift", "centred"), node("MatMul", "centred onnx::MatMul_7", "/fc/MatMul")]
    nodes.append(node("Add", "/fc/MatMul fc.bias", "y"))
    weights = {"shift": normal(0, 4), "onnx::MatMul_7": normal(1, 4, 3), "fc.bias": normal(2, 3)}
    return dunnock.load(model_bytes(nodes, {"x": ("n", 4)}, "y", weights))
