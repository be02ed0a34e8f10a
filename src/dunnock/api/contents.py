"""The files that saving a model writes, in the format that a name chooses."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from dunnock.ir.errors import error, quoted
from dunnock.ir.module import Module

FORMATS = ("onnx", "tflite")
_TFLITE_SUFFIXES = (".tflite", ".lite", ".tfl")
_OTHER_FORMATS = (
    r"\.(litertlm|task|ini|bin|pt[h2el]?|torchscript|ckpt|safetensors|gguf|ggml|ort|h5|hdf5|keras"
    r"|mlmodel|mlpackage|engine|trt|plan|xml|param|ncnn|mnn|rknn|dlc|armnn|nnef|om|ms|pdmodel|pdiparams|caffemodel"
    r"|json|onnxjson|onnxte?xt|txtpb|textproto|prototxt|pbtxt|txt|csv|ya?ml|np[yz]|pkl|pickle|joblib"
    r"|zip|tar|t?gz|bz2|xz|zst|7z|so|o|h|py)$"
)
"""Not all but ours, since a temporary name, or one such as `model_v1.2`, promises no format."""


class _Draft(Protocol):
    def files(self, path: Path) -> dict[Path, bytes | Iterable[bytes]]: ...


def format_named_by(path: Path) -> str:
    if other := re.search(_OTHER_FORMATS, path.name, re.IGNORECASE):
        stem = path.name[: other.start()].removesuffix(".onnx").removesuffix(".tflite")
        raise error(
            f"a model is saved as ONNX or TFLite, but {path.name!r} names a {other[0]} file",
            f"save it as {stem + '.onnx'!r} or {stem + '.tflite'!r}",
        )
    return "tflite" if path.name.lower().endswith(_TFLITE_SUFFIXES) else "onnx"


def own_format(module: Module) -> str:
    """That of the file that it came from. An INI's is ONNX."""
    return "onnx" if module.description.tflite is None else "tflite"


def contents_of(module: Module, path: Path) -> dict[Path, bytes | Iterable[bytes]]:
    return _draft(module, format_named_by(path), changed=False).files(path)


def check_saveable(module: Module, format: str = "onnx", *, changed: bool = False) -> None:
    """Raises what `save` would, or with `changed`, what it would once the weights had other values."""
    if format not in FORMATS:
        raise error(f"a model cannot be saved as {format!r}", f"choose one of {quoted(FORMATS)}")
    _draft(module, format, changed=changed)


def _draft(module: Module, format: str, *, changed: bool) -> _Draft:
    if not changed:
        module.check_has_weights()
    # The onnx package costs 15 MB and the tflite one 80 ms, so only its users import each.
    if format == "onnx":
        from dunnock.api.saving import onnx_draft

        return onnx_draft(module, changed=changed)
    from dunnock.formats.tflite.writer.drafting import drafted

    module.check_is_whole("saving as TFLite")
    return drafted(module)
