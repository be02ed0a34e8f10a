"""Branches and loops, as If and Loop with subgraphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from dunnock.formats.onnx.writer.standard import LaterOutput, Standard, Subgraph
from dunnock.ir.graph import Graph, copied
from dunnock.ir.types import BOOL, INT64, TensorType
from dunnock.ir.values import Value, constant
from dunnock.ops.control import Body, Branch, Loop, Result
from dunnock.ops.primitives.movement import reshape
from dunnock.ops.primitives.sources import Input


def _inlined(body: Body, arguments: Sequence[Value]) -> list[Value]:
    copies = copied(body.graph.nodes, dict(zip(body.inputs, arguments)))
    return [copies[value] for value in body.outputs]


def _parameters(types: Sequence[TensorType]) -> list[Value]:
    return [Input(f"input_{place}", type)() for place, type in enumerate(types)]


class ControlWriter:
    """The rule that takes each result from the ONNX node itself.

    `lower` turns a whole graph into `Standard` nodes.
    """

    def __init__(self, lower: Callable[[Graph], Graph]) -> None:
        self._lower = lower
        self._written: dict[Value, Value] = {}

    def __call__(self, node: Value) -> Value | None:
        if not isinstance(node.op, Result):
            return None
        (token,) = node.inputs
        op, index = token.op, node.op.index
        assert isinstance(op, Branch | Loop)
        if token not in self._written:
            written = self._if(op, *token.inputs) if isinstance(op, Branch) else self._loop(op, token.inputs)
            written.origins = token.origins
            self._written[token] = written
        return LaterOutput(index, node.type)(self._written[token]) if index else self._written[token]

    def _subgraph(self, inputs: Sequence[Value], outputs: Sequence[Value], *, captures: bool) -> Subgraph:
        named_inputs = {f"input_{number}": value for number, value in enumerate(inputs)}
        named_outputs = {f"output_{number}": value for number, value in enumerate(outputs)}
        return Subgraph(self._lower(Graph(named_inputs, named_outputs)), captures)

    def _if(self, op: Branch, condition: Value, *arguments: Value) -> Value:
        inputs = _parameters([value.type for value in arguments])
        attributes = tuple(
            (name, self._subgraph(inputs, _inlined(body, inputs), captures=True))
            for name, body in (("then_branch", op.chosen), ("else_branch", op.otherwise))
        )
        results = op.chosen.outputs
        return Standard("If", attributes, results[0].type, len(results))(condition, *arguments)

    def _loop(self, op: Loop, arguments: Sequence[Value]) -> Value:
        def goes_on(carried: Sequence[Value]) -> Value:
            return reshape(_inlined(op.condition, carried)[0], ())

        inputs = _parameters([TensorType(INT64, ()), TensorType(BOOL, ()), *(value.type for value in arguments)])
        results = _inlined(op.body, inputs[2:])
        body = self._subgraph(inputs, [goes_on(results), *results], captures=False)
        loop = Standard("Loop", (("body", body),), results[0].type, len(results))
        return loop(constant(np.iinfo(INT64).max, INT64), goes_on(arguments), *arguments)
