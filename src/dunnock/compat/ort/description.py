"""A model, described as ONNX Runtime describes it."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from dunnock.api.model import Model, changed, module_of, recipe_of, states_of
from dunnock.ir.info import TensorInfo, shown
from dunnock.ir.types import DType

if TYPE_CHECKING:
    from onnx import ModelProto, ValueInfoProto

    from dunnock.ir.module import Declared

_TYPE_NAMES = {"float32": "float", "float64": "double", "object": "string"}


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    custom_metadata_map: dict[str, str]
    producer_name: str
    domain: str
    description: str
    version: int
    graph_name: str
    graph_description: str


def _shape(info: TensorInfo, declared: ValueInfoProto | None, names: set[str]) -> list[int | str | None]:
    """A dynamic dimension has the name that the file gives it, or None. Sequences and open ranks have no axes."""
    if info.is_sequence or info.shape is None:
        return []
    stated = [dim.dim_param for dim in declared.type.tensor_type.shape.dim] if declared else []
    stated = stated if len(stated) == len(info.shape) else [""] * len(info.shape)
    return [
        extent if isinstance(extent, int) else name or (extent if extent in names else None)
        for extent, name in zip(info.shape, stated)
    ]


def tensor_type(dtype: DType) -> str:
    name = "object" if dtype is not None and dtype.kind in "TU" else str(dtype)
    return f"tensor({_TYPE_NAMES.get(name, name.replace('_', ''))})"


def _info(name: str, declared: Declared) -> TensorInfo:
    assert declared.dtype is not None
    return TensorInfo(name=name, dtype=declared.dtype, shape=shown(declared.shape or ()))


def _overridable(file: ModelProto, states: Collection[str]) -> list[NodeArg]:
    from dunnock.formats.onnx.editing import overridable_initializers
    from dunnock.formats.onnx.signature import Declarations

    declarations = Declarations(file.graph)
    listed = {info.name: declarations.output(info) for info in overridable_initializers(file)}
    return [_node_arg(_info(n, each), file) for n, each in listed.items() if n not in states and each.dtype is not None]


def _node_arg(info: TensorInfo, file: ModelProto) -> NodeArg:
    ends = {end.name: end for end in (*file.graph.output, *file.graph.input)}
    names = {dim.dim_param for end in ends.values() for dim in end.type.tensor_type.shape.dim}
    type = tensor_type(info.dtype)
    if info.keys is not None:
        return NodeArg(info.name, f"seq(map({'string' if isinstance(info.keys[0], str) else 'int64'},{type}))", [])
    type = f"seq({type})" if info.is_sequence else type
    return NodeArg(
        info.name, f"optional({type})" if info.is_optional else type, _shape(info, ends.get(info.name), names)
    )


class Description(NamedTuple):
    inputs: list[NodeArg]
    outputs: list[NodeArg]
    overridable: list[NodeArg]
    metadata: ModelMetadata
    defaults: dict[str, Any]
    """ONNX Runtime keeps no state between runs: its caller feeds each back, or gets the first value."""


def _stateless(model: Model) -> Model:
    return changed(model, "specializing.edited_file", "remove_states")


def _describe(model: Model) -> Description:
    from onnx import ModelProto

    module = module_of(model)
    defaults = states_of(model) if module.original else {}
    file = ModelProto.FromString(module.original.skeleton if module.original else b"")
    shown = _stateless(model) if defaults else model
    inputs, outputs = ([_node_arg(info, file) for info in end] for end in (shown.inputs, shown.outputs))
    # An output that the file lists twice has one name here.
    outputs[: len(file.graph.output)] = [replace(arg, name=end.name) for arg, end in zip(outputs, file.graph.output)]
    metadata = ModelMetadata(
        custom_metadata_map=dict(module.metadata),
        producer_name=file.producer_name,
        domain=file.domain,
        description=file.doc_string,
        version=file.model_version,
        graph_name=file.graph.name,
        graph_description=file.graph.doc_string,
    )
    return Description(inputs, outputs, _overridable(file, defaults), metadata, defaults)


def as_onnx_runtime_runs(model: Model) -> tuple[Model, Description]:
    description = recipe_of(model).recalled("onnxruntime", lambda: _describe(model))
    return _stateless(model) if description.defaults else model, description
