"""A tensor's description, and what a model knows of one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dunnock.api.builder.rules import as_list
from dunnock.compat.codes import member
from dunnock.compat.nnrt.enums import DataType, Format, ReturnCode, TensorType
from dunnock.compat.nnrt.errors import forbidden, refusal
from dunnock.ir.counts import is_whole
from dunnock.ir.errors import error
from dunnock.ir.types import Array, DType

MOST_BYTES, _MOST_RANK = 2**32 - 1, 10


def dtype_of(data_type: int) -> DType:
    """UNKNOWN has no size."""
    return np.dtype("V0" if data_type == DataType.UNKNOWN else DataType(data_type).name.lower())


@dataclass
class TensorDesc:
    """-1 is a dynamic extent."""

    data_type: int = DataType.UNKNOWN
    shape: Sequence[int] = ()
    name: str = field(default="", kw_only=True)
    format: int = field(default=Format.NONE, kw_only=True)

    def get_element_count(self) -> int:
        if -1 in self.shape:
            raise refusal(ReturnCode.DYNAMIC_SHAPE, f"the shape {list(self.shape)} is dynamic", "set its sizes first")
        return math.prod(self.shape)

    def get_byte_size(self) -> int:
        return 0 if -1 in self.shape else math.prod(self.shape) * dtype_of(self.data_type).itemsize


@dataclass
class Entry:
    data_type: DataType
    shape: tuple[int, ...]
    tag: TensorType = TensorType.TENSOR
    scales: tuple[float, ...] = ()
    zero_points: tuple[int, ...] = ()
    data: Array | None = None

    @property
    def dtype(self) -> DType:
        return dtype_of(self.data_type)

    def __str__(self) -> str:
        return f"{self.data_type.name}{list(self.shape)}"


def new_entry(data_type: object, shape: object) -> Entry:
    extents = as_list(shape)
    if extents is None or len(extents) > _MOST_RANK or not all(is_whole(n) and (n > 0 or n == -1) for n in extents):
        raise error(
            f"the shape is {shape!r}", f"give up to {_MOST_RANK} extents, each above 0, or -1 for a dynamic one"
        )
    entry = Entry(member(DataType, data_type), tuple(map(int, extents)))
    if abs(math.prod(entry.shape)) * entry.dtype.itemsize > MOST_BYTES:
        raise error(f"{entry} has more than {MOST_BYTES:,} bytes", "make it smaller")
    return entry


def checked_data(entry: Entry, given: Any) -> Array:
    """A copy of bytes, of an array of the tensor's type, or of Python's numbers."""
    if -1 in entry.shape:
        raise forbidden(f"{entry} is dynamic, and so cannot hold data", "give it a fixed shape")
    try:
        if isinstance(given, bytes | bytearray | memoryview):
            array = np.frombuffer(bytes(given), entry.dtype)
        elif isinstance(given, np.ndarray | np.generic):
            array = np.asarray(given).astype(entry.dtype, casting="equiv")
        else:
            array = np.asarray(given, entry.dtype)
            if given is None or (entry.dtype.kind != "f" and not np.array_equal(array, given)):
                raise ValueError
        return (array.view(np.uint8) != 0 if entry.dtype.kind == "b" else array).reshape(entry.shape).copy()
    except (TypeError, ValueError, OverflowError):
        found = f"{given.dtype}{list(given.shape)}" if isinstance(given, np.ndarray) else repr(given)[:60]
        raise error(f"the data {found} does not fill {entry}", "give that type, and that many elements") from None
