"""Reading the tables of the `tflite` package, which trusts its input and knows only the schema of its day."""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Iterator
from typing import Any

import flatbuffers
import tflite

_EMPTY_TABLE = struct.pack("<HHi", 4, 4, 4)
_VTABLE_HEADER = 4
DAMAGE = (struct.error, ValueError, TypeError, LookupError, AttributeError, OverflowError)
"""What the generated readers raise when an offset leads nowhere."""


class DamageError(ValueError):
    """Its message says what in the file makes no sense."""


class Bounded(bytearray):
    """The file's bytes. A slice past the end fails, where a string would otherwise be cut short in silence."""

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice) and (key.stop or 0) > len(self):
            raise DamageError("it points past its own end")
        return super().__getitem__(key)


def names_of(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if not name.startswith("_")}


def text(encoded: bytes | None) -> str:
    return (encoded or b"").decode(errors="replace")


def numbers(table: Any, field: str) -> tuple[Any, ...]:
    return tuple(getattr(table, field + "AsNumpy")().tolist()) if getattr(table, field + "Length")() else ()


def children(table: Any, field: str) -> Iterator[Any]:
    return map(getattr(table, field), range(getattr(table, field + "Length")()))


def member(kind: Any, union: Any) -> Any:
    """The table that a union holds."""
    table = kind()
    table.Init(union.Bytes, union.Pos)
    return table


@functools.cache
def _field_count(kind: type) -> int:
    builder = flatbuffers.Builder(0)
    getattr(tflite, kind.__name__ + "Start")(builder)
    return len(builder.current_vtable)


def has_newer_fields(table: Any) -> bool:
    """Whether the file sets a field that the package's schema lacks."""
    data, position = table._tab.Bytes, table._tab.Pos
    vtable = position - struct.unpack_from("<i", data, position)[0]
    (size,) = struct.unpack_from("<H", data, vtable)
    return any(data[vtable + _VTABLE_HEADER + 2 * _field_count(table.__class__) : vtable + size])


@functools.cache
def accessors(kind: type) -> dict[str, str]:
    helpers = re.compile(r"^(_|Init$|GetRootAs)|(BufferHasIdentifier|AsNumpy|Length|IsNone)$")
    return {re.sub("(?<=.)(?=[A-Z])", "_", name).lower(): name for name in vars(kind) if not helpers.search(name)}


def fields_of(table: Any) -> dict[str, Any]:
    """The fields of a table of options, by the schema's names."""
    return {
        field: numbers(table, name) if hasattr(table, name + "AsNumpy") else getattr(table, name)()
        for field, name in accessors(table.__class__).items()
    }


@functools.cache
def defaults_of(kind: Any) -> dict[str, Any]:
    table = kind()
    table.Init(_EMPTY_TABLE, _VTABLE_HEADER)
    return fields_of(table)
