"""A back end that supports three operators. `pip install examples/plugin`, and compile with backends=["toy", "cpu"].

Its "device" is NumPy. A real one would hand the same nodes to its driver.
"""

from collections.abc import Callable, Sequence

import numpy as np

from dunnock.plugin import Node

KERNELS = {"MatMul": np.matmul, "add": np.add, "maximum": np.maximum}


class Toy:
    device = "A toy accelerator"

    def refusal(self, node: Node) -> str | None:
        if node.operator not in KERNELS:
            return f"it has no {node.operator}"
        return None if all(x.dtype == np.float32 for x in node.inputs) else "it has only float32"

    def upload(self, array: np.ndarray) -> np.ndarray:
        return array.copy()

    def download(self, tensor: np.ndarray) -> np.ndarray:
        return tensor

    def prepare(self, nodes: Sequence[Node], inputs: Sequence[str], outputs: Sequence[str]) -> Callable:
        def run(tensors: list[np.ndarray]) -> list[np.ndarray]:
            held = dict(zip(inputs, tensors))
            for node in nodes:
                held[node.output.name] = KERNELS[node.operator](*(held[x.name] for x in node.inputs))
            return [held[name] for name in outputs]

        return run
