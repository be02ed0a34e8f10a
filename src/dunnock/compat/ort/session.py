"""`InferenceSession`."""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from dunnock.api.hub import HUB_PREFIX
from dunnock.api.loading import load
from dunnock.api.model import Model, changed
from dunnock.compat.ort import errors, refused
from dunnock.compat.ort.binding import IOBinding
from dunnock.compat.ort.description import ModelMetadata, NodeArg, as_onnx_runtime_runs
from dunnock.compat.ort.devices import PROVIDER, OrtMemoryInfo
from dunnock.compat.ort.options import RunOptions, SessionOptions
from dunnock.compat.ort.runner import Runner
from dunnock.compat.ort.values import OrtValue
from dunnock.compat.refusals import refusal
from dunnock.ir.errors import DunnockError, quoted
from dunnock.ir.lazy import cached_property

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

_Providers: TypeAlias = Sequence[str | tuple[str, Mapping[str, Any]]] | None


def _loaded(source: str | bytes) -> Model:
    try:
        return load(source)
    except DunnockError as failure:
        if isinstance(source, str) and not source.startswith(HUB_PREFIX) and not os.path.exists(source):
            raise errors.NoSuchFile(*failure.problems) from None
        kind = errors.ModelRefused if errors.is_of_a_node(failure) else errors.UnreadableModel
        raise kind(*failure.problems) from None


def _as_configured(model: Model, options: SessionOptions) -> Model:
    if options._sizes_by_name or options._sizes_by_denotation:
        sizes = options._sizes_by_name, options._sizes_by_denotation
        model = changed(model, "specializing.edited_file", "set_free_sizes", *sizes)
    if options._initializers:
        model = changed(model, "specializing.edited_file", "replace_initializers", options._initializers)
    if path := os.fspath(options.optimized_model_filepath):
        if path.endswith(".ort"):
            refusal("the .ort format", "end optimized_model_filepath in .onnx, or leave it out")()
        model.save(path)
    return model


class InferenceSession:
    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: _Providers = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **_: Any,
    ) -> None:
        options = sess_options or SessionOptions()
        self.set_providers(providers or options._providers)
        source = os.fspath(path_or_bytes) if isinstance(path_or_bytes, os.PathLike) else path_or_bytes
        model, described = as_onnx_runtime_runs(_as_configured(_loaded(source), options))
        try:
            self._runner = Runner(model, described, max(options.intra_op_num_threads, 0) or None)
        except DunnockError as failure:
            raise errors.ModelRefused(*failure.problems) from None
        # These have the names of ONNX Runtime's own, which programs read.
        self._model_path = source if isinstance(source, str) else None
        self._model_bytes = None if isinstance(source, str) else source
        self._sess_options = self._sess_options_initial = options
        self._inputs_meta = [arg for arg in described.inputs if arg.name not in described.defaults]
        self._outputs_meta = described.outputs
        self._overridable_initializers = [*described.overridable]
        self._overridable_initializers += [arg for arg in described.inputs if arg.name in described.defaults]
        self._model_meta = described.metadata
        self._providers = [PROVIDER]
        self._provider_options: dict[str, dict[str, str]] = {PROVIDER: {}}
        self._enable_fallback = True
        self._profiling_start_time_ns = time.time_ns() if options.enable_profiling else 0
        self._runs: list[tuple[int, int]] | None = [] if options.enable_profiling else None

    @property
    def _sess(self) -> InferenceSession:
        """Programs call its `run`, to pass over the checks in Python."""
        return self

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        start = 0 if self._runs is None else time.time_ns()
        try:
            outputs = self._runner.run(input_feed, run_options)
        except errors.Fail:
            raise
        except DunnockError as failure:
            raise (errors.RunFailed if errors.is_of_a_node(failure) else errors.BadCall)(*failure.problems) from None
        if self._runs is not None:
            self._runs.append((start, time.time_ns()))
        if unknown := [name for name in output_names or () if name not in outputs]:
            raise errors.bad_call(f"the model has no output {quoted(unknown)}", f"use its own names: {quoted(outputs)}")
        return [outputs[name] for name in output_names or outputs]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """`callback` is given the results, `user_data`, and the text of the error if there was one."""
        import copy
        import traceback

        def work(names: Sequence[str] | None, feed: Mapping[str, Any]) -> None:
            try:
                results, failure = self.run(names, feed, run_options), ""
            except Exception as raised:
                results, failure = [], str(raised)
            try:
                callback(results, user_data, failure)
            except Exception:  # Nobody waits on this thread to see it.
                traceback.print_exc()

        self._worker.submit(work, *copy.deepcopy((output_names, dict(input_feed))))

    @cached_property
    def _worker(self) -> ThreadPoolExecutor:
        from concurrent.futures import ThreadPoolExecutor

        return ThreadPoolExecutor(1, "dunnock")

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if iobinding._session is not self:
            raise errors.bad_call("the binding is another session's", "make one with this session's io_binding()")
        iobinding._run(run_options)

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs_meta)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs_meta)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._overridable_initializers)

    def get_modelmeta(self) -> ModelMetadata:
        return self._model_meta

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._provider_options

    def set_providers(self, providers: _Providers = None, provider_options: object = None) -> None:
        named = [provider if isinstance(provider, str) else provider[0] for provider in providers or ()]
        if absent := [name for name in named if name != PROVIDER]:
            warnings.warn(f"{quoted(absent)} is not available, so {PROVIDER!r} is used", stacklevel=3)

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        return [OrtMemoryInfo() for _ in self._inputs_meta]

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        return [OrtMemoryInfo() for _ in self._outputs_meta]

    def get_input_epdevices(self) -> list[None]:
        return [None for _ in self._inputs_meta]

    def get_profiling_start_time_ns(self) -> int:
        return self._profiling_start_time_ns

    def end_profiling(self) -> str:
        """Writes a trace with an event for each run, and gives its path. `dunnock profile` times the steps."""
        import json

        if (runs := self._runs) is None:
            return ""
        self._runs, zero = None, self._profiling_start_time_ns
        event = {"cat": "Session", "name": "model_run", "ph": "X", "pid": os.getpid(), "tid": 0, "args": {}}
        path = f"{self._sess_options.profile_file_prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}_{zero % 10**6}.json"
        with open(path, "w") as file:
            json.dump(
                [event | {"ts": (start - zero) // 1000, "dur": (end - start) // 1000} for start, end in runs], file
            )
        return path

    def enable_fallback(self) -> None:
        self._enable_fallback = True

    def disable_fallback(self) -> None:
        self._enable_fallback = False

    def get_tuning_results(self) -> list[Any]:
        return []

    def set_tuning_results(self, results: object, *, error_on_invalid: bool = False) -> None:
        """They are for other providers."""

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """They are for other providers."""

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        """None is ever captured."""

    create_ortvalue_from_shape_and_type = staticmethod(OrtValue.ortvalue_from_shape_and_type)
    get_provider_graph_assignment_info = refusal("get_provider_graph_assignment_info", refused.ONLY_THE_CPU)
    run_with_ortvaluevector = refusal("run_with_ortvaluevector", "use run_with_ort_values")
