"""What ONNX Runtime's package holds, by name."""

from __future__ import annotations

from typing import Any

from dunnock.compat.ort import binding, description, devices, enums, options, refused, session, values

VERSION = "1.32.0"
"""Of the ONNX Runtime whose interface this is."""

_WITHOUT_EFFECT = (
    "create_and_register_allocator create_and_register_allocator_v2 disable_telemetry_events enable_telemetry_events "
    "preload_dlls set_default_logger_callback set_default_logger_severity set_default_logger_verbosity "
    "set_global_thread_pool_sizes"
)


def _accept(*arguments: object, **settings: object) -> None:
    """Dunnock has no log, no telemetry and no shared allocator or thread pool to set up."""


def get_version_string() -> str:
    return VERSION


def get_build_info() -> str:
    from importlib.metadata import version

    return f"Dunnock {version('dunnock')}, with the interface of ONNX Runtime {VERSION}"


def print_debug_info() -> None:
    print(get_build_info())


def has_collective_ops() -> bool:
    return False


_WORKING: list[Any] = [
    *(session.InferenceSession, options.SessionOptions, options.RunOptions, binding.IOBinding),
    *(description.ModelMetadata, description.NodeArg, values.OrtValue, values.copy_tensors),
    *(devices.OrtArenaCfg, devices.OrtDevice, devices.OrtMemoryInfo),
    *(devices.get_all_providers, devices.get_available_providers, devices.get_device, devices.get_ep_devices),
    *(get_build_info, get_version_string, has_collective_ops, print_debug_info),
]

NAMES: dict[str, Any] = {
    **{each.__name__: each for each in _WORKING},
    **dict.fromkeys(_WITHOUT_EFFECT.split(), _accept),
    **enums.ENUMS,
    **refused.AT_THE_TOP,
    "SessionIOBinding": binding.IOBinding,
}
