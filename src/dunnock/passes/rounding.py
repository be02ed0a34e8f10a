"""Finds where the last bit of a float matters, so that no rewrite rounds differently there.

A sum of many ordinary floats is noisy: its last bits depend on the order of its terms, which no file fixes. Rewrites
take their licence from that. A sum of whole numbers is exact in any order, and so is 82 / 41, but 82 * (1 / 41) is not.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from dunnock.ir.graph import Graph
from dunnock.ir.types import Array, kind_of
from dunnock.ir.values import Cast, Value, data_of, is_call
from dunnock.ops.composites.attention import Attention
from dunnock.ops.composites.normalization import Softmax
from dunnock.ops.primitives.bits import Bitcast
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.matmul import MatMul

JUMPING = ("floor", "ceil", "rint", "fmod", "remainder")
ARITHMETIC = ("add", "subtract", "multiply", "divide")
_FIRST_ROWS = 8
_GRID_BITS = 16
_MOST_ORDERLESS_TERMS = 2


def may_sum_exactly(weights: Array) -> bool:
    """Whether they are whole, or on a coarse grid, or give each sum too few terms to have an order."""
    # Ordinary weights show it in their first rows, which saves reading the rest.
    return _are_plain(weights[..., :_FIRST_ROWS, :]) and _are_plain(weights)


def _are_plain(weights: Array) -> bool:
    if np.count_nonzero(weights) <= _MOST_ORDERLESS_TERMS * weights.shape[-1]:
        return True
    _, exponent = np.frexp(max(weights.max(), -weights.min()))
    steps = np.ldexp(weights, max(_GRID_BITS - exponent, 0))
    return bool((steps == np.rint(steps)).all())


def _is_float(value: Value) -> bool:
    return kind_of(value.dtype) == "f"


def _is_noisy_sum(node: Value) -> bool:
    if not isinstance(node.op, Conv | MatMul):
        return isinstance(node.op, Softmax | Attention)
    return (weights := data_of(node.inputs[1])) is not None and not may_sum_exactly(weights)


def _rounds(node: Value) -> bool:
    if isinstance(node.op, Cast):
        return kind_of(node.dtype) in "iu"
    return isinstance(node.op, Bitcast) or any(is_call(node, function) for function in JUMPING)


def exact_nodes(graph: Graph, also_before: Iterable[Value] = ()) -> set[Value]:
    """The float nodes that must round as the file says, since one bit could move a later result by a whole step.

    That is all that leads to a floor or its like, back to a noisy sum. Before a comparison, a search, a quantiser or
    one of `also_before`, only a tie would show it, and arithmetic on a noisy sum has none: so batch norm still folds.
    """
    before_rounding: set[Value] = set()
    reached = set(also_before)
    noisy: set[Value] = set()
    for node in reversed(graph.nodes):
        if node in reached and _is_float(node) and _is_noisy_sum(node):
            noisy.add(node)
            continue
        sources = list(filter(_is_float, node.inputs))
        if node in before_rounding or _rounds(node):
            before_rounding.update(sources)
        if node in reached or _rounds(node) or not _is_float(node):
            reached.update(sources)
    for node in graph.nodes:
        if not noisy.isdisjoint(node.inputs) and any(is_call(node, function) for function in ARITHMETIC):
            noisy.add(node)
    return before_rounding | (reached - noisy)
