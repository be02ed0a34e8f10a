"""Carries what a file says of itself, in words and versions, into the file that is written from it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from onnx import GraphProto, ModelProto, ValueInfoProto

from dunnock.ir.metadata import without_output_entries
from dunnock.ir.module import Description

_TEXTS = ("doc_string", "metadata_props")


def describe(model: ModelProto, description: Description) -> None:
    """An input, output, node or weight is described as the old one of its name was."""
    old = ModelProto.FromString(description.skeleton)
    graph = model.graph
    inputs = {info.name for info in old.graph.input}
    tensors = [*old.graph.value_info, *old.graph.input, *old.graph.output]
    tensors = [info for info in tensors if info.name in inputs or description.holds_for_outputs]
    for new_end, old_end in _namesakes([*graph.input, *graph.output], tensors):
        _copy_denotations(new_end, old_end)
        _copy_fields(new_end, old_end, *_TEXTS)
    for new, kept in (*_namesakes(graph.node, old.graph.node), *_namesakes(graph.initializer, old.graph.initializer)):
        _copy_fields(new, kept, *_TEXTS)
    _copy_fields(graph, old.graph, *_TEXTS, *(["name"] if old.graph.name else []))
    if not description.holds_for_outputs:
        set_metadata(graph, without_output_entries({entry.key: entry.value for entry in graph.metadata_props}, []))
    _copy_fields(model, old, *_TEXTS, "domain", "model_version")


def set_metadata(owner: ModelProto | GraphProto, metadata: Mapping[str, str]) -> None:
    old = {entry.key: entry for entry in owner.metadata_props}
    entries: Any = type(owner)()
    for key, value in metadata.items():
        if key in old and old[key].value == value:  # Text that is not UTF-8 can be copied, but not assigned.
            entries.metadata_props.append(old[key])
        else:
            entries.metadata_props.add(key=key, value=value)
    owner.ClearField("metadata_props")
    owner.MergeFrom(entries)


def _namesakes(new: Iterable[Any], old: Iterable[Any]) -> list[tuple[Any, Any]]:
    by_name = {part.name: part for part in old}
    return [(part, by_name[part.name]) for part in new if part.name in by_name]


def _copy_fields(new: Any, old: Any, *names: str) -> None:
    """By merging, which unlike assignment takes text that is not UTF-8."""
    chosen = type(old)()
    chosen.CopyFrom(old)
    for field, _ in chosen.ListFields():
        if field.name not in names:
            chosen.ClearField(field.name)
    new.MergeFrom(chosen)


def _copy_denotations(new: ValueInfoProto, old: ValueInfoProto) -> None:
    _copy_fields(new.type, old.type, "denotation")
    new_axes = new.type.tensor_type.shape.dim
    old_axes = old.type.tensor_type.shape.dim
    if len(new_axes) == len(old_axes):
        for new_axis, old_axis in zip(new_axes, old_axes):
            _copy_fields(new_axis, old_axis, "denotation")
