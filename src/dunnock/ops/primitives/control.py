"""Branches and loops whose course only a run can tell.

Each is one node, whose result is the bytes of all its results end to end, so that it runs once however many there are.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dunnock.ir import dims
from dunnock.ir.errors import DunnockError, error, located
from dunnock.ir.graph import ancestry
from dunnock.ir.rules import Checker, invalid
from dunnock.ir.types import BOOL, UINT8, Array, TensorType
from dunnock.ir.values import Composite, Primitive, Value
from dunnock.ops.primitives.bits import Bitcast
from dunnock.ops.primitives.movement import narrow, reshape


def _as_primitives(roots: Sequence[Value], done: dict[Value, Value]) -> list[Value]:
    for node in ancestry(roots, stop=done):
        inputs = tuple(done[source] for source in node.inputs)
        if isinstance(node.op, Composite):
            (result,) = _as_primitives([node.op.decompose(*inputs)], done)
        else:
            result = node.with_inputs(inputs)
        done[node] = done[result] = result
    return [done[root] for root in roots]


class Body:
    """A function of fixed shapes, made of primitives, and run by their NumPy meanings."""

    def __init__(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        results = _as_primitives(outputs, {value: value for value in inputs})
        # First, so that pickle meets every node after its inputs and does not recurse.
        self.nodes = ancestry(results, stop=set(inputs))
        self.inputs, self.outputs = list(inputs), results
        if not all(dims.is_static(value.shape) for value in (*inputs, *self.nodes)):
            raise error("the tensors inside it must have fixed shapes", "export the model with fixed input shapes")
        if not all(isinstance(node.op, Primitive) for node in self.nodes):
            raise invalid("its subgraph reads a tensor that it is not given")

    def __call__(self, arguments: Sequence[Array]) -> list[Array]:
        arrays = dict(zip(self.inputs, arguments))
        for node in self.nodes:
            assert isinstance(node.op, Primitive)
            try:
                arrays[node] = node.op.evaluate(*(arrays[source] for source in node.inputs))
            except DunnockError as failure:
                raise located(failure, node.origin) from None
        return [arrays[value] for value in self.outputs]


def _packed_type(first: Sequence[Value], second: Sequence[Value], roles: str) -> TensorType:
    one, other = ([str(value.type) for value in values] for values in (first, second))
    if one != other:
        raise invalid(f"{roles} must have the same types and shapes, but are {one} and {other}")
    return TensorType(UINT8, (sum(value.type.nbytes for value in first),))


def _pack(arrays: Sequence[Array]) -> Array:
    return np.frombuffer(b"".join(array.tobytes() for array in arrays), UINT8)


def unpack(packed: Value, like: Sequence[Value]) -> list[Value]:
    """The results of a `Branch` or a `Loop`, which have the types of `like`."""
    results = []
    for start, value in zip(itertools.accumulate([0, *(value.type.nbytes for value in like)]), like):
        width = [value.dtype.itemsize] if value.dtype.itemsize > 1 else []
        results.append(
            Bitcast(value.dtype)(reshape(narrow(packed, 0, start, value.type.nbytes), [*value.shape, *width]))
        )
    return results


def check_condition(*results: TensorType) -> None:
    if [(result.dtype, result.size) for result in results] != [(BOOL, 1)]:
        raise invalid(f"its condition must be one boolean, but is {', '.join(map(str, results)) or 'missing'}")


@dataclass(frozen=True)
class Branch(Primitive):
    """The inputs are a condition, and the arguments of both bodies. Only the chosen body runs."""

    chosen: Body
    otherwise: Body

    def infer(self, check: Checker, condition: TensorType, *arguments: TensorType) -> TensorType:
        check_condition(condition)
        return _packed_type(self.chosen.outputs, self.otherwise.outputs, "the results of its branches")

    def evaluate(self, condition: Array, *arguments: Array) -> Array:
        return _pack((self.chosen if condition.item() else self.otherwise)(arguments))


@dataclass(frozen=True)
class Loop(Primitive):
    """Replace the inputs by what `body` makes of them, for as long as `condition` holds of them."""

    condition: Body
    body: Body

    def infer(self, check: Checker, *arguments: TensorType) -> TensorType:
        check_condition(*(value.type for value in self.condition.outputs))
        return _packed_type(self.body.inputs, self.body.outputs, "the inputs and results of its body")

    def evaluate(self, *arguments: Array) -> Array:
        carried = list(arguments)
        while self.condition(carried)[0].item():
            carried = self.body(carried)
        return _pack(carried)
