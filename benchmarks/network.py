"""Writes an image classifier as ONNX, the way an exporter would: batch norm unfolded, weights under their names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

BATCH_NORM_EPSILON = 1e-5
BATCH_NORM_WEIGHTS = ("weight", "bias", "running_mean", "running_var")


class Network:
    """Each method adds nodes and returns the name of their result. The input is named `image`."""

    def __init__(self, weights: Mapping[str, np.ndarray]) -> None:
        self.weights = weights
        self._nodes: list[onnx.NodeProto] = []

    def add(self, operator: str, name: str, *inputs: str, **attributes: Any) -> str:
        self._nodes.append(helper.make_node(operator, inputs, [name], name=name, **attributes))
        return name

    def conv_norm(self, x: str, conv: str, norm: str, stride: int = 1, groups: int = 1) -> str:
        size = self.weights[f"{conv}.weight"].shape[-1]
        window = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [size // 2] * 4}
        x = self.add("Conv", conv, x, f"{conv}.weight", group=groups, **window)
        statistics = (f"{norm}.{part}" for part in BATCH_NORM_WEIGHTS)
        return self.add("BatchNormalization", norm, x, *statistics, epsilon=BATCH_NORM_EPSILON)

    def finish(self, name: str, features: str, classifier: str) -> onnx.ModelProto:
        x = self.add("Flatten", "flatten", self.add("GlobalAveragePool", "global_pool", features))
        operands = [x, f"{classifier}.weight", f"{classifier}.bias"]
        nodes = [*self._nodes, helper.make_node("Gemm", operands, ["logits"], name=classifier, transB=1)]
        used = dict.fromkeys(source for node in nodes for source in node.input if source in self.weights)
        graph = helper.make_graph(
            nodes,
            name,
            [helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 3, 224, 224])],
            [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 1000])],
            [numpy_helper.from_array(np.asarray(self.weights[weight], np.float32), weight) for weight in used],
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
