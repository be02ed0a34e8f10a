"""What a TFLite file says about itself in its `TFLITE_METADATA` buffer, which has a schema of its own."""

from __future__ import annotations

import struct

from flatbuffers import number_types
from flatbuffers.table import Table

from dunnock.formats.scaling import Scaling, Unusable, scaling_entry
from dunnock.formats.tflite.file import Entry, File
from dunnock.formats.tflite.tables import DAMAGE, Bounded, DamageError, text

_IDENTIFIER = b"M001"
# The places of fields in the tables of metadata_schema.fbs.
_MODEL_TEXTS = {"name": 0, "description": 1, "version": 2, "author": 4, "license": 5}
_MODEL_SUBGRAPHS = 3
_SUBGRAPH_INPUTS = 2
_TENSOR_CONTENT = 3
_TENSOR_PROCESS_UNITS = 4
_UNION_KIND = 0
_UNION_TABLE = 1
_MEAN = 0
_STD = 1
# Members of the unions ContentProperties and ProcessUnitOptions.
_IMAGE = 2
_NORMALIZATION = 1


def metadata_of(file: File, entry: Entry) -> dict[str, str]:
    """No run needs the buffer, so damage to it refuses nothing but pictures."""
    entries = {"description": file.description} if file.description else {}
    if file.metadata is None:
        return entries
    try:
        data = Bounded(file.metadata)
        if not data.startswith(_IDENTIFIER, 4):
            raise DamageError("it is of an unknown version")
        model = Table(data, struct.unpack_from("<I", data)[0])
        texts = {key: _text(model, place) for key, place in _MODEL_TEXTS.items()}
        entries |= {key: value for key, value in texts.items() if value}
        scalings = _scalings(model, file, entry)
    except DAMAGE:
        scalings = dict.fromkeys(entry.inputs, Unusable("its TFLite metadata is damaged"))
    tensors = file.subgraphs[entry.subgraph].tensors
    for name, index in entry.inputs.items():
        if isinstance(scalings.get(name), Unusable) and tensors[index].dtype.kind != "f":
            del scalings[name]  # An integer input's type may still tell.
    return entries | scaling_entry(scalings)


def _scalings(model: Table, file: File, entry: Entry) -> dict[str, Scaling | Unusable]:
    subgraphs = _tables(model, _MODEL_SUBGRAPHS)
    described = _tables(subgraphs[entry.subgraph], _SUBGRAPH_INPUTS) if entry.subgraph < len(subgraphs) else []
    if not described:
        return {}
    # They are in the subgraph's order, which a signature need not keep.
    tensors = dict(zip(file.subgraphs[entry.subgraph].inputs, described, strict=True))
    found = {name: _scaling(tensors[index]) for name, index in entry.inputs.items()}
    return {name: scaling for name, scaling in found.items() if scaling is not None}


def _scaling(tensor: Table) -> Scaling | Unusable | None:
    content = _table(tensor, _TENSOR_CONTENT)
    if content is not None and _kind(content) not in (0, _IMAGE):
        return None
    units = _tables(tensor, _TENSOR_PROCESS_UNITS)
    options = [_table(unit, _UNION_TABLE) for unit in units if _kind(unit) == _NORMALIZATION]
    if not options:
        return None
    try:
        if len(options) > 1 or options[0] is None:
            raise ValueError("it does not state one normalisation")
        return Scaling(_floats(options[0], _MEAN), _floats(options[0], _STD), source="TFLite metadata")
    except ValueError as failure:
        return Unusable(f"its TFLite metadata cannot be followed: {failure}")


def _offset(table: Table, place: int) -> int:
    """0 for a field that is left out."""
    return int(table.Offset(4 + 2 * place))


def _kind(holder: Table) -> int:
    offset = _offset(holder, _UNION_KIND)
    return int(holder.Get(number_types.Uint8Flags, holder.Pos + offset)) if offset else 0


def _text(table: Table, place: int) -> str:
    offset = _offset(table, place)
    return text(table.String(table.Pos + offset)) if offset else ""


def _floats(table: Table, place: int) -> tuple[float, ...]:
    offset = _offset(table, place)
    return tuple(table.GetVectorAsNumpy(number_types.Float32Flags, offset).tolist()) if offset else ()


def _table(table: Table, place: int) -> Table | None:
    offset = _offset(table, place)
    return Table(table.Bytes, table.Indirect(table.Pos + offset)) if offset else None


def _tables(table: Table, place: int) -> list[Table]:
    if not (offset := _offset(table, place)):
        return []
    start = table.Vector(offset)
    return [Table(table.Bytes, table.Indirect(start + 4 * index)) for index in range(table.VectorLen(offset))]
