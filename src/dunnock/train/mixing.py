"""Tells the nodes that treat each sample of a batch alone from those that mix them."""

from __future__ import annotations

from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.values import Op, Pointwise, Value
from dunnock.ops.composites.attention import Attention
from dunnock.ops.composites.normalization import BatchNorm
from dunnock.ops.composites.shape_assertions import ExpectBroadcast, ExpectShape
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.movement import BroadcastTo, Pad, Reshape, Transpose
from dunnock.ops.primitives.pooling import AveragePool, Pool
from dunnock.ops.primitives.recurrence import Recurrence
from dunnock.ops.primitives.sources import Input
from dunnock.train.modes import BATCH
from dunnock.train.straight_through import is_quantized
from dunnock.train.uses import is_product

_HARMLESS = Pointwise | Reshape | Transpose | BroadcastTo | BatchNorm | Recurrence | ExpectShape | ExpectBroadcast


def names_in(op: Op) -> set[str]:
    names: set[str] = set()

    def note(dim: Dim) -> Dim:
        names.update(dims.names_in(dim))
        return dim

    dims.map_dims(op, note)
    return names


def _axes_across(node: Value) -> list[Dim] | None:
    """The extents of the axes along which it combines or moves elements. None where that is not known."""
    op, shape = node.op, node.inputs[0].shape
    if isinstance(op, Conv | Pool | AveragePool):
        return [*shape[1:]]
    if is_product(node):
        return [shape[-1]]
    if isinstance(op, Attention):
        return [*node.inputs[1].shape[-2:]]
    if isinstance(op, Pad):
        return [extent for extent, *amounts in zip(shape, op.before, op.after) if amounts != [0, 0]]
    if isinstance(op, _HARMLESS) or is_quantized(node):
        return []
    axes = getattr(op, "axes", [op.axis] if hasattr(op, "axis") else None)
    return None if axes is None else [shape[axis] for axis in axes]


def mixes_samples(node: Value) -> bool:
    """Errs toward yes."""
    if not node.inputs:
        return BATCH in names_in(node.op) and not isinstance(node.op, Input)
    if not any(BATCH in dims.names_in(x.type.size) for x in (node, *node.inputs)):
        return False
    one, two = (dims.substitute(node.type.size, {BATCH: count}) for count in (1, 2))
    across = _axes_across(node)
    return two != 2 * one or across is None or any(BATCH in dims.names_in(extent) for extent in across)
