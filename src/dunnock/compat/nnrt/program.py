"""A built model. Where a setting, such as a shape or an axis, is an input's value, it is compiled for each value."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence
from typing import Any

from dunnock.api.model import Model
from dunnock.compat.nnrt.enums import DataType, ReturnCode
from dunnock.compat.nnrt.errors import coded
from dunnock.compat.nnrt.operands import NeedsValues
from dunnock.compat.nnrt.operations import Network
from dunnock.compat.nnrt.tensors import Entry
from dunnock.compat.nnrt.translation import translate
from dunnock.ir.errors import error
from dunnock.ir.info import TensorInfo
from dunnock.ir.types import Array
from dunnock.runtime.session import Session

_MOST_SESSIONS = 16


def _entry(info: TensorInfo) -> Entry:
    if info.shape is None or info.is_sequence or info.dtype.name.upper() not in DataType.__members__:
        raise error(f"{info.name!r} is no tensor that NNRt can describe", "open the file with dunnock.load")
    return Entry(DataType[info.dtype.name.upper()], tuple(n if isinstance(n, int) else -1 for n in info.shape))


class Program:
    """`options` are those of `Model.compile`."""

    def __init__(self, source: Network | Model, options: dict[str, Any]) -> None:
        self.source, self._options, self._lock = source, options, threading.Lock()
        self._settings: set[str] | None = None
        self._sessions: dict[Hashable, Session] = {}
        if isinstance(source, Model):
            self.inputs, self.outputs = (list(map(_entry, end)) for end in (source.inputs, source.outputs))
            self.names = [info.name for info in source.inputs]
            self._sessions[()] = self._compiled(source)
            return
        self.inputs, self.outputs = ([source.tensors[i] for i in end] for end in (source.inputs, source.outputs))
        self.names = list(map(str, range(len(self.inputs))))
        try:
            self._sessions[()] = self._compiled(translate(source))
        except NeedsValues:
            self._settings = set()

    def _compiled(self, model: Model) -> Session:
        with coded(ReturnCode.FAILED):
            return model.compile(**self._options)

    def session_for(self, arrays: Sequence[Array]) -> Session:
        if self._settings is None or isinstance(self.source, Model):
            return self._sessions[()]
        shapes = tuple(array.shape for array in arrays)
        with self._lock:
            while True:
                values = {name: array for name, array in zip(self.names, arrays) if name in self._settings}
                if (key := (shapes, *((name, array.tobytes()) for name, array in values.items()))) in self._sessions:
                    return self._sessions[key]
                if len(self._sessions) >= _MOST_SESSIONS:
                    del self._sessions[next(iter(self._sessions))]
                try:
                    self._sessions[key] = self._compiled(translate(self.source, shapes, values))
                except NeedsValues as needs:
                    assert not needs.names <= self._settings
                    self._settings |= needs.names
