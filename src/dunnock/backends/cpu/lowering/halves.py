"""Chooses what is stored and computed in float16, where a session allows that and the core has the arithmetic.

GEMMs and convolutions with constant weights are. So is the cheap work between convolutions, so that a network's body
never leaves the type. Norms, softmax, sums, costly functions and what follows a matrix product stay in float32.
"""

from __future__ import annotations

import math

import numpy as np

from dunnock.backends.cpu.gemm.float16 import LONGEST_HALF_SUM
from dunnock.backends.cpu.lowering.winograd import DirectConv
from dunnock.ir.graph import Graph
from dunnock.ir.types import FLOAT16, FLOAT32, Array
from dunnock.ir.values import Cast, Elementwise, Pointwise, Value, constant, data_of
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.movement import BroadcastTo, Concat, Pad, Reshape, Slice, Transpose
from dunnock.ops.primitives.pooling import Pool

_LARGEST = 2.0**14
_LEAST_PEAK = 2.0**-8
"""Of a factor's largest element. Below it, too many of the others are subnormal and lose their digits."""
_SCALING = ("multiply", "divide")
_CHEAP = ("add", "subtract", "maximum", "minimum", "negative", "abs", *_SCALING)


def _fits(data: Array, *, is_factor: bool) -> bool:
    peak = max(data.max(initial=0), -data.min(initial=0))
    return bool(_LEAST_PEAK <= peak <= _LARGEST if is_factor else peak <= _LARGEST or np.isinf(data).all())


class _Narrower:
    def __init__(self) -> None:
        self._made: dict[Value, Value] = {}
        """What stands for each old node: float16 where it was narrowed."""
        self._in_body: set[Value] = set()
        self._casts: dict[Value, Value] = {}

    def add(self, node: Value) -> None:
        if node.dtype != FLOAT32 or not (self._is_product(node) or self._continues_body(node)):
            # Each formula gets a cast of its own, which can then be fused into it.
            is_shared = not isinstance(node.op, Pointwise)
            self._made[node] = node.with_inputs(tuple(self.whole(x, is_shared=is_shared) for x in node.inputs))
            return
        self._made[node] = made = node.op(*map(self._half, node.inputs))
        made.origins, made.labels = node.origins, node.labels
        if not isinstance(node.op, MatMul):
            self._in_body.add(node)

    def _is_product(self, node: Value) -> bool:
        op = node.op
        if not isinstance(op, Conv | MatMul) or isinstance(op, DirectConv):
            return False
        if (weights := data_of(node.inputs[1])) is None or not _fits(weights, is_factor=True):
            return False
        if isinstance(op, Conv) and op.is_depthwise(weights.shape):
            return node.inputs[0] in self._in_body and math.prod(weights.shape[:-1]) <= LONGEST_HALF_SUM
        return isinstance(op, Conv) or weights.ndim == 2

    def _continues_body(self, node: Value) -> bool:
        floats = [x for x in node.inputs if x.dtype == FLOAT32]
        match node.op:
            case Elementwise(function) if function in _CHEAP:
                is_factor = function in _SCALING
                # A square is the start of a norm, and a quotient is unbounded.
                if is_factor and data_of(floats[1]) is None and (function == "divide" or floats[0] is floats[1]):
                    return False
            case Pool("maximum") | Take() | Reshape() | Transpose() | Slice() | BroadcastTo() | Concat() | Pad():
                is_factor = False
            case _:
                return False
        others = [data_of(x) for x in floats if x not in self._in_body]
        return len(others) < len(floats) and all(x is not None and _fits(x, is_factor=is_factor) for x in others)

    def _half(self, old: Value) -> Value:
        made = self._made[old]
        if made.dtype != FLOAT32:
            return made
        if isinstance(made.op, Cast) and made.inputs[0].dtype == FLOAT16:
            return made.inputs[0]
        if old not in self._casts:
            data = data_of(made)
            self._casts[old] = Cast(FLOAT16)(made) if data is None else constant(data.astype(FLOAT16))
            self._casts[old].origins = old.origins
        return self._casts[old]

    def whole(self, old: Value, *, is_shared: bool = True) -> Value:
        """In its own type."""
        if (made := self._made[old]).dtype == old.dtype:
            return made
        cast = Cast(old.dtype)(made)
        cast.origins = old.origins
        return self._casts.setdefault(old, cast) if is_shared else cast


def narrow_to_float16(graph: Graph) -> Graph:
    narrower = _Narrower()
    for node in graph.nodes:
        narrower.add(node)
    return graph.with_outputs({name: narrower.whole(value) for name, value in graph.outputs.items()})
