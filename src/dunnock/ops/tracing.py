"""Makes a `Branch` or a `Loop` of values that an importer has converted as it converts any others.

A subgraph is converted in place, reading the values around it, so weights and sizes are known inside it as they are
outside. Closure conversion then makes arguments of those outer values that only a run can tell.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.graph import ancestry, copied
from dunnock.ir.rules import invalid
from dunnock.ir.types import TensorType
from dunnock.ir.values import Value, extents
from dunnock.ops.control import Body, Branch, Loop, WithSizes, results_of
from dunnock.ops.data_sizes import DataSizes
from dunnock.ops.primitives.movement import narrow, pad
from dunnock.ops.primitives.sources import Input


class Tracer:
    """One serves a whole import."""

    def __init__(self) -> None:
        self._varies: dict[Value, bool] = {}
        self._parameters = 0

    def parameter(self, type: TensorType) -> Value:
        """What stands for a carried value in a body. No two have one name, so no pass takes them for equal."""
        self._parameters += 1
        return Input(f"(parameter {self._parameters})", type)()

    def branch(
        self,
        condition: Value,
        arms: Sequence[tuple[Sequence[Value], DataSizes]],
        outer: Iterable[Value],
        sizes: DataSizes,
    ) -> list[Value]:
        """Each arm is its results, with the sizes under which they were converted. `outer` is what the arms may read.

        A result may have an extent that data decides in either arm. It then leaves padded, with its length.
        """
        (chosen, chosen_sizes), (otherwise, other_sizes) = arms
        if len(chosen) != len(otherwise):
            raise invalid(f"its branches must give equally many results, but give {len(chosen)} and {len(otherwise)}")
        pairs = [(a, b) for a, b in zip(chosen, otherwise) if a is not b]
        if not pairs:
            return list(chosen)
        rooms = [_rooms(pair, (chosen_sizes, other_sizes), sizes) for pair in pairs]
        outputs = [
            [inner.defined(x) for pair, room in zip(pairs, rooms) for x in _padded(pair[arm], room)]
            for arm, inner in enumerate((chosen_sizes, other_sizes))
        ]
        captured = self._captured([*outputs[0], *outputs[1]], [], outer, sizes)
        bodies = (self._body([], captured, each, sizes) for each in outputs)
        results = iter(results_of(Branch(*bodies)(condition, *captured)))
        merged = {}
        for pair, room in zip(pairs, rooms):
            merged[pair] = next(results)
            for axis, most in room.items():
                merged[pair] = narrow(merged[pair], axis, 0, sizes.size(next(results), most))
        return [merged.get(pair, pair[0]) for pair in zip(chosen, otherwise)]

    def loop(
        self,
        initial: Sequence[Value],
        parameters: Sequence[Value],
        goes_on: Value,
        following: Sequence[Value],
        outer: Iterable[Value],
        sizes: DataSizes,
    ) -> list[Value]:
        """The last carried values. `goes_on` and `following` are computed from `parameters`, which stand for them."""
        captured = self._captured([goes_on, *following], parameters, outer, sizes)
        test = self._body(parameters, captured, [goes_on], sizes)
        turn = self._body(parameters, captured, [*following, *captured], sizes)
        return results_of(Loop(test, turn)(*initial, *captured))[: len(initial)]

    def _captured(
        self, outputs: Sequence[Value], parameters: Collection[Value], outer: Iterable[Value], sizes: DataSizes
    ) -> list[Value]:
        """The outer values that `outputs` read. What follows from weights alone stays inside, to be packed there."""
        around = list(outer)
        definitions = set(sizes.definitions.values())
        for node in ancestry(around, stop=self._varies):
            self._varies[node] = isinstance(node.op, Input) or any(self._varies[source] for source in node.inputs)
        varying = {value for value in around if self._varies[value]}
        read = [*outputs, *(source for node in ancestry(outputs, stop=varying | definitions) for source in node.inputs)]
        captured = (value for value in read if value in varying or isinstance(value.op, Input))
        return [value for value in dict.fromkeys(captured) if value not in parameters]

    def _body(
        self, parameters: Sequence[Value], captured: Sequence[Value], outputs: Sequence[Value], sizes: DataSizes
    ) -> Body:
        """The sizes that are defined outside it are as the inputs' dimensions are to the model."""
        outer = set(sizes.definitions.values())

        def detach(node: Value, copy: Value) -> Value | None:
            if not isinstance(node.op, WithSizes):
                return None
            x, *definitions = (source for source in copy.inputs if source not in outer)
            return WithSizes()(x, *definitions) if definitions else x

        arguments = {value: self.parameter(value.type) for value in captured}
        copies = copied(ancestry(outputs, stop={*arguments, *outer}), arguments, detach)
        return Body([*parameters, *arguments.values()], [copies[value] for value in outputs])


def _rooms(pair: tuple[Value, Value], inner: Sequence[DataSizes], outer: DataSizes) -> dict[int, Dim]:
    """For each axis on which data makes the two results differ, an extent that holds either."""
    rooms = {}
    for axis, both in enumerate(zip(pair[0].shape, pair[1].shape) if pair[0].rank == pair[1].rank else ()):
        if both[0] != both[1] and any(sizes.named_in([extent]) for extent, sizes in zip(both, inner)):
            rooms[axis] = dims.maximum(*(_outer_bound(extent, sizes, outer) for extent, sizes in zip(both, inner)))
    return rooms


def _outer_bound(extent: Dim, inner: DataSizes, outer: DataSizes) -> Dim:
    """The most that `extent` can be, in terms of what is known outside the branch."""
    if inner.named_in([extent]) <= outer.definitions.keys():
        return extent
    if (bound := inner.bound_of_size(extent)) is None:
        raise invalid(f"a result of its branch has the extent {extent}, which has no bound outside the branch")
    return _outer_bound(bound, inner, outer)


def _padded(x: Value, room: dict[int, Dim]) -> list[Value]:
    """`x` filled up to `room`, and then the extents that it had."""
    after = [room.get(axis, extent) - extent for axis, extent in enumerate(x.shape)]
    return [pad(x, [0] * x.rank, after), *(extents((x.shape[axis],), ()) for axis in room)]
