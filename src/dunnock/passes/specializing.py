"""Fixes the sizes and values of a graph's inputs, and joins inputs to outputs as states."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.errors import DunnockError, error, located
from dunnock.ir.graph import Graph, copied
from dunnock.ir.types import INT64, Array, TensorType
from dunnock.ir.values import Value, as_value, constant
from dunnock.ops.composites.quantization import declared_as
from dunnock.ops.composites.shape_assertions import expect_shape
from dunnock.ops.constant_folding import ConstantFolder
from dunnock.ops.control import Branch, DataSize, Result, WithSizes


class _Specializer:
    """A rule for `copied` that builds each node anew at `sizes`, and takes the branches that are then decided.

    `found` gathers the dimensions that data decided before, and that constants now do.
    """

    def __init__(self, sizes: Mapping[str, Dim]) -> None:
        self.found: dict[str, Dim] = {}
        self._sizes = sizes
        self._known = ConstantFolder()
        self._results: dict[Value, list[Value]] = {}

    def __call__(self, node: Value, copy: Value) -> Value | None:
        op, inputs = node.op, copy.inputs
        match op:
            case Branch() if (condition := self._number(inputs[0])) is not None:
                arm = op.chosen if condition else op.otherwise
                inlined = copied(arm.graph.nodes, dict(zip(arm.inputs, inputs[1:])), self)
                self._results[copy] = [inlined[output] for output in arm.outputs]
                return copy
            case Result() if inputs[0] in self._results:
                return declared_as(self._results[inputs[0]][op.index], node.type.quantization)
            case DataSize() if op.name in self._sizes:
                return as_value(self._sizes[op.name], INT64)
            case DataSize() if (count := self._number(inputs[0])) is not None and 0 <= count <= dims.LARGEST_SYMBOL:
                self.found[op.name] = count
            case WithSizes():
                inputs = (inputs[0], *(each for each in inputs[1:] if isinstance(each.op, DataSize)))
                if len(inputs) == 1:
                    return inputs[0]
        return self._resized(node, inputs)

    def _number(self, value: Value) -> int | None:
        data = self._known(value)
        return None if data is None or data.dtype == object else int(data.item())

    def _resized(self, node: Value, inputs: tuple[Value, ...]) -> Value:
        try:
            op = dims.map_dims(node.op, partial(dims.substitute, sizes=self._sizes))
            if op == node.op and inputs == node.inputs:
                return node
            built = op(*inputs)
        except DunnockError as failure:
            raise located(failure, node.origin) from None
        # An importer may have given the result other parameters than its operator infers.
        resized = Value(op, inputs, replace(built.type, quantization=node.type.quantization), built.requirements)
        resized.origins = node.origins
        return resized


def specialized(graph: Graph, sizes: Mapping[str, Dim], values: Mapping[str, Array]) -> Graph:
    """The graph with these named dimensions replaced, and with constants for these inputs."""
    constants = {
        graph.inputs[name]: declared_as(constant(data), graph.inputs[name].type.quantization)
        for name, data in values.items()
    }
    graph = Graph({name: x for name, x in graph.inputs.items() if name not in values}, graph.outputs)
    # A node may mention a dimension before the one that defines it, so those that are found take another pass.
    while True:
        specializer = _Specializer(sizes)
        graph = graph.mapped(specializer, constants)
        if not specializer.found:
            return graph
        sizes = specializer.found


def check_next_state(result: TensorType, state: TensorType, name: str, output: str) -> None:
    fits = result.rank == state.rank and all(dims.equal(*extents) != 0 for extents in zip(result.shape, state.shape))
    if result.dtype != state.dtype or not fits:
        raise error(
            f"the state {name!r} is {state}, but its output {output!r} is {result}",
            "pair it with an output of its own type and shape",
        )


def as_next_state(value: Value, state: TensorType, name: str, output: str) -> Value:
    """`value` with the state's shape. Extents of it that are still open are checked once they are known."""
    check_next_state(value.type, state, name, output)
    checked = expect_shape(value, state.shape, f"result, the next value of the state {name!r},")
    if checked is not value:
        checked.origins = value.origins
    return checked
