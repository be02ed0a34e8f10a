from dunnock.compat.ort import names as _names


def get_package_name_and_version_info() -> tuple[str, str, str]:
    """The last is the version of CUDA."""
    return "onnxruntime", _names.VERSION, ""
