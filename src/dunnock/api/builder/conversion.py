"""Changes of type, and tensors that are made from nothing but settings and shapes."""

from __future__ import annotations

from typing import Unpack

import numpy.typing as npt

from dunnock.api.builder.call import Stored
from dunnock.api.builder.core import Core
from dunnock.api.builder.tensor import Operand, Result, ShapeLike, Tensor
from dunnock.ir.counts import is_whole
from dunnock.ir.types import FLOAT32, FLOAT64, INT64, Quantization, kind_of
from dunnock.ir.values import cast, constant, extents
from dunnock.ops.composites.quantization import fake_quantize
from dunnock.ops.functions.ranges import arange
from dunnock.ops.primitives.movement import broadcast_to, reshape


class Conversion(Core):
    def astype(self, x: Operand, dtype: npt.DTypeLike, /, *, name: str | None = None) -> Tensor:
        """Converts the numbers that `x` stands for. Floats become integers toward zero and saturate; integers wrap."""
        with self._call("astype", {"name": name}) as call:
            return call.give(Stored(cast(call.stored(x).real, call.dtype(dtype))))[0]

    def quantize(
        self, x: Operand, /, dtype: npt.DTypeLike, quantization: Quantization, *, name: str | None = None
    ) -> Tensor:
        """Stores a float tensor, or a quantised one anew. Ties go to the even number, and the result saturates."""
        with self._call("quantize", {"name": name, "dtype": dtype, "quantization": quantization}) as call:
            if quantization is None:
                call.refuse("it has no quantization", "give a dunnock.Quantization(scale=..., zero_point=...)")
            return call.finish(call.floating(x))

    def dequantize(self, x: Operand, /, *, dtype: npt.DTypeLike = FLOAT32, name: str | None = None) -> Tensor:
        with self._call("dequantize", {"name": name}) as call:
            held, real = call.stored(x), call.dtype(dtype)
            if held.quantization is None:
                call.refuse(f"x must be quantised, but is {held}", "give it a quantization, or convert it with astype")
            if kind_of(real) != "f":
                call.refuse(f"its result must be a float, not {real}")
            return call.give(Stored(cast(held.real, real)))[0]

    def fake_quantize(
        self, x: Operand, /, *, min: float, max: float, bits: int = 8, **result: Unpack[Result]
    ) -> Tensor:
        """Rounds to the levels that `bits` give from `min` to `max`, shifted so that 0 is one. It stays real."""
        with self._call("fake_quantize", result) as call:
            settings = call.number("min", min), call.number("max", max), call.integer("bits", bits, 1)
            return call.finish(fake_quantize(call.floating(x), *settings))

    def full(self, shape: ShapeLike, fill_value: Operand, /, **result: Unpack[Result]) -> Tensor:
        """`fill_value` is a number, or a tensor of one element."""
        with self._call("full", result) as call:
            if isinstance(fill_value, int | float) and call.asked_dtype is not None:
                dtype = call.asked_dtype if call.asked_quantization is None else FLOAT32
                fill = Stored(call.scalar("fill_value", fill_value, dtype))
            else:
                fill = call.stored(fill_value, "fill_value")
            size = call.shape("shape", shape)
            return call.move(fill, lambda value: broadcast_to(reshape(value, ()), size))

    def arange(
        self, start: float | str, /, stop: float | str | None = None, step: float = 1, **result: Unpack[Result]
    ) -> Tensor:
        """int64 if all are whole, and otherwise float32. `start` and `stop` may be dynamic extents."""
        with self._call("arange", result) as call:
            given = {"start": 0 if stop is None else start, "stop": start if stop is None else stop, "step": step}
            is_exact = all(is_whole(number) or isinstance(number, str) for number in given.values())
            if is_exact:
                first, last = call.shape("its ends", [given["start"], given["stop"]], -(2**63))
                delta = call.integer("step", step)
                value = arange(extents((first,), ()), constant(delta, INT64), first, last, delta)
            else:
                low, high, stride = (call.number(role, number) for role, number in given.items())
                value = arange(constant(low, FLOAT64), constant(stride, FLOAT64), low, high, stride)
            if call.asked_quantization is not None:
                return call.finish(cast(value, FLOAT32))
            usual = INT64 if is_exact else FLOAT32
            return call.finish(cast(value, usual if call.asked_dtype is None else call.asked_dtype))

    def shape(self, x: Operand, /, **result: Unpack[Result]) -> Tensor:
        """The extents of `x`, as a vector."""
        with self._call("shape", result) as call:
            value = call.stored(x).value
            return call.give(call.positions(extents(value.shape, (value.rank,))))[0]

    def rank(self, x: Operand, /, **result: Unpack[Result]) -> Tensor:
        """The number of axes of `x`, as a scalar."""
        with self._call("rank", result) as call:
            return call.give(call.positions(constant(call.stored(x).value.rank, INT64)))[0]
