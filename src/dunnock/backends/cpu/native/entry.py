"""The executor as a built-in Python function, since a call through ctypes costs as much as several small layers."""

from __future__ import annotations

import ctypes
from collections.abc import Callable

import numpy as np

from dunnock.backends.cpu.native.words import Frame
from dunnock.ir.types import Array

_METH_O = 8
_NAME = ctypes.create_string_buffer(b"walk")


class Entry:
    """It must outlive the functions that it makes."""

    def __init__(self, function: int) -> None:
        self._definition = np.array([ctypes.addressof(_NAME), function, _METH_O, 0], np.int64)  # A PyMethodDef.
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
        self._make = signature(("PyCFunction_NewEx", ctypes.pythonapi))

    def bound(self, frame: Array) -> Callable[[tuple[Array, ...]], int]:
        frame[Frame.FIRST_ITEM] = tuple.__basicsize__ // 8
        return self._make(self._definition.ctypes.data, frame, None)  # type: ignore[no-any-return]
