"""Slices. Where one starts may be computed in a run, as long as its size is known before."""

from __future__ import annotations

from dunnock.formats.tflite.converters.registry import converts
from dunnock.formats.tflite.node import Node
from dunnock.ir import dims
from dunnock.ir.dims import Dim, Sizes
from dunnock.ir.problems import unsupported
from dunnock.ir.rules import check_kind, invalid
from dunnock.ir.types import BOOL, INT64
from dunnock.ir.values import Value, apply, cast, clip, constant, where
from dunnock.ops.composites.shape_assertions import expect
from dunnock.ops.functions.gathering import from_start
from dunnock.ops.functions.rearranging import pick, slice_as_numpy
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.movement import Concat, along, narrow, reshape, unsqueeze
from dunnock.ops.primitives.sources import Iota


def _positions(node: Node, index: int, role: str, count: int) -> list[Dim | Value]:
    """The elements of a vector. Those that only a run can tell are int64 scalars."""

    def elements(vector: Value) -> list[Dim | Value]:
        if (data := node.context.known(vector)) is not None:
            return list(data.tolist())
        if isinstance(vector.op, Concat):
            return [element for part in vector.inputs for element in elements(part)]
        return [cast(reshape(narrow(vector, 0, place, 1), ()), INT64) for place in range(Sizes({})(vector.shape[0]))]

    vector = node.stored(index)
    check_kind("i", **{f"its {role}": vector.type})
    if vector.shape != (count,):
        raise invalid(f"its {role} must be {count} number(s), but is {vector.type}")
    return elements(vector)


def _settled(position: Dim | Value, role: str) -> Dim:
    if isinstance(position, Value):
        raise unsupported(
            f"a slice whose size hangs on a computed {role}", "convert the model with slices of fixed size"
        )
    return position


@converts("SLICE")
def _slice(node: Node) -> Value:
    x = node.copied()
    for axis, (start, size) in enumerate(zip(_positions(node, 1, "begin", x.rank), node.extents(2, "size", x.rank))):
        if isinstance(start, Value) and size != -1:
            x = Take(axis)(x, from_start(Iota(size)() + start, x.shape[axis]))
        else:
            start = _settled(start, "begin")
            x = narrow(x, axis, start, x.shape[axis] - start if size == -1 else size)
    return x


def _pick(x: Value, axis: int, position: Dim | Value) -> Value:
    return Take(axis)(x, position) if isinstance(position, Value) else pick(x, axis, position)


@converts("STRIDED_SLICE")
def _strided_slice(node: Node) -> Value:
    x, steps = node.copied(), node.fixed(3, "strides")
    count, is_relative = len(steps), node.option("offset")
    begins, ends = _positions(node, 1, "begin", count), _positions(node, 2, "end", count)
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
            x, axis = unsqueeze(x, [axis]), axis + 1
        elif place in picked:
            if step < 0:
                raise unsupported("a negative stride on an axis that it drops")
            x = _pick(x, axis, 0 if place in open_begins else begin)
        else:
            extent = x.shape[axis]
            first, last = (0, extent) if step > 0 else (-1, -dims.LARGEST_SYMBOL)
            start = first if place in open_begins else _settled(begin, "begin")
            stop = last if place in open_ends else _settled(end, "end")
            if is_relative and place not in open_ends:
                start = dims.select(dims.at_least(start, 0), start, start + extent)
                stop = dims.select(dims.at_least(start + stop, 0), start + stop, -extent - 1)
            x, axis = slice_as_numpy(x, axis, start, stop, step), axis + 1
    return x


@converts("DYNAMIC_UPDATE_SLICE")
def _dynamic_update_slice(node: Node) -> Value:
    x = node.copied()
    update, inside = node.copied(1, rank=x.rank), constant(True, BOOL)
    for axis, start in enumerate(_positions(node, 2, "start indices", x.rank)):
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
