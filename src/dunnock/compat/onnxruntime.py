"""For programs written against ONNX Runtime: `from dunnock.compat import onnxruntime`.

Options that cannot change a result are accepted and have no effect. Every failure is a `DunnockError`.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np

from dunnock.api.loading import load
from dunnock.api.model import TensorInfo, source_of
from dunnock.ir.errors import error, quoted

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
    shape: list[int | str]


@dataclass(frozen=True)
class ModelMetadata:
    custom_metadata_map: dict[str, str]


def _node_arg(info: TensorInfo) -> NodeArg:
    name = str(info.dtype)
    type = f"tensor({_TYPE_NAMES.get(name, name.replace('_', ''))})"
    type = f"seq({type})" if info.is_sequence else type
    return NodeArg(info.name, f"optional({type})" if info.is_optional else type, list(info.shape or ()))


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
        self._options, self._model = sess_options or SessionOptions(), load(path_or_bytes)
        self._inputs = {info.name: info for info in self._model.inputs}
        threads = self._options.intra_op_num_threads
        self._session = self._model.compile(threads=threads if threads > 0 else None)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        outputs = self._session.run({name: self._as_tensor(name, given) for name, given in input_feed.items()})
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
        return list(map(_node_arg, self._inputs.values()))

    def get_outputs(self) -> list[NodeArg]:
        return list(map(_node_arg, self._model.outputs))

    def get_providers(self) -> list[str]:
        return [_PROVIDER]

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata(dict(source_of(self._model).metadata))


def get_available_providers() -> list[str]:
    return [_PROVIDER]


def get_device() -> str:
    return "CPU"


def set_default_logger_severity(level: int) -> None:
    """Dunnock keeps no log."""
