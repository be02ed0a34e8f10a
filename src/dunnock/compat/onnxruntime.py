"""For programs written against ONNX Runtime: `from dunnock.compat import onnxruntime`.

Options that cannot change a result are accepted and have no effect. Every failure is a `DunnockError`.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dunnock.api.loading import load
from dunnock.api.model import Model, changed, module_of, recipe_of, states_of
from dunnock.ir.dims import symbol
from dunnock.ir.errors import DunnockError, error, quoted
from dunnock.ir.info import TensorInfo
from dunnock.ir.lazy import cached_property
from dunnock.runtime.session import Session

if TYPE_CHECKING:
    from onnx import ModelProto, ValueInfoProto

__all__ = [
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "RunOptions",
    "SessionOptions",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
]

_PROVIDER = "CPUExecutionProvider"
_TYPE_NAMES = {"float32": "float", "float64": "double", "object": "string"}


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass
class SessionOptions:
    """Only `intra_op_num_threads` has an effect. Any other attribute may be set."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    log_severity_level: int = -1
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entries[key]


@dataclass
class RunOptions:
    log_severity_level: int = -1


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


def _node_arg(info: TensorInfo, file: ModelProto) -> NodeArg:
    ends = {end.name: end for end in (*file.graph.output, *file.graph.input)}
    names = {dim.dim_param for end in ends.values() for dim in end.type.tensor_type.shape.dim}
    name = str(info.dtype)
    type = f"tensor({_TYPE_NAMES.get(name, name.replace('_', ''))})"
    type = f"seq({type})" if info.is_sequence else type
    return NodeArg(
        info.name, f"optional({type})" if info.is_optional else type, _shape(info, ends.get(info.name), names)
    )


class _Description(NamedTuple):
    inputs: list[NodeArg]
    outputs: list[NodeArg]
    metadata: ModelMetadata
    defaults: dict[str, Any]
    """ONNX Runtime keeps no state between runs: its caller feeds each back, or gets the first value."""


def _stateless(model: Model) -> Model:
    return changed(model, "specializing.without_states")


def _describe(model: Model) -> _Description:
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
    return _Description(inputs, outputs, metadata, defaults)


def as_onnx_runtime_runs(model: Model) -> tuple[Model, _Description]:
    description = recipe_of(model).recalled("onnxruntime", lambda: _describe(model))
    return _stateless(model) if description.defaults else model, description


def _has_names_at_odds(declared: Sequence[NodeArg], inputs: Mapping[str, Any]) -> bool:
    sizes = {
        (name, size)
        for arg in declared
        for name, size in zip(arg.shape, getattr(inputs.get(arg.name), "shape", ()))
        if isinstance(name, str)
    }
    return len(dict(sizes)) < len(sizes)


class InferenceSession:
    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **_: Any,
    ) -> None:
        named = [provider if isinstance(provider, str) else provider[0] for provider in providers or ()]
        if absent := [name for name in named if name != _PROVIDER]:
            warnings.warn(f"{quoted(absent)} is not available, so {_PROVIDER!r} is used", stacklevel=2)
        self._options = sess_options or SessionOptions()
        self._model, (*self._ends, self._metadata, self._defaults) = as_onnx_runtime_runs(load(path_or_bytes))
        self._inputs = {info.name: info for info in self._model.inputs}
        self._threads = self._options.intra_op_num_threads if self._options.intra_op_num_threads > 0 else None
        self._session = self._model.compile(threads=self._threads)

    @cached_property
    def _untied_session(self) -> Session:
        """ONNX Runtime lets dimensions of one name differ, and files that name two batches alike depend on that."""
        from dunnock.api.specializing import resized

        shapes = {
            info.name: tuple(
                extent if isinstance(extent, int) else symbol(f"{info.name}_dim{axis}")
                for axis, extent in enumerate(info.shape)
            )
            for info in self._model.inputs
            if info.shape is not None and not info.is_sequence
        }
        return Model(resized(module_of(self._model), shapes)).compile(threads=self._threads)

    def _run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return self._session.run(inputs)
        except DunnockError:
            if not _has_names_at_odds(self._ends[0], inputs):
                raise
        return self._untied_session.run(inputs)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        outputs = self._run(self._defaults | {name: self._as_tensor(name, given) for name, given in input_feed.items()})
        if unknown := [name for name in output_names or () if name not in outputs]:
            raise error(f"the model has no output {quoted(unknown)}", f"use its own names: {quoted(outputs)}")
        return [outputs[name] for name in output_names or outputs]

    def _as_tensor(self, name: str, given: Any) -> Any:
        """ONNX Runtime takes a nested list for a tensor, in the type that the model wants."""
        info = self._inputs.get(name)
        if info is None or info.is_sequence or not isinstance(given, list):
            return given
        try:
            return np.array(given, info.dtype)
        except (TypeError, ValueError, OverflowError) as failure:
            raise error(
                f"input {name!r} is a list that is no tensor of {info.dtype} ({failure})", "pass an array"
            ) from None

    def get_inputs(self) -> list[NodeArg]:
        return [arg for arg in self._ends[0] if arg.name not in self._defaults]

    def get_outputs(self) -> list[NodeArg]:
        return list(self._ends[1])

    def get_providers(self) -> list[str]:
        return [_PROVIDER]

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata


def get_available_providers() -> list[str]:
    return [_PROVIDER]


def get_device() -> str:
    return "CPU"


def set_default_logger_severity(level: int) -> None:
    """Dunnock keeps no log."""
