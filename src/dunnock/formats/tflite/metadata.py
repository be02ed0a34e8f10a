"""What a TFLite file says about itself in its `TFLITE_METADATA` buffer, which has a schema of its own."""

from __future__ import annotations

import contextlib
import json
import struct

from flatbuffers import number_types
from flatbuffers.table import Table

from dunnock.formats.labels import labels_entry
from dunnock.formats.scaling import Scaling, Unusable, scaling_entry
from dunnock.formats.tflite.archives import member_of
from dunnock.formats.tflite.file import METADATA_RECORD, Entry, File
from dunnock.formats.tflite.tables import DAMAGE, Bounded, DamageError, text

IDENTIFIER = b"M001"
OWN_RECORD = "dunnock"
"""A JSON object of the entries that the standard metadata has no place for."""

# The places of fields in the tables of metadata_schema.fbs.
MODEL_TEXTS = {"name": 0, "description": 1, "version": 2, "author": 4, "license": 5}
MODEL_SUBGRAPHS, MODEL_FILES, MODEL_PARSER = 3, 6, 7
SUBGRAPH_INPUTS, SUBGRAPH_OUTPUTS = 2, 3
TENSOR_NAME, TENSOR_CONTENT, TENSOR_PROCESS_UNITS, TENSOR_FILES = 0, 3, 4, 6
FILE_NAME, FILE_TYPE = 0, 2
UNION_KIND, UNION_TABLE = 0, 1
MEAN, STD = 0, 1
# Members of the unions ContentProperties and ProcessUnitOptions, and of the enumeration AssociatedFileType.
FEATURE, IMAGE = 1, 2
NORMALIZATION = 1
AXIS_LABELS, VALUE_LABELS = 2, 3
_LABELS = (AXIS_LABELS, VALUE_LABELS)


def root_of(record: bytes) -> Table:
    data = Bounded(record)
    if not data.startswith(IDENTIFIER, 4):
        raise DamageError("it is of an unknown version")
    return Table(data, struct.unpack_from("<I", data)[0])


def metadata_of(file: File, entry: Entry) -> dict[str, str]:
    entries = standard_entries(file, entry)
    with contextlib.suppress(ValueError, AttributeError, RecursionError):
        own = json.loads(file.records.get(OWN_RECORD, b"{}"))
        entries |= {key: value for key, value in own.items() if isinstance(value, str)}
    return entries


def standard_entries(file: File, entry: Entry) -> dict[str, str]:
    """No run needs the buffer, so damage to it refuses nothing but pictures."""
    entries = {"description": file.description} if file.description else {}
    if METADATA_RECORD not in file.records:
        return entries
    try:
        model = root_of(file.records[METADATA_RECORD])
        texts = {key: text_at(model, place) for key, place in MODEL_TEXTS.items()}
        entries |= {key: value for key, value in texts.items() if value}
        scalings = _scalings(model, file, entry)
        entries |= labels_entry(_labels(model, file, entry))
    except DAMAGE:
        scalings = dict.fromkeys(entry.inputs, Unusable("its TFLite metadata is damaged"))
    tensors = file.subgraphs[entry.subgraph].tensors
    for name, index in entry.inputs.items():
        if isinstance(scalings.get(name), Unusable) and tensors[index].dtype.kind != "f":
            del scalings[name]  # An integer input's type may still tell.
    return entries | scaling_entry(scalings)


def described_ends(model: Table, file: File, entry: Entry, place: int) -> dict[str, Table]:
    """The table of each input, or of each output."""
    subgraphs = tables_at(model, MODEL_SUBGRAPHS)
    described = tables_at(subgraphs[entry.subgraph], place) if entry.subgraph < len(subgraphs) else []
    if not described:
        return {}
    subgraph = file.subgraphs[entry.subgraph]
    order, ends = (subgraph.inputs, entry.inputs) if place == SUBGRAPH_INPUTS else (subgraph.outputs, entry.outputs)
    # They are in the subgraph's order, which a signature need not keep.
    tensors = dict(zip(order, described, strict=True))
    return {name: tensors[index] for name, index in ends.items()}


def _scalings(model: Table, file: File, entry: Entry) -> dict[str, Scaling | Unusable]:
    found = {name: _scaling(tensor) for name, tensor in described_ends(model, file, entry, SUBGRAPH_INPUTS).items()}
    return {name: scaling for name, scaling in found.items() if scaling is not None}


def _labels(model: Table, file: File, entry: Entry) -> dict[str, list[str]]:
    """From the first file of labels that each output has. Any others are translations."""
    labels = {}
    with contextlib.suppress(*DAMAGE):
        for name, tensor in described_ends(model, file, entry, SUBGRAPH_OUTPUTS).items():
            files = [each for each in tables_at(tensor, TENSOR_FILES) if _byte(each, FILE_TYPE) in _LABELS]
            if files and (contents := member_of(file.archive, text_at(files[0], FILE_NAME))):
                labels[name] = [line.rstrip("\r") for line in text(contents).removesuffix("\n").split("\n")]
    return labels


def _scaling(tensor: Table) -> Scaling | Unusable | None:
    content = table_at(tensor, TENSOR_CONTENT)
    if content is not None and _kind(content) not in (0, IMAGE):
        return None
    units = tables_at(tensor, TENSOR_PROCESS_UNITS)
    options = [table_at(unit, UNION_TABLE) for unit in units if _kind(unit) == NORMALIZATION]
    if not options:
        return None
    try:
        if len(options) > 1 or options[0] is None:
            raise ValueError("it does not state one normalisation")
        return Scaling(_floats(options[0], MEAN), _floats(options[0], STD), source="TFLite metadata")
    except ValueError as failure:
        return Unusable(f"its TFLite metadata cannot be followed: {failure}")


def _offset(table: Table, place: int) -> int:
    """0 for a field that is left out."""
    return int(table.Offset(4 + 2 * place))


def _kind(holder: Table) -> int:
    return _byte(holder, UNION_KIND)


def _byte(holder: Table, place: int) -> int:
    offset = _offset(holder, place)
    return int(holder.Get(number_types.Uint8Flags, holder.Pos + offset)) if offset else 0


def text_at(table: Table, place: int) -> str:
    offset = _offset(table, place)
    return text(table.String(table.Pos + offset)) if offset else ""


def _floats(table: Table, place: int) -> tuple[float, ...]:
    offset = _offset(table, place)
    return tuple(table.GetVectorAsNumpy(number_types.Float32Flags, offset).tolist()) if offset else ()


def table_at(table: Table, place: int) -> Table | None:
    offset = _offset(table, place)
    return Table(table.Bytes, table.Indirect(table.Pos + offset)) if offset else None


def tables_at(table: Table, place: int) -> list[Table]:
    if not (offset := _offset(table, place)):
        return []
    start = table.Vector(offset)
    return [Table(table.Bytes, table.Indirect(start + 4 * index)) for index in range(table.VectorLen(offset))]
