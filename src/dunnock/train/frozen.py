"""Gives frozen weights one copy for both directions: the model's own array, which each product packs as it goes."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from dunnock.ir.graph import Graph, ancestry
from dunnock.ir.types import Array
from dunnock.ir.values import Constant, Value
from dunnock.ops.composites.block_matmul import BlockMatMul
from dunnock.ops.primitives.recurrence import Recurrence
from dunnock.ops.primitives.sources import Input
from dunnock.train.uses import descendants, is_product

_LEAST_BYTES = 4096


def lift_frozen(
    graph: Graph, variables: Collection[Value], *, everywhere: bool = False
) -> tuple[Graph, dict[str, Array]]:
    """The weights of the layers that gradients pass through, or with `everywhere` of all, as further inputs."""
    varying, computed = descendants(graph.nodes, variables), descendants(graph.nodes, graph.inputs.values())
    operands = [
        operand
        for node in graph.nodes
        if (is_product(node) or isinstance(node.op, Recurrence)) and (everywhere or node in varying)
        for operand in node.inputs[: 4 if isinstance(node.op, BlockMatMul) else 2]
        if operand not in computed
    ]
    arrays: dict[str, Array] = {}
    lifted: dict[Value, Value] = {}
    for node in ancestry(operands):
        if isinstance(node.op, Constant) and node.op.data.nbytes >= _LEAST_BYTES and 0 not in node.op.data.strides:
            arrays[name := f"frozen {len(arrays)}"] = np.require(node.op.data, requirements=["C", "A"])
            lifted[node] = Input(name, node.type)()
    outputs = graph.mapped(replacements=lifted).outputs
    return Graph(graph.inputs | dict(zip(arrays, lifted.values())), outputs), arrays
