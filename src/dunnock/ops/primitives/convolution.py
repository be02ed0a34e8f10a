"""Convolution, channels last."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dunnock.ir import dims
from dunnock.ir.dims import Dim, Shape
from dunnock.ir.rules import Checker, check_kind, check_same_dtype, invalid, mismatch
from dunnock.ir.types import FLOAT64, INT8, INT16, INT32, UINT8, Array, TensorType
from dunnock.ir.values import Primitive
from dunnock.ops.primitives.matmul import wrapped
from dunnock.ops.window import Window, slide, taps


@dataclass(frozen=True)
class Conv(Primitive):
    """`x` is [batch, *space, channels], and `weights` is [*window, channels / groups, filters].

    uint8 by int8 or int16 gives exact int32 sums, with `zero_point` taken from each element of `x` before padding.
    """

    window: Window
    groups: int = 1
    zero_point: int = 0

    def is_depthwise(self, weights: Shape) -> bool:
        return weights[-2:] == (1, self.groups) and self.groups > 1

    def infer(self, check: Checker, x: TensorType, weights: TensorType) -> TensorType:
        is_quantized = x.dtype == UINT8 and weights.dtype in (INT8, INT16)
        if not is_quantized:
            check_same_dtype(x, weights)
            check_kind("f", input=x)
        positions = slide(check, self.window, x)
        sizes = tuple(axis.size for axis in self.window)
        if weights.shape[:-2] != sizes or not dims.is_static(weights.shape):
            raise invalid(f"its weights must have a fixed shape with a window of {list(sizes)}, but are {weights}")
        depth, filters = weights.shape[-2:]
        if self.groups < 1 or filters // self.groups * self.groups != filters:
            raise invalid(f"its {filters} filters do not divide into {self.groups} groups")
        if check.fails(dims.equal(x.shape[-1], depth * self.groups)):
            raise mismatch(f"its weights expect {depth * self.groups} channels, but its input has {x.shape[-1]}")
        return TensorType(INT32 if is_quantized else x.dtype, (*positions, filters))

    def flops(self, result: TensorType, x: TensorType, weights: TensorType) -> Dim:
        return 2 * result.size * dims.product(weights.shape[:-1])

    def evaluate(self, x: Array, weights: Array) -> Array:
        if x.dtype != weights.dtype:
            return wrapped(self.evaluate(x.astype(FLOAT64) - self.zero_point, weights.astype(FLOAT64)))
        depth, filters = weights.shape[-2:]
        total = np.zeros((), np.promote_types(x.dtype, np.float32))
        with np.errstate(all="ignore"):
            for tap, under in taps(self.window, x, 0):
                rows = under.reshape(np.prod(under.shape[:-1]), self.groups, depth).swapaxes(0, 1)
                columns = weights[tap].reshape(depth, self.groups, filters // self.groups).swapaxes(0, 1)
                product = rows * columns.astype(total.dtype) if depth == 1 else rows @ columns.astype(total.dtype)
                total = total + product.swapaxes(0, 1).reshape(*under.shape[:-1], filters)
            return total.astype(x.dtype)
