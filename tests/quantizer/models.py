"""Small float models, and samples for them."""

from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import dunnock

INI = """[Model]
type = NeuralNetwork
batch_size = 1
[x]
type = input
input_shape = 1:1:16
[fc]
type = fully_connected
unit = 8
"""


def normal(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def node(operator: str, inputs: str, name: str, **attributes: Any) -> Any:
    return helper.make_node(operator, inputs.split(), [name], name=name, **attributes)


def model_bytes(nodes: list, inputs: dict[str, tuple], outputs: str, weights: dict[str, np.ndarray]) -> bytes:
    graph = helper.make_graph(
        nodes,
        "small",
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in inputs.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs.split()],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()


def build(nodes: list, inputs: dict[str, tuple], outputs: str, **weights: np.ndarray) -> dunnock.Model:
    return dunnock.load(model_bytes(nodes, inputs, outputs, weights))


def dense(weights: np.ndarray, bias: np.ndarray) -> dunnock.Model:
    return build([node("Gemm", "x w b", "y")], {"x": ("batch", len(weights))}, "y", w=weights, b=bias)


def residual_network() -> dunnock.Model:
    """Has each step that must stay in 8 bits between layers, and a dynamic batch, height and width."""
    same = {"pads": [1] * 4}
    nodes = [
        node("Conv", "x stem.w", "stem", **same),
        node("BatchNormalization", "stem bn.gain bn.bias bn.mean bn.variance", "bn"),
        node("Relu", "bn", "act"),
        node("MaxPool", "act", "pool", kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", "pool depth.w depth.b", "depth", group=8, **same),
        node("Clip", "depth zero six", "clip"),
        node("Conv", "clip point.w point.b", "point"),
        node("Add", "point pool", "sum"),
        node("Relu", "sum", "block"),
        node("Concat", "block pool", "joined", axis=1),
        node("Pad", "joined pads", "padded"),
        node("AveragePool", "padded", "smooth", kernel_shape=[2, 2]),
        node("Conv", "smooth last.w", "last"),
        node("GlobalAveragePool", "last", "mean"),
        node("Flatten", "mean", "flat"),
        node("Gemm", "flat fc.w fc.b", "fc", transB=1),
    ]
    shapes = {
        "stem.w": (8, 3, 3, 3),
        "depth.w": (8, 1, 3, 3),
        "point.w": (8, 8, 1, 1),
        "last.w": (12, 16, 1, 1),
        **dict.fromkeys(("depth.b", "point.b", "bn.bias", "bn.mean"), (8,)),
        "fc.w": (5, 12),
        "fc.b": (5,),
    }
    weights = {name: 0.3 * normal(seed, *shape) for seed, (name, shape) in enumerate(shapes.items())}
    weights |= {"bn.gain": 1 + 0.1 * normal(20, 8), "bn.variance": 1 + normal(21, 8) ** 2}
    weights |= {"zero": np.float32(0), "six": np.float32(6), "pads": np.int64([0, 0, 1, 1, 0, 0, 0, 0])}
    return build(nodes, {"x": ("batch", 3, "height", "width")}, "fc", **weights)


def samples(*shape: int, count: int = 8) -> list[dict[str, np.ndarray]]:
    return [{"x": normal(100 + seed, *shape)} for seed in range(count)]


def quantized(model: dunnock.Model, batches: Any, **options: Any) -> tuple[dunnock.Model, dunnock.QuantizationReport]:
    reports: list[dunnock.QuantizationReport] = []
    small = dunnock.quantize(model, batches, **{"measure_speed": False, "report": reports.append, **options})
    (report,) = reports
    return small, report


def error_between(small: dunnock.Model, exact: dunnock.Model, inputs: dict[str, np.ndarray]) -> float:
    found, expected = small.compile(backends=["cpu"]).run(inputs), exact.compile().run(inputs)
    assert [(n, a.dtype, a.shape) for n, a in found.items()] == [(n, a.dtype, a.shape) for n, a in expected.items()]
    return max(float(np.linalg.norm(found[name] - array) / np.linalg.norm(array)) for name, array in expected.items())
