"""From a path or bytes to the file's contents. All of it is read at once, so that damage shows here and only here."""

from __future__ import annotations

import struct
from pathlib import Path
from typing import Any

import numpy as np
import tflite

from dunnock.formats.detection import TFLITE_IDENTIFIER
from dunnock.formats.names import distinct_names
from dunnock.formats.tflite.archives import archive_after
from dunnock.formats.tflite.file import ABSENT, METADATA_RECORD, NEWER_OPTION, Entry, File, Operator, Subgraph
from dunnock.formats.tflite.tables import (
    DAMAGE,
    Bounded,
    DamageError,
    children,
    defaults_of,
    fields_of,
    has_newer_fields,
    member,
    names_of,
    numbers,
    text,
)
from dunnock.formats.tflite.tensors import read_tensor, with_blocks
from dunnock.ir.errors import error
from dunnock.ir.problems import opening, unsupported
from dunnock.ir.types import UINT8, Array

SCHEMA_VERSION = 3
BUILTIN_NAMES = names_of(tflite.BuiltinOperator) | {209: "STABLEHLO_CASE"}
_OPTION_UNIONS = {name: names_of(getattr(tflite, name)) for name in ("BuiltinOptions", "BuiltinOptions2")}


def parse(source: Path | bytes) -> File:
    if isinstance(source, Path):
        with opening(source):
            subject, data = repr(str(source)), Bounded(source.read_bytes())
    else:
        subject, data = "the data", Bounded(source)
    remedy = "check that it is a .tflite file, and download or convert it again"
    if not data.startswith(TFLITE_IDENTIFIER, 4):
        raise error(f"{subject} ({len(data)} bytes) is not a TFLite model, or is truncated or damaged", remedy)
    try:
        return _Reader(data).file()
    except DAMAGE as failure:
        detail = f": {failure}" if isinstance(failure, DamageError) else ""
        raise error(f"{subject} ({len(data)} bytes) is a truncated or damaged TFLite model{detail}", remedy) from None


def _checked(indices: tuple[int, ...], count: int, noun: str, least: int = 0) -> tuple[int, ...]:
    for index in indices:
        if not least <= index < count:
            raise DamageError(f"it refers to {noun} {index}, but has {count}")
    return indices


def _linked(links: list[Any]) -> dict[str, int]:
    """The tensors at one end of a signature."""
    names = distinct_names([text(link.Name()) for link in links])
    return {name: link.TensorIndex() for name, link in zip(names, links)}


