"""Layers that only rearrange."""

from __future__ import annotations

from dunnock.formats.nntrainer import properties as p
from dunnock.formats.nntrainer.layers.registry import MANY, Layer, builds
from dunnock.formats.nntrainer.properties import REQUIRED
from dunnock.ir import dims
from dunnock.ir.errors import error
from dunnock.ir.rules import with_extent
from dunnock.ir.values import Value
from dunnock.ops.functions.gathering import from_start, take_along
from dunnock.ops.functions.rearranging import split
from dunnock.ops.primitives.movement import Concat, narrow, reshape, transpose


@builds("identity", inputs=(1, MANY))
def _identity(layer: Layer) -> list[Value]:
    return layer.inputs


@builds("multiout")
def _multiout(layer: Layer) -> list[Value]:
    return [layer.x] * (max(layer.read, default=0) + 1)


@builds("flatten", {"start_dimension": (p.axis, 1), "end_dimension": (p.axis, 3), "target_shape": (p.anything, None)})
def _flatten(layer: Layer) -> Value:
    shape, start, end = layer.x.shape, layer["start_dimension"], layer["end_dimension"]
    if start > end:
        raise error("its start_dimension lies after its end_dimension", "swap them")
    return reshape(
        layer.x, (*shape[:start], *[1] * (end - start), dims.product(shape[start : end + 1]), *shape[end + 1 :])
    )


@builds("reshape", {"target_shape": (lambda text: p.shape(text, p.whole(-1)), REQUIRED)})
def _reshape(layer: Layer) -> Value:
    target, size = layer["target_shape"], dims.product(layer.x.shape[1:])
    if target.count(-1) == 1 and 0 not in target:
        target = with_extent(target, target.index(-1), size // -dims.product(target))
    if min(target) < 1 or dims.product(target) != size:
        raise layer.misfit(f"an input that fills its target_shape of {layer.properties.texts['target_shape']}")
    return reshape(layer.x, (layer.batch, *target))


@builds("permute", {"direction": (p.several(p.axis, 3), REQUIRED)})
def _permute(layer: Layer) -> Value:
    if sorted(layer["direction"]) != [1, 2, 3]:
        raise error("its direction repeats an axis", "give 1, 2 and 3 in some order")
    return transpose(layer.x, (0, *layer["direction"]))


@builds("concat", {"axis": (p.axis, None)}, inputs=(1, MANY))
def _concat(layer: Layer) -> Value:
    return Concat(layer["axis"] or (1 if layer.x.shape[1] == 1 else 3))(*layer.inputs)


@builds("split", {"axis": (p.axis, REQUIRED), "split_number": (p.count, None)})
def _split(layer: Layer) -> list[Value]:
    extent = layer.x.shape[layer["axis"]]
    parts = layer["split_number"] or extent
    if extent % parts:
        raise layer.misfit(f"an axis {layer['axis']} that divides into {parts} parts")
    if parts > max(len(layer.read), 1):
        raise error(
            f"it makes {parts} parts, but {len(layer.read)} are read", f"read each, as {layer.name}(0) and so on"
        )
    return split(layer.x, layer["axis"], [extent // parts] * parts)


@builds("slice", {"axis": (p.axis, REQUIRED), "start_index": (p.count, REQUIRED), "end_index": (p.count, REQUIRED)})
def _slice(layer: Layer) -> Value:
    axis, start, end = layer["axis"], layer["start_index"], layer["end_index"]
    if not start < end <= layer.x.shape[axis] + 1:
        raise layer.misfit(f"positions from {start} up to {end} on axis {axis}, counting from 1")
    return narrow(layer.x, axis, start - 1, end - start)


@builds("gather", {"axis": (p.axis, REQUIRED)}, inputs=(2, 2))
def _gather(layer: Layer) -> Value:
    (x, indices), axis = layer.inputs, layer["axis"]
    if with_extent(x.shape, axis) != with_extent(indices.shape, axis):
        raise layer.misfit(f"data and indices that differ only on axis {axis}")
    return take_along(x, from_start(indices, x.shape[axis]), axis)


@builds("channel_shuffle", {"split_number": (p.count, REQUIRED)})
def _channel_shuffle(layer: Layer) -> Value:
    (batch, channels, *space), groups = layer.x.shape, layer["split_number"]
    if channels % groups or not 1 < groups < channels:
        raise layer.misfit(f"channels that divide into {groups} groups, with more than one of each")
    grouped = reshape(layer.x, (batch, groups, channels // groups, *space))
    return reshape(transpose(grouped, (0, 2, 1, 3, 4)), layer.x.shape)
