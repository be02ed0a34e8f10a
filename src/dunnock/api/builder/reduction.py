"""Reductions. `axis` is one, several, or None for all."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, Unpack

import numpy as np

from dunnock.api.builder.call import Call
from dunnock.api.builder.core import Core
from dunnock.api.builder.tensor import Integers, Operand, Result, Tensor
from dunnock.ir.rules import NUMERIC
from dunnock.ir.types import BOOL, INT64, kind_of
from dunnock.ir.values import Value, apply, cast
from dunnock.ops.composites.cumulative import accumulate
from dunnock.ops.functions.numerics import widened
from dunnock.ops.primitives.movement import reshape
from dunnock.ops.primitives.reduction import ArgExtreme, mean, reduce

_Reducer = Callable[[Value, Sequence[int]], Value]


def _reduced(call: Call, function: _Reducer, x: Value, axis: Integers | None, keepdims: bool) -> Value:
    axes = call.axes(axis, x.rank)
    value = function(x, axes)
    if call.flag("keepdims", keepdims):
        return value
    return reshape(value, [extent for place, extent in enumerate(x.shape) if place not in axes])


def _summand(call: Call, given: Operand) -> Value:
    """Integers are summed in 64 bits, or in the type that is asked for."""
    x = call.real(given)
    if kind_of(x.dtype) == "f":
        return x
    usual = np.dtype(np.uint64) if x.dtype.kind == "u" else INT64
    return cast(x, usual if call.asked_dtype is None else call.asked_dtype)


def _extreme(
    call: Call, function: Literal["maximum", "minimum"], x: Operand, axis: int | None, keepdims: bool
) -> Tensor:
    value = call.real(x, "x", NUMERIC)
    rows = reshape(value, [value.type.size]) if axis is None else value
    place = 0 if axis is None else call.axis(axis, value.rank)
    found = _reduced(call, lambda v, _: ArgExtreme(function, place)(v), rows, place, keepdims)
    return call.give(call.positions(reshape(found, [1] * value.rank) if axis is None and keepdims else found))[0]


class Reduction(Core):
    def sum(
        self, x: Operand, /, *, axis: Integers | None = None, keepdims: bool = False, **result: Unpack[Result]
    ) -> Tensor:
        """Integers give 64 bits, unless `dtype` says otherwise."""
        with self._call("sum", result) as call:
            return call.finish(_reduced(call, partial(reduce, "add"), _summand(call, x), axis, keepdims))

    def prod(
        self, x: Operand, /, *, axis: Integers | None = None, keepdims: bool = False, **result: Unpack[Result]
    ) -> Tensor:
        """Integers give 64 bits, unless `dtype` says otherwise."""
        with self._call("prod", result) as call:
            return call.finish(_reduced(call, partial(reduce, "multiply"), _summand(call, x), axis, keepdims))

    def max(
        self, x: Operand, /, *, axis: Integers | None = None, keepdims: bool = False, **result: Unpack[Result]
    ) -> Tensor:
        with self._call("max", result) as call:
            return call.finish(_reduced(call, partial(reduce, "maximum"), call.real(x), axis, keepdims))

    def min(
        self, x: Operand, /, *, axis: Integers | None = None, keepdims: bool = False, **result: Unpack[Result]
    ) -> Tensor:
        with self._call("min", result) as call:
            return call.finish(_reduced(call, partial(reduce, "minimum"), call.real(x), axis, keepdims))

    def all(
        self, x: Operand, /, *, axis: Integers | None = None, keepdims: bool = False, **result: Unpack[Result]
    ) -> Tensor:
        with self._call("all", result) as call:
            return call.finish(_reduced(call, partial(reduce, "minimum"), cast(call.real(x), BOOL), axis, keepdims))

    def any(
        self, x: Operand, /, *, axis: Integers | None = None, keepdims: bool = False, **result: Unpack[Result]
    ) -> Tensor:
        with self._call("any", result) as call:
            return call.finish(_reduced(call, partial(reduce, "maximum"), cast(call.real(x), BOOL), axis, keepdims))

    def mean(
        self, x: Operand, /, *, axis: Integers | None = None, keepdims: bool = False, **result: Unpack[Result]
    ) -> Tensor:
        """Integers round toward zero."""
        with self._call("mean", result) as call:
            value = call.real(x, "x", NUMERIC)
            wide = (
                widened(value)
                if kind_of(value.dtype) == "f"
                else cast(value, value.dtype if value.dtype.itemsize == 8 else INT64)
            )
            return call.finish(cast(_reduced(call, mean, wide, axis, keepdims), value.dtype))

    def vector_norm(
        self, x: Operand, /, *, axis: Integers | None = None, keepdims: bool = False, **result: Unpack[Result]
    ) -> Tensor:
        """The root of the sum of squares."""
        with self._call("vector_norm", result) as call:
            return call.finish(
                _reduced(
                    call, lambda v, axes: apply("sqrt", reduce("add", v * v, axes)), call.floating(x), axis, keepdims
                )
            )

    def argmax(
        self, x: Operand, /, *, axis: int | None = None, keepdims: bool = False, **result: Unpack[Result]
    ) -> Tensor:
        """The first of equal ones. With no `axis`, a position in the flattened tensor."""
        with self._call("argmax", result) as call:
            return _extreme(call, "maximum", x, axis, keepdims)

    def argmin(
        self, x: Operand, /, *, axis: int | None = None, keepdims: bool = False, **result: Unpack[Result]
    ) -> Tensor:
        """The first of equal ones. With no `axis`, a position in the flattened tensor."""
        with self._call("argmin", result) as call:
            return _extreme(call, "minimum", x, axis, keepdims)

    def cumulative_sum(self, x: Operand, /, *, axis: int, **result: Unpack[Result]) -> Tensor:
        with self._call("cumulative_sum", result) as call:
            value = _summand(call, x)
            return call.finish(accumulate("add", value, call.axis(axis, value.rank)))
