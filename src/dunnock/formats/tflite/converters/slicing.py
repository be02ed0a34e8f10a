"""Slices. Where one starts and ends may be computed in a run."""

from __future__ import annotations

from dunnock.formats.tflite.converters.registry import converts
from dunnock.formats.tflite.node import Node
from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.problems import unsupported
from dunnock.ir.rules import invalid
from dunnock.ir.types import BOOL
from dunnock.ir.values import Value, apply, clip, constant, where
from dunnock.ops.composites.shape_assertions import expect
from dunnock.ops.data_sizes import DataSizes, Integer, scalar
from dunnock.ops.functions.gathering import from_start
from dunnock.ops.functions.rearranging import pick
from dunnock.ops.functions.run_time_shapes import from_front, sliced
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.movement import along, narrow, unsqueeze
from dunnock.ops.primitives.sources import Iota


@converts("SLICE")
def _slice(node: Node) -> Value:
    x = node.copied()
    for axis, (start, size) in enumerate(zip(node.signed(1, "begin", x.rank), node.signed(2, "size", x.rank))):
        extent = x.shape[axis]
        rest = scalar(extent) - start
        if isinstance(size, Value) and not node.sizes.interval(size).starts_from(0):
            size = where(apply("equal", size, -1), rest, size)
        count = node.sizes.size(rest if size == -1 else size, extent)
        if isinstance(start, Value):
            x = Take(axis)(x, from_start(Iota(count)() + start, extent))
        else:
            x = narrow(x, axis, start, count)
    return x


def _relative(start: Integer, length: Integer, extent: Dim, sizes: DataSizes) -> list[Integer]:
    """The start and the end of a slice whose end is given as an offset."""
    first = from_front(start, extent)
    last = where(first + length < 0, scalar(-extent - 1), first + length)
    return [*sizes.integers(first), *sizes.integers(last)]


def _pick(x: Value, axis: int, position: Integer) -> Value:
    return Take(axis)(x, position) if isinstance(position, Value) else pick(x, axis, position)


@converts("STRIDED_SLICE")
def _strided_slice(node: Node) -> Value:
    """NumPy's indexing, one entry at a time. The masks say which entries are `...`, a new axis, or a single index."""
    x = node.copied()
    steps = node.fixed(3, "strides")
    count = len(steps)
    is_relative = node.option("offset")
    begins, ends = node.signed(1, "begin", count), node.signed(2, "end", count)
    open_begins, open_ends, ellipses, added, picked = (
        {place for place in range(count) if mask >> place & 1}
        for mask in (node.option(f"{name}_mask") for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis"))
    )
    skipped = x.rank - (count - len(ellipses | added))
    if 0 in steps or len(ellipses) > 1 or skipped < 0:
        raise invalid(f"it must have no stride of 0, at most one ellipsis, and no more axes than {x.type}")
    axis = 0
    for place, (begin, end, step) in enumerate(zip(begins, ends, steps)):
        if place in ellipses:
            axis += skipped
        elif place in added:
            x = unsqueeze(x, [axis])
            axis = axis + 1
        elif place in picked:
            if step < 0:
                raise unsupported("a negative stride on an axis that it drops")
            x = _pick(x, axis, 0 if place in open_begins else begin)
        else:
            extent = x.shape[axis]
            first, last = (0, extent) if step > 0 else (-1, -dims.LARGEST_SYMBOL)
            start = first if place in open_begins else begin
            stop = last if place in open_ends else end
            if is_relative and place not in open_ends:
                start, stop = _relative(start, stop, extent, node.sizes)
            x = sliced(x, axis, start, stop, step, node.sizes, as_numpy=True)
            axis += 1
    return x


@converts("DYNAMIC_UPDATE_SLICE")
def _dynamic_update_slice(node: Node) -> Value:
    x = node.copied()
    update, inside = node.copied(1, rank=x.rank), constant(True, BOOL)
    for axis, start in enumerate(node.signed(2, "start indices", x.rank)):
        extent, size = x.shape[axis], update.shape[axis]
        if size == extent:
            continue
        x = expect(x, dims.at_least(extent, size), f"its update {update.type} does not fit in {{}}")
        if size == 0:
            return x
        start = clip(start, 0, extent - size) if isinstance(start, Value) else start
        places = Iota(extent)() - (
            start if isinstance(start, Value) else dims.minimum(dims.maximum(start, 0), extent - size)
        )
        nearest = clip(places, 0, size - 1)
        update = update if size == 1 else Take(axis)(update, nearest)
        inside = apply("and", inside, along(apply("equal", places, nearest), axis, x.rank))
    return where(inside, update, x)
