"""What only a run can tell: the extents that data decides, and the course of branches and loops.

No back end is given these nodes. The runtime turns them into the instructions between back ends' programs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from dunnock.ir import dims
from dunnock.ir.dims import Dim, Expr
from dunnock.ir.graph import Graph, map_extents
from dunnock.ir.rules import Checker, check_kind, invalid
from dunnock.ir.types import BOOL, INT64, UINT8, TensorType
from dunnock.ir.values import Op, Value
from dunnock.ops.primitives.sources import Input

_TOKEN = TensorType(UINT8, (0,))


@dataclass(frozen=True)
class Control(Op):
    """Neither a primitive nor a composite, so no pass folds one or takes it apart."""


@dataclass(frozen=True)
class DataSize(Control):
    """Gives the named dimension `name` the value of its input. Memory is planned for `bound`, if there is one."""

    name: str
    bound: Dim | None

    def infer(self, check: Checker, count: TensorType) -> TensorType:
        check_kind("iu", size=count)
        if count.size != 1:
            raise invalid(f"a size must be one number, but is {count}")
        return TensorType(INT64, ())


@dataclass(frozen=True)
class WithSizes(Control):
    """Its first input. The others are the `DataSize` nodes that its extents rest on, which it keeps in the graph."""

    def infer(self, check: Checker, x: TensorType, *definitions: TensorType) -> TensorType:
        return x


def sizes_named(node: Value) -> frozenset[str]:
    """The dimensions that its shape or its attributes mention."""
    names: set[str] = set()

    def note(extent: Expr) -> Dim:
        names.update(dims.names_in(extent))
        return extent

    dims.map_dims((node.shape, node.op), note)
    return frozenset(names)


class Body:
    """A subgraph over `Input` nodes of its own. A dimension that it defines must not reach its outputs."""

    def __init__(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        named_inputs = {str(place): value for place, value in enumerate(inputs)}
        self.graph = Graph(named_inputs, {str(place): value for place, value in enumerate(outputs)})
        if not {node for node in self.graph.nodes if isinstance(node.op, Input)} <= set(inputs):
            raise invalid("its subgraph reads a tensor that it is not given")

    @property
    def inputs(self) -> list[Value]:
        return list(self.graph.inputs.values())

    @property
    def outputs(self) -> list[Value]:
        return list(self.graph.outputs.values())

    def map_dims(self, change: Callable[[Expr], Dim]) -> Body:
        graph = map_extents(self.graph, change)
        return Body(list(graph.inputs.values()), list(graph.outputs.values()))


def _check_same_types(first: Sequence[TensorType], second: Sequence[Value], roles: str) -> None:
    one = [str(type) for type in first]
    other = [str(value.type) for value in second]
    if one != other:
        raise invalid(f"{roles} must have the same types and shapes, but are {one} and {other}")


def check_condition(*results: TensorType) -> None:
    if [(result.dtype, result.size) for result in results] != [(BOOL, 1)]:
        raise invalid(f"its condition must be one boolean, but is {', '.join(map(str, results)) or 'missing'}")


@dataclass(frozen=True)
class Branch(Control):
    """The inputs are a condition, and the arguments of both bodies. Only the chosen body runs."""

    chosen: Body
    otherwise: Body

    def infer(self, check: Checker, condition: TensorType, *arguments: TensorType) -> TensorType:
        check_condition(condition)
        for body in (self.chosen, self.otherwise):
            _check_same_types(arguments, body.inputs, "its arguments and the inputs of its branches")
        results = [value.type for value in self.chosen.outputs]
        _check_same_types(results, self.otherwise.outputs, "the results of its branches")
        return _TOKEN


@dataclass(frozen=True)
class Loop(Control):
    """Replace the inputs by what `body` makes of them, for as long as `condition` holds of them."""

    condition: Body
    body: Body

    @property
    def changing(self) -> list[int]:
        """The places of the carried values that a turn may change."""
        return [place for place, (old, new) in enumerate(zip(self.body.inputs, self.body.outputs)) if old is not new]

    def infer(self, check: Checker, *arguments: TensorType) -> TensorType:
        check_condition(*(value.type for value in self.condition.outputs))
        for values in (self.condition.inputs, self.body.inputs, self.body.outputs):
            _check_same_types(arguments, values, "the inputs and results of its body")
        return _TOKEN


@dataclass(frozen=True)
class Result(Control):
    """One of the tensors that a `Branch` or a `Loop` gives. That node runs once, however many are read."""

    index: int
    type: TensorType

    def infer(self, check: Checker, token: TensorType) -> TensorType:
        return self.type


def bodies_of(op: Op) -> tuple[Body, ...]:
    if isinstance(op, Branch):
        return op.chosen, op.otherwise
    return (op.condition, op.body) if isinstance(op, Loop) else ()


def all_nodes(graph: Graph) -> Iterator[Value]:
    """Its own, and those within its branches and loops."""
    for node in graph.nodes:
        yield node
        for body in bodies_of(node.op):
            yield from all_nodes(body.graph)


def with_replaced(graph: Graph, replacements: Mapping[Value, Value]) -> Graph:
    """The graph with other constants, within its branches and loops too."""

    def inner(body: Body) -> Body:
        return Body(body.inputs, list(with_replaced(body.graph, replacements).outputs.values()))

    def rebuild(node: Value, copy: Value) -> Value | None:
        if not isinstance(node.op, Branch | Loop):
            return None
        rebuilt = type(node.op)(*map(inner, bodies_of(node.op)))(*copy.inputs)
        rebuilt.origins = node.origins
        return rebuilt

    return graph.mapped(rebuild, replacements)


def results_of(token: Value) -> list[Value]:
    assert isinstance(token.op, Branch | Loop)
    body = token.op.chosen if isinstance(token.op, Branch) else token.op.body
    return [Result(index, value.type)(token) for index, value in enumerate(body.outputs)]
