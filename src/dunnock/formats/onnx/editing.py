"""Changes to the ends of a file. It can then be imported again, and saved, as if it had been written so."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from onnx import GraphProto, ModelProto, ValueInfoProto, helper, numpy_helper

from dunnock.formats.names import distinct_names
from dunnock.formats.onnx.descriptions import set_metadata
from dunnock.formats.onnx.states import stated_pairs, with_state_pairs
from dunnock.formats.onnx.wiring import Wiring
from dunnock.ir.dims import Shape
from dunnock.ir.module import Module
from dunnock.ir.types import TEXT, Array

_FIRST_IR_WITH_FREE_INITIALIZERS = 4
"""Before it, every initializer had to be listed as an input, and none could be overridden."""


def skeleton_of(module: Module) -> ModelProto:
    assert module.original is not None
    model: ModelProto = ModelProto.FromString(module.original.skeleton)
    set_metadata(model, module.metadata)
    return model


def set_shapes(model: ModelProto, shapes: Mapping[str, Shape]) -> None:
    for info in (info for info in model.graph.input if info.name in shapes):
        declared = info.type.optional_type.elem_type if info.type.HasField("optional_type") else info.type
        shape = declared.tensor_type.shape
        shape.SetInParent()
        for axis, extent in enumerate(shapes[info.name]):
            dim = shape.dim[axis] if axis < len(shape.dim) else shape.dim.add()
            if isinstance(extent, int):
                dim.dim_value = extent
            else:
                dim.dim_param = str(extent)


def set_values(model: ModelProto, values: Mapping[str, Array | None]) -> None:
    """Each of these inputs becomes an initializer, or if it is an optional, the result of a node."""
    graph = model.graph
    for info in [info for info in graph.input if info.name in values]:
        value = values[info.name]
        if not info.type.HasField("optional_type"):
            assert value is not None
            _add_initializer(model, info.name, value)
        elif value is None:
            graph.node.insert(0, helper.make_node("Optional", [], [info.name], type=info.type.optional_type.elem_type))
        else:
            _, held = distinct_names([info.name, info.name], Wiring(graph, frozenset()).defined)
            _add_initializer(model, held, value)
            graph.node.insert(0, helper.make_node("Optional", [held], [info.name]))
        graph.input.remove(info)


def set_free_sizes(model: ModelProto, by_name: Mapping[str, int], by_denotation: Mapping[str, int]) -> None:
    for dim in (dim for info in model.graph.input for dim in info.type.tensor_type.shape.dim):
        size = by_name.get(dim.dim_param, by_denotation.get(dim.denotation))
        if size is not None and not dim.HasField("dim_value"):
            dim.dim_value = size


def overridable_initializers(model: ModelProto) -> list[ValueInfoProto]:
    initialized = {tensor.name for tensor in model.graph.initializer}
    is_free = model.ir_version >= _FIRST_IR_WITH_FREE_INITIALIZERS
    return [info for info in model.graph.input if is_free and info.name in initialized]


def remove_initializers(model: ModelProto, names: Collection[str]) -> None:
    """For those that are inputs too."""
    _replace(model.graph, "initializer", (tensor for tensor in model.graph.initializer if tensor.name not in names))


def replace_initializers(model: ModelProto, values: Mapping[str, Array]) -> None:
    """Names that it lacks are passed over, since one set of values may serve several models."""
    replaced = [tensor.name for tensor in model.graph.initializer if tensor.name in values]
    remove_initializers(model, replaced)
    for name in replaced:
        _add_initializer(model, name, values[name])


def add_states(model: ModelProto, pairs: Mapping[str, str], firsts: Mapping[str, Array]) -> None:
    for name, first in firsts.items():
        _add_initializer(model, name, first)
    metadata = _metadata(model)
    set_metadata(model, with_state_pairs(metadata, {**stated_pairs(metadata), **pairs}))


def remove_states(model: ModelProto) -> None:
    """Each becomes an input and an output again."""
    metadata = _metadata(model)
    pairs = stated_pairs(metadata)
    remove_initializers(model, pairs)
    set_metadata(model, with_state_pairs(metadata, {}))


def set_outputs(model: ModelProto, names: Sequence[str]) -> None:
    """The states' outputs stay. Nodes and weights that nothing then needs go, so that they reach no saved file."""
    graph = model.graph
    defined = Wiring(graph, frozenset()).defined
    declared = {info.name: info.type for info in graph.value_info}
    for name, info in zip(distinct_names([info.name for info in graph.output], defined), graph.output):
        declared[name] = info.type
        if name != info.name:
            graph.node.append(helper.make_node("Identity", [info.name], [name]))
    pairs = stated_pairs(_metadata(model))
    _replace(graph, "output", (ValueInfoProto(name=n, type=declared.get(n)) for n in (*names, *pairs.values())))
    wiring = Wiring(graph, frozenset())
    kept = wiring.needed | pairs.keys()
    dropped = {tensor.name for tensor in graph.initializer} - kept
    _replace(graph, "node", wiring.nodes)
    _replace(graph, "input", (info for info in graph.input if info.name not in dropped))
    _replace(graph, "initializer", (tensor for tensor in graph.initializer if tensor.name in kept))
    _replace(graph, "sparse_initializer", (each for each in graph.sparse_initializer if each.values.name in kept))


def _metadata(model: ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def _add_initializer(model: ModelProto, name: str, data: Array) -> None:
    tensor = numpy_helper.from_array(data.astype(object) if data.dtype == TEXT else data, name)
    model.graph.initializer.append(tensor)
    model.ir_version = max(model.ir_version, _FIRST_IR_WITH_FREE_INITIALIZERS)


def _replace(graph: GraphProto, field: str, entries: Iterable[Any]) -> None:
    copies = GraphProto()
    getattr(copies, field).extend(entries)  # First, since the entries may lie in the field that is cleared.
    graph.ClearField(field)
    graph.MergeFrom(copies)
