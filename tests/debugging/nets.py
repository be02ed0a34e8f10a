"""A small convolutional network, into which faults can be planted."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

AWKWARD = 'a"b\\ [bold]$x^$ */ ??/ é鳥'
IMAGE = {"image": np.random.default_rng(1).standard_normal((1, 3, 12, 12), np.float32)}


def network(input_name="image"):
    random, nodes, weights, x = np.random.default_rng(0), [], {}, input_name
    for block in range(5):
        weights[f"w{block}"] = random.standard_normal((8, 8 if block else 3, 3, 3), np.float32) / 6
        statistics = [f"{kind}{block}" for kind in ("gain", "bias", "mean", "variance")]
        weights |= {name: random.uniform(0.5, 1.5, 8).astype(np.float32) for name in statistics}
        nodes += [
            helper.make_node("Conv", [x, f"w{block}"], [f"c{block}"], f"conv{block}", pads=[1] * 4),
            helper.make_node("BatchNormalization", [f"c{block}", *statistics], [f"n{block}"], f"norm{block}"),
            helper.make_node("Relu", [f"n{block}"], [x := f"r{block}"], f"relu{block}"),
        ]
    nodes.append(helper.make_node("GlobalAveragePool", [x], ["pooled"], AWKWARD))
    graph = helper.make_graph(
        nodes,
        "network",
        [helper.make_tensor_value_info(input_name, TensorProto.FLOAT, ["batch", 3, 12, 12])],
        [helper.make_tensor_value_info("pooled", TensorProto.FLOAT, ["batch", 8, 1, 1])],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)


def node_named(model, name):
    return next(node for node in model.graph.node if node.name == name)


def branching():
    """Its graph depends on its input, since the arms differ in rank."""

    def arm(operator):
        result = helper.make_tensor_value_info("r", TensorProto.FLOAT, None)
        return helper.make_graph([helper.make_node(operator, ["doubled"], ["r"], operator)], operator, [], [result])

    nodes = [
        helper.make_node("Add", ["x", "x"], ["doubled"], "double"),
        helper.make_node("If", ["flag"], ["y"], "branch", then_branch=arm("Relu"), else_branch=arm("Flatten")),
    ]
    inputs = [
        helper.make_tensor_value_info(*each) for each in [("x", TensorProto.FLOAT, [3]), ("flag", TensorProto.BOOL, [])]
    ]
    graph = helper.make_graph(nodes, "branching", inputs, [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()


BRANCHING_INPUTS = {"x": np.float32([1, -2, 3]), "flag": np.array(True)}
