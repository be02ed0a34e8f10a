"""Finds the activations and the resizing that exporters and importers spell out, for formats that have them whole."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from dunnock.ir import dims
from dunnock.ir.graph import Graph, ancestry
from dunnock.ir.rules import Checker
from dunnock.ir.types import FLOAT32, Array, TensorType
from dunnock.ir.values import Composite, Elementwise, Value, constant, data_of, is_call, scalar_of
from dunnock.ops.constant_folding import ConstantFolder
from dunnock.ops.functions import activations
from dunnock.ops.functions.resampling import resize
from dunnock.ops.primitives.indexing import Take
from dunnock.passes.rewrite import Rewriter

_LONGEST_FORMULA = 12
_MODES = ((False, 0.5), (False, 0.0), (True, 0.0))
"""Whether a resize aligns the corners, and where in a pixel its centre lies."""
_POSITION_ROUNDING = 5e-5
_MAGNITUDES = np.concatenate([np.linspace(0, 8, 129), np.geomspace(8, 1e9, 32)])
_PROBES = np.concatenate([[-1], -_MAGNITUDES, _MAGNITUDES]).astype(FLOAT32)


@dataclass(frozen=True)
class Activation(Composite):
    name: Literal["hard_swish", "gelu", "tanh_gelu", "leaky_relu"]
    slope: float = 0

    def infer(self, check: Checker, x: TensorType) -> TensorType:
        return x

    def decompose(self, x: Value) -> Value:
        if self.name == "leaky_relu":
            return activations.leaky_relu(x, self.slope)
        if self.name == "hard_swish":
            return activations.hard_swish(x)
        return activations.gelu(x, approximate=self.name == "tanh_gelu")


@dataclass(frozen=True)
class Resize(Composite):
    """Of the height and the width of a channels-last picture."""

    sizes: tuple[int, ...]
    is_linear: bool
    aligns_corners: bool
    offset: float

    def infer(self, check: Checker, x: TensorType) -> TensorType:
        return x.with_shape((x.shape[0], *self.sizes, x.shape[-1]))

    def decompose(self, x: Value) -> Value:
        return resize(x, self.sizes, is_linear=self.is_linear, aligns_corners=self.aligns_corners, offset=self.offset)


def find_idioms(graph: Graph) -> Graph:
    """Its constants must have been folded."""
    # One tap of a linear resize looks like a nearest one, so those come second.
    return Rewriter(Rewriter(graph).apply([_find_activation, _find_linear])).apply([_find_nearest])


def spell_out_idioms(graph: Graph) -> Graph:
    def spell_out(node: Value, copy: Value) -> Value | None:
        if not isinstance(node.op, Activation | Resize):
            return None
        result = node.op.decompose(*copy.inputs)
        for part in ancestry([result], stop=copy.inputs):
            part.origins = node.origins
        return result

    return graph.mapped(spell_out)


def _formulas(result: Value) -> Iterator[tuple[Value, list[Value]]]:
    """Each tensor that `result` is an element-wise function of, nearest first, with the nodes between."""
    frontier, nodes = {result}, list[Value]()
    while frontier and len(nodes) < _LONGEST_FORMULA:
        node = max(frontier, key=lambda each: each.depth)
        if not isinstance(node.op, Elementwise) or node.shape != result.shape:
            return
        frontier.remove(node)
        frontier.update(source for source in node.inputs if scalar_of(source) is None)
        nodes.insert(0, node)
        if len(frontier) == 1 and len(nodes) > 1:
            yield next(iter(frontier)), list(nodes)


def _probed(source: Value, nodes: Sequence[Value]) -> Array:
    values = {source: _PROBES}
    for node in nodes:
        assert isinstance(node.op, Elementwise)
        operands = (values[x] if x in values else np.asarray(scalar_of(x), x.dtype) for x in node.inputs)
        values[node] = node.op.evaluate(*operands)
    return values[nodes[-1]]


def _find_activation(node: Value) -> Value | None:
    """By its values, since each exporter spells it in another way."""
    if node.dtype != FLOAT32 or not any(is_call(node, name) for name in ("multiply", "divide", "where", "maximum")):
        return None
    for source, nodes in _formulas(node):
        if source.type != node.type or not np.isclose((found := _probed(source, nodes))[-1], _PROBES[-1]):
            continue
        candidates = [Activation("hard_swish"), Activation("gelu"), Activation("tanh_gelu")]
        if 0 < -found[0] < 1:
            candidates.append(Activation("leaky_relu", -float(found[0])))
        for op in candidates:
            expected = ConstantFolder()(op(constant(_PROBES)))
            if expected is not None and np.allclose(found, expected, rtol=1e-6, atol=1e-6):
                return op(source)
    return None


def _positions(node: Value) -> Array | None:
    """Where it reads a picture's rows or columns."""
    if not isinstance(node.op, Take) or node.op.axis not in (1, 2) or node.rank != 4 or node.dtype != FLOAT32:
        return None
    x, positions = node.inputs[0], data_of(node.inputs[1])
    if positions is None or positions.ndim != 1 or not dims.is_static(x.shape[1:3]) or 0 in (*x.shape, *node.shape):
        return None
    return positions if positions.min() >= 0 and dims.at_least(x.shape[node.op.axis] - 1, positions.max()) else None


def _find_nearest(node: Value) -> Value | None:
    return None if (positions := _positions(node)) is None else _as_resize(node, [(positions, np.ones(1))])


def _find_linear(node: Value) -> Value | None:
    if not is_call(node, "add") or not all(is_call(term, "multiply") for term in node.inputs):
        return None
    first, taps = node.inputs[0].inputs[0], []
    for taken, share in (term.inputs for term in node.inputs):
        positions, weights = _positions(taken), data_of(share)
        if positions is None or weights is None or not isinstance(taken.op, Take):
            return None
        is_along = weights.shape[::-1][: 4 - taken.op.axis] == (*[1] * (3 - taken.op.axis), positions.size)
        is_alike = (taken.op, taken.inputs[0], taken.shape) == (first.op, first.inputs[0], node.shape)
        if not (is_along and is_alike and weights.size == positions.size):
            return None
        taps.append((positions, weights.ravel()))
    return _as_resize(first, taps)


def _as_resize(taken: Value, taps: Sequence[tuple[Array, Array]]) -> Value | None:
    """The resize that blends these readings of the axis that `taken` reads, joined to one of the other axis."""
    assert isinstance(taken.op, Take)
    x, axis, numbers = taken.inputs[0], taken.op.axis, dims.Sizes({})
    line = np.random.default_rng(0).random(numbers(x.shape[axis]), FLOAT32)
    found = sum(line[positions] * weights for positions, weights in taps)
    modes = [Resize(numbers.shape(taken.shape[1:3]), len(taps) > 1, *mode) for mode in _MODES]
    joins = isinstance(x.op, Resize) and x.inputs[0].shape[axis] == x.shape[axis]
    earlier = [replace(x.op, sizes=modes[0].sizes)] if joins and isinstance(x.op, Resize) else []
    for op in itertools.chain((each for each in earlier if each in modes), modes):
        expected = ConstantFolder()(replace(op, sizes=(op.sizes[axis - 1], 1))(constant(line.reshape(1, -1, 1, 1))))
        if expected is not None and np.allclose(found, expected.ravel(), rtol=0, atol=_POSITION_ROUNDING):
            return op(x.inputs[0] if op in earlier else x)
    return None
