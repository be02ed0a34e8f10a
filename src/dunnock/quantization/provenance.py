"""Tags each element of a tensor with where it came from, however the graph has moved it since."""

from __future__ import annotations

import random
from collections.abc import Mapping

import numpy as np

from dunnock.ir.graph import ancestry
from dunnock.ir.types import FLOAT64, INT64, kind_of
from dunnock.ir.values import Cast, Elementwise, Pointwise, Value, constant, is_call
from dunnock.ops.composites.dropout import Dropout
from dunnock.ops.composites.normalization import BatchNorm
from dunnock.ops.composites.quantization import Dequantize, Quantize
from dunnock.ops.composites.shape_assertions import ExpectBroadcast, ExpectShape
from dunnock.ops.constant_folding import ConstantFolder
from dunnock.ops.control import DataSize, WithSizes
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.movement import Concat, Movement, Pad, broadcast_to, reshape
from dunnock.ops.primitives.pooling import AveragePool, Pool
from dunnock.ops.primitives.reduction import Reduce, reduce
from dunnock.ops.primitives.scattering import Scatter
from dunnock.ops.primitives.sources import Input, Iota

COLUMNS = 2**32
"""A tag is `branch * COLUMNS + column`. The branch says through which inputs of joins the element came. The column
says from which channel of a layer, and by what size of constant it was scaled."""
_CHANNELS = 2**20
_LINEAR = ("add", "subtract", "multiply", "divide", "negative", "abs", "maximum", "minimum", "where")


def tags_of(tensors: Mapping[str, Value]) -> dict[str, Value]:
    """An int64 tensor of the same shape for each of `tensors` whose elements have more than one source."""
    tagger = _Tagger()
    nodes = ancestry(tensors.values())
    for node in nodes:
        tagger.add(node)
    tags = {name: tagger.tags[value] for name, value in tensors.items() if value in tagger.tags}
    # Tags may share an extent that data decides with their tensor, and not the nodes that find it.
    definitions = [node for node in nodes if isinstance(node.op, DataSize)]
    return {name: WithSizes()(value, *definitions) for name, value in tags.items()} if definitions else tags


class _Tagger:
    def __init__(self) -> None:
        self.tags: dict[Value, Value] = {}
        self._varying: set[Value] = set()
        self._joined: set[Value] = set()
        self._known = ConstantFolder()
        self._draws = random.Random(0)

    def add(self, node: Value) -> None:
        if not isinstance(node.op, Input) and self._varying.isdisjoint(node.inputs):
            return
        self._varying.add(node)
        if (tags := self._derive(node)) is not None:
            self.tags[node] = broadcast_to(tags, node.shape)
            is_carried = not isinstance(node.op, Conv | MatMul) and not self._joined.isdisjoint(node.inputs)
            if is_carried or isinstance(node.op, Concat | Scatter):
                self._joined.add(node)

    def _derive(self, node: Value) -> Value | None:
        first = self.tags.get(node.inputs[0]) if node.inputs else None
        match op := node.op:
            case Concat():
                return op(*map(self._as_branch, node.inputs))
            case Scatter():
                x, indices, updates = node.inputs
                return Scatter(None)(self._as_branch(x), indices, self._as_branch(updates))
            case Conv() | MatMul() | Pool() | AveragePool() if node.rank:
                weights_lead = isinstance(op, MatMul) and node.rank > 1 and node.inputs[0] not in self._varying
                return _channel_numbers(node, node.rank - 2 if weights_lead else node.rank - 1)
            case Pointwise() if kind_of(node.dtype) == "f" or isinstance(op, Cast):
                return self._through_function(node)
            case Pad() if first is not None:
                return op(first, constant(0, INT64))
            case Movement() | ExpectShape() if first is not None:
                return op(first, *node.inputs[1:])
            case Reduce(_, axes) if first is not None:
                return reduce("maximum", first, axes)
            case Quantize() | Dequantize() | BatchNorm() | Dropout() | ExpectBroadcast() | WithSizes():
                return first
        return None

    def _as_branch(self, x: Value) -> Value:
        # Drawn, not counted: a number for every path through nested joins would overflow.
        offset = constant(self._draws.randrange(2**20) * COLUMNS, INT64)
        return self.tags[x] + offset if x in self.tags else broadcast_to(offset, x.shape)

    def _through_function(self, node: Value) -> Value | None:
        operands = node.inputs[1:] if is_call(node, "where") else node.inputs
        varying = [x for x in operands if x in self._varying]
        tagged = [x for x in varying if x in self.tags]
        leader = max(tagged, key=lambda x: (x.shape == node.shape, x in self._joined), default=None)
        tags = None if leader is None else self.tags[leader]
        if tags is not None and not _keeps_units(node, varying):
            tags = tags / COLUMNS * COLUMNS
        if is_call(node, "multiply") or is_call(node, "divide"):
            for sizes in (self._binary_exponents(x) for x in operands if x not in self._varying):
                if sizes is not None:
                    tags = sizes if tags is None else tags + sizes
        return tags

    def _binary_exponents(self, x: Value) -> Value | None:
        data = self._known(x)
        if data is None or data.dtype == object or data.size < 2:
            return None
        exponents = np.frexp(data.astype(FLOAT64))[1].astype(INT64)
        # A gain that varies in two directions is a grid of anchors, and marks no kind of quantity.
        if sum(np.diff(exponents, axis=axis).any() for axis in range(data.ndim)) != 1:
            return None
        return constant((exponents - exponents.min()) * _CHANNELS)


def _keeps_units(node: Value, varying: list[Value]) -> bool:
    """After a sigmoid, a gate or a normalisation, a small column is a low score, and no other kind of quantity."""
    if not isinstance(node.op, Elementwise):
        return True
    if node.op.function not in _LINEAR:
        return False
    is_gate = node.op.function in ("multiply", "divide")
    return len(varying) < 2 or (not is_gate and all(x.shape == node.shape for x in varying))


def _channel_numbers(node: Value, axis: int) -> Value | None:
    if not isinstance(count := node.shape[axis], int):
        return None
    return reshape(Iota(count)(), (count, *[1] * (node.rank - 1 - axis)))
