"""Tells a model's parameters from its other constants: masks, input scaling, fixed tables and exporters' helpers.

A file does not say which is which. PyTorch keeps buffers among its initialisers, and Paddle keeps parameters in
Constant nodes. So a constant is judged by what it does in the graph, then by its numbers, and last by its name.
"""

from __future__ import annotations

import re

import numpy as np

from dunnock.ir.graph import Graph, ancestry
from dunnock.ir.types import Array
from dunnock.ir.values import Value, data_of, is_call
from dunnock.ops.composites.block_matmul import BlockMatMul
from dunnock.ops.composites.normalization import BatchNorm, Softmax, Standardize
from dunnock.ops.control import bodies_of
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.movement import Concat
from dunnock.ops.primitives.recurrence import Recurrence
from dunnock.passes.attention import spell_out_attention
from dunnock.train.uses import Use, Uses, is_float, is_product, keeps_values

_PARAMETER_NAME = re.compile(
    r"(^|[./:])((weight|bias)(_[ih]h)?|gamma|beta|(cls|class|dist|reg|register)_tokens?|pos(ition(al)?)?(_emb[a-z]*)?)$"
)
_BUFFER_NAME = re.compile(r"(^|[./:_])(mean|std|var|variance|mask|inv_freq|anchors?|grid|strides?)$")
_TRACED_CONSTANT = re.compile(r"(^|/)Constant(_\d+)?_output_0$|lifted_tensor_\d+$")
"""What PyTorch's exporters call a tensor that the model's code made, as against one that a module holds."""
_EXPORTER_VALUE = re.compile(r"val_\d+$")
_MASKING_LOGIT = -1e4
_SAMPLED_ROWS = 6
_SAMPLED_COLUMNS = 64


def find_parameters(graph: Graph) -> list[str]:
    """The names of the float weights that training should change, unless the user says otherwise."""
    roles = _Roles(spell_out_attention(graph))
    found = [name for name in roles.uses.weights if roles.is_parameter(name)]
    inner = (name for node in graph.nodes for body in bodies_of(node.op) for name in find_parameters(body.graph))
    found = list(dict.fromkeys([*found, *inner]))
    # A model that was traced with its parameters frozen has no others.
    return [name for name in found if not _TRACED_CONSTANT.search(name)] or found


class _Roles:
    def __init__(self, graph: Graph) -> None:
        self.uses = Uses(graph)
        self._layers = {node for node in graph.nodes if self._is_layer(node)}
        self._before_a_layer = set(ancestry(self._layers))
        self._after_a_layer = set(self._layers)
        self._linear = set(self._layers)
        """Layers' results that have had no bias and no activation yet."""
        for node in graph.nodes:
            if not self._after_a_layer.isdisjoint(node.inputs):
                self._after_a_layer.add(node)
            if not self._linear.isdisjoint(node.inputs) and self._stays_linear(node):
                self._linear.add(node)

    def is_parameter(self, name: str) -> bool:
        data = data_of(self.uses.weights[name])
        assert data is not None
        if not data.ndim or not data.size or _is_exporters_default(name, data):
            return False
        return any(self._learns_in(use, name, data) for use in self.uses.by_weight[name])

    def _learns_in(self, use: Use, name: str, data: Array) -> bool:
        op = use.node.op
        place = use.node.inputs.index(use.operand)
        if isinstance(op, BlockMatMul):
            return False  # The scales of packed weights.
        if isinstance(op, BatchNorm):
            return place in (1, 2)
        if isinstance(op, Recurrence):
            return place != 2 or not is_uniform(data)  # The third is the initial state.
        if isinstance(op, Conv | MatMul):
            is_pruning_mask = use.is_computed and _is_mask(data)
            # A detector's head weighs the numbers of its bins by their probabilities.
            is_bins = _is_vector(data) and _is_grid(data) and isinstance(self._data_source(use.node).op, Softmax)
            return not (is_pruning_mask or is_bins or _is_shared_filter(use) or name.endswith("inv_freq"))
        if isinstance(op, Take):
            return not (_is_mask(data) or _is_sinusoidal(data))
        if _hides_logits(data):
            return False
        if data.size == 1:
            # One number is a setting, such as an epsilon, unless its role or its name says otherwise.
            is_slope = use.node.origin is not None and use.node.origin.operator == "PRelu"
            is_only_bias = self._is_bias(use) and use.node.shape[-1:] == (1,)
            return is_slope or is_only_bias or bool(_PARAMETER_NAME.search(name))
        if _is_vector(data) and (self._is_bias(use) or self._is_affine_of_norm(use)):
            return True
        if _is_mask(data) or _is_grid(data) or _is_sinusoidal(data) or _BUFFER_NAME.search(name):
            return False
        return self._learns_pointwise(use, data) or bool(_PARAMETER_NAME.search(name))

    def _learns_pointwise(self, use: Use, data: Array) -> bool:
        """Before the first layer, a constant scales the input. After the last, it decodes the output."""
        node = use.node
        if not self._layers or self._is_bias(use) or self._is_affine_of_norm(use):
            return True
        if node not in self._before_a_layer or node not in self._after_a_layer:
            return False
        if isinstance(node.op, Concat):
            return not is_uniform(data)  # A class token, and not padding.
        if is_call(node, "multiply"):
            # A layer scale or a PReLU's slope, and not a rotary table or the second half of (x - mean) * scale.
            return _is_vector(data) and not self._is_centred(self._data_source(node))
        return is_call(node, "add")

    def _is_layer(self, node: Value) -> bool:
        if node not in self.uses.data:
            return False
        if isinstance(node.op, Take):
            return is_float(node) and node.inputs[0] not in self.uses.data
        return (is_product(node) or isinstance(node.op, Recurrence | BatchNorm)) and not self.uses.data.issuperset(
            node.inputs
        )

    def _stays_linear(self, node: Value) -> bool:
        constants = [source for source in node.inputs if source not in self.uses.data]
        if is_call(node, "multiply"):
            return len(constants) == 1 and constants[0].type.size == 1
        return keeps_values(node) or (is_call(node, "add") and not constants)

    def _is_bias(self, use: Use) -> bool:
        return is_call(use.node, "add") and not self._linear.isdisjoint(use.node.inputs)

    def _is_affine_of_norm(self, use: Use) -> bool:
        source = self._data_source(use.node)
        if is_call(use.node, "add") and is_call(source, "multiply") and len(self.uses.data_operands(source)) == 1:
            source = self._data_source(source)
        return (is_call(use.node, "add") or is_call(use.node, "multiply")) and self._is_normalised(source)

    def _is_normalised(self, node: Value) -> bool:
        """By an operator, or by hand: divided by a statistic of its own."""
        if is_call(node, "divide") or is_call(node, "multiply"):
            operands = self.uses.data_operands(node)
            return len(operands) == 2 and operands[0].shape != operands[1].shape
        return isinstance(node.op, Standardize)

    def _is_centred(self, node: Value) -> bool:
        return is_call(node, "subtract") and node.inputs[1] not in self.uses.data

    def _data_source(self, node: Value) -> Value:
        """What computed the data that `node` reads."""
        source = self.uses.data_operands(node)[0]
        while keeps_values(source) and source.inputs[0] in self.uses.data:
            source = source.inputs[0]
        return source


