"""The executor as a built-in Python function, since a call through ctypes costs as much as several small layers."""

from __future__ import annotations

import ctypes
from collections.abc import Callable

import numpy as np

from dunnock.backends.cpu.native.executor import Frame, field
from dunnock.ir.types import Array

_API = ("PyEval_SaveThread", "PyEval_RestoreThread", "PyLong_FromLongLong")
_METH_O = 8
_NAME = ctypes.create_string_buffer(b"walk")


def source(name: str) -> str:
    """Defines `name.entry(frame, ends)`, of an array and a tuple of arrays, and the table `name.api` that it calls.

    A tuple's length and an array's address each stand right after the header that every object has.
    """
    header, items = object.__basicsize__ // 8, tuple.__basicsize__ // 8
    return f"""
@{name}.api = global [{len(_API)} x ptr] zeroinitializer

define ptr @{name}.entry(ptr %self, ptr %tuple) nounwind {{
start:
  {field("frame", "self", header, "ptr")}
  {field("addresses", "frame", Frame.ADDRESSES, "ptr")}
  {field("pool", "frame", Frame.POOL, "ptr")}
  {field("count", "tuple", header, "i64")}
  {field("items", "tuple", items)}
  br label %next
next:
  %place = phi i64 [0, %start], [%following, %take]
  %has_more = icmp ult i64 %place, %count
  br i1 %has_more, label %take, label %walk
take:
  %item = getelementptr ptr, ptr %items, i64 %place
  %array = load ptr, ptr %item
  {field("data", "array", header, "ptr")}
  %address = getelementptr ptr, ptr %addresses, i64 %place
  store ptr %data, ptr %address
  %following = add i64 %place, 1
  br label %next
walk:
  %api = getelementptr ptr, ptr @{name}.api, i64 0
  {field("release", "api", 0, "ptr")}
  {field("acquire", "api", 1, "ptr")}
  {field("box", "api", 2, "ptr")}
  %state = call ptr %release()
  %step = call i64 @{name}(ptr %pool, ptr %frame)
  call void %acquire(ptr %state)
  %result = call ptr %box(i64 %step)
  ret ptr %result
}}
"""


class Entry:
    """It must outlive the functions that it makes."""

    def __init__(self, function: int, api: int) -> None:
        table = (ctypes.c_void_p * len(_API)).from_address(api)
        for place, name in enumerate(_API):
            table[place] = ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p)
        self._definition = np.array([ctypes.addressof(_NAME), function, _METH_O, 0], np.int64)  # A PyMethodDef.
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
        self._make = signature(("PyCFunction_NewEx", ctypes.pythonapi))

    def bound(self, frame: Array) -> Callable[[tuple[Array, ...]], int]:
        return self._make(self._definition.ctypes.data, frame, None)  # type: ignore[no-any-return]
