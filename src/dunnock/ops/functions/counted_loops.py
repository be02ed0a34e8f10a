"""A loop that counts its turns, and may stack a row from each, as ONNX's Loop and Scan do."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from dunnock.ir.dims import Dim
from dunnock.ir.rules import invalid
from dunnock.ir.types import INT64, TensorType
from dunnock.ir.values import Elementwise, Value, as_value, constant
from dunnock.ops.data_sizes import DataSizes
from dunnock.ops.primitives.movement import broadcast_to, narrow, reshape, unsqueeze
from dunnock.ops.primitives.scattering import Scatter
from dunnock.ops.tracing import Tracer

_MOST_SPARE_ROWS = 4096
"""A limit above this is a safeguard, and no estimate of the turns that a loop with a condition takes."""


class CountedLoop:
    """Convert a body over `turn` and `carried`, and give what it computes to `finish`."""

    def __init__(self, tracer: Tracer, initial: Sequence[Value], outer: Sequence[Value], sizes: DataSizes) -> None:
        self._tracer = tracer
        self._initial = initial
        self._outer = outer
        self._sizes = sizes
        self.turn = tracer.parameter(TensorType(INT64, ()))
        self.carried = [tracer.parameter(value.type) for value in initial]

    def finish(
        self,
        limit: Value | None,
        condition: Value | None,
        following: Sequence[Value],
        rows: Sequence[Value],
        inner: DataSizes,
    ) -> list[Value]:
        """The last carried values, and then each of `rows` from all turns. `inner` has the sizes of the body."""
        if not inner.named_in(extent for row in rows for extent in row.shape) <= self._sizes.definitions.keys():
            raise invalid("its body gives rows whose size may differ from turn to turn")
        tests = [] if limit is None else [self.turn < limit]
        tests += [] if condition is None else [reshape(condition, ())]
        goes_on = inner.defined(functools.reduce(Elementwise("and"), tests))

        def run(stacks: Sequence[Value]) -> list[Value]:
            held = [self._tracer.parameter(stack.type) for stack in stacks]
            filled = [Scatter(None)(old, reshape(self.turn, [1]), unsqueeze(row, [0])) for old, row in zip(held, rows)]
            return self._tracer.loop(
                [constant(0, INT64), *self._initial, *map(self._sizes.defined, stacks)],
                [self.turn, *self.carried, *held],
                goes_on,
                list(map(inner.defined, [self.turn + 1, *following, *filled])),
                [*self._outer, *([] if limit is None else [limit])],
                self._sizes,
            )

        if not rows:
            return run([])[1:]
        room = self._room(limit, is_exact=condition is None)
        is_exact = condition is None or room is None
        if room is None:  # Nothing tells how many rows there will be, but to take the turns once without keeping them.
            room = self._sizes.size(run([])[0])
        turns, *last = run([broadcast_to(as_value(0, row.dtype), (room, *row.shape)) for row in rows])
        count = room if is_exact else self._sizes.size(turns, room)
        return [*last[: len(following)], *(narrow(stack, 0, 0, count) for stack in last[len(following) :])]

    def _room(self, limit: Value | None, *, is_exact: bool) -> Dim | None:
        """Enough rows for all turns, where `limit` tells."""
        if limit is None:
            return None
        if is_exact:
            return self._sizes.at_least_zero(self._sizes.integers(limit)[0])
        room = self._sizes.bound(limit)
        return None if isinstance(room, int) and room > _MOST_SPARE_ROWS else room
