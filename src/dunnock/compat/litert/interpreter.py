"""The classes of `ai_edge_litert.interpreter`."""

from __future__ import annotations

import enum
import os
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from dunnock.backends.cache import user_cache
from dunnock.compat.litert.errors import ArgumentError, bad_argument, raised_as
from dunnock.compat.litert.opened import OpenedFile
from dunnock.compat.litert.subgraph import Runnable
from dunnock.compat.refusals import refusal
from dunnock.formats.tflite.file import Entry
from dunnock.ir.errors import quoted
from dunnock.ir.types import Array


class OpResolverType(enum.Enum):
    """Accepted, and all the same: there is one set of kernels."""

    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


def load_delegate(library: str, options: object = None) -> NoReturn:
    """Fails with the ValueError that programs catch in order to carry on without their delegate."""
    raise bad_argument(f"the delegate {library!r} cannot be loaded: Dunnock takes no delegates", "run without it")


class Delegate:
    def __init__(self, library: str, options: object = None) -> None:
        load_delegate(library, options)


class Interpreter:
    """Runs a TFLite model through tensor indices. Not for several threads at once."""

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Sequence[object] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: OpResolverType = OpResolverType.AUTO,
        experimental_preserve_all_tensors: bool = False,
        experimental_disable_delegate_clustering: bool = False,
        experimental_default_delegate_latest_features: bool = False,
        experimental_compress_quantization_zero_points: bool = False,
        experimental_disable_delegate_node_fusion: bool = False,
        experimental_force_delegate_node_profiling: bool = False,
    ) -> None:
        if bool(model_path) == bool(model_content):
            raise bad_argument("it needs either model_path or model_content", "give exactly one of them")
        if experimental_delegates:
            raise bad_argument("Dunnock takes no delegates", "leave out experimental_delegates")
        if num_threads is not None and (not isinstance(num_threads, int) or num_threads < 1):
            raise bad_argument(f"num_threads must be 1 or more, but is {num_threads!r}", "give a whole number")
        with raised_as(ArgumentError):
            opened = OpenedFile(user_cache(), os.fspath(model_path) if model_path else bytes(model_content or b""))
        self._opened, self._file = opened, opened.contents.file
        self.experimental_compress_quantization_zero_points = experimental_compress_quantization_zero_points
        states: dict[str, Array] = {}
        self._subgraphs = [
            Runnable(opened, index, num_threads or 1, states, keeps_all=experimental_preserve_all_tensors)
            for index in range(len(self._file.subgraphs))
        ]
        self._main = self._subgraphs[0]

    def allocate_tensors(self) -> None:
        self._main.allocate()

    def get_input_details(self) -> list[dict[str, Any]]:
        return [self._main.details(index) for index in self._main.subgraph.inputs]

    def get_output_details(self) -> list[dict[str, Any]]:
        return [self._main.details(index) for index in self._main.subgraph.outputs]

    def get_tensor_details(self, subgraph_index: int = 0) -> list[dict[str, Any]]:
        """The tensors inside the model have the shapes that the file stores."""
        runnable = self._subgraph(subgraph_index)
        return [runnable.details(index) for index in range(len(runnable.subgraph.tensors))]

    def num_subgraphs(self) -> int:
        return len(self._subgraphs)

    def resize_tensor_input(self, input_index: int, tensor_size: Sequence[int], strict: bool = False) -> None:
        self._main.resize(input_index, tuple(map(int, tensor_size)), strict=strict)

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        self._main.set(tensor_index, value)

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> Array:
        return self._subgraph(subgraph_index).array(tensor_index).copy()

    def tensor(self, tensor_index: int) -> Callable[[], Array]:
        """A function that gives the tensor without copying it. Call it again after each `invoke`."""
        return lambda: self._main.array(tensor_index)

    def invoke(self) -> None:
        self._main.invoke()

    def reset_all_variables(self) -> None:
        """As in LiteRT, this resets the variable tensors and leaves resource variables alone."""
        self._main.reset_variable_tensors()

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {
            key: {"inputs": sorted(entry.inputs), "outputs": sorted(entry.outputs)}
            for key, entry in self._file.signatures.items()
        }

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        keys = list(self._file.signatures)
        if signature_key is None and len(keys) != 1:
            raise bad_argument(f"the model has {len(keys)} signatures", f"name the one to run, out of: {quoted(keys)}")
        with raised_as(ArgumentError):
            entry = self._file.entry(keys[0] if signature_key is None else signature_key)
        return SignatureRunner(self._subgraphs[entry.subgraph], entry)

    # LiteRT's own private methods, which programs call.

    def _get_full_signature_list(self) -> dict[str, dict[str, dict[str, int]]]:
        return {
            key: {"inputs": dict(entry.inputs), "outputs": dict(entry.outputs)}
            for key, entry in self._file.signatures.items()
        }

    def _get_tensor_details(self, tensor_index: int, subgraph_index: int = 0) -> dict[str, Any]:
        return self._subgraph(subgraph_index).details(tensor_index)

    def _get_op_details(self, op_index: int) -> dict[str, Any]:
        subgraph = self._opened.parsed().subgraphs[0]
        operator = subgraph.operators[op_index]
        return {
            "index": op_index,
            "op_name": operator.name,
            "inputs": np.array(operator.inputs, np.int32),
            "outputs": np.array(operator.outputs, np.int32),
            "operand_types": [subgraph.tensors[at].dtype.type for at in operator.inputs if at >= 0],
            "result_types": [subgraph.tensors[at].dtype.type for at in operator.outputs],
        }

    def _get_ops_details(self) -> list[dict[str, Any]]:
        return list(map(self._get_op_details, range(len(self._opened.parsed().subgraphs[0].operators))))

    def _safe_to_run(self) -> bool:
        """An array that the caller holds is never freed under it."""
        return True

    def _ensure_safe(self) -> None:
        pass

    _native_handle = refusal("a native handle", "call Dunnock from C with `dunnock export`")

    def _subgraph(self, index: int) -> Runnable:
        if not 0 <= index < len(self._subgraphs):
            raise bad_argument(f"there is no subgraph {index} among {len(self._subgraphs)}", "count them from 0")
        return self._subgraphs[index]


