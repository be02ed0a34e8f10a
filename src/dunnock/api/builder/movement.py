"""Rearranging, joining, cutting and padding. A quantised tensor keeps its bytes and its meaning."""

from __future__ import annotations

import builtins
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import EllipsisType
from typing import Literal, TypeAlias, Unpack

from dunnock.api.builder.call import Call, Stored
from dunnock.api.builder.core import Core
from dunnock.api.builder.rules import as_list
from dunnock.api.builder.tensor import Amounts, Integers, Operand, Result, ShapeLike, Tensor
from dunnock.ir import dims
from dunnock.ir.rules import left_pad, with_extent
from dunnock.ir.values import Value
from dunnock.ops.functions import rearranging
from dunnock.ops.primitives import movement

Index: TypeAlias = int | slice | EllipsisType | None
_FAR = 2**62


class Movement(Core):
    def reshape(self, x: Operand, /, shape: ShapeLike, **result: Unpack[Result]) -> Tensor:
        """One extent may be -1, for whatever is left."""
        with self._call("reshape", result) as call:
            return call.move(call.stored(x), lambda v: rearranging.reshape_open(v, call.shape("shape", shape, -1)))

    def flatten(self, x: Operand, /, *, axis: int = 1, **result: Unpack[Result]) -> Tensor:
        """A matrix, whose rows are the axes before `axis`."""
        with self._call("flatten", result) as call:
            held = call.stored(x)
            shape = held.value.shape
            cut = len(shape) if axis == len(shape) else call.axis(axis, len(shape))
            return call.move(
                held, lambda v: movement.reshape(v, [dims.product(shape[:cut]), dims.product(shape[cut:])])
            )

    def expand_dims(self, x: Operand, /, axis: Integers = 0, **result: Unpack[Result]) -> Tensor:
        with self._call("expand_dims", result) as call:
            added = call.integers("axis", axis)
            return call.move(call.stored(x), lambda v: movement.unsqueeze(v, call.axes(added, v.rank + len(added))))

    def squeeze(self, x: Operand, /, axis: Integers, **result: Unpack[Result]) -> Tensor:
        with self._call("squeeze", result) as call:
            held = call.stored(x)
            axes = call.axes(call.integers("axis", axis), held.value.rank)
            return call.move(held, lambda v: rearranging.squeeze(v, axes) if axes else v)

    def permute_dims(self, x: Operand, /, axes: Sequence[int], **result: Unpack[Result]) -> Tensor:
        """Axis i of the result is axis `axes[i]` of `x`."""
        with self._call("permute_dims", result) as call:
            return call.move(call.stored(x), lambda v: movement.transpose(v, call.axes(axes, v.rank)))

    def moveaxis(self, x: Operand, source: Integers, destination: Integers, /, **result: Unpack[Result]) -> Tensor:
        with self._call("moveaxis", result) as call:
            held = call.stored(x)
            rank = held.value.rank
            sources = call.axes(source, rank, "source")
            moves = dict(zip(call.axes(call.integers("destination", destination, len(sources)), rank), sources))
            others = (axis for axis in range(rank) if axis not in sources)
            order = [moves[axis] if axis in moves else next(others) for axis in range(rank)]
            return call.move(held, lambda v: movement.transpose(v, order))

    def matrix_transpose(self, x: Operand, /, **result: Unpack[Result]) -> Tensor:
        with self._call("matrix_transpose", result) as call:
            return call.move(call.stored(x, min_rank=2), lambda v: movement.move_axis(v, -1, -2))

    def broadcast_to(self, x: Operand, /, shape: ShapeLike, **result: Unpack[Result]) -> Tensor:
        with self._call("broadcast_to", result) as call:
            return call.move(call.stored(x), lambda v: movement.broadcast_to(v, call.shape("shape", shape)))

    def tile(self, x: Operand, repetitions: ShapeLike, /, **result: Unpack[Result]) -> Tensor:
        with self._call("tile", result) as call:
            held, counts = call.stored(x), call.shape("repetitions", repetitions)
            rank = max(held.value.rank, len(counts))
            raised = movement.reshape(held.value, left_pad(held.value.shape, rank))
            return call.give(call.moved(held, rearranging.tile(raised, left_pad(counts, rank))))[0]

    def flip(self, x: Operand, /, *, axis: Integers | None = None, **result: Unpack[Result]) -> Tensor:
        with self._call("flip", result) as call:
            return call.move(call.stored(x), lambda v: functools.reduce(movement.flip, call.axes(axis, v.rank), v))

    def concat(self, arrays: Sequence[Operand], /, *, axis: int = 0, **result: Unpack[Result]) -> Tensor:
        with self._call("concat", result) as call:
            return _joined(call, arrays, axis, is_new=False)

    def stack(self, arrays: Sequence[Operand], /, *, axis: int = 0, **result: Unpack[Result]) -> Tensor:
        with self._call("stack", result) as call:
            return _joined(call, arrays, axis, is_new=True)

    def split(
        self, x: Operand, sizes: int | ShapeLike, /, *, axis: int = 0, **result: Unpack[Result]
    ) -> tuple[Tensor, ...]:
        """Into that many equal parts, or parts of these sizes, of which one may be -1."""
        with self._call("split", result) as call:
            held = call.stored(x, min_rank=1)
            place = call.axis(axis, held.value.rank)
            extent = held.value.shape[place]
            if as_list(sizes) is None:
                count = call.integer("the number of parts", sizes, 1)
                parts = [extent // count] * count
            else:
                parts = list(call.shape("sizes", sizes, -1))
                if -1 in parts:
                    parts[parts.index(-1)] = extent - sum(parts) - 1
            return call.give(*(call.moved(held, part) for part in rearranging.split(held.value, place, parts)))

    def unstack(
        self, x: Operand, /, *, axis: int = 0, num: int | None = None, **result: Unpack[Result]
    ) -> tuple[Tensor, ...]:
        """The first `num` slices along `axis`, without that axis; or all, if it has no more than that."""
        with self._call("unstack", result) as call:
            held = call.stored(x, min_rank=1)
            place = call.axis(axis, held.value.rank)
            extent = held.value.shape[place]
            limits = [] if num is None else [call.integer("num", num, 1)]
            limits += [extent] if isinstance(extent, int) else []
            if not limits:
                call.refuse(f"axis {place} of {held} is dynamic", "say how many slices to take with num=")
            slices = (rearranging.pick(held.value, place, position) for position in range(min(limits, default=1)))
            return call.give(*(call.moved(held, part) for part in slices))

    def slice(self, x: Operand, index: Index | tuple[Index, ...], /, **result: Unpack[Result]) -> Tensor:
        """`x[index]`, for NumPy's basic indices, such as `np.s_[1:, ..., ::-2, None, 0]`."""
        with self._call("slice", result) as call:
            return call.move(
                call.stored(x), lambda v: _indexed(call, v, index if isinstance(index, tuple) else (index,))
            )

    def pad(
        self,
        x: Operand,
        pad_width: Amounts,
        /,
        *,
        mode: Literal["constant", "reflect", "symmetric", "edge", "wrap"] = "constant",
        value: Operand = 0,
        **result: Unpack[Result],
    ) -> Tensor:
        """`pad_width` has an entry for each axis. `value` is a real number, even where `x` is quantised."""
        with self._call("pad", result) as call:
            held = call.stored(x)
            before, after = call.amounts("pad_width", pad_width, held.value.rank)
            if call.choice("mode", mode, ("constant", "reflect", "symmetric", "edge", "wrap")) == "constant":
                is_false = held.value.dtype.kind == "b" and isinstance(value, int) and not value
                real, fill = call.alike(x=x, value=False if is_false else value)
                return call.finish(movement.pad(real, before, after, movement.reshape(fill, ())))
            padded = held.value
            for axis, amounts in enumerate(zip(before, after)):
                if padded.shape[axis] == 0 and any(amounts):
                    call.refuse(f"axis {axis} of {held} is empty, so it has nothing to repeat")
                padded = rearranging.pad_from_itself(padded, axis, *amounts, mode)
            return call.give(call.moved(held, padded))[0]


def _joined(call: Call, arrays: object, axis: int, *, is_new: bool) -> Tensor:
    operands = call.several(arrays, "arrays")
    held = [call.stored(given, role) for role, given in operands.items()]
    quantization = held[0].quantization
    place = call.axis(axis, held[0].value.rank + is_new)
    has_same_channels = quantization is None or quantization.axis is None or is_new or quantization.axis != place
    copies = quantization is not None and has_same_channels and call.keeps(*held)
    parts = [x.value for x in held] if copies else call.alike(**operands)  # type: ignore[arg-type]
    shape = parts[0].shape
    for number, (role, part) in enumerate(zip(operands, parts)):
        expected = shape if is_new or part.rank != len(shape) else with_extent(shape, place, part.shape[place])
        parts[number] = call.shaped(part, expected, role)
    lifted: Callable[[Value], Value] = (
        (lambda part: movement.unsqueeze(part, [place])) if is_new else (lambda part: part)
    )
    value = movement.Concat(place)(*map(lifted, parts))
    if not copies:
        return call.finish(value)
    if quantization is not None and quantization.axis is not None and is_new and place <= quantization.axis:
        quantization = replace(quantization, axis=quantization.axis + 1)
    return call.give(Stored(value, quantization))[0]


def _indexed(call: Call, x: Value, index: tuple[Index, ...]) -> Value:
    skipped = x.rank - sum(entry is not None and entry is not ... for entry in index)
    if skipped < 0 or sum(entry is ... for entry in index) > 1:
        call.refuse(f"the index {index} has two ellipses, or more axes than {x.type}", spoils_shapes=True)
    axis = 0
    for entry in index:
        if entry is ...:
            axis += skipped
        elif entry is None:
            x, axis = movement.unsqueeze(x, [axis]), axis + 1
        elif isinstance(entry, builtins.slice):
            step = 1 if entry.step is None else call.integer("a step", entry.step)
            if not step:
                call.refuse("a step must not be 0", spoils_shapes=True)
            ends = zip((entry.start, entry.stop), (0, _FAR) if step >= 0 else (-1, -_FAR))
            start, stop = (usual if end is None else call.shape("a slice", [end], -(2**63))[0] for end, usual in ends)
            x, axis = rearranging.slice_as_numpy(x, axis, start, stop, step or 1), axis + 1
        else:
            x = rearranging.pick(x, axis, call.integer("an index", entry))
    return x
