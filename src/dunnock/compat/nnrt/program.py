"""A built model."""

from __future__ import annotations

from typing import Any

from dunnock.api.model import Model
from dunnock.compat.nnrt.enums import DataType, ReturnCode
from dunnock.compat.nnrt.errors import coded
from dunnock.compat.nnrt.operations import Network
from dunnock.compat.nnrt.stages import model_of
from dunnock.compat.nnrt.tensors import Entry
from dunnock.ir.errors import error
from dunnock.ir.info import TensorInfo


def _entry(info: TensorInfo) -> Entry:
    if info.shape is None or info.is_sequence or info.dtype.name.upper() not in DataType.__members__:
        raise error(f"{info.name!r} is no tensor that NNRt can describe", "open the file with dunnock.load")
    return Entry(DataType[info.dtype.name.upper()], tuple(n if isinstance(n, int) else -1 for n in info.shape))


class Program:
    """`options` are those of `Model.compile`."""

    def __init__(self, source: Network | Model, options: dict[str, Any]) -> None:
        self.source = source
        if isinstance(source, Model):
            model = source
            self.inputs, self.outputs = (list(map(_entry, end)) for end in (source.inputs, source.outputs))
        else:
            model = model_of(source, options["backends"])
            self.inputs, self.outputs = ([source.tensors[i] for i in end] for end in (source.inputs, source.outputs))
        self.names = [info.name for info in model.inputs]
        with coded(ReturnCode.FAILED):
            self.session = model.compile(**options)