class InterpreterWithCustomOps(Interpreter):
    def __init__(self, custom_op_registerers: Sequence[object] | None = None, **options: Any) -> None:
        if custom_op_registerers:
            raise bad_argument("LiteRT's custom kernels cannot run here", "add the operator with dunnock.plugin")
        super().__init__(**options)


class SignatureRunner:
    """Made by `Interpreter.get_signature_runner`. Call it with the inputs by name; they may have new shapes."""

    def __init__(self, runnable: Runnable, entry: Entry) -> None:
        self._runnable = runnable
        self._inputs, self._outputs = (dict(sorted(end.items())) for end in (entry.inputs, entry.outputs))

    def __call__(self, /, **inputs: Any) -> dict[str, Array]:
        if inputs.keys() != self._inputs.keys():
            raise bad_argument(f"the signature was given {quoted(inputs)}", f"give it exactly {quoted(self._inputs)}")
        for name, index in self._inputs.items():
            self._runnable.resize(index, np.shape(inputs[name]), strict=False)
        self._runnable.allocate()
        for name, index in self._inputs.items():
            self._runnable.set(index, inputs[name])
        self._runnable.invoke()
        return {name: self._runnable.array(index).copy() for name, index in self._outputs.items()}

    def get_input_details(self) -> dict[str, dict[str, Any]]:
        return {name: self._runnable.details(index) for name, index in self._inputs.items()}

    def get_output_details(self) -> dict[str, dict[str, Any]]:
        return {name: self._runnable.details(index) for name, index in self._outputs.items()}