class _Reader:
    def __init__(self, data: Bounded) -> None:
        self._data = data
        self._model = model = tflite.Model.GetRootAs(data)
        if model.Version() != SCHEMA_VERSION:
            raise unsupported(f"version {model.Version()} of the TFLite schema", "convert the model again")
        self._buffers = [self._buffer(table) for table in children(model, "Buffers")] or [np.empty(0, UINT8)]
        self._codes = [self._code(table) for table in children(model, "OperatorCodes")]
        self._names: set[str] = set()
        self._stored_names = {
            text(tensor.Name()) for table in children(model, "Subgraphs") for tensor in children(table, "Tensors")
        }

    def file(self) -> File:
        subgraphs = tuple(map(self._subgraph, children(self._model, "Subgraphs")))
        if not subgraphs:
            raise DamageError("it holds no graph")
        signatures = children(self._model, "SignatureDefs")
        records = {text(table.Name()): self._record(table) for table in children(self._model, "Metadata")}
        return File(
            subgraphs,
            {text(table.SignatureKey()): self._signature(table, subgraphs) for table in signatures},
            text(self._model.Description()),
            records,
            archive_after(self._data) if METADATA_RECORD in records else b"",
        )

    def _record(self, table: Any) -> bytes:
        index = table.Buffer()
        return self._buffers[index].tobytes() if index < len(self._buffers) else b""

    def _buffer(self, table: Any) -> Array:
        if table.Offset() > 1:  # Large models keep their weights after the tables.
            return np.frombuffer(self._data, UINT8, table.Size(), table.Offset())
        return table.DataAsNumpy() if table.DataLength() else np.empty(0, UINT8)

    def _code(self, table: Any) -> tuple[str, bool, int]:
        """The name, whether it is a custom one, and the version."""
        # The package's own accessor hides the newer field whenever it is small, and some writers set only that one.
        offset = table._tab.Offset(10)
        (newer,) = struct.unpack_from("<i", self._data, table._tab.Pos + offset) if offset else (0,)
        code = max(newer, table.DeprecatedBuiltinCode())
        if code == tflite.BuiltinOperator.CUSTOM:
            return text(table.CustomCode()), True, table.Version()
        return BUILTIN_NAMES.get(code, f"BUILTIN_{code}"), False, table.Version()

    def _subgraph(self, table: Any) -> Subgraph:
        count = table.TensorsLength()
        inputs, outputs = (_checked(numbers(table, end), count, "tensor") for end in ("Inputs", "Outputs"))
        tables = list(children(table, "Tensors"))
        # The ends choose first, so that they keep their names.
        names = {
            index: self._distinct(tables[index], index) for index in dict.fromkeys([*inputs, *outputs, *range(count)])
        }
        buffers = _checked(tuple(tensor.Buffer() for tensor in tables), len(self._buffers), "buffer")
        tensors = [read_tensor(tables[i], names[i], self._buffers[buffers[i]]) for i in range(count)]
        return Subgraph(
            tensors=tuple(with_blocks(tensor, own, tensors) for tensor, own in zip(tensors, tables)),
            operators=tuple(self._operator(operator, count) for operator in children(table, "Operators")),
            inputs=inputs,
            outputs=outputs,
            name=text(table.Name()),
        )

    def _distinct(self, tensor: Any, index: int) -> str:
        """A name that is made up is none that the file has, so that each of those keeps its tensor."""
        stored = text(tensor.Name())
        name = stored or f"tensor_{index}"
        while name in self._names or (name != stored and name in self._stored_names):
            name += f"_{index}"
        self._names.add(name)
        return name

    def _operator(self, table: Any, tensor_count: int) -> Operator:
        (code,) = _checked((table.OpcodeIndex(),), len(self._codes), "operator code")
        kind, options, stated = self._options(table)
        operator = Operator(
            name=self._codes[code][0],
            is_custom=self._codes[code][1],
            version=self._codes[code][2],
            inputs=_checked(numbers(table, "Inputs"), tensor_count, "tensor", ABSENT),
            outputs=_checked(numbers(table, "Outputs"), tensor_count, "tensor"),
            intermediates=_checked(numbers(table, "Intermediates"), tensor_count, "tensor"),
            options_table=kind,
            options=options,
            stated_options=frozenset(stated),
            custom_options=self._custom_options(table),
        )
        _checked(tuple(operator.subgraphs), self._model.SubgraphsLength(), "subgraph")
        return operator

    def _options(self, operator: Any) -> tuple[str | None, dict[str, Any], list[str]]:
        for union, kinds in _OPTION_UNIONS.items():
            code, held = getattr(operator, union + "Type")(), getattr(operator, union)()
            if not code or held is None:
                continue
            if code not in kinds:
                return None, {}, [NEWER_OPTION]
            table = member(getattr(tflite, kinds[code]), held)
            options, defaults = fields_of(table), defaults_of(table.__class__)
            stated = [name for name in options if options[name] != defaults[name]]
            return kinds[code], options, stated + [NEWER_OPTION] * has_newer_fields(table)
        return None, {}, []

    def _custom_options(self, table: Any) -> bytes:
        if (start := table.LargeCustomOptionsOffset()) > 1:
            return bytes(self._data[start : start + table.LargeCustomOptionsSize()])
        return bytes(numbers(table, "CustomOptions"))

    def _signature(self, table: Any, subgraphs: tuple[Subgraph, ...]) -> Entry:
        (index,) = _checked((table.SubgraphIndex(),), len(subgraphs), "subgraph")
        inputs, outputs = (_linked(list(children(table, end))) for end in ("Inputs", "Outputs"))
        _checked((*inputs.values(), *outputs.values()), len(subgraphs[index].tensors), "tensor")
        return Entry(index, inputs, outputs)
