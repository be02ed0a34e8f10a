"""The options of a session and of a run."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from dunnock.compat.ort import refused
from dunnock.compat.ort.enums import ENUMS
from dunnock.compat.ort.errors import bad_call
from dunnock.compat.ort.values import OrtValue
from dunnock.compat.refusals import refusal
from dunnock.ir.types import Array

if TYPE_CHECKING:
    from concurrent.futures import Future

_AS_A_FILE = "keep the weights in the model's file, or in the file beside it that it names"


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise bad_call(f"there is no configuration entry {key!r}", "add it first")
    return entries[key]


@dataclass(kw_only=True)
class SessionOptions:
    """The fields before `inter_op_num_threads` have an effect."""

    intra_op_num_threads: int = 0
    optimized_model_filepath: str | os.PathLike[str] = ""
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    inter_op_num_threads: int = 0
    graph_optimization_level: Any = ENUMS["GraphOptimizationLevel"].ORT_ENABLE_ALL
    execution_mode: Any = ENUMS["ExecutionMode"].ORT_SEQUENTIAL
    execution_order: Any = ENUMS["ExecutionOrder"].DEFAULT
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _entries: dict[str, str] = field(default_factory=dict, repr=False)
    _sizes_by_name: dict[str, int] = field(default_factory=dict, repr=False)
    _sizes_by_denotation: dict[str, int] = field(default_factory=dict, repr=False)
    _initializers: dict[str, Array] = field(default_factory=dict, repr=False)
    _providers: list[str] = field(default_factory=list, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._sizes_by_name[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._sizes_by_denotation[denotation] = size

    def add_initializer(self, name: str, value: OrtValue) -> None:
        self._initializers[name] = value.numpy()

    def add_provider(self, name: str, options: object = None) -> None:
        self._providers.append(name)

    def has_providers(self) -> bool:
        return bool(self._providers)

    def set_provider_selection_policy(self, policy: object) -> None:
        """There is one provider to select."""

    def set_load_cancellation_flag(self, value: bool) -> None:
        """ONNX Runtime too may let a load complete."""

    def clear_ep_context_data_read_func(self) -> None:
        """None can have been set."""

    add_external_initializers = refusal("add_external_initializers", _AS_A_FILE)
    add_external_initializers_from_files_in_memory = refusal("external initialisers in memory", _AS_A_FILE)
    add_provider_for_devices = refusal("add_provider_for_devices", refused.ONLY_THE_CPU)
    set_ep_context_data_read_func = refusal("set_ep_context_data_read_func", refused.ONLY_THE_CPU)
    set_provider_selection_policy_delegate = refusal("set_provider_selection_policy_delegate", refused.ONLY_THE_CPU)
    register_custom_ops_library = refusal("libraries of custom operators", "add the operator with dunnock.plugin")


class RunOptions:
    def __init__(self, log_severity_level: int = -1) -> None:
        self.log_severity_level = log_severity_level
        self.log_verbosity_level = 0
        self.logid = ""
        self.only_execute_path_to_fetches = False
        self._entries: dict[str, str] = {}
        self._terminate = False
        self._runs: set[Future[Any]] = set()

    @property
    def terminate(self) -> bool:
        """Stops the runs that were given these options, and refuses further ones until it is cleared."""
        return self._terminate

    @terminate.setter
    def terminate(self, wanted: bool) -> None:
        self._terminate = wanted
        for run in list(self._runs) if wanted else ():
            run.cancel()

    def _watch(self, run: Future[Any]) -> None:
        self._runs.add(run)
        run.add_done_callback(self._runs.discard)
        if self._terminate:
            run.cancel()

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    add_active_adapter = refusal("add_active_adapter", refused.ADAPTERS)
