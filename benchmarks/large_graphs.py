"""How the time to load, compile and plan grows with the number of nodes."""

from __future__ import annotations

import time

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import dunnock
from benchmarks.report import print_header, print_row, print_setting
from dunnock.api.model import uncached

FORMS = ("residual", "chain", "wide")


def graph_of(form: str, count: int) -> bytes:
    """Residual blocks, one chain of element-wise nodes, or branches that are all alive until they are joined."""
    random, nodes, weights, last, ends = np.random.default_rng(0), [], [], "x", []

    def add(operator: str, *inputs: str) -> str:
        nodes.append(helper.make_node(operator, inputs, [name := f"t{len(nodes)}"]))
        return name

    def weight(*shape: int) -> str:
        weights.append(numpy_helper.from_array(random.normal(0, 0.01, shape).astype(np.float32), f"w{len(weights)}"))
        return weights[-1].name

    while len(nodes) < count:
        if form == "residual":
            last = add("Add", last, add("Tanh", add("Add", add("MatMul", last, weight(8, 8)), weight(8))))
        elif form == "chain":
            last = add("Tanh", add("Add", last, weight(8)))
        else:
            ends.append(add("Relu", add("MatMul", "x", weight(8, 8))))
    last = add("Sum", *ends) if ends else last
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [2, 8]) for name in ("x", last))
    graph = helper.make_graph(nodes, form, [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10).SerializeToString()


def seconds_to_first_result(file: bytes, repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        uncached(dunnock.load(file)).compile(backends=["cpu"]).run({"x": np.ones((2, 8), np.float32)})
    return (time.perf_counter() - start) / repeats


def main() -> None:
    print_setting("Load, compile and first run, with only the kernels cached. The median of three turns.")
    print_header("Graph", "2,000 nodes, s", "20,000 nodes, s", "Growth")
    for form in FORMS:
        files = [graph_of(form, count) for count in (2000, 20000)]
        seconds_to_first_result(files[0])
        # Ten small graphs to a turn, so that both sides meet as much of the machine's noise.
        small, large = np.median([list(map(seconds_to_first_result, files, (10, 1))) for _ in range(3)], 0)
        print_row(form, f"{small:.2f}", f"{large:.2f}", f"{large / small:.1f}x")


if __name__ == "__main__":
    main()
