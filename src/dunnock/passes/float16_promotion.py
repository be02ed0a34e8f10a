"""float16 promotion: computes float16 and bfloat16 arithmetic in float32.

This is no optimisation: it runs for every back end, and defines the results. A chain of arithmetic keeps float32 from
one node to the next. It is rounded where it leaves its type: at an output, a cast, a comparison or a search; and
before a function that jumps. No cast is ever merged with another, so each one in the graph still rounds.
"""

from __future__ import annotations

from dunnock.ir.graph import Graph
from dunnock.ir.types import FLOAT32, DType, is_half, kind_of, widened_dtype
from dunnock.ir.values import Cast, Value, is_call
from dunnock.ops.control import Control
from dunnock.ops.primitives.bits import Bitcast
from dunnock.ops.primitives.movement import Movement
from dunnock.ops.primitives.scattering import Scatter
from dunnock.passes.rounding import JUMPING


class _Promoter:
    def __init__(self, casts_round: bool) -> None:
        self._casts_round = casts_round
        self._made: dict[Value, Value] = {}
        """What stands for each old node. It is float32 where the old one was narrow and has not been rounded yet."""
        self._casts: dict[tuple[Value, DType], Value] = {}

    def rounded(self, old: Value) -> Value:
        """In its own type."""
        return self._cast(self._made[old], old.dtype, old)

    def add(self, node: Value) -> None:
        if not self._casts_round and isinstance(node.op, Cast) and kind_of(node.dtype) == "f":
            self._made[node] = self._cast(self._made[node.inputs[0]], widened_dtype(node.dtype), node)
            return
        is_unrounded = any(self._made[source].dtype != source.dtype for source in node.inputs)
        is_move = isinstance(node.op, Movement) or node.op == Scatter(None)
        if isinstance(node.op, Cast | Bitcast | Control) or (is_move and not is_unrounded):
            # Moving needs no more bits, and so a table of embeddings stays at its own size.
            self._made[node] = node.with_inputs(tuple(map(self.rounded, node.inputs)))
            return
        # Digits that the type lacks would move a floor by a step: 30 * 0.1 is 3 in float16, but less unrounded.
        keeps_digits = is_half(node.dtype) and not any(is_call(node, function) for function in JUMPING)
        read = self._made.__getitem__ if keeps_digits else self.rounded
        inputs = tuple(self._cast(read(x), FLOAT32, node) if is_half(x.dtype) else read(x) for x in node.inputs)
        if any(is_half(source.dtype) for source in node.inputs):
            self._made[node] = node.op(*inputs)
            self._made[node].origins, self._made[node].labels = node.origins, node.labels
        else:
            self._made[node] = node.with_inputs(inputs)

    def _cast(self, value: Value, dtype: DType, cause: Value) -> Value:
        if value.dtype == dtype:
            return value
        if (value, dtype) not in self._casts:
            self._casts[value, dtype] = Cast(dtype)(value)
            self._casts[value, dtype].origins = cause.origins
        return self._casts[value, dtype]


def promote_float16(graph: Graph, *, casts_round: bool = True) -> Graph:
    """Training does without `casts_round`, since a gradient that went back through such a cast could underflow."""
    if not any(is_half(node.dtype) for node in graph.nodes):
        return graph
    promoter = _Promoter(casts_round)
    for node in graph.nodes:
        promoter.add(node)
    return Graph(graph.inputs, {name: promoter.rounded(value) for name, value in graph.outputs.items()})
