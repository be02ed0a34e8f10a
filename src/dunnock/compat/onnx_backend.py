"""Dunnock as an `onnx.backend.base.Backend`: pass this module wherever one is wanted."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from onnx import ModelProto
from onnx.backend.base import BackendRep, namedtupledict

from dunnock.api.loading import load
from dunnock.api.model import Model
from dunnock.ir.errors import error, quoted

__all__ = ["prepare", "run_model", "supports_device"]


class _Prepared(BackendRep):
    def __init__(self, model: Model, options: Mapping[str, Any]) -> None:
        self._names = [info.name for info in model.inputs]
        self._session = model.compile(**options)

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """Takes a list in the model's order, a dict, or one array. The result can be indexed by place or by name."""
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, Sequence) else [inputs]
            if len(listed) > len(self._names):
                raise error(f"{len(listed)} inputs were given", f"give one for each of {quoted(self._names)}")
            inputs = dict(zip(self._names, listed))
        outputs = self._session.run(inputs)
        result: tuple[Any, ...] = namedtupledict("Outputs", list(outputs))(*outputs.values())
        return result


def supports_device(device: str) -> bool:
    return device.partition(":")[0] == "CPU"


def prepare(model: ModelProto, device: str = "CPU", **options: Any) -> BackendRep:
    """Of `options`, those of `Model.compile` are used. Others, which test runners pass to every back end, are not."""
    if not supports_device(device):
        raise error(f"the device {device!r} is not supported", "use 'CPU'")
    used = {name: value for name, value in options.items() if name in ("backends", "threads", "precision", "shapes")}
    return _Prepared(load(model.SerializeToString()), used)


def run_model(model: ModelProto, inputs: Any, device: str = "CPU", **options: Any) -> tuple[Any, ...]:
    return prepare(model, device, **options).run(inputs)
