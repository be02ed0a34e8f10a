"""The graph: values that each know the operator and the inputs that made them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, TypeAlias

from dunnock.ir import dims
from dunnock.ir.dims import Dim, Expr, Shape
from dunnock.ir.errors import Origin
from dunnock.ir.limits import check_shape
from dunnock.ir.types import DType, TensorType

Operand: TypeAlias = "Value | float | Expr"


class Checker:
    """Given to a shape rule. It keeps the conditions that cannot be decided until the sizes are known."""

    def __init__(self) -> None:
        self.undecided: list[Expr] = []

    def fails(self, condition: Dim) -> bool:
        if isinstance(condition, Expr):
            self.undecided.append(condition)
            return False
        return not condition


@dataclass(frozen=True)
class Op:
    """An operator. Its fields are its attributes, and calling it adds a node: `Transpose((1, 0))(x)`."""

    def infer(self, check: Checker, *inputs: Any, **_: Any) -> TensorType:
        """The result's type, from one `TensorType` an input. Raises a `DunnockError` for a broken rule."""
        raise NotImplementedError

    def flops(self, result: TensorType, *inputs: Any, **_: Any) -> Dim:
        return 0

    def updated_by(self) -> str | None:
        """For an input that is state, the output that is written into its memory."""
        return None

    def __call__(self, *inputs: Value) -> Value:
        check = Checker()
        result = self.infer(check, *(value.type for value in inputs))
        check_shape(result.shape)
        return Value(self, inputs, result, tuple(check.undecided))


@dataclass(frozen=True)
class Label:
    """Says that a value equals the file's tensor `name`, after `moves` that only rearrange or recode it."""

    name: str
    moves: tuple[Op, ...] = ()


class Value:
    """A node, and the one tensor that it produces. Only `origins` and `labels` change after it is made.

    Only a private copy of a graph is given labels. Passes carry them along, and decide nothing by them.
    """

    __slots__ = ("depth", "inputs", "labels", "op", "origins", "requirements", "type")

    apply: ClassVar[Callable[..., Value]]
    """Gives Python's operators their meaning. Set by `dunnock.ops`, the layer above."""

    def __init__(self, op: Op, inputs: tuple[Value, ...], type: TensorType, requirements: tuple[Expr, ...]) -> None:
        self.op = op
        self.inputs = inputs
        self.type = type
        self.requirements = requirements
        self.origins: tuple[Origin, ...] = ()
        self.labels: tuple[Label, ...] = ()
        self.depth: int = 1 + max((value.depth for value in inputs), default=0)

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def origin(self) -> Origin | None:
        return self.origins[0] if self.origins else None

    def with_inputs(self, inputs: tuple[Value, ...]) -> Value:
        """This node over other inputs of the same types."""
        if inputs == self.inputs:
            return self
        copy = Value(self.op, inputs, self.type, self.requirements)
        copy.origins, copy.labels = self.origins, self.labels
        return copy

    def __add__(self, other: Operand) -> Value:
        return Value.apply("add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return Value.apply("subtract", self, other)

    def __rsub__(self, other: float) -> Value:
        return Value.apply("subtract", other, self)

    def __mul__(self, other: Operand) -> Value:
        return Value.apply("multiply", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return Value.apply("divide", self, other)

    def __rtruediv__(self, other: float) -> Value:
        return Value.apply("divide", other, self)

    def __neg__(self) -> Value:
        return Value.apply("negative", self)

    def __lt__(self, other: Operand) -> Value:
        return Value.apply("less", self, other)

    def __gt__(self, other: Operand) -> Value:
        return Value.apply("less", other, self)

    def __repr__(self) -> str:
        return f"<{self.op} -> {self.type}>"


def ancestry(
    roots: Iterable[Value], stop: Container[Value] = (), after: Mapping[Value, Sequence[Value]] | None = None
) -> list[Value]:
    """`roots` and all that they need, inputs first, leaving out `stop` and whatever lies only behind it.

    The deepest input is visited first, so that the others are not held in memory while it is computed. `after`
    names further nodes that must come before a node.
    """
    ordered: list[Value] = []
    seen: set[Value] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        value, expanded = stack.pop()
        if expanded:
            ordered.append(value)
        elif value not in seen and value not in stop:
            seen.add(value)
            stack.append((value, True))
            deepest_first = sorted((*value.inputs, *(after or {}).get(value, ())), key=lambda source: -source.depth)
            stack.extend((source, False) for source in reversed(deepest_first))
    return ordered


def copied(nodes: Iterable[Value], replacements: Mapping[Value, Value]) -> dict[Value, Value]:
    """Each of `nodes`, inputs first, with each key of `replacements` giving way to a value of the same type."""
    copies = dict(replacements)
    for node in nodes:
        if node not in copies:
            copies[node] = node.with_inputs(tuple(copies[source] for source in node.inputs))
    return copies


class Graph:
    """Named inputs and outputs. `nodes` holds only what the outputs need, so dead code never appears.

    `updates` maps an output to the input whose memory it is written into. `passes.ordering` makes that safe. It is read
    from the inputs themselves, so a pass that builds a new graph has no way to leave it behind.
    """

    def __init__(
        self,
        inputs: Mapping[str, Value],
        outputs: Mapping[str, Value],
        *,
        after: Mapping[Value, Sequence[Value]] | None = None,
    ) -> None:
        # First, so that pickle meets every node after its inputs and does not recurse.
        self.nodes = ancestry(outputs.values(), after=after)
        self.inputs = dict(inputs)
        self.outputs = dict(outputs)
        self.updates = {output: name for name, value in inputs.items() if (output := value.op.updated_by()) is not None}
        assert self.updates.keys() <= self.outputs.keys(), "an update was dropped"
        self.after = dict(after or {})

    def with_outputs(self, outputs: Mapping[str, Value]) -> Graph:
        return Graph(self.inputs, outputs)

    def use_counts(self) -> Counter[Value]:
        """How many nodes read each value. Being an output counts as a reader."""
        return Counter([*self.outputs.values(), *(source for node in self.nodes for source in set(node.inputs))])


def with_sizes(graph: Graph, sizes: Mapping[str, Dim]) -> Graph:
    """The graph with some of its named dimensions replaced."""
    copies: dict[Value, Value] = {}
    for node in [*graph.inputs.values(), *graph.nodes]:
        if node not in copies:
            op = dims.map_dims(node.op, partial(dims.substitute, sizes=sizes))
            copies[node] = node if op == node.op and not node.inputs else op(*(copies[x] for x in node.inputs))
            copies[node].origins = node.origins
    inputs, outputs = ({name: copies[value] for name, value in end.items()} for end in (graph.inputs, graph.outputs))
    return Graph(inputs, outputs)
