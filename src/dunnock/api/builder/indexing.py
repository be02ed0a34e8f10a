"""Reading and writing by index. A negative index counts from the end, and one out of range is an error."""

from __future__ import annotations

from typing import Literal, Unpack

from dunnock.api.builder.call import Call, Stored
from dunnock.api.builder.core import Core
from dunnock.api.builder.tensor import Operand, Result, Tensor
from dunnock.ir import dims
from dunnock.ir.rules import NUMERIC, with_extent
from dunnock.ir.types import FLOAT32, INT64
from dunnock.ir.values import Value, apply, cast, constant, data_of, where
from dunnock.ops.functions.gathering import coordinates_of, flattened, take_along, take_points
from dunnock.ops.functions.numerics import widened
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.movement import along, broadcast_to, narrow, reshape, unsqueeze
from dunnock.ops.primitives.reduction import Combiner
from dunnock.ops.primitives.scattering import Scatter
from dunnock.ops.primitives.sorting import ArgSort
from dunnock.ops.primitives.sources import Iota

_COMBINERS: dict[str, Combiner | None] = {
    "replace": None,
    "add": "add",
    "subtract": "add",
    "multiply": "multiply",
    "max": "maximum",
    "min": "minimum",
}


def _points(call: Call, x: Value, indices: Value) -> list[Value]:
    if (data := data_of(indices)) is not None:
        for column, extent in zip(range(data.shape[-1]), x.shape):
            call.check_within(constant(data[..., column]), extent)
    return coordinates_of(x, indices, 0)


class Indexing(Core):
    def take(self, x: Operand, indices: Operand, /, *, axis: int | None = None, **result: Unpack[Result]) -> Tensor:
        """The axes of `indices` take the place of `axis`, which only a vector may leave out."""
        with self._call("take", result) as call:
            held, picks = call.stored(x, min_rank=1), call.indices(indices)
            if axis is None and held.value.rank > 1:
                call.refuse(f"it needs an axis, since x is {held}", "give axis=", spoils_shapes=True)
            place = call.axis(0 if axis is None else axis, held.value.rank)
            call.check_within(picks, held.value.shape[place])
            return call.move(held, lambda v: Take(place)(v, picks))

    def take_along_axis(self, x: Operand, indices: Operand, /, *, axis: int = -1, **result: Unpack[Result]) -> Tensor:
        """On the other axes, `indices` has the extent of `x`, or 1."""
        with self._call("take_along_axis", result) as call:
            held = call.stored(x, min_rank=1)
            place, picks = call.axis(axis, held.value.rank), call.indices(indices, rank=held.value.rank)
            call.check_within(picks, held.value.shape[place])
            picks = broadcast_to(picks, with_extent(held.value.shape, place, picks.shape[place]))
            return call.move(held, lambda v: take_along(v, picks, place))

    def gather_nd(self, x: Operand, indices: Operand, /, **result: Unpack[Result]) -> Tensor:
        """Each row of `indices` names a position on the leading axes of `x`."""
        with self._call("gather_nd", result) as call:
            held, rows = call.stored(x, min_rank=1), call.indices(indices, min_rank=1)
            return call.move(held, lambda v: take_points(v, _points(call, v, rows)))

    def scatter_nd(
        self,
        x: Operand,
        indices: Operand,
        updates: Operand,
        /,
        *,
        combine: Literal["replace", "add", "subtract", "multiply", "max", "min"] = "replace",
        **result: Unpack[Result],
    ) -> Tensor:
        """`x`, with each update combined, in their order, into the position that its row of `indices` names."""
        with self._call("scatter_nd", result) as call:
            (value, new), rows = call.alike(x=x, updates=updates), call.indices(indices, min_rank=1)
            function = _COMBINERS[call.choice("combine", combine, _COMBINERS)]
            table, positions = flattened(value, _points(call, value, rows))
            expected = (*positions.shape, *table.shape[1:])
            new = call.shaped(new, expected, "updates") if new.rank else broadcast_to(new, expected)
            written = Scatter(function)(table, positions, -new if combine == "subtract" else new)
            return call.finish(reshape(written, value.shape))

    def one_hot(
        self,
        indices: Operand,
        depth: int,
        /,
        *,
        on: Operand = 1.0,
        off: Operand = 0.0,
        axis: int = -1,
        **result: Unpack[Result],
    ) -> Tensor:
        """An index outside 0 to `depth` - 1 gives a row that is all `off`."""
        with self._call("one_hot", result) as call:
            hot = cast(call.indices(indices), INT64)
            place, count = call.axis(axis, hot.rank + 1), call.integer("depth", depth, 1)
            if isinstance(on, int | float) and isinstance(off, int | float) and call.asked_dtype is not None:
                dtype = call.asked_dtype if call.asked_quantization is None else FLOAT32
                levels = [call.scalar("on", on, dtype), call.scalar("off", off, dtype)]
            else:
                levels = call.alike(on=on, off=off)
            is_hot = apply("equal", unsqueeze(hot, [place]), along(Iota(count)(), place, hot.rank + 1))
            return call.finish(where(is_hot, *(reshape(level, ()) for level in levels)))

    def argsort(self, x: Operand, /, *, axis: int = -1, descending: bool = False, **result: Unpack[Result]) -> Tensor:
        """Equal elements keep their order, and NaN counts as the largest."""
        with self._call("argsort", result) as call:
            value = widened(call.real(x, "x", NUMERIC))
            order = ArgSort(call.axis(axis, value.rank), call.flag("descending", descending))(value)
            return call.give(call.positions(order))[0]

    def top_k(
        self, x: Operand, k: int, /, *, axis: int = -1, largest: bool = True, **result: Unpack[Result]
    ) -> tuple[Tensor, ...]:
        """The values in order, stored as in `x`, and their indices, whose type is `dtype`."""
        with self._call("top_k", result) as call:
            held = call.stored(x, min_rank=1)
            place, count = call.axis(axis, held.value.rank), call.integer("k", k, 0)
            if held.quantization is not None and held.quantization.axis is not None:
                call.refuse(f"it would mix the scales of {held}", "quantize it with one scale first, or dequantize it")
            if not call.is_guessing and dims.at_least(held.value.shape[place], count) == 0:
                call.refuse(f"it cannot take {count} elements from axis {place} of {held}", spoils_shapes=True)
            order = narrow(ArgSort(place, call.flag("largest", largest))(widened(held.value)), place, 0, count)
            return call.give(Stored(take_along(held.value, order, place), held.quantization), call.positions(order))