def _is_vector(data: Array) -> bool:
    return data.size in data.shape


def is_uniform(data: Array) -> bool:
    return bool((data == data.flat[0]).all())


def _is_exporters_default(name: str, data: Array) -> bool:
    """The gain of 1 or bias of 0 that ONNX requires of a layer with none. A real one would have kept its name."""
    return bool(_EXPORTER_VALUE.match(name)) and data.ndim == 1 and data[0] in (0, 1) and is_uniform(data)


def _is_shared_filter(use: Use) -> bool:
    """A depthwise convolution with the same filter for every channel, as a blur has."""
    if not isinstance(use.node.op, Conv) or use.node.op.groups == 1 or use.is_computed:
        return False
    stored = [data for node in ancestry([use.operand]) if (data := data_of(node)) is not None]
    return len(stored) == 1 and bool(stored[0].any() and (stored[0] == stored[0][:1]).all()) and len(stored[0]) > 1


def _hides_logits(data: Array) -> bool:
    return not np.isfinite(data).all() or bool(data.min() <= _MASKING_LOGIT and _is_mask(data))


def _is_mask(data: Array) -> bool:
    """Of two values, one of which is zero."""
    others = data[data != 0]
    return 0 < others.size < data.size and is_uniform(others)


def _is_grid(data: Array) -> bool:
    """Whole or half numbers, as a detector's cells, strides and anchors are. No gradient leaves such values."""
    return not is_uniform(data) and bool((data.astype(np.float64) % 0.5 == 0).all())


def _is_sinusoidal(data: Array) -> bool:
    """Whether each column follows a wave or a line along some axis, as positional and rotary tables do.

    Just those sequences obey t[n - 1] + t[n + 1] = c * t[n] for a constant c.
    """
    for axis in (axis for axis, extent in enumerate(data.shape) if _SAMPLED_ROWS <= extent < data.size):
        rows = np.moveaxis(data, axis, 0)[:_SAMPLED_ROWS].reshape(_SAMPLED_ROWS, -1)
        rows = rows[:, :_SAMPLED_COLUMNS].astype(np.float64)
        middle = rows[1:-1]
        around = rows[:-2] + rows[2:]
        factor = (middle * around).sum(0) / np.maximum((middle * middle).sum(0), 1e-300)
        if np.linalg.norm(around - factor * middle) < 0.02 * np.linalg.norm(rows - rows[0]):
            return True
    return False
