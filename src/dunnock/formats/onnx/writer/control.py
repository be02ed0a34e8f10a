"""Branches and loops, as If and Loop with subgraphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from dunnock.formats.onnx.writer.standard import LaterOutput, Standard, Subgraph
from dunnock.ir import dims
from dunnock.ir.graph import Graph, copied
from dunnock.ir.types import BOOL, INT64, TensorType
from dunnock.ir.values import Value, constant, extents
from dunnock.ops.control import Body, Branch, DataSize, Loop, Result, WithSizes, all_nodes, bodies_of, sizes_named
from dunnock.ops.primitives.movement import reshape
from dunnock.ops.primitives.sources import Input


def _inlined(body: Body, arguments: Sequence[Value]) -> list[Value]:
    copies = copied(body.graph.nodes, dict(zip(body.inputs, arguments)))
    return [copies[value] for value in body.outputs]


def _parameters(types: Sequence[TensorType]) -> list[Value]:
    return [Input(f"input_{place}", type)() for place, type in enumerate(types)]


def _outer_sizes(token: Value) -> list[str]:
    """The dimensions that its bodies mention, and that neither they nor the shapes of their arguments give."""
    inner = (node.op for body in bodies_of(token.op) for node in all_nodes(body.graph))
    given = {op.name for op in inner if isinstance(op, DataSize)}
    return sorted(
        sizes_named(token) - given - {dims.symbol_name(n) for x in bodies_of(token.op)[0].inputs for n in x.shape}
    )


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
        if isinstance(op, Loop):
            if index not in op.changing:
                return token.inputs[index]
            index = op.changing.index(index)
        if token not in self._written:
            sizes = _outer_sizes(token)
            written = (
                self._if(op, sizes, *token.inputs) if isinstance(op, Branch) else self._loop(op, sizes, token.inputs)
            )
            written.origins = token.origins
            self._written[token] = written
        return LaterOutput(index, node.type)(self._written[token]) if index else self._written[token]

    def _subgraph(
        self, declared: Sequence[Value], captured: Sequence[Value], sizes: Sequence[str], outputs: Sequence[Value]
    ) -> Subgraph:
        """After the `captured` tensors, it reads the value of each of `sizes` from the graph around it."""
        counts = [Input(f"size {name}", TensorType(INT64, ()))() for name in sizes]
        definitions = [DataSize(name, None)(count) for name, count in zip(sizes, counts)]
        kept = [WithSizes()(value, *definitions) if sizes else value for value in outputs]
        named_inputs = {f"input_{number}": value for number, value in enumerate([*declared, *captured, *counts])}
        named_outputs = {f"output_{number}": value for number, value in enumerate(kept)}
        return Subgraph(self._lower(Graph(named_inputs, named_outputs)), len(captured) + len(sizes))

    def _if(self, op: Branch, sizes: Sequence[str], condition: Value, *arguments: Value) -> Value:
        inputs = _parameters([value.type for value in arguments])
        attributes = tuple(
            (name, self._subgraph([], inputs, sizes, _inlined(body, inputs)))
            for name, body in (("then_branch", op.chosen), ("else_branch", op.otherwise))
        )
        results = op.chosen.outputs
        return Standard("If", attributes, results[0].type, len(results))(condition, *arguments, *_values_of(sizes))

    def _loop(self, op: Loop, sizes: Sequence[str], arguments: Sequence[Value]) -> Value:
        """What no turn changes is read from the graph around it, where an importer can still tell what it holds."""

        def goes_on(carried: Sequence[Value]) -> Value:
            return reshape(_inlined(op.condition, carried)[0], ())

        turn, holds, *inputs = _parameters([TensorType(INT64, ()), TensorType(BOOL, ()), *(x.type for x in arguments)])
        results = _inlined(op.body, inputs)
        changing = op.changing
        fixed = [place for place in range(len(arguments)) if place not in changing]
        body = self._subgraph(
            [turn, holds, *(inputs[place] for place in changing)],
            [inputs[place] for place in fixed],
            sizes,
            [goes_on(results), *(results[place] for place in changing)],
        )
        loop = Standard("Loop", (("body", body),), results[changing[0]].type, len(changing))
        ordered = (arguments[place] for place in (*changing, *fixed))
        return loop(constant(np.iinfo(INT64).max, INT64), goes_on(arguments), *ordered, *_values_of(sizes))


def _values_of(sizes: Sequence[str]) -> list[Value]:
    return [extents((dims.symbol(name),), ()) for name in sizes]
