"""Element-wise arithmetic. Operands broadcast as in NumPy, and integers wrap."""

from __future__ import annotations

from typing import Unpack

from dunnock.api.builder.call import ANY
from dunnock.api.builder.core import Core
from dunnock.api.builder.tensor import Operand, Result, Tensor
from dunnock.ir.rules import NUMERIC
from dunnock.ir.types import kind_of
from dunnock.ir.values import Elementwise, Value, apply
from dunnock.ops.functions import activations
from dunnock.ops.functions.numerics import floor_divide


def _square(x: Value) -> Value:
    return x * x


def _whole(function: str, x: Value) -> Value:
    return apply(function, x) if kind_of(x.dtype) == "f" else x


class Arithmetic(Core):
    def add(self, x1: Operand, x2: Operand, /, **result: Unpack[Result]) -> Tensor:
        return self._each("add", Elementwise("add"), NUMERIC, result, x1=x1, x2=x2)

    def subtract(self, x1: Operand, x2: Operand, /, **result: Unpack[Result]) -> Tensor:
        return self._each("subtract", Elementwise("subtract"), NUMERIC, result, x1=x1, x2=x2)

    def multiply(self, x1: Operand, x2: Operand, /, **result: Unpack[Result]) -> Tensor:
        return self._each("multiply", Elementwise("multiply"), NUMERIC, result, x1=x1, x2=x2)

    def divide(self, x1: Operand, x2: Operand, /, **result: Unpack[Result]) -> Tensor:
        """Integers round toward zero, and give 0 when divided by 0."""
        return self._each("divide", Elementwise("divide"), NUMERIC, result, x1=x1, x2=x2)

    def floor_divide(self, x1: Operand, x2: Operand, /, **result: Unpack[Result]) -> Tensor:
        return self._each("floor_divide", floor_divide, NUMERIC, result, x1=x1, x2=x2)

    def remainder(self, x1: Operand, x2: Operand, /, **result: Unpack[Result]) -> Tensor:
        """With the sign of `x2`."""
        return self._each("remainder", Elementwise("remainder"), NUMERIC, result, x1=x1, x2=x2)

    def fmod(self, x1: Operand, x2: Operand, /, **result: Unpack[Result]) -> Tensor:
        """With the sign of `x1`."""
        return self._each("fmod", Elementwise("fmod"), NUMERIC, result, x1=x1, x2=x2)

    def pow(self, x1: Operand, x2: Operand, /, **result: Unpack[Result]) -> Tensor:
        return self._each("pow", Elementwise("power"), NUMERIC, result, x1=x1, x2=x2)

    def maximum(self, x1: Operand, x2: Operand, /, **result: Unpack[Result]) -> Tensor:
        return self._each("maximum", Elementwise("maximum"), ANY, result, x1=x1, x2=x2)

    def minimum(self, x1: Operand, x2: Operand, /, **result: Unpack[Result]) -> Tensor:
        return self._each("minimum", Elementwise("minimum"), ANY, result, x1=x1, x2=x2)

    def squared_difference(self, x1: Operand, x2: Operand, /, **result: Unpack[Result]) -> Tensor:
        return self._each("squared_difference", lambda a, b: _square(a - b), NUMERIC, result, x1=x1, x2=x2)

    def atan2(self, x1: Operand, x2: Operand, /, **result: Unpack[Result]) -> Tensor:
        return self._each("atan2", Elementwise("atan2"), "f", result, x1=x1, x2=x2)

    def abs(self, x: Operand, /, **result: Unpack[Result]) -> Tensor:
        return self._each("abs", Elementwise("abs"), NUMERIC, result, x=x)

    def negative(self, x: Operand, /, **result: Unpack[Result]) -> Tensor:
        return self._each("negative", Elementwise("negative"), NUMERIC, result, x=x)

    def sign(self, x: Operand, /, **result: Unpack[Result]) -> Tensor:
        return self._each("sign", activations.sign, NUMERIC, result, x=x)

    def square(self, x: Operand, /, **result: Unpack[Result]) -> Tensor:
        return self._each("square", _square, NUMERIC, result, x=x)

    def floor(self, x: Operand, /, **result: Unpack[Result]) -> Tensor:
        return self._each("floor", lambda v: _whole("floor", v), NUMERIC, result, x=x)

    def ceil(self, x: Operand, /, **result: Unpack[Result]) -> Tensor:
        return self._each("ceil", lambda v: _whole("ceil", v), NUMERIC, result, x=x)

    def round(self, x: Operand, /, **result: Unpack[Result]) -> Tensor:
        """Ties go to the even number."""
        return self._each("round", lambda v: _whole("rint", v), NUMERIC, result, x=x)

    def reciprocal(self, x: Operand, /, **result: Unpack[Result]) -> Tensor:
        return self._smooth("reciprocal", lambda v: 1 / v, x, result)

    def sqrt(self, x: Operand, /, **result: Unpack[Result]) -> Tensor:
        return self._smooth("sqrt", Elementwise("sqrt"), x, result)

    def rsqrt(self, x: Operand, /, **result: Unpack[Result]) -> Tensor:
        return self._smooth("rsqrt", lambda v: 1 / apply("sqrt", v), x, result)

    def exp(self, x: Operand, /, **result: Unpack[Result]) -> Tensor:
        return self._smooth("exp", Elementwise("exp"), x, result)

    def log(self, x: Operand, /, **result: Unpack[Result]) -> Tensor:
        return self._smooth("log", Elementwise("log"), x, result)

    def sin(self, x: Operand, /, **result: Unpack[Result]) -> Tensor:
        return self._smooth("sin", Elementwise("sin"), x, result)

    def cos(self, x: Operand, /, **result: Unpack[Result]) -> Tensor:
        return self._smooth("cos", Elementwise("cos"), x, result)

    def tan(self, x: Operand, /, **result: Unpack[Result]) -> Tensor:
        return self._smooth("tan", Elementwise("tan"), x, result)

    def erf(self, x: Operand, /, **result: Unpack[Result]) -> Tensor:
        return self._smooth("erf", Elementwise("erf"), x, result)

    def clip(
        self, x: Operand, /, min: Operand | None = None, max: Operand | None = None, **result: Unpack[Result]
    ) -> Tensor:
        with self._call("clip", result) as call:
            bounds = {role: bound for role, bound in (("min", min), ("max", max)) if bound is not None}
            value, *limits = call.alike(NUMERIC, x=x, **bounds)
            if isinstance(min, int | float) and isinstance(max, int | float) and min > max:
                call.refuse(f"its min, {min}, is above its max, {max}", "swap them")
            for role, limit in zip(bounds, limits):
                value = apply("maximum" if role == "min" else "minimum", value, limit)
            return call.finish(value)
