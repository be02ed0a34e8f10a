"""Comparisons, logic and bits. Quantised operands are compared as the real numbers that they stand for."""

from __future__ import annotations

from typing import Unpack

from dunnock.api.builder.call import ANY
from dunnock.api.builder.core import Core
from dunnock.api.builder.tensor import Operand, Result, Tensor
from dunnock.ir.rules import NUMERIC
from dunnock.ir.values import Elementwise, Value, apply, where


def _differ(a: Value, b: Value) -> Value:
    return apply("not", apply("equal", a, b))


class Logic(Core):
    def equal(self, x1: Operand, x2: Operand, /, **result: Unpack[Result]) -> Tensor:
        return self._each("equal", Elementwise("equal"), ANY, result, x1=x1, x2=x2)

    def not_equal(self, x1: Operand, x2: Operand, /, **result: Unpack[Result]) -> Tensor:
        return self._each("not_equal", _differ, ANY, result, x1=x1, x2=x2)

    def less(self, x1: Operand, x2: Operand, /, **result: Unpack[Result]) -> Tensor:
        return self._each("less", Elementwise("less"), NUMERIC, result, x1=x1, x2=x2)

    def less_equal(self, x1: Operand, x2: Operand, /, **result: Unpack[Result]) -> Tensor:
        return self._each("less_equal", Elementwise("less_equal"), NUMERIC, result, x1=x1, x2=x2)

    def greater(self, x1: Operand, x2: Operand, /, **result: Unpack[Result]) -> Tensor:
        return self._each("greater", lambda a, b: b < a, NUMERIC, result, x1=x1, x2=x2)

    def greater_equal(self, x1: Operand, x2: Operand, /, **result: Unpack[Result]) -> Tensor:
        return self._each("greater_equal", lambda a, b: apply("less_equal", b, a), NUMERIC, result, x1=x1, x2=x2)

    def logical_and(self, x1: Operand, x2: Operand, /, **result: Unpack[Result]) -> Tensor:
        return self._each("logical_and", Elementwise("and"), "b", result, x1=x1, x2=x2)

    def logical_or(self, x1: Operand, x2: Operand, /, **result: Unpack[Result]) -> Tensor:
        return self._each("logical_or", Elementwise("or"), "b", result, x1=x1, x2=x2)

    def logical_xor(self, x1: Operand, x2: Operand, /, **result: Unpack[Result]) -> Tensor:
        return self._each("logical_xor", Elementwise("xor"), "b", result, x1=x1, x2=x2)

    def logical_not(self, x: Operand, /, **result: Unpack[Result]) -> Tensor:
        return self._each("logical_not", Elementwise("not"), "b", result, x=x)

    def bitwise_and(self, x1: Operand, x2: Operand, /, **result: Unpack[Result]) -> Tensor:
        return self._each("bitwise_and", Elementwise("and"), "biu", result, x1=x1, x2=x2)

    def bitwise_or(self, x1: Operand, x2: Operand, /, **result: Unpack[Result]) -> Tensor:
        return self._each("bitwise_or", Elementwise("or"), "biu", result, x1=x1, x2=x2)

    def bitwise_xor(self, x1: Operand, x2: Operand, /, **result: Unpack[Result]) -> Tensor:
        return self._each("bitwise_xor", Elementwise("xor"), "biu", result, x1=x1, x2=x2)

    def bitwise_invert(self, x: Operand, /, **result: Unpack[Result]) -> Tensor:
        return self._each("bitwise_invert", Elementwise("not"), "biu", result, x=x)

    def where(self, condition: Operand, x1: Operand, x2: Operand, /, **result: Unpack[Result]) -> Tensor:
        with self._call("where", result) as call:
            return call.finish(where(call.real(condition, "condition", "b"), *call.alike(x1=x1, x2=x2)))
